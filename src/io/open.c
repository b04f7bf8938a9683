#include <stdio.h>
#include <stdlib.h>

#include "io/file.h"
#include "io/kinds.h"
#include "memory/region.h"

/* Asking how much memory is left costs more than copying this much. */
enum { ALWAYS_COPIED_BYTES = 256 << 10 };

static bevel_status read_bytes(bevel_context *context, const bevel_file *file, int64_t offset,
                               int64_t bytes, void *to) {
    const bv_error error = bv_os_read(file->descriptor, offset, bytes, to);
    if (error == BV_END_OF_FILE)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "'%s' was truncated while it was being read",
                       file->path);
    return bv_check_os(context, error, "read", file->path);
}

static bevel_status find_data_start(bevel_context *context, bevel_file *file) {
    char start[BV_SNIFFED_BYTES] = {0};
    const int64_t bytes = file->facts.bytes, count = bv_min(bytes, sizeof start);
    BV_TRY(read_bytes(context, file, 0, count, start));
    const char *format = bv_foreign_format(start, count);
    if (format)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "'%s' is not a safetensors file: it is %s",
                       file->path, format);
    if (bytes < BV_PREFIX_BYTES)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "'%s' is truncated or not a safetensors file: it %s", file->path,
                       bytes ? "has under 8 bytes" : "is empty");
    uint64_t length;
    memcpy(&length, start, sizeof length);
    if (length == 0 || length > BV_LARGEST_HEADER)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "'%s' is not a safetensors file: it begins with %s", file->path,
                       length ? "no header of at most 100 MB" : "zeros");
    file->data_start = BV_PREFIX_BYTES + (int64_t)length;
    if (file->data_start > bytes)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "'%s' is truncated: its header ends at byte %" PRId64
                       ", but it has %" PRId64,
                       file->path, file->data_start, bytes);
    return BEVEL_OK;
}

/* The header is copied, so that nobody can change it between its check and its use. */
static bevel_status read_header(bevel_context *context, const char *path, bool verifies,
                                bevel_file *file) {
    BV_TRY(bv_check_os(context, bv_os_open_to_read(path, &file->descriptor), "open", path));
    BV_TRY(bv_examine_regular(context, file->descriptor, path, &file->facts));
    BV_TRY(find_data_start(context, file));
    const int64_t length = file->data_start - BV_PREFIX_BYTES;
    char *text;
    BV_TRY(bv_scratch_take(context, length, 1, &text));
    BV_TRY(read_bytes(context, file, BV_PREFIX_BYTES, length, text));
    BV_TRY(bv_header_parse(context, path, text, length, file->facts.bytes - file->data_start,
                           verifies, &file->header));
    file->needs_verifying = file->header.has_checksums;
    return BEVEL_OK;
}

static bevel_region_options lazy_memory(void) {
    bevel_region_options options = bevel_region_defaults();
    options.prefault = false;
    return options;
}

static bevel_status copy_data(bevel_context *context, bevel_region_options memory,
                              bevel_file *file) {
    const int64_t bytes = file->facts.bytes - file->data_start;
    /* Reading makes the pages resident, and finds each in cache just after the kernel zeroes it. */
    memory.prefault = memory.pages == BEVEL_PAGES_HUGE; /* which merges base pages too */
    BV_TRY(bevel_region_create(context, bytes, &memory, &file->region));
    file->data = bevel_region_data(file->region);
    BV_TRY(bv_blame_file(context, bv_file_read(context, file, file->data, bytes, file->data, NULL),
                         file->path));
    file->needs_verifying = false;
    return BEVEL_OK;
}

static bevel_status map_data(bevel_context *context, const bevel_file_options *options,
                             const bevel_region_options *memory, bevel_file *file) {
    const bool is_writable = options->mode != BEVEL_FILE_READ_ONLY;
    const bevel_region_options lazy = lazy_memory();
    BV_TRY(bv_region_view_file(context, file->descriptor, file->facts.bytes, is_writable, memory,
                               &file->region));
    file->data = (char *)bevel_region_data(file->region) + file->data_start;
    file->is_mapped = true;
    if (memory->prefault || memory->pin || options->verify == BEVEL_VERIFY_ALWAYS) {
        BV_TRY(bevel_file_verify(context, file, NULL));
        file->needs_verifying = false;
    }
    if (!is_writable || !file->needs_verifying)
        return BEVEL_OK;
    return bv_region_view_file(context, file->descriptor, file->facts.bytes, false, &lazy,
                               &file->original);
}

static bool is_to_be_copied(const bevel_file *file, int32_t mode,
                            const bevel_region_options *memory) {
    if (mode != BEVEL_FILE_AUTO)
        return mode == BEVEL_FILE_COPY;
    return memory->shared || memory->numa != BEVEL_NUMA_DEFAULT ||
           file->facts.bytes <= ALWAYS_COPIED_BYTES ||
           file->facts.bytes <= bevel_memory_available() / 2;
}

static bevel_status load(bevel_context *context, const char *path,
                         const bevel_file_options *options, bevel_file *file) {
    bevel_region_options memory = lazy_memory();
    BV_TRY(bv_read_options(context, options->memory, "options.memory", &memory));
    BV_TRY(read_header(context, path, options->verify != BEVEL_VERIFY_NEVER, file));
    BV_TRY(is_to_be_copied(file, options->mode, &memory)
               ? copy_data(context, memory, file)
               : map_data(context, options, &memory, file));
    for (int64_t i = 0; i < file->header.tensor_count; i++) {
        bevel_tensor *tensor = &file->header.tensors[i].tensor;
        tensor->data = file->data + tensor->byte_offset;
        tensor->byte_offset = 0;
    }
    return BEVEL_OK;
}

static bevel_status open_file(bevel_context *context, const char *path,
                              const bevel_file_options *options, bevel_file **opened) {
    bevel_file *file;
    *opened = NULL;
    BV_CALL(context);
    BV_TRY(bv_require(context, path, "path"));
    BV_TRY(bv_allocate(context, sizeof *file, &file));
    *file = (bevel_file){.allocator = context->allocator, .descriptor = BV_NO_DESCRIPTOR};
    snprintf(file->path, sizeof file->path, "%s", bv_path_tail(path));
    const bevel_status status = load(context, path, options, file);
    if (status == BEVEL_OK)
        *opened = file;
    else
        bevel_file_close(file);
    return status;
}

bevel_status bv_file_begin(bevel_context *context, const char *path, bevel_file **file) {
    bevel_file_options options = bevel_file_defaults();
    options.mode = BEVEL_FILE_READ_ONLY;
    return open_file(context, path, &options, file);
}

void bv_file_end_reading(bevel_file *file) {
    bv_os_close(file->descriptor);
    file->descriptor = BV_NO_DESCRIPTOR;
}

bevel_status bevel_file_open(bevel_context *context, const char *path,
                             const bevel_file_options *given, bevel_file **file) {
    if (file)
        *file = NULL;
    bevel_file_options options = bevel_file_defaults();
    BV_CALL(context);
    BV_TRY(bv_require(context, file, "file"));
    BV_TRY(bv_read_options(context, given, "options", &options));
    if ((unsigned)options.mode > BEVEL_FILE_AUTO)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "mode is %d, expected a BEVEL_FILE_*",
                       options.mode);
    if ((unsigned)options.verify > BEVEL_VERIFY_NEVER)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "verify is %d, expected a BEVEL_VERIFY_*",
                       options.verify);
    BV_TRY(open_file(context, path, &options, file));
    bv_file_end_reading(*file);
    return BEVEL_OK;
}

void bevel_file_close(bevel_file *file) {
    if (!file)
        return;
    const int cause = errno;
    bv_os_close(file->descriptor);
    bevel_region_destroy(file->region);
    bevel_region_destroy(file->original);
    if (file->header.tensors)
        file->allocator.release(file->allocator.user, file->header.tensors);
    file->allocator.release(file->allocator.user, file);
    errno = cause;
}

const bevel_named_tensor *bevel_file_tensors(const bevel_file *file, int64_t *count) {
    if (count)
        *count = file ? file->header.tensor_count : 0;
    return file ? file->header.tensors : NULL;
}

const bevel_metadata *bevel_file_metadata(const bevel_file *file, int64_t *count) {
    if (count)
        *count = file ? file->header.metadata_count : 0;
    return file ? file->header.metadata : NULL;
}

const bevel_tensor *bevel_file_find(const bevel_file *file, const char *name) {
    const bevel_named_tensor *found =
        file && name ? bv_find_name(file->header.tensor_index, file->header.tensor_count, name)
                     : NULL;
    return found ? &found->tensor : NULL;
}

static int compare_joined(const void *key, const void *item) {
    const char *const *parts = key, *name = **(const bv_name_pointer *)item;
    const size_t length = strlen(parts[0]);
    const int order = strncmp(parts[0], name, length);
    return order ? order : strcmp(parts[1], name + length);
}

const char *bv_file_find_prefixed(const bevel_file *file, const char *prefix, const char *name) {
    const bv_name_pointer *found =
        bsearch((const char *[]){prefix, name}, file->header.metadata_index,
                file->header.metadata_count, sizeof *found, compare_joined);
    return found ? ((const bevel_metadata *)*found)->value : NULL;
}

const char *bevel_file_find_metadata(const bevel_file *file, const char *key) {
    return file && key ? bv_file_find_prefixed(file, "", key) : NULL;
}

bool bevel_file_is_mapped(const bevel_file *file) { return file && file->is_mapped; }

const bevel_region *bevel_file_region(const bevel_file *file) { return file ? file->region : NULL; }

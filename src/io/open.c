#include <fcntl.h>
#include <unistd.h>

#include "io/header.h"
#include "memory/files.h"
#include "memory/region.h"

enum { READ_BYTES = 4 << 20, FILE_SHRANK = -1 };

struct bevel_file {
    bevel_allocator allocator;
    bv_header header;
    bevel_region *region;
};

typedef struct open_file {
    const char *path;
    int descriptor;
    int64_t bytes, data_start;
} open_file;

typedef struct read_job {
    int descriptor;
    int64_t offset;
    char *to;
    _Atomic int error;
} read_job;

static void read_range(int64_t begin, int64_t end, void *argument) {
    read_job *job = argument;
    while (begin < end && !job->error) {
        const ssize_t got =
            pread(job->descriptor, job->to + begin, end - begin, job->offset + begin);
        if (got > 0)
            begin += got;
        else if (got == 0 || errno != EINTR)
            job->error = got == 0 ? FILE_SHRANK : errno;
    }
}

static bevel_status read_bytes(bevel_context *context, const open_file *from, int64_t offset,
                               int64_t bytes, void *to) {
    read_job job = {.descriptor = from->descriptor, .offset = offset, .to = to};
    bv_parallel_ranges(context, bytes, READ_BYTES, read_range, &job);
    if (job.error == FILE_SHRANK)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "'%s' was truncated while it was being read",
                       bv_path_tail(from->path));
    return job.error ? BV_FAIL_OS(context, job.error, "read", from->path) : BEVEL_OK;
}

/* The header is copied, so that nobody can change it between its check and its use. */
static bevel_status read_header(bevel_context *context, open_file *from, bv_header *header) {
    const char *name = bv_path_tail(from->path);
    if (from->bytes < BV_PREFIX_BYTES)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "'%s' is truncated or not a safetensors file: it has %" PRId64 " bytes",
                       name, from->bytes);
    uint64_t length = 0;
    BV_TRY(read_bytes(context, from, 0, BV_PREFIX_BYTES, &length));
    if (length > BV_LARGEST_HEADER)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "'%s' is not a safetensors file: its header would have %" PRIu64
                       " bytes, and the limit is %d",
                       name, length, BV_LARGEST_HEADER);
    from->data_start = BV_PREFIX_BYTES + (int64_t)length;
    if (from->data_start > from->bytes)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "'%s' is truncated: its header ends at byte %" PRId64
                       ", but it has %" PRId64,
                       name, from->data_start, from->bytes);
    char *text;
    BV_TRY(bv_scratch_take(context, (int64_t)length, 1, &text));
    BV_TRY(read_bytes(context, from, BV_PREFIX_BYTES, (int64_t)length, text));
    return bv_header_parse(context, from->path, text, (int64_t)length,
                           from->bytes - from->data_start, header);
}

static bevel_status load(bevel_context *context, open_file *from, const bevel_file_options *options,
                         bevel_file *file) {
    BV_TRY(bv_regular_file_size(context, from->descriptor, from->path, &from->bytes));
    BV_TRY(read_header(context, from, &file->header));
    char *data;
    if (options->mode == BEVEL_FILE_COPY) {
        const int64_t bytes = from->bytes - from->data_start;
        BV_TRY(bevel_region_create(context, bytes, options->memory, &file->region));
        data = bevel_region_data(file->region);
        BV_TRY(read_bytes(context, from, from->data_start, bytes, data));
    } else {
        bevel_region_options lazy = bevel_region_defaults();
        lazy.prefault = false;
        BV_TRY(bv_region_view_file(context, from->descriptor, from->bytes,
                                   options->mode == BEVEL_FILE_COPY_ON_WRITE,
                                   options->memory ? options->memory : &lazy, &file->region));
        data = (char *)bevel_region_data(file->region) + from->data_start;
    }
    for (int64_t i = 0; i < file->header.tensor_count; i++) {
        bevel_tensor *tensor = &file->header.tensors[i].tensor;
        tensor->data = data + tensor->byte_offset;
        tensor->byte_offset = 0;
    }
    return bv_call_end(context);
}

bevel_status bevel_file_open(bevel_context *context, const char *path,
                             const bevel_file_options *given, bevel_file **opened) {
    if (opened)
        *opened = NULL;
    bevel_file_options options = bevel_file_defaults();
    BV_CALL(context);
    BV_TRY(bv_require(context, opened, "file"));
    BV_TRY(bv_require(context, path, "path"));
    BV_TRY(bv_read_options(context, given, "options", &options));
    if (options.mode < BEVEL_FILE_READ_ONLY || options.mode > BEVEL_FILE_COPY)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "mode is %d, expected a BEVEL_FILE_*",
                       options.mode);

    bevel_file *file;
    BV_TRY(bv_allocate(context, sizeof *file, &file));
    *file = (bevel_file){.allocator = context->allocator};
    /* Without O_NONBLOCK, opening a pipe would wait for its writer. */
    open_file from = {.path = path,
                      .descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NOCTTY | O_NONBLOCK)};
    const bevel_status status = from.descriptor < 0 ? BV_FAIL_OS(context, errno, "open", path)
                                                    : load(context, &from, &options, file);
    bv_close(from.descriptor);
    if (status == BEVEL_OK)
        *opened = file;
    else
        bevel_file_close(file);
    return status;
}

void bevel_file_close(bevel_file *file) {
    if (!file)
        return;
    const int cause = errno;
    bevel_region_destroy(file->region);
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

const char *bevel_file_find_metadata(const bevel_file *file, const char *key) {
    const bevel_metadata *found =
        file && key ? bv_find_name(file->header.metadata_index, file->header.metadata_count, key)
                    : NULL;
    return found ? found->value : NULL;
}

const bevel_region *bevel_file_region(const bevel_file *file) { return file ? file->region : NULL; }

/* External data. A model can name any file, so only its own are read. */
#include <stdio.h>
#include <stdlib.h>

#include "io/kinds.h"
#include "memory/failures.h"
#include "onnx/reader.h"

static const char *entry_of(const bv_onnx_tensor *tensor, const char *key) {
    for (int64_t i = tensor->external_data.count - 1; i >= 0; i--)
        if (strcmp(tensor->external_data.items[i].key, key) == 0)
            return tensor->external_data.items[i].value;
    return NULL;
}

static bevel_status read_size(bv_onnx_reader *r, const bv_onnx_tensor *tensor, const char *key,
                              int64_t *size) {
    const char *text = entry_of(tensor, key);
    if (!text)
        return BEVEL_OK;
    const size_t digits = strspn(text, "0123456789");
    if (digits == 0 || digits > 18 || text[digits])
        return BV_FAIL(r->context, BEVEL_ERROR_VALUE,
                       "its %s is '%.40s', expected a number of bytes", key, text);
    *size = strtoll(text, NULL, 10);
    return BEVEL_OK;
}

static bool may_leave_folder(const char *location) {
    for (const char *part = location; *part; part += strspn(part, "/\\")) {
        const size_t length = strcspn(part, "/\\");
        if (length == 0 || (length == 2 && part[0] == '.' && part[1] == '.'))
            return true;
        part += length;
    }
    return false;
}

static bool is_within(const char *path, const char *folder) {
    const size_t length = strlen(folder);
    return strncmp(path, folder, length) == 0 && (path[length] == '/' || folder[length - 1] == '/');
}

/* The Hugging Face cache keeps a file as CACHE/REPOSITORY/blobs/HASH or as CACHE/blobs/XX/HASH.
 * Gives the length of "CACHE/", or 0 for any other path. */
static int cache_length(const char *real) {
    int slashes[3], found = 0;
    for (int i = (int)strlen(real) - 1; i >= 0 && found < 3; i--)
        if (real[i] == '/')
            slashes[found++] = i;
    const bool is_blob = found == 3 && (strncmp(real + slashes[1], "/blobs/", 7) == 0 ||
                                        strncmp(real + slashes[2], "/blobs/", 7) == 0);
    return is_blob ? slashes[2] + 1 : 0;
}

static bool have_the_same(int (*prefix_length)(const char *), const char *a, const char *b) {
    const int length = prefix_length(a);
    return length > 0 && length == prefix_length(b) && memcmp(a, b, length) == 0;
}

/* Symbolic links may lead to anywhere in the model's folder. If the model is a link itself, they
 * may also lead to beside its target, or to another blob of the same cache. */
static bevel_status resolve(bv_onnx_reader *r, const char *location, char *real) {
    char path[BV_PATH_SIZE], base[BV_PATH_SIZE];
    const int folder = bv_os_folder_length(r->path);
    if (may_leave_folder(location) ||
        snprintf(path, sizeof path, "%.*s%s", folder, r->path, location) >= BV_PATH_SIZE)
        return BV_FAIL(r->context, BEVEL_ERROR_VALUE,
                       "its data file '%.100s' is not a path within the model's folder", location);
    BV_TRY(bv_check_os(r->context, bv_os_real_path(path, real), "open its data file", path));
    snprintf(path, sizeof path, "%.*s.", folder, r->path);
    if (bv_os_real_path(path, base) == 0 && is_within(real, base))
        return BEVEL_OK;
    if (bv_os_real_path(r->path, base) == 0 &&
        (have_the_same(bv_os_folder_length, base, real) || have_the_same(cache_length, base, real)))
        return BEVEL_OK;
    return BV_FAIL(r->context, BEVEL_ERROR_VALUE,
                   "its data file '%.100s' is a link that leaves the model's folder", location);
}

/* A pointer is tiny, but may be long enough for some of the tensors. */
static bevel_status refuse_pointer(bv_onnx_reader *r, const char *location) {
    static const char magic[] = "version https://git-lfs";
    char start[sizeof magic - 1];
    if (bv_os_read(r->external.descriptor, 0, sizeof start, start) != 0 ||
        memcmp(start, magic, sizeof start) != 0)
        return BEVEL_OK;
    return BV_FAIL(r->context, BEVEL_ERROR_VALUE, "its data file '%.100s' is %s", location,
                   bv_foreign_format(start, sizeof start));
}

static bevel_status open_data_file(bv_onnx_reader *r, const char *location) {
    if (r->external.location && strcmp(r->external.location, location) == 0)
        return BEVEL_OK;
    char real[BV_PATH_SIZE];
    bv_file_facts facts;
    BV_TRY(resolve(r, location, real));
    BV_TRY(bv_onnx_finish_reads(r));
    bv_os_close(r->external.descriptor);
    BV_TRY(bv_check_os(r->context, bv_os_open_to_read(real, &r->external.descriptor),
                       "open its data file", real));
    BV_TRY(bv_examine_regular(r->context, r->external.descriptor, real, &facts));
    r->external.location = location;
    r->external.bytes = facts.bytes;
    return refuse_pointer(r, location);
}

bevel_status bv_onnx_locate(bv_onnx_reader *r, const bv_onnx_tensor *tensor, int64_t bytes,
                            int64_t *offset) {
    const char *location = entry_of(tensor, "location");
    int64_t length = bytes;
    *offset = 0;
    if (!location || !*location)
        return BV_FAIL(r->context, BEVEL_ERROR_VALUE, "its data is external, but has no location");
    BV_TRY(read_size(r, tensor, "offset", offset));
    BV_TRY(read_size(r, tensor, "length", &length));
    if (length != bytes)
        return BV_FAIL(r->context, BEVEL_ERROR_VALUE,
                       "its length is %" PRId64 " bytes, but its type and shape take %" PRId64,
                       length, bytes);
    BV_TRY(open_data_file(r, location));
    if (*offset + bytes > r->external.bytes)
        return BV_FAIL(r->context, BEVEL_ERROR_VALUE,
                       "its data file '%.100s' is truncated, or is another model's: it has %" PRId64
                       " bytes of at least %" PRId64,
                       location, r->external.bytes, *offset + bytes);
    return BEVEL_OK;
}

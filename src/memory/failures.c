#include "memory/failures.h"

#include <stdio.h>

const char *bv_path_tail(const char *path) {
    const size_t length = strlen(path), most = BV_PATH_TAIL_SIZE - 1;
    return length > most ? path + length - most : path;
}

bevel_status bv_blame_file(bevel_context *context, bevel_status status, const char *path) {
    const int cause = errno;
    if (status != BEVEL_OK)
        bv_record_failure(context, "'%s': %s", bv_path_tail(path), context->message);
    errno = cause;
    return status;
}

void bv_record_os_failure(bevel_context *context, bv_error error, const char *action,
                          const char *path) {
    if (path)
        bv_record_failure(context, "cannot %s '%s': %s", action, bv_path_tail(path),
                          strerror(error));
    else
        bv_record_failure(context, "cannot %s: %s", action, strerror(error));
    errno = error;
}

bevel_status bv_check_regular(bevel_context *context, const bv_file_facts *facts,
                              const char *path) {
    if (facts->is_folder)
        return bv_check_os(context, EISDIR, "use a folder as the file", path);
    if (!facts->is_regular)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "'%s' is a pipe, a socket or a device, expected a regular file",
                       bv_path_tail(path));
    return BEVEL_OK;
}

bevel_status bv_examine_regular(bevel_context *context, int descriptor, const char *path,
                                bv_file_facts *facts) {
    BV_TRY(bv_check_os(context, bv_os_examine(descriptor, facts), "examine", path));
    return bv_check_regular(context, facts, path);
}

bevel_status bv_check_disk_space(bevel_context *context, int descriptor, const char *path,
                                 int64_t bytes) {
    if (bytes <= bv_os_free_space(descriptor))
        return BEVEL_OK;
    char action[64];
    snprintf(action, sizeof action, "fit %" PRId64 " bytes in", bytes);
    return bv_check_os(context, ENOSPC, action, path);
}

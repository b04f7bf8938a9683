/* The wording of what the system refuses, and of files that cannot serve. */
#pragma once

#include "core/context.h"
#include "os/files.h"

/* The end of a path, short enough to leave a message room for the cause. */
enum { BV_PATH_TAIL_SIZE = 201 };
const char *bv_path_tail(const char *path);

/* Puts the path before the message of a failure. Keeps errno. */
bevel_status bv_blame_file(bevel_context *context, bevel_status status, const char *path);

/* Records "cannot <action> '<path>': <cause>" and sets errno. `path` may be NULL. */
__attribute__((cold)) void bv_record_os_failure(bevel_context *context, bv_error error,
                                                const char *action, const char *path);

static inline bevel_status bv_check_os(bevel_context *context, bv_error error, const char *action,
                                       const char *path) {
    if (error)
        bv_record_os_failure(context, error, action, path);
    return error ? BEVEL_ERROR_OS : BEVEL_OK;
}

/* For a read within the size that the file had when it was examined. */
static inline bevel_status bv_check_read(bevel_context *context, bv_error error,
                                         const char *action) {
    if (error == BV_END_OF_FILE)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "it was truncated while it was being read");
    return bv_check_os(context, error, action, NULL);
}

/* Refuses a folder, a pipe or a device. */
bevel_status bv_check_regular(bevel_context *context, const bv_file_facts *facts, const char *path);
/* Likewise for an open file, which it examines first. */
bevel_status bv_examine_regular(bevel_context *context, int descriptor, const char *path,
                                bv_file_facts *facts);

/* Refuses at once what would fail only after filling the disk that holds `descriptor`. */
bevel_status bv_check_disk_space(bevel_context *context, int descriptor, const char *path,
                                 int64_t bytes);

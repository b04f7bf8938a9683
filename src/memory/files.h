/* Descriptors, and the wording of what the system refuses. */
#ifndef BEVEL_MEMORY_FILES_H
#define BEVEL_MEMORY_FILES_H

#include <errno.h>

#include "core/context.h"

/* The end of a path, short enough to leave a message room for the cause. */
const char *bv_path_tail(const char *path);

/* Records "cannot <action> '<path>': <cause>" and sets errno to `number`. `path` may be NULL. */
__attribute__((cold)) void bv_record_os_failure(bevel_context *context, int number,
                                                const char *action, const char *path);

#define BV_FAIL_OS(context, number, action, path)                                                  \
    (bv_record_os_failure(context, number, action, path), BEVEL_ERROR_OS)

/* Takes -1 too, and keeps errno. */
void bv_close(int descriptor);

/* Refuses a folder, a pipe or a device. */
bevel_status bv_check_regular(bevel_context *context, unsigned mode, const char *path);
bevel_status bv_regular_file_size(bevel_context *context, int descriptor, const char *path,
                                  int64_t *bytes);

/* Refuses at once what would fail only after filling the disk that holds `descriptor`. */
bevel_status bv_check_disk_space(bevel_context *context, int descriptor, const char *path,
                                 int64_t bytes);

#endif

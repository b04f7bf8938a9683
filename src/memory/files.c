#include "memory/files.h"

#include <stdio.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

const char *bv_path_tail(const char *path) {
    enum { MOST_SHOWN = 200 };
    const size_t length = strlen(path);
    return length > MOST_SHOWN ? path + length - MOST_SHOWN : path;
}

void bv_record_os_failure(bevel_context *context, int number, const char *action,
                          const char *path) {
    if (path)
        bv_record_failure(context, "cannot %s '%s': %s", action, bv_path_tail(path),
                          strerror(number));
    else
        bv_record_failure(context, "cannot %s: %s", action, strerror(number));
    errno = number;
}

void bv_close(int descriptor) {
    const int number = errno;
    if (descriptor >= 0)
        close(descriptor);
    errno = number;
}

bevel_status bv_check_regular(bevel_context *context, unsigned mode, const char *path) {
    if (S_ISDIR(mode))
        return BV_FAIL_OS(context, EISDIR, "use", path);
    if (!S_ISREG(mode))
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "'%s' is a pipe, a socket or a device, expected a regular file",
                       bv_path_tail(path));
    return BEVEL_OK;
}

bevel_status bv_regular_file_size(bevel_context *context, int descriptor, const char *path,
                                  int64_t *bytes) {
    struct stat facts;
    if (fstat(descriptor, &facts) != 0)
        return BV_FAIL_OS(context, errno, "examine", path);
    *bytes = facts.st_size;
    return bv_check_regular(context, facts.st_mode, path);
}

bevel_status bv_check_disk_space(bevel_context *context, int descriptor, const char *path,
                                 int64_t bytes) {
    struct statvfs disk;
    if (fstatvfs(descriptor, &disk) != 0 || disk.f_blocks == 0 || disk.f_frsize == 0)
        return BEVEL_OK; /* some file systems do not say */
    if ((uint64_t)bytes / disk.f_frsize <= disk.f_bfree)
        return BEVEL_OK;
    char action[64];
    snprintf(action, sizeof action, "fit %" PRId64 " bytes in", bytes);
    return BV_FAIL_OS(context, ENOSPC, action, path);
}

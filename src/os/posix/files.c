#include "os/files.h"

#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <unistd.h>

enum { OPEN_FLAGS = O_CLOEXEC | O_NOCTTY | O_NONBLOCK };
enum { LONGEST_TRANSFER = 1 << 30 }; /* macOS refuses 2 GiB */

bv_error bv_os_open_to_read(const char *path, int *descriptor) {
    return (*descriptor = open(path, O_RDONLY | OPEN_FLAGS)) >= 0 ? 0 : errno;
}

bv_error bv_os_open_to_write(const char *path, int *descriptor, bool *created) {
    *descriptor = open(path, O_RDWR | O_CREAT | O_EXCL | OPEN_FLAGS, 0666);
    *created = *descriptor >= 0;
    if (!*created && errno == EEXIST)
        *descriptor = open(path, O_RDWR | O_CREAT | OPEN_FLAGS, 0666);
    return *descriptor >= 0 ? 0 : errno;
}

bv_error bv_os_duplicate(int descriptor, int *duplicate) {
    return (*duplicate = fcntl(descriptor, F_DUPFD_CLOEXEC, 0)) >= 0 ? 0 : errno;
}

void bv_os_close(int descriptor) {
    const int cause = errno;
    if (descriptor >= 0)
        close(descriptor);
    errno = cause;
}

void bv_os_remove(const char *path) {
    const int cause = errno;
    unlink(path);
    errno = cause;
}

static bv_error describe(int result, const struct stat *status, bv_file_facts *facts) {
    *facts = (bv_file_facts){0};
    if (result != 0)
        return errno;
    *facts = (bv_file_facts){.is_regular = S_ISREG(status->st_mode),
                             .is_folder = S_ISDIR(status->st_mode),
                             .is_private = status->st_uid == geteuid() &&
                                           !(status->st_mode & (S_IWGRP | S_IWOTH)),
                             .bytes = status->st_size,
                             .volume = status->st_dev,
                             .number = status->st_ino};
    return 0;
}

bv_error bv_os_examine(int descriptor, bv_file_facts *facts) {
    struct stat status;
    const bv_error error = describe(fstat(descriptor, &status), &status, facts);
    if (!error && !facts->is_regular) /* on macOS, shared memory has no type */
        facts->is_regular = bv_os_is_memory_file(descriptor);
    return error;
}

bv_error bv_os_examine_path(const char *path, bv_file_facts *facts) {
    struct stat status;
    return describe(stat(path, &status), &status, facts);
}

bv_error bv_os_real_path(const char *path, char real[BV_PATH_SIZE]) {
    _Static_assert(BV_PATH_SIZE >= PATH_MAX, "realpath may fill PATH_MAX bytes");
    return realpath(path, real) ? 0 : errno;
}

int bv_os_folder_length(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? (int)(slash + 1 - path) : 0;
}

bv_error bv_os_read(int descriptor, int64_t offset, int64_t bytes, void *to) {
    for (int64_t done = 0; done < bytes;) {
        const ssize_t got = pread(descriptor, (char *)to + done,
                                  MIN(bytes - done, LONGEST_TRANSFER), offset + done);
        if (got > 0)
            done += got;
        else if (got == 0 || errno != EINTR)
            return got == 0 ? BV_END_OF_FILE : errno;
    }
    return 0;
}

bv_error bv_os_write(int descriptor, int64_t offset, int64_t bytes, const void *from) {
    for (int64_t done = 0; done < bytes;) {
        const ssize_t put = pwrite(descriptor, (const char *)from + done,
                                   MIN(bytes - done, LONGEST_TRANSFER), offset + done);
        if (put > 0)
            done += put;
        else if (put == 0 || errno != EINTR)
            return put == 0 ? EIO : errno;
    }
    return 0;
}

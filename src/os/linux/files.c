#include "os/files.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

enum { OPEN_FLAGS = O_CLOEXEC | O_NOCTTY | O_NONBLOCK };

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
    return describe(fstat(descriptor, &status), &status, facts);
}

bv_error bv_os_examine_path(const char *path, bv_file_facts *facts) {
    struct stat status;
    return describe(stat(path, &status), &status, facts);
}

bv_error bv_os_real_path(const char *path, char real[BV_PATH_SIZE]) {
    _Static_assert(BV_PATH_SIZE >= PATH_MAX, "realpath may fill PATH_MAX bytes");
    return realpath(path, real) ? 0 : errno;
}

bv_error bv_os_read(int descriptor, int64_t offset, int64_t bytes, void *to) {
    for (int64_t done = 0; done < bytes;) {
        const ssize_t got = pread(descriptor, (char *)to + done, bytes - done, offset + done);
        if (got > 0)
            done += got;
        else if (got == 0 || errno != EINTR)
            return got == 0 ? BV_END_OF_FILE : errno;
    }
    return 0;
}

bv_error bv_os_write(int descriptor, int64_t offset, int64_t bytes, const void *from) {
    for (int64_t done = 0; done < bytes;) {
        const ssize_t put =
            pwrite(descriptor, (const char *)from + done, bytes - done, offset + done);
        if (put > 0)
            done += put;
        else if (put == 0 || errno != EINTR)
            return put == 0 ? EIO : errno;
    }
    return 0;
}

int64_t bv_os_free_space(int descriptor) {
    struct statvfs disk;
    int64_t bytes;
    const bool is_known = fstatvfs(descriptor, &disk) == 0 && disk.f_blocks > 0 &&
                          disk.f_frsize > 0 &&
                          !__builtin_mul_overflow(disk.f_bfree, disk.f_frsize, &bytes);
    return is_known ? bytes : INT64_MAX;
}

bv_error bv_os_reserve_space(int descriptor, int64_t bytes) {
    bv_error error;
    while ((error = posix_fallocate(descriptor, 0, bytes)) == EINTR)
        ;
    return error && ftruncate(descriptor, 0) != 0 ? errno : error;
}

static void make_folders_of(char *path) {
    for (char *slash = path; (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        mkdir(path, 0700);
        *slash = '/';
    }
}

bv_error bv_os_write_private_file(const char *path, const bv_file_part *parts, int count) {
    char draft[BV_PATH_SIZE + 8];
    snprintf(draft, sizeof draft, "%s.XXXXXX", path);
    make_folders_of(draft);
    const int descriptor = mkostemp(draft, O_CLOEXEC);
    if (descriptor < 0)
        return errno;
    bv_error error = 0;
    int64_t offset = 0;
    for (int i = 0; i < count && !error; i++) {
        error = bv_os_write(descriptor, offset, (int64_t)parts[i].size, parts[i].bytes);
        offset += (int64_t)parts[i].size;
    }
    if (close(descriptor) != 0 || (!error && rename(draft, path) != 0))
        error = errno;
    if (error)
        unlink(draft);
    return error;
}

bv_error bv_os_create_memory_file(int64_t bytes, int *descriptor) {
    *descriptor = memfd_create("bevel", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (*descriptor >= 0 && ftruncate(*descriptor, bytes) == 0 &&
        fcntl(*descriptor, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0)
        return 0;
    bv_os_close(*descriptor);
    return errno;
}

bool bv_os_is_memory_file(int descriptor) { return fcntl(descriptor, F_GET_SEALS) >= 0; }

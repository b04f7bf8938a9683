#include "os/files.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/acl.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <unistd.h>

#include "os/draft.h"
#include "os/posix/variants.h"

/* Not by fstatvfs, whose counts have 32 bits here. */
int64_t bv_os_free_space(int descriptor) {
    struct statfs disk;
    int64_t bytes;
    const bool is_known = fstatfs(descriptor, &disk) == 0 && disk.f_blocks > 0 &&
                          !__builtin_mul_overflow(disk.f_bfree, disk.f_bsize, &bytes);
    return is_known ? bytes : INT64_MAX;
}

bv_error bv_os_reserve_space(int descriptor, int64_t bytes) {
    fstore_t wanted = {
        .fst_flags = F_ALLOCATEALL, .fst_posmode = F_PEOFPOSMODE, .fst_length = bytes};
    if (fcntl(descriptor, F_PREALLOCATE, &wanted) != 0 && errno != ENOTSUP)
        return errno;
    return ftruncate(descriptor, bytes) == 0 ? 0 : errno;
}

/* The size of such an object can be set only once. */
bv_error bv_os_create_memory_file(int64_t bytes, int *descriptor) {
    char name[32];
    do {
        snprintf(name, sizeof name, "/bevel-%08x%08x", arc4random(), arc4random());
        *descriptor = shm_open(name, O_RDWR | O_CREAT | O_EXCL, 0600);
    } while (*descriptor < 0 && errno == EEXIST);
    if (*descriptor >= 0 && shm_unlink(name) == 0 && ftruncate(*descriptor, bytes) == 0)
        return 0;
    bv_os_close(*descriptor);
    return errno;
}

bool bv_os_is_memory_file(int descriptor) {
    struct stat status;
    return fstat(descriptor, &status) == 0 && (status.st_mode & S_IFMT) == 0 && status.st_size > 0;
}

/* ---- Drafts ---- */

int bv_posix_create_nameless(int folder, mode_t mode) {
    errno = ENOSYS;
    return -1;
}

bool bv_posix_give_name(int descriptor, int folder, const char *name) {
    errno = ENOSYS;
    return false;
}

/* An empty list takes the place of the one inherited from the folder. */
bool bv_posix_copy_access_list(const char *from, int descriptor) {
    acl_t list = acl_get_file(from, ACL_TYPE_EXTENDED);
    const bool has_list = list != NULL;
    if (!has_list && !(list = acl_init(0)))
        return false;
    const bool is_set = acl_set_fd_np(descriptor, list, ACL_TYPE_EXTENDED) == 0;
    const int cause = errno;
    acl_free(list);
    errno = cause;
    return is_set || !has_list;
}

bv_error bv_os_draft_write_behind(const bv_draft *draft, int64_t offset, int64_t bytes) {
    return 0;
}

/* fsync leaves the data in the drive's cache. Some file systems offer nothing stronger. */
bool bv_posix_sync(int descriptor) {
    return fcntl(descriptor, F_FULLFSYNC) == 0 ||
           (errno != EIO && errno != ENOSPC && fsync(descriptor) == 0);
}

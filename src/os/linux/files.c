#include "os/files.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "os/draft.h"
#include "os/posix/variants.h"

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

/* ---- Drafts ---- */

int bv_posix_create_nameless(int folder, mode_t mode) {
    const bool can_name = access("/proc/self/fd", X_OK) == 0;
    return can_name ? openat(folder, ".", O_TMPFILE | O_WRONLY | O_CLOEXEC, mode) : -1;
}

bool bv_posix_give_name(int descriptor, int folder, const char *name) {
    char source[32];
    snprintf(source, sizeof source, "/proc/self/fd/%d", descriptor);
    return linkat(AT_FDCWD, source, folder, name, AT_SYMLINK_FOLLOW) == 0;
}

/* With a list, the mode's group bits are only its mask, and alone they would grant too much. */
bool bv_posix_copy_access_list(const char *from, int descriptor) {
    static const char attribute[] = "system.posix_acl_access";
    char list[8192];
    const ssize_t length = getxattr(from, attribute, list, sizeof list);
    if (length > 0)
        return fsetxattr(descriptor, attribute, list, length, 0) == 0;
    fremovexattr(descriptor, attribute); /* the folder's default */
    return true;
}

/* Waiting consumes a writeback error, which fsync would then not report. Other errors only mean
 * that the call is not offered here. */
bv_error bv_os_draft_write_behind(const bv_draft *draft, int64_t offset, int64_t bytes) {
    const bool failed =
        sync_file_range(draft->descriptor, offset, bytes, SYNC_FILE_RANGE_WRITE) != 0 ||
        (offset > 0 &&
         sync_file_range(draft->descriptor, 0, offset, SYNC_FILE_RANGE_WAIT_BEFORE) != 0);
    return failed && errno != ENOSYS && errno != EPERM && errno != EINVAL ? errno : 0;
}

bool bv_posix_sync(int descriptor) { return fsync(descriptor) == 0; }

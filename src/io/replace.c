#include "io/replace.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "memory/files.h"

#ifdef __linux__
#include <sys/xattr.h>
#endif

enum { MOST_LINKS = 40, MOST_NAMES_TRIED = 1000, LARGEST_WRITE = 1 << 30 };

static size_t folder_length(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? (size_t)(slash + 1 - path) : 0;
}

/* Unlike realpath, this follows a link to a file that does not exist yet. Gives 0 or an errno. */
static int follow_links(const char *path, char target[PATH_MAX]) {
    if (snprintf(target, PATH_MAX, "%s", path) >= PATH_MAX)
        return ENAMETOOLONG;
    for (int i = 0; i < MOST_LINKS; i++) {
        char link[PATH_MAX];
        const ssize_t length = readlink(target, link, sizeof link);
        if (length <= 0)
            return errno == EINVAL || errno == ENOENT ? 0 : errno;
        const size_t kept = link[0] == '/' ? 0 : folder_length(target);
        if (kept + length >= PATH_MAX)
            return ENAMETOOLONG;
        memcpy(target + kept, link, length);
        target[kept + length] = '\0';
    }
    return ELOOP;
}

/* Creates the draft under a new name, or gives one to a draft that exists. */
static bool name_draft(bv_replacement *file, mode_t mode) {
    static _Atomic unsigned serial;
    char source[32];
    snprintf(source, sizeof source, "/proc/self/fd/%d", file->draft);
    for (int i = 0; i < MOST_NAMES_TRIED; i++) {
        snprintf(file->draft_name, sizeof file->draft_name, ".bevel-%d-%u.tmp", (int)getpid(),
                 serial++);
        if (file->draft >= 0
                ? linkat(AT_FDCWD, source, file->folder, file->draft_name, AT_SYMLINK_FOLLOW) == 0
                : (file->draft = openat(file->folder, file->draft_name,
                                        O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode)) >= 0)
            return true;
        if (errno != EEXIST)
            break;
    }
    file->draft_name[0] = '\0';
    return false;
}

static bool create_draft(bv_replacement *file, mode_t mode) {
#ifdef O_TMPFILE
    if (access("/proc/self/fd", X_OK) == 0) /* the way to name it later */
        file->draft = openat(file->folder, ".", O_TMPFILE | O_WRONLY | O_CLOEXEC, mode);
#endif
    return file->draft >= 0 || name_draft(file, mode);
}

/* With a list, the mode's group bits are only its mask, and alone they would grant too much. */
static bool copy_access_list(const bv_replacement *file) {
#ifdef __linux__
    static const char attribute[] = "system.posix_acl_access";
    char list[8192];
    const ssize_t length = getxattr(file->target, attribute, list, sizeof list);
    if (length > 0)
        return fsetxattr(file->draft, attribute, list, length, 0) == 0;
    fremovexattr(file->draft, attribute); /* the folder's default */
#endif
    return true;
}

static bool copy_permissions(const bv_replacement *file, const struct stat *old) {
    mode_t mode = old->st_mode & 0777;
    /* Only root can give a file away. A group that cannot be kept must not pass on its rights. */
    if (fchown(file->draft, old->st_uid, old->st_gid) != 0 &&
        fchown(file->draft, (uid_t)-1, old->st_gid) != 0)
        mode &= ~S_IRWXG | (mode & S_IRWXO) << 3;
    /* A file system without permissions refuses, and has none to lose. */
    return copy_access_list(file) &&
           (fchmod(file->draft, mode) == 0 || errno == EPERM || errno == ENOTSUP);
}

bevel_status bv_replace_begin(bevel_context *context, const char *path, int64_t bytes,
                              bv_replacement *file) {
    *file = (bv_replacement){.path = path, .folder = -1, .draft = -1};
    /* The system follows the path first, so that its rules on whose links to trust apply. */
    struct stat old;
    const bool exists = stat(path, &old) == 0;
    if (!exists && (errno != ENOENT || !*path))
        return BV_FAIL_OS(context, errno, "write", path);
    if (exists)
        BV_TRY(bv_check_regular(context, old.st_mode, path));
    if (exists && faccessat(AT_FDCWD, path, W_OK, AT_EACCESS) != 0)
        return BV_FAIL_OS(context, errno, "write", path);
    const int error = follow_links(path, file->target);
    if (error)
        return BV_FAIL_OS(context, error, "write", path);

    char folder[PATH_MAX] = ".";
    const size_t length = folder_length(file->target);
    if (length > 0)
        snprintf(folder, sizeof folder, "%.*s", (int)length, file->target);
    file->name = file->target + length;
    file->folder = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (file->folder < 0)
        return BV_FAIL_OS(context, errno, "open the folder of", path);
    BV_TRY(bv_check_disk_space(context, file->folder, path, bytes));
    if (!create_draft(file, exists ? 0600 : 0666))
        return BV_FAIL_OS(context, errno, "create a file in the folder of", path);
    if (exists && !copy_permissions(file, &old))
        return BV_FAIL_OS(context, errno, "keep the permissions of", path);
    return BEVEL_OK;
}

bevel_status bv_replace_write(bevel_context *context, const bv_replacement *file, const void *data,
                              int64_t bytes) {
    for (int64_t done = 0; done < bytes;) {
        const ssize_t written =
            write(file->draft, (const char *)data + done, bv_min(bytes - done, LARGEST_WRITE));
        if (written > 0)
            done += written;
        else if (written == 0 || errno != EINTR)
            return BV_FAIL_OS(context, written == 0 ? EIO : errno, "write", file->path);
    }
    return BEVEL_OK;
}

bevel_status bv_replace_commit(bevel_context *context, bv_replacement *file) {
    if (fsync(file->draft) != 0)
        return BV_FAIL_OS(context, errno, "write", file->path);
    if ((!file->draft_name[0] && !name_draft(file, 0)) ||
        renameat(file->folder, file->draft_name, file->folder, file->name) != 0)
        return BV_FAIL_OS(context, errno, "replace", file->path);
    file->draft_name[0] = '\0';
    if (fsync(file->folder) != 0 && errno != EINVAL) /* some file systems cannot sync a folder */
        return BV_FAIL_OS(context, errno, "be sure that the disk has the newly saved", file->path);
    return BEVEL_OK;
}

void bv_replace_end(bv_replacement *file) {
    const int cause = errno;
    if (file->draft_name[0])
        unlinkat(file->folder, file->draft_name, 0);
    bv_close(file->draft);
    bv_close(file->folder);
    errno = cause;
}

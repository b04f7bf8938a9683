#include "os/draft.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "os/posix/variants.h"

enum { MOST_LINKS = 40, MOST_NAMES_TRIED = 1000 };

/* Unlike realpath, this follows a link to a file that does not exist yet. */
static bv_error follow_links(const char *path, char target[BV_PATH_SIZE]) {
    if (snprintf(target, BV_PATH_SIZE, "%s", path) >= BV_PATH_SIZE)
        return ENAMETOOLONG;
    for (int i = 0; i < MOST_LINKS; i++) {
        char link[BV_PATH_SIZE];
        const ssize_t length = readlink(target, link, sizeof link);
        if (length <= 0)
            return errno == EINVAL || errno == ENOENT ? 0 : errno;
        const size_t kept = link[0] == '/' ? 0 : bv_os_folder_length(target);
        if (kept + length >= BV_PATH_SIZE)
            return ENAMETOOLONG;
        memcpy(target + kept, link, length);
        target[kept + length] = '\0';
    }
    return ELOOP;
}

/* Creates the draft under a new name, or gives one to a draft that exists. */
static bool name_draft(bv_draft *draft, mode_t mode) {
    static _Atomic unsigned serial;
    for (int i = 0; i < MOST_NAMES_TRIED; i++) {
        snprintf(draft->name, sizeof draft->name, ".bevel-%d-%u.tmp", (int)getpid(), serial++);
        if (draft->descriptor >= 0
                ? bv_posix_give_name(draft->descriptor, draft->folder, draft->name)
                : (draft->descriptor = openat(draft->folder, draft->name,
                                              O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode)) >= 0)
            return true;
        if (errno != EEXIST)
            break;
    }
    draft->name[0] = '\0';
    return false;
}

static bool create_draft(bv_draft *draft, mode_t mode) {
    draft->descriptor = bv_posix_create_nameless(draft->folder, mode);
    return draft->descriptor >= 0 || name_draft(draft, mode);
}

static bool copy_permissions(const bv_draft *draft, const struct stat *old) {
    mode_t mode = old->st_mode & 0777;
    /* Only root can give a file away. A group that cannot be kept must not pass on its rights. */
    if (fchown(draft->descriptor, old->st_uid, old->st_gid) != 0 &&
        fchown(draft->descriptor, (uid_t)-1, old->st_gid) != 0)
        mode &= ~S_IRWXG | (mode & S_IRWXO) << 3;
    /* A file system without permissions refuses, and has none to lose. */
    return bv_posix_copy_access_list(draft->target, draft->descriptor) &&
           (fchmod(draft->descriptor, mode) == 0 || errno == EPERM || errno == ENOTSUP);
}

static bv_error fail(bv_draft *draft, bv_error error, const char *action) {
    draft->failed = action;
    return error;
}

bv_error bv_os_draft_begin(const char *path, bv_draft *draft) {
    *draft = (bv_draft){.descriptor = BV_NO_DESCRIPTOR, .folder = BV_NO_DESCRIPTOR};
    /* The system follows the path first, so that its rules on whose links to trust apply. */
    struct stat old;
    const bool exists = stat(path, &old) == 0;
    if (exists ? faccessat(AT_FDCWD, path, W_OK, AT_EACCESS) != 0 : errno != ENOENT || !*path)
        return fail(draft, errno, "write");
    const bv_error error = follow_links(path, draft->target);
    if (error)
        return fail(draft, error, "write");

    char folder[BV_PATH_SIZE] = ".";
    const size_t length = bv_os_folder_length(draft->target);
    if (length > 0)
        snprintf(folder, sizeof folder, "%.*s", (int)length, draft->target);
    draft->target_name = draft->target + length;
    draft->folder = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (draft->folder < 0)
        return fail(draft, errno, "open the folder of");
    if (!create_draft(draft, exists ? 0600 : 0666))
        return fail(draft, errno, "create a file in the folder of");
    if (exists && !copy_permissions(draft, &old))
        return fail(draft, errno, "keep the permissions of");
    return 0;
}

bv_error bv_os_draft_flush(const bv_draft *draft) {
    return bv_posix_sync(draft->descriptor) ? 0 : errno;
}

bv_error bv_os_draft_commit(bv_draft *draft) {
    if ((!draft->name[0] && !name_draft(draft, 0)) ||
        renameat(draft->folder, draft->name, draft->folder, draft->target_name) != 0)
        return fail(draft, errno, "replace");
    draft->name[0] = '\0';
    if (!bv_posix_sync(draft->folder) &&
        errno != EINVAL) /* some file systems cannot sync a folder */
        return fail(draft, errno, "be sure that the disk has the newly saved");
    return 0;
}

void bv_os_draft_end(bv_draft *draft) {
    const int cause = errno;
    if (draft->name[0])
        unlinkat(draft->folder, draft->name, 0);
    bv_os_close(draft->descriptor);
    bv_os_close(draft->folder);
    errno = cause;
}

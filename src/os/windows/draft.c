/* No file is nameless here, but one that is marked for deletion goes with a killed process too. */
#include "os/draft.h"

#include <stdio.h>
#include <string.h>
#include <wchar.h>

#include "os/windows/system.h"

#include <aclapi.h>

enum { MOST_NAMES_TRIED = 1000 };

static bv_error fail(bv_draft *draft, bv_error error, const char *action) {
    draft->failed = action;
    return error;
}

/* Beside the target. A path that is cut short here is too long to be used. */
static void next_name(const bv_draft *draft, char path[2 * BV_PATH_SIZE]) {
    static _Atomic unsigned serial;
    snprintf(path, 2 * BV_PATH_SIZE, "%.*s.bevel-%lu-%u.tmp", bv_os_folder_length(draft->target),
             draft->target, GetCurrentProcessId(), serial++);
}

static bool mark_for_deletion(int descriptor, bool is_marked) {
    FILE_DISPOSITION_INFO disposition = {is_marked};
    return SetFileInformationByHandle(bv_windows_handle(descriptor), FileDispositionInfo,
                                      &disposition, sizeof disposition);
}

static bv_error create_draft(bv_draft *draft, PSECURITY_DESCRIPTOR security) {
    char path[2 * BV_PATH_SIZE];
    bv_error error = EEXIST;
    for (int i = 0; i < MOST_NAMES_TRIED && error == EEXIST; i++) {
        next_name(draft, path);
        error = bv_windows_open(path, GENERIC_WRITE | DELETE, CREATE_NEW, 0, security,
                                &draft->descriptor);
    }
    if (error)
        return fail(draft, error, "create a file in the folder of");
    strcpy(draft->name, path + bv_os_folder_length(path));
    /* A file server may refuse writes to a marked file. */
    if (!bv_windows_path_of(draft->descriptor, path) && path[0] != '/')
        mark_for_deletion(draft->descriptor, true);
    return 0;
}

static bool is_link(const char *path) {
    bv_windows_path wide;
    return !bv_windows_widen(path, &wide) &&
           GetFileAttributesW(wide.text) & FILE_ATTRIBUTE_REPARSE_POINT;
}

/* `security` is to be freed. It stays NULL on a file system without permissions. */
static bv_error follow_old_file(int old, bv_draft *draft, PSECURITY_DESCRIPTOR *security) {
    const bv_error error = is_link(draft->target) ? bv_windows_path_of(old, draft->target) : 0;
    if (error)
        return fail(draft, error, "write");
    SetLastError(GetSecurityInfo(bv_windows_handle(old), SE_FILE_OBJECT, DACL_SECURITY_INFORMATION,
                                 NULL, NULL, NULL, NULL, security));
    if (GetLastError() != ERROR_SUCCESS && bv_windows_error() != ENOSYS)
        return fail(draft, bv_windows_error(), "keep the permissions of");
    return 0;
}

bv_error bv_os_draft_begin(const char *path, bv_draft *draft) {
    *draft = (bv_draft){.descriptor = BV_NO_DESCRIPTOR, .folder = BV_NO_DESCRIPTOR};
    if (snprintf(draft->target, BV_PATH_SIZE, "%s", path) >= BV_PATH_SIZE)
        return fail(draft, ENAMETOOLONG, "write");
    int old;
    PSECURITY_DESCRIPTOR security = NULL;
    bv_error error = bv_windows_open(path, GENERIC_WRITE, OPEN_EXISTING, 0, NULL, &old);
    if (error && (error != ENOENT || !*path))
        return fail(draft, error, "write");
    error = error ? 0 : follow_old_file(old, draft, &security);
    bv_os_close(old);
    if (!error)
        error = create_draft(draft, security);
    LocalFree(security);
    return error;
}

bv_error bv_os_draft_write_behind(const bv_draft *draft, int64_t offset, int64_t bytes) {
    return 0;
}

bv_error bv_os_draft_flush(const bv_draft *draft) {
    return FlushFileBuffers(bv_windows_handle(draft->descriptor)) ? 0 : bv_windows_error();
}

/* ---- Renaming ---- */

/* The flags of FileRenameInfoEx, from Windows 10 on. MinGW's headers hide them. */
enum { RENAME_WITH_FLAGS = 22, REPLACE = 1, EVEN_IF_OPEN = 2 };

static bv_error rename_file(int descriptor, const char *path, DWORD flags) {
    struct {
        DWORD flags; /* or in FileRenameInfo a byte, which says whether to replace */
        HANDLE folder;
        DWORD name_bytes;
        bv_windows_path name;
    } request = {flags};
    _Static_assert(offsetof(__typeof__(request), name) == offsetof(FILE_RENAME_INFO, FileName),
                   "the layout of FILE_RENAME_INFO");
    const bv_error error = bv_windows_widen(path, &request.name);
    if (error)
        return error;
    request.name_bytes = (DWORD)(wcslen(request.name.text) * sizeof(wchar_t));
    const int kind = flags & EVEN_IF_OPEN ? RENAME_WITH_FLAGS : FileRenameInfo;
    return SetFileInformationByHandle(bv_windows_handle(descriptor), kind, &request, sizeof request)
               ? 0
               : bv_windows_error();
}

/* A file in use that cannot be replaced can still be renamed, and then removed once its users have
 * closed it. Between the two renamings the target is missing. */
static bv_error replace_in_two_steps(const bv_draft *draft) {
    char aside[2 * BV_PATH_SIZE];
    int old, doomed = BV_NO_DESCRIPTOR;
    bv_error error = bv_windows_open(draft->target, DELETE, OPEN_EXISTING, 0, NULL, &old);
    if (error)
        return error;
    error = EEXIST;
    for (int i = 0; i < MOST_NAMES_TRIED && error == EEXIST; i++) {
        next_name(draft, aside);
        error = rename_file(old, aside, 0);
    }
    if (!error && (error = rename_file(draft->descriptor, draft->target, REPLACE)))
        rename_file(old, draft->target, 0);
    if (!error) /* unlike a mark, this is accepted for a mapped file */
        bv_windows_open(aside, DELETE, OPEN_EXISTING, FILE_FLAG_DELETE_ON_CLOSE, NULL, &doomed);
    bv_os_close(old);
    bv_os_close(doomed);
    return error;
}

bv_error bv_os_draft_commit(bv_draft *draft) {
    if (!mark_for_deletion(draft->descriptor, false))
        return fail(draft, bv_windows_error(), "replace");
    bv_error error = rename_file(draft->descriptor, draft->target, REPLACE | EVEN_IF_OPEN);
    if (error) /* FAT, file servers and Wine */
        error = rename_file(draft->descriptor, draft->target, REPLACE);
    if (error == EACCES || error == EBUSY)
        error = replace_in_two_steps(draft);
    if (error)
        return fail(draft, error, "replace");
    draft->name[0] = '\0';
    return fail(draft, bv_os_draft_flush(draft), "be sure that the disk has the newly saved");
}

void bv_os_draft_end(bv_draft *draft) {
    if (draft->name[0])
        mark_for_deletion(draft->descriptor, true);
    bv_os_close(draft->descriptor);
}

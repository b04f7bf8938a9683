/* The manifest makes UTF-8 the code page, so arguments, the C runtime and the "A" calls all use it.
 */
#define WIN32_LEAN_AND_MEAN
#include <windows.h>

#include <errno.h>
#include <io.h>
#include <malloc.h>
#include <psapi.h>
#include <stdlib.h>
#include <string.h>

#include "system.h"

enum { PAGE = 4096, SHARE_ALL = FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE };

bool make_temporary_folder(char path[LONGEST_PATH]) {
    static unsigned serial;
    char parent[MAX_PATH + 1] = "";
    GetTempPathA(sizeof parent, parent);
    for (;;) {
        snprintf(path, LONGEST_PATH, "%sbevel-%lu-%u", parent, GetCurrentProcessId(), serial++);
        if (CreateDirectoryA(path, NULL))
            return true;
        if (GetLastError() != ERROR_ALREADY_EXISTS)
            return false;
    }
}

static HANDLE open_to_ask(const char *path) {
    return CreateFileA(path, 0, SHARE_ALL, NULL, OPEN_EXISTING, FILE_FLAG_BACKUP_SEMANTICS, NULL);
}

static bool identify(const char *path, BY_HANDLE_FILE_INFORMATION *facts) {
    const HANDLE file = open_to_ask(path);
    const bool is_known = file != INVALID_HANDLE_VALUE && GetFileInformationByHandle(file, facts);
    CloseHandle(file);
    return is_known;
}

/* stat gives every file the number 0. */
bool are_same_file(const char *a, const char *b) {
    BY_HANDLE_FILE_INFORMATION x, y;
    return _stricmp(a, b) == 0 ||
           (identify(a, &x) && identify(b, &y) &&
            x.dwVolumeSerialNumber == y.dwVolumeSerialNumber &&
            x.nFileIndexHigh == y.nFileIndexHigh && x.nFileIndexLow == y.nFileIndexLow);
}

bool replace_file(const char *path, bool (*write)(FILE *file, const void *data), const void *data) {
    char resolved[LONGEST_PATH], draft[LONGEST_PATH + 32], permissions[8192];
    const HANDLE old = open_to_ask(path);
    const bool exists = old != INVALID_HANDLE_VALUE;
    DWORD length = exists ? GetFinalPathNameByHandleA(old, resolved, sizeof resolved, 0) : 0;
    CloseHandle(old);
    const char *target = length > 0 && length < sizeof resolved ? resolved : path;
    snprintf(draft, sizeof draft, "%s.%lu.tmp", target, GetCurrentProcessId());
    FILE *file = exists && _access(path, W_OK) != 0 ? NULL : fopen(draft, "wbx");
    if (!file)
        return false;
    if (exists && GetFileSecurityA(target, DACL_SECURITY_INFORMATION, permissions,
                                   sizeof permissions, &length))
        SetFileSecurityA(draft, DACL_SECURITY_INFORMATION, permissions);
    const bool is_written = write(file, data) && fflush(file) == 0 && _commit(_fileno(file)) == 0;
    const int cause = is_written ? EBUSY : errno;
    fclose(file);
    if (is_written &&
        MoveFileExA(draft, target, MOVEFILE_REPLACE_EXISTING | MOVEFILE_WRITE_THROUGH))
        return true;
    remove(draft);
    errno = cause;
    return false;
}

void remove_file(const char *path) {
    static _Atomic unsigned serial;
    char aside[LONGEST_PATH + 16];
    snprintf(aside, sizeof aside, "%s.%u.old", path, serial++);
    if (MoveFileA(path, aside))
        CloseHandle(CreateFileA(aside, DELETE, SHARE_ALL, NULL, OPEN_EXISTING,
                                FILE_FLAG_DELETE_ON_CLOSE, NULL));
}

int open_descriptor(const char *path, int64_t bytes) {
    const HANDLE file =
        CreateFileA(path, GENERIC_READ | GENERIC_WRITE, SHARE_ALL, NULL, OPEN_ALWAYS, 0, NULL);
    FILE_END_OF_FILE_INFO end = {.EndOfFile.QuadPart = bytes};
    if (SetFileInformationByHandle(file, FileEndOfFileInfo, &end, sizeof end))
        return HandleToLong(file);
    CloseHandle(file);
    return -1;
}

void close_descriptor(int descriptor) { CloseHandle(LongToHandle(descriptor)); }

void *allocate_aligned(size_t bytes) { return _aligned_malloc(bytes, 64); }
void free_aligned(void *memory) { _aligned_free(memory); }

void set_variable(const char *name, const char *value) { _putenv_s(name, value ? value : ""); }

char *map_guarded(size_t bytes) {
    char *mapping = VirtualAlloc(NULL, bytes + 2 * PAGE, MEM_RESERVE, PAGE_NOACCESS);
    return mapping ? VirtualAlloc(mapping + PAGE, bytes, MEM_COMMIT, PAGE_READWRITE) : NULL;
}

void unmap_guarded(char *start, size_t bytes) { VirtualFree(start - PAGE, 0, MEM_RELEASE); }

memory_use resident_memory(void) {
    PROCESS_MEMORY_COUNTERS counters = {0};
    GetProcessMemoryInfo(GetCurrentProcess(), &counters, sizeof counters);
    return (memory_use){(int64_t)counters.WorkingSetSize, (int64_t)counters.PeakWorkingSetSize};
}

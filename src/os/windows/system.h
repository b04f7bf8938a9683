/* What the files of this folder share. */
#pragma once

#define WIN32_LEAN_AND_MEAN
#include <windows.h>

#include "os/files.h"

/* A handle has 32 significant bits. -1 and -2 would mean this process and this thread. */
static inline HANDLE bv_windows_handle(int descriptor) {
    return descriptor > 0 ? LongToHandle(descriptor) : NULL;
}

static inline int bv_windows_descriptor(HANDLE handle) {
    return handle ? HandleToLong(handle) : BV_NO_DESCRIPTOR;
}

/* ---- errors.c ---- */

/* GetLastError's cause, which is never 0. */
bv_error bv_windows_error(void);

/* ---- paths.c ---- */

/* Absolute, in UTF-16, and free of the limit of 260 characters. */
typedef struct bv_windows_path {
    wchar_t text[BV_PATH_SIZE];
} bv_windows_path;

bv_error bv_windows_widen(const char *path, bv_windows_path *wide);
/* Of an open file, as bv_os_real_path gives it. */
bv_error bv_windows_path_of(int descriptor, char path[BV_PATH_SIZE]);

/* ---- files.c ---- */

/* As CreateFileW. Others may still read, write, rename and remove the file, and a folder opens too.
 * `security` may be NULL. */
bv_error bv_windows_open(const char *path, DWORD access, DWORD creation, DWORD flags,
                         PSECURITY_DESCRIPTOR security, int *descriptor);

/* The size of a section of the paging file, or -1 for any other descriptor. */
int64_t bv_windows_section_bytes(int descriptor);

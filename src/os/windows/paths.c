/* Between UTF-8 and the system's paths. */
#include <string.h>
#include <wchar.h>

#include "os/windows/system.h"

/* These take the place of nothing before "C:\", and of the "\\" before a server's name. */
static const wchar_t long_prefix[] = L"\\\\?\\", long_server_prefix[] = L"\\\\?\\UNC\\";

static bool starts_with(const wchar_t *text, const wchar_t *start) {
    return wcsncmp(text, start, wcslen(start)) == 0;
}

bv_error bv_windows_widen(const char *path, bv_windows_path *wide) {
    wchar_t given[BV_PATH_SIZE], *text = wide->text;
    if (!*path)
        return ENOENT;
    if (!MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, path, -1, given, BV_PATH_SIZE))
        return bv_windows_error();
    const DWORD room = BV_PATH_SIZE - ARRAYSIZE(long_server_prefix);
    const DWORD length = GetFullPathNameW(given, room, text, NULL);
    if (length == 0 || length >= room)
        return length ? ENAMETOOLONG : bv_windows_error();
    if (starts_with(text, long_prefix) || starts_with(text, L"\\\\.\\")) /* a device */
        return 0;
    const bool on_server = starts_with(text, L"\\\\");
    const wchar_t *prefix = on_server ? long_server_prefix : long_prefix;
    const wchar_t *rest = text + (on_server ? 2 : 0);
    wmemmove(text + wcslen(prefix), rest, wcslen(rest) + 1);
    wmemcpy(text, prefix, wcslen(prefix));
    return 0;
}

bv_error bv_windows_path_of(int descriptor, char path[BV_PATH_SIZE]) {
    wchar_t wide[BV_PATH_SIZE], *start = wide;
    const DWORD length =
        GetFinalPathNameByHandleW(bv_windows_handle(descriptor), wide, BV_PATH_SIZE, 0);
    if (length == 0 || length >= BV_PATH_SIZE)
        return length ? ENAMETOOLONG : bv_windows_error();
    if (starts_with(wide, long_server_prefix)) {
        start += wcslen(long_server_prefix) - 2;
        start[0] = L'\\';
    } else if (starts_with(wide, long_prefix)) {
        start += wcslen(long_prefix);
    }
    if (!WideCharToMultiByte(CP_UTF8, WC_ERR_INVALID_CHARS, start, -1, path, BV_PATH_SIZE, NULL,
                             NULL))
        return bv_windows_error();
    for (char *separator = path; (separator = strchr(separator, '\\'));)
        *separator = '/';
    return 0;
}

bv_error bv_os_real_path(const char *path, char real[BV_PATH_SIZE]) {
    int descriptor;
    bv_error error = bv_windows_open(path, 0, OPEN_EXISTING, 0, NULL, &descriptor);
    if (!error)
        error = bv_windows_path_of(descriptor, real);
    bv_os_close(descriptor);
    return error;
}

int bv_os_folder_length(const char *path) {
    int length = path[0] && path[1] == ':' ? 2 : 0;
    for (int i = 0; path[i]; i++)
        if (path[i] == '/' || path[i] == '\\')
            length = i + 1;
    return length;
}

#include "os/files.h"

#include "os/windows/system.h"

enum { LONGEST_TRANSFER = 1 << 24 }; /* file servers fail on much more */

bv_error bv_windows_open(const char *path, DWORD access, DWORD creation, DWORD flags,
                         PSECURITY_DESCRIPTOR security, int *descriptor) {
    bv_windows_path wide;
    *descriptor = BV_NO_DESCRIPTOR;
    const bv_error error = bv_windows_widen(path, &wide);
    if (error)
        return error;
    SECURITY_ATTRIBUTES attributes = {sizeof attributes, security, FALSE};
    const HANDLE file =
        CreateFileW(wide.text, access, FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE,
                    &attributes, creation, flags | FILE_FLAG_BACKUP_SEMANTICS, NULL);
    if (file == INVALID_HANDLE_VALUE)
        return bv_windows_error();
    *descriptor = bv_windows_descriptor(file);
    return 0;
}

bv_error bv_os_open_to_read(const char *path, int *descriptor) {
    return bv_windows_open(path, GENERIC_READ, OPEN_EXISTING, 0, NULL, descriptor);
}

bv_error bv_os_open_to_write(const char *path, int *descriptor, bool *created) {
    const DWORD access = GENERIC_READ | GENERIC_WRITE;
    *created = !bv_windows_open(path, access, CREATE_NEW, 0, NULL, descriptor);
    return *created ? 0 : bv_windows_open(path, access, OPEN_ALWAYS, 0, NULL, descriptor);
}

bv_error bv_os_duplicate(int descriptor, int *duplicate) {
    HANDLE self = GetCurrentProcess(), copy;
    const bool is_made = DuplicateHandle(self, bv_windows_handle(descriptor), self, &copy, 0, FALSE,
                                         DUPLICATE_SAME_ACCESS);
    *duplicate = is_made ? bv_windows_descriptor(copy) : BV_NO_DESCRIPTOR;
    return is_made ? 0 : bv_windows_error();
}

void bv_os_close(int descriptor) {
    if (descriptor > 0)
        CloseHandle(bv_windows_handle(descriptor));
}

void bv_os_remove(const char *path) {
    bv_windows_path wide;
    if (!bv_windows_widen(path, &wide))
        DeleteFileW(wide.text);
}

static uint64_t joined(DWORD high, DWORD low) { return (uint64_t)high << 32 | low; }

bv_error bv_os_examine(int descriptor, bv_file_facts *facts) {
    const HANDLE file = bv_windows_handle(descriptor);
    const int64_t section_bytes = bv_windows_section_bytes(descriptor);
    if (section_bytes >= 0) {
        *facts = (bv_file_facts){.is_regular = true, .bytes = section_bytes};
        return 0;
    }
    const DWORD type = GetFileType(file);
    *facts = (bv_file_facts){0};
    if (type == FILE_TYPE_DISK) {
        BY_HANDLE_FILE_INFORMATION known;
        if (!GetFileInformationByHandle(file, &known))
            return bv_windows_error();
        const bool is_folder = known.dwFileAttributes & FILE_ATTRIBUTE_DIRECTORY;
        *facts = (bv_file_facts){.is_regular = !is_folder,
                                 .is_folder = is_folder,
                                 .bytes = (int64_t)joined(known.nFileSizeHigh, known.nFileSizeLow),
                                 .volume = known.dwVolumeSerialNumber,
                                 .number = joined(known.nFileIndexHigh, known.nFileIndexLow)};
    }
    return type == FILE_TYPE_UNKNOWN ? EBADF : 0;
}

bv_error bv_os_examine_path(const char *path, bv_file_facts *facts) {
    int descriptor;
    *facts = (bv_file_facts){0};
    bv_error error =
        bv_windows_open(path, FILE_READ_ATTRIBUTES, OPEN_EXISTING, 0, NULL, &descriptor);
    if (!error)
        error = bv_os_examine(descriptor, facts);
    bv_os_close(descriptor);
    return error;
}

static bv_error transfer(int descriptor, int64_t offset, int64_t bytes, char *memory, bool writes) {
    const HANDLE file = bv_windows_handle(descriptor);
    DWORD moved;
    for (int64_t done = 0; done < bytes; done += moved) {
        const uint64_t at = (uint64_t)(offset + done);
        OVERLAPPED place = {.Offset = (DWORD)at, .OffsetHigh = (DWORD)(at >> 32)};
        const DWORD count = (DWORD)min(bytes - done, LONGEST_TRANSFER);
        if (!(writes ? WriteFile(file, memory + done, count, &moved, &place)
                     : ReadFile(file, memory + done, count, &moved, &place)))
            return GetLastError() == ERROR_HANDLE_EOF ? BV_END_OF_FILE : bv_windows_error();
        if (moved == 0)
            return writes ? EIO : BV_END_OF_FILE;
    }
    return 0;
}

bv_error bv_os_read(int descriptor, int64_t offset, int64_t bytes, void *to) {
    return transfer(descriptor, offset, bytes, to, false);
}

bv_error bv_os_write(int descriptor, int64_t offset, int64_t bytes, const void *from) {
    return transfer(descriptor, offset, bytes, (char *)from, true);
}

int64_t bv_os_free_space(int descriptor) {
    char path[BV_PATH_SIZE];
    bv_windows_path folder;
    ULARGE_INTEGER bytes;
    if (bv_windows_path_of(descriptor, path))
        return INT64_MAX;
    path[bv_os_folder_length(path)] = '\0';
    const bool is_known =
        !bv_windows_widen(path, &folder) && GetDiskFreeSpaceExW(folder.text, &bytes, NULL, NULL);
    return is_known ? (int64_t)min(bytes.QuadPart, INT64_MAX) : INT64_MAX;
}

/* A file is not sparse unless it is made so. */
bv_error bv_os_reserve_space(int descriptor, int64_t bytes) {
    FILE_END_OF_FILE_INFO end = {.EndOfFile.QuadPart = bytes};
    return SetFileInformationByHandle(bv_windows_handle(descriptor), FileEndOfFileInfo, &end,
                                      sizeof end)
               ? 0
               : bv_windows_error();
}

/* ---- Shared memory ---- */

bv_error bv_os_create_memory_file(int64_t bytes, int *descriptor) {
    const HANDLE section = CreateFileMappingW(INVALID_HANDLE_VALUE, NULL, PAGE_READWRITE,
                                              (DWORD)(bytes >> 32), (DWORD)bytes, NULL);
    *descriptor = bv_windows_descriptor(section);
    return section ? 0 : bv_windows_error();
}

/* Only a view tells a section's size. */
int64_t bv_windows_section_bytes(int descriptor) {
    void *view = MapViewOfFile(bv_windows_handle(descriptor), FILE_MAP_READ, 0, 0, 0);
    if (!view)
        return -1;
    MEMORY_BASIC_INFORMATION range;
    const bool is_known = VirtualQuery(view, &range, sizeof range) != 0;
    UnmapViewOfFile(view);
    return is_known ? (int64_t)range.RegionSize : -1;
}

bool bv_os_is_memory_file(int descriptor) { return bv_windows_section_bytes(descriptor) >= 0; }

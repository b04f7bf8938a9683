#include "os/pages.h"

#include <malloc.h>
#include <stdlib.h>

#include "os/threads.h"
#include "os/windows/system.h"

#include <psapi.h>

int64_t bv_os_page_size(void) { return BV_SMALLEST_PAGE; }

static int64_t large_page_size;

/* An administrator grants the right to "Lock pages in memory", and a process must switch it on. */
static void ask_for_large_pages(void) {
    HANDLE token;
    TOKEN_PRIVILEGES wanted = {1, {{.Attributes = SE_PRIVILEGE_ENABLED}}};
    if (!OpenProcessToken(GetCurrentProcess(), TOKEN_ADJUST_PRIVILEGES, &token))
        return;
    if (LookupPrivilegeValueW(NULL, L"SeLockMemoryPrivilege", &wanted.Privileges[0].Luid) &&
        AdjustTokenPrivileges(token, FALSE, &wanted, 0, NULL, NULL) &&
        GetLastError() == ERROR_SUCCESS)
        large_page_size = (int64_t)GetLargePageMinimum();
    CloseHandle(token);
}

int64_t bv_os_huge_page_size(void) {
    static bv_once once;
    bv_os_run_once(&once, ask_for_large_pages);
    return large_page_size;
}

void *bv_os_allocate(size_t bytes) { return _aligned_malloc(bytes, 64); }
void bv_os_release(void *memory) { _aligned_free(memory); }

/* ---- Mappings ---- */

/* A view keeps its file open. A replaced file is removed as its last handle closes, and would stay
 * for good if it were still mapped then. */
static struct view {
    struct view *next;
    void *begin;
    int descriptor;
} * views;
static bv_mutex mutex; /* of that list, and of the working set's size */

static bv_error allocate_pages(int64_t bytes, DWORD kind, DWORD protection, bv_pages *pages) {
    char *begin = VirtualAlloc(NULL, bytes, kind, protection);
    if (!begin)
        return ENOMEM;
    *pages = (bv_pages){begin, bytes};
    return 0;
}

static bv_error open_view(bv_mapping_kind kind, int descriptor, int64_t bytes, void **begin) {
    static const struct {
        DWORD protection, access;
    } kinds[] = {
        [BV_MAP_SHARED] = {PAGE_READWRITE, FILE_MAP_WRITE},
        [BV_MAP_READ_ONLY] = {PAGE_READONLY, FILE_MAP_READ},
        [BV_MAP_COPY_ON_WRITE] = {PAGE_WRITECOPY, FILE_MAP_COPY},
    };
    const HANDLE file = bv_windows_handle(descriptor);
    const HANDLE section = bv_os_is_memory_file(descriptor)
                               ? file
                               : CreateFileMappingW(file, NULL, kinds[kind].protection, 0, 0, NULL);
    *begin = section ? MapViewOfFile(section, kinds[kind].access, 0, 0, bytes) : NULL;
    const bv_error error = *begin ? 0 : bv_windows_error();
    if (section && section != file)
        CloseHandle(section);
    return error;
}

bv_error bv_os_map(bv_mapping_kind kind, int descriptor, int64_t bytes, bv_pages *pages) {
    if (kind == BV_MAP_ADDRESSES)
        return allocate_pages(bytes, MEM_RESERVE, PAGE_NOACCESS, pages);
    bv_file_facts file = {0};
    bv_error error = kind == BV_MAP_ZEROS ? 0 : bv_os_examine(descriptor, &file);
    if (error || file.bytes == 0) /* an empty file can have no view */
        return error ? error
                     : allocate_pages(bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE, pages);

    struct view *view = malloc(sizeof *view);
    if (!view)
        return ENOMEM;
    if ((error = bv_os_duplicate(descriptor, &view->descriptor)) ||
        (error = open_view(kind, descriptor, min(bytes, file.bytes), &view->begin))) {
        bv_os_close(view->descriptor);
        free(view);
        return error;
    }
    *pages = (bv_pages){view->begin, bytes};
    bv_os_lock(&mutex);
    view->next = views;
    views = view;
    bv_os_unlock(&mutex);
    return 0;
}

bv_error bv_os_map_large(bv_mapping_kind kind, int descriptor, int64_t bytes, bool takes_now,
                         bv_pages *pages, bv_pages *reserved) {
    const int64_t large = bv_os_huge_page_size(), whole = (bytes + large - 1) / large * large;
    bv_error error = ENOMEM; /* as when RAM is too fragmented */
    if (kind == BV_MAP_ZEROS && takes_now)
        error = allocate_pages(whole, MEM_RESERVE | MEM_COMMIT | MEM_LARGE_PAGES, PAGE_READWRITE,
                               reserved);
    if (error)
        error = bv_os_map(kind, descriptor, bytes, reserved);
    if (!error)
        *pages = (bv_pages){reserved->begin, bytes};
    return error;
}

void bv_os_unmap(bv_pages pages) {
    bv_os_lock(&mutex);
    struct view **link = &views;
    while (*link && (*link)->begin != pages.begin)
        link = &(*link)->next;
    struct view *view = *link;
    if (view)
        *link = view->next;
    bv_os_unlock(&mutex);
    if (!view) {
        VirtualFree(pages.begin, 0, MEM_RELEASE);
        return;
    }
    UnmapViewOfFile(view->begin);
    bv_os_close(view->descriptor);
    free(view);
}

bv_error bv_os_flush_pages(bv_pages pages, int descriptor) {
    bv_file_facts file;
    const bv_error error = bv_os_examine(descriptor, &file);
    if (error || file.bytes == 0 || bv_os_is_memory_file(descriptor))
        return error;
    return FlushViewOfFile(pages.begin, 0) && FlushFileBuffers(bv_windows_handle(descriptor))
               ? 0
               : bv_windows_error();
}

bv_error bv_os_advise(bv_pages pages, bv_advice advice) {
    if (advice == BV_ADVISE_DROP) /* on pages that are not locked, it trims the working set */
        VirtualUnlock(pages.begin, pages.bytes);
    const bool is_met =
        advice == BV_ADVISE_DROP || advice == BV_ADVISE_BASE || advice == BV_ADVISE_NO_FORK;
    return is_met ? 0 : ENOSYS;
}

bool bv_os_can_populate(void) { return false; }

/* ---- What is in RAM ---- */

typedef struct census {
    int64_t resident, large, locked;
} census;

/* Of the working set: a cached page of a file counts only once this process has touched it. */
static bv_error count_pages(bv_pages pages, census *bytes) {
    enum { ENTRIES = 512, PAGE = BV_SMALLEST_PAGE };
    PSAPI_WORKING_SET_EX_INFORMATION entries[ENTRIES];
    *bytes = (census){0};
    for (int64_t done = 0; done < pages.bytes; done += ENTRIES * PAGE) {
        const int count = (int)min(ENTRIES, (pages.bytes - done) / PAGE);
        for (int i = 0; i < count; i++)
            entries[i].VirtualAddress = pages.begin + done + i * PAGE;
        if (!QueryWorkingSetEx(GetCurrentProcess(), entries, count * sizeof *entries))
            return bv_windows_error();
        for (int i = 0; i < count; i++) {
            const PSAPI_WORKING_SET_EX_BLOCK page = entries[i].VirtualAttributes;
            bytes->resident += page.Valid ? PAGE : 0;
            bytes->large += page.Valid && page.LargePage ? PAGE : 0;
            bytes->locked += page.Valid && (page.Locked || page.LargePage) ? PAGE : 0;
        }
    }
    return 0;
}

bv_error bv_os_resident_bytes(bv_pages pages, int64_t *bytes) {
    census found;
    const bv_error error = count_pages(pages, &found);
    *bytes = found.resident;
    return error;
}

bv_error bv_os_huge_and_locked_bytes(bv_pages pages, double *huge, double *locked) {
    census found;
    const bv_error error = count_pages(pages, &found);
    *huge = (double)found.large;
    *locked = (double)found.locked;
    return error;
}

/* A process may lock no more than its least working set, which it may raise. */
bv_error bv_os_lock_pages(bv_pages pages) {
    census first;
    if (!count_pages((bv_pages){pages.begin, BV_SMALLEST_PAGE}, &first) && first.large > 0)
        return 0; /* large pages are never paged out */
    if (VirtualLock(pages.begin, pages.bytes))
        return 0;
    if (GetLastError() != ERROR_WORKING_SET_QUOTA)
        return bv_windows_error();
    const HANDLE self = GetCurrentProcess();
    const SIZE_T more = pages.bytes + pages.bytes / 256 + (1 << 20); /* page tables count too */
    SIZE_T least, most;
    bv_os_lock(&mutex);
    const bool is_raised = GetProcessWorkingSetSize(self, &least, &most) &&
                           SetProcessWorkingSetSize(self, least + more, most + more);
    bv_os_unlock(&mutex);
    return is_raised && VirtualLock(pages.begin, pages.bytes) ? 0 : bv_windows_error();
}

int64_t bv_os_lock_limit(void) { return INT64_MAX; }

int64_t bv_os_machine_memory(void) {
    MEMORYSTATUSEX status = {sizeof status};
    return GlobalMemoryStatusEx(&status) ? (int64_t)status.ullAvailPhys : INT64_MAX;
}

bv_error bv_os_allowed_nodes(bv_numa_nodes *nodes) {
    ULONG highest;
    *nodes = (bv_numa_nodes){{1}};
    return GetNumaHighestNodeNumber(&highest) && highest > 0 ? ENOSYS : 0;
}

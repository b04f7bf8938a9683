#include "os/pages.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "os/files.h"
#include "os/posix/variants.h"

int64_t bv_os_page_size(void) { return sysconf(_SC_PAGESIZE); }

void *bv_os_allocate(size_t bytes) {
    const size_t huge = (size_t)bv_os_huge_page_size();
    const bool large = huge > 0 && bytes >= huge;
    void *memory;
    if (posix_memalign(&memory, large ? huge : 64, bytes) != 0)
        return NULL;
    if (large) /* only advice: base pages work too */
        bv_os_advise((bv_pages){memory, (int64_t)(bytes / huge * huge)}, BV_ADVISE_HUGE);
    return memory;
}

void bv_os_release(void *memory) { free(memory); }

/* `at` is NULL, or lies within a reservation. */
static bv_error map_at(bv_mapping_kind kind, int descriptor, char *at, int64_t bytes,
                       bv_pages *pages) {
    static const struct {
        int protection, flags;
    } kinds[] = {
        [BV_MAP_ADDRESSES] = {PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE},
        [BV_MAP_ZEROS] = {PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS},
        [BV_MAP_SHARED] = {PROT_READ | PROT_WRITE, MAP_SHARED},
        [BV_MAP_READ_ONLY] = {PROT_READ, MAP_PRIVATE | MAP_NORESERVE},
        [BV_MAP_COPY_ON_WRITE] = {PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE},
    };
    char *begin = mmap(at, bytes, kinds[kind].protection, kinds[kind].flags | (at ? MAP_FIXED : 0),
                       descriptor, 0);
    if (begin == MAP_FAILED)
        return errno;
    *pages = (bv_pages){begin, bytes};
    return 0;
}

bv_error bv_os_map(bv_mapping_kind kind, int descriptor, int64_t bytes, bv_pages *pages) {
    return map_at(kind, descriptor, NULL, bytes, pages);
}

/* It starts on a huge page, inside a reservation. What stays of that keeps the system from merging
 * it with a neighbour, so that its huge pages are counted apart. */
bv_error bv_os_map_large(bv_mapping_kind kind, int descriptor, int64_t bytes, bool takes_now,
                         bv_pages *pages, bv_pages *reserved) {
    const int64_t huge = bv_os_huge_page_size();
    bv_pages room = {0};
    bv_error error =
        bv_os_map(BV_MAP_ADDRESSES, BV_NO_DESCRIPTOR, bytes + huge + bv_os_page_size(), &room);
    if (error)
        return error;
    error =
        map_at(kind, descriptor, room.begin + huge - (uintptr_t)room.begin % huge, bytes, pages);
    if (error)
        bv_os_unmap(room);
    else
        *reserved = room;
    return error;
}

void bv_os_unmap(bv_pages pages) { munmap(pages.begin, pages.bytes); }

bv_error bv_os_flush_pages(bv_pages pages, int descriptor) {
    return msync(pages.begin, pages.bytes, MS_SYNC) == 0 &&
                   (bv_os_is_memory_file(descriptor) || bv_posix_sync(descriptor))
               ? 0
               : errno;
}

int64_t bv_os_lock_limit(void) {
    struct rlimit limit;
    const bool is_limited = getrlimit(RLIMIT_MEMLOCK, &limit) == 0 && limit.rlim_cur < INT64_MAX;
    return is_limited ? (int64_t)limit.rlim_cur : INT64_MAX;
}

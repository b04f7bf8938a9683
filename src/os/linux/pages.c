#include "os/pages.h"

#include <linux/mempolicy.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

int64_t bv_os_page_size(void) { return sysconf(_SC_PAGESIZE); }

void *bv_os_allocate(size_t bytes) {
    const size_t huge = (size_t)bv_os_huge_page_size();
    const bool large = huge > 0 && bytes >= huge;
    void *memory;
    if (posix_memalign(&memory, large ? huge : 64, bytes) != 0)
        return NULL;
    if (large)
        madvise(memory, bytes / huge * huge, MADV_HUGEPAGE); /* only advice: base pages work too */
    return memory;
}

void bv_os_release(void *memory) { free(memory); }

bv_error bv_os_map(bv_mapping_kind kind, int descriptor, char *at, int64_t bytes, bv_pages *pages) {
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

void bv_os_unmap(bv_pages pages) { munmap(pages.begin, pages.bytes); }

bv_error bv_os_flush_pages(bv_pages pages) {
    return msync(pages.begin, pages.bytes, MS_SYNC) == 0 ? 0 : errno;
}

bv_error bv_os_advise(bv_pages pages, bv_advice advice) {
    enum { POPULATE_READ = 22, POPULATE_WRITE = 23, COLLAPSE = 25 }; /* older headers lack them */
    static const int codes[] = {
        [BV_ADVISE_HUGE] = MADV_HUGEPAGE,
        [BV_ADVISE_BASE] = MADV_NOHUGEPAGE,
        [BV_ADVISE_COLLAPSE] = COLLAPSE,
        [BV_ADVISE_NO_FORK] = MADV_DONTFORK,
        [BV_ADVISE_NO_DUMP] = MADV_DONTDUMP,
        [BV_ADVISE_POPULATE_READ] = POPULATE_READ,
        [BV_ADVISE_POPULATE_WRITE] = POPULATE_WRITE,
        [BV_ADVISE_DROP] = MADV_DONTNEED,
    };
    while (madvise(pages.begin, pages.bytes, codes[advice]) != 0)
        if (errno != EINTR)
            return errno;
    return 0;
}

static bool can_populate;

/* Linux before 5.14 refuses the advice, but qemu accepts it and does nothing, so look. */
static void try_populating(void) {
    bv_pages page = {0};
    int64_t resident;
    if (bv_os_map(BV_MAP_ZEROS, -1, NULL, bv_os_page_size(), &page))
        return;
    can_populate = !bv_os_advise(page, BV_ADVISE_POPULATE_WRITE) &&
                   !bv_os_resident_bytes(page, &resident) && resident == page.bytes;
    bv_os_unmap(page);
}

bool bv_os_can_populate(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, try_populating);
    return can_populate;
}

bv_error bv_os_lock_pages(bv_pages pages) {
    enum { ON_FAULT = 1 };
    if (syscall(SYS_mlock2, pages.begin, pages.bytes, (long)ON_FAULT) == 0)
        return 0;
    return errno == ENOSYS && mlock(pages.begin, pages.bytes) == 0 ? 0 : errno;
}

int64_t bv_os_lock_limit(void) {
    struct rlimit limit;
    const bool is_limited = getrlimit(RLIMIT_MEMLOCK, &limit) == 0 && limit.rlim_cur < INT64_MAX;
    return is_limited ? (int64_t)limit.rlim_cur : INT64_MAX;
}

/* ---- NUMA, by system call so that the library needs no libnuma ---- */

static const long mask_bits = BV_MOST_NUMA_NODES + 1; /* the kernel reads one fewer than told */

/* Docker's default seccomp profile answers EPERM. */
static bv_error numa_outcome(long result) {
    return result == 0 || errno == ENOSYS || errno == EPERM ? 0 : errno;
}

bv_error bv_os_allowed_nodes(bv_numa_nodes *nodes) {
    const long flags = MPOL_F_MEMS_ALLOWED;
    *nodes = (bv_numa_nodes){{1}};
    return numa_outcome(syscall(SYS_get_mempolicy, NULL, nodes->words, mask_bits, NULL, flags));
}

bv_error bv_os_place_pages(bv_pages pages, bool binds, const bv_numa_nodes *nodes) {
    const long mode = binds ? MPOL_BIND : MPOL_INTERLEAVE;
    return numa_outcome(
        syscall(SYS_mbind, pages.begin, pages.bytes, mode, nodes->words, mask_bits, 0L));
}

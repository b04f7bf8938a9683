#include "os/pages.h"

#include <pthread.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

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
    if (bv_os_map(BV_MAP_ZEROS, -1, bv_os_page_size(), &page))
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

/* ---- NUMA, by system call so that the library needs no libnuma ---- */

enum { MPOL_BIND = 2, MPOL_INTERLEAVE = 3, MPOL_F_MEMS_ALLOWED = 4 }; /* musl has no such header */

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

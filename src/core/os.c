#include "core/os.h"

#include <sched.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "bevel/core.h"
#include "core/base.h"

#if defined(__linux__) && defined(__aarch64__)
#include <sys/auxv.h>
#endif

int bv_os_usable_cpus(void) {
    int64_t cpus = sysconf(_SC_NPROCESSORS_ONLN);
#ifdef __linux__
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) == 0)
        cpus = CPU_COUNT(&allowed);
    cpus = bv_min(cpus, bv_os_cgroup_cpus("/proc/self/cgroup", "/sys/fs/cgroup"));
#endif
    return (int)bv_clamp(cpus, 1, BEVEL_MAX_THREADS);
}

int bv_os_current_cpu(void) {
#ifdef __linux__
    return sched_getcpu();
#else
    return -1;
#endif
}

void bv_os_leave_cpu(int cpu) {
#ifdef __linux__
    cpu_set_t allowed, others;
    if (cpu < 0 || sched_getaffinity(0, sizeof allowed, &allowed) != 0)
        return;
    others = allowed;
    CPU_CLR(cpu, &others);
    if (CPU_COUNT(&others) > 0 && sched_setaffinity(0, sizeof others, &others) == 0)
        sched_setaffinity(0, sizeof allowed, &allowed);
#endif
}

size_t bevel_page_size(void) { return (size_t)sysconf(_SC_PAGESIZE); }

void *bv_os_allocate(size_t bytes) {
    const size_t huge = bevel_huge_page_size();
    const bool large = huge > 0 && bytes >= huge;
    void *memory;
    if (posix_memalign(&memory, large ? huge : BV_CACHE_LINE, bytes) != 0)
        return NULL;
#ifdef MADV_HUGEPAGE
    if (large)
        madvise(memory, bytes / huge * huge, MADV_HUGEPAGE); /* only advice: base pages work too */
#endif
    return memory;
}

bv_arm_features bv_os_arm_features(void) {
#if defined(__linux__) && defined(__aarch64__)
    enum { ASIMDDP_BIT = 20, I8MM_BIT = 13 }; /* older kernel headers lack the names */
    return (bv_arm_features){.dot_product = getauxval(AT_HWCAP) >> ASIMDDP_BIT & 1,
                             .i8mm = getauxval(AT_HWCAP2) >> I8MM_BIT & 1};
#else
    return (bv_arm_features){0};
#endif
}

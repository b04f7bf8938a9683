#include "core/os.h"

#include <limits.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "bevel/core.h"
#include "core/base.h"

#if defined(__linux__) && defined(__aarch64__)
#include <sys/auxv.h>
#endif

/* Reads the first two numbers of a file. Those that are missing, or words such as "max", give 0. */
static void read_numbers(const char *folder, const char *name, int64_t numbers[2]) {
    char path[PATH_MAX], line[64] = "";
    const bool fits = snprintf(path, sizeof path, "%s/%s", folder, name) < (int)sizeof path;
    FILE *file = fits ? fopen(path, "re") : NULL;
    if (file) {
        if (!fgets(line, sizeof line, file))
            line[0] = '\0';
        fclose(file);
    }
    char *rest;
    numbers[0] = strtoll(line, &rest, 10);
    numbers[1] = strtoll(rest, NULL, 10);
}

static int64_t quota_of(const char *folder) {
    int64_t limit[2], period[2];
    read_numbers(folder, "cpu.max", limit); /* version 2: the quota, then the period */
    if (limit[0] <= 0) {
        read_numbers(folder, "cpu.cfs_quota_us", limit);
        read_numbers(folder, "cpu.cfs_period_us", period);
        limit[1] = period[0];
    }
    return limit[0] > 0 && limit[1] > 0 ? bv_ceil_div(limit[0], limit[1]) : INT_MAX;
}

int bv_os_cgroup_cpus(const char *membership, const char *mount) {
    FILE *file = fopen(membership, "re");
    if (!file)
        return INT_MAX;
    int64_t cpus = INT_MAX;
    char line[PATH_MAX], folder[2 * PATH_MAX];
    while (fgets(line, sizeof line, file)) { /* "id:controllers:path" */
        line[strcspn(line, "\n")] = '\0';
        char *controllers = strchr(line, ':');
        char *path = controllers ? strchr(++controllers, ':') : NULL;
        if (!path)
            continue;
        *path++ = '\0';
        if (*controllers && !strstr(controllers, "cpu"))
            continue;
        /* Up to the root, which is also where a container sees its own group. */
        for (char *end = path + strlen(path); end; end = strrchr(path, '/')) {
            *end = '\0';
            snprintf(folder, sizeof folder, "%s/%s%s", mount, controllers, path);
            cpus = bv_min(cpus, quota_of(folder));
        }
    }
    fclose(file);
    return (int)cpus;
}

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

static size_t huge_page_size;

static void read_huge_page_size(void) {
    int64_t numbers[2];
    read_numbers("/sys/kernel/mm/transparent_hugepage", "hpage_pmd_size", numbers);
    huge_page_size = (size_t)numbers[0];
}

size_t bevel_huge_page_size(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_huge_page_size);
    return huge_page_size;
}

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

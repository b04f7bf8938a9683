#include "os/process.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/auxv.h>
#include <sys/param.h>
#include <unistd.h>

#include "os/linux/limits.h"
#include "os/threads.h"

const char *bv_os_trusted_variable(const char *name) { return secure_getenv(name); }

int bv_os_cache_folder(const char *program, char path[BV_PATH_SIZE]) {
    const char *shared = secure_getenv("XDG_CACHE_HOME"), *home = secure_getenv("HOME");
    if (shared && *shared == '/')
        return snprintf(path, BV_PATH_SIZE, "%s/%s", shared, program);
    return home && *home == '/' ? snprintf(path, BV_PATH_SIZE, "%s/.cache/%s", home, program) : 0;
}

FILE *bv_os_open_text(char **text, size_t *length) { return open_memstream(text, length); }

int bv_os_usable_cpus(void) {
    cpu_set_t allowed;
    const int cpus = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                         ? CPU_COUNT(&allowed)
                         : (int)sysconf(_SC_NPROCESSORS_ONLN);
    const int quota = bv_linux_cgroup_cpus("/proc/self/cgroup", "/sys/fs/cgroup");
    return MAX(MIN(cpus, quota), 1);
}

int bv_os_current_cpu(void) { return sched_getcpu(); }

void bv_os_leave_cpu(int cpu) {
    cpu_set_t allowed, others;
    if (cpu < 0 || sched_getaffinity(0, sizeof allowed, &allowed) != 0)
        return;
    others = allowed;
    CPU_CLR(cpu, &others);
    if (CPU_COUNT(&others) > 0 && sched_setaffinity(0, sizeof others, &others) == 0)
        sched_setaffinity(0, sizeof allowed, &allowed);
}

bv_arm_features bv_os_arm_features(void) {
#ifdef __aarch64__
    enum { ASIMDDP_BIT = 20, I8MM_BIT = 13 }; /* older kernel headers lack the names */
    return (bv_arm_features){.dot_product = getauxval(AT_HWCAP) >> ASIMDDP_BIT & 1,
                             .i8mm = getauxval(AT_HWCAP2) >> I8MM_BIT & 1};
#else
    return (bv_arm_features){0};
#endif
}

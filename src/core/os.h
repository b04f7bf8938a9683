/* What the library asks of the operating system beyond POSIX. */
#ifndef BEVEL_CORE_OS_H
#define BEVEL_CORE_OS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The processors that this process can keep busy: its affinity mask, cut to its cgroup's quota. */
int bv_os_usable_cpus(void);

/* The tightest CPU quota, rounded up, of the cgroups that the file `membership` names and of their
 * ancestors under the folder `mount`. INT_MAX where there is none. */
int bv_os_cgroup_cpus(const char *membership, const char *mount);

/* Bytes that can be had without swapping, or INT64_MAX where no limit is known: in those cgroups,
 * on the machine whose /proc is `proc`, and on one of the NUMA nodes in the folder `nodes`. */
int64_t bv_os_cgroup_memory(const char *membership, const char *mount);
int64_t bv_os_machine_memory(const char *proc);
int64_t bv_os_node_memory(const char *nodes, int node);

/* The processor that runs this thread, or -1 if that is unknown. */
int bv_os_current_cpu(void);

/* Moves this thread to any other processor that it may use. It is not pinned there. */
void bv_os_leave_cpu(int cpu);

/* Aligned to a cache line, and on huge pages if it is large. Release it with free(). */
void *bv_os_allocate(size_t bytes);

typedef struct bv_arm_features {
    bool dot_product, i8mm;
} bv_arm_features;

bv_arm_features bv_os_arm_features(void);

#endif

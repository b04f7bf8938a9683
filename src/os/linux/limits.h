/* The readers of /proc and /sys. They take their paths, so that tests can give them others. */
#pragma once

#include <stdint.h>

/* The tightest CPU quota, rounded up, of the cgroups that the file `membership` names and of their
 * ancestors under the folder `mount`. INT_MAX where there is none. */
int bv_linux_cgroup_cpus(const char *membership, const char *mount);

/* Available bytes, or INT64_MAX: in those cgroups, on the machine whose /proc is `proc`, and on one
 * of the NUMA nodes in the folder `nodes`. */
int64_t bv_linux_cgroup_memory(const char *membership, const char *mount);
int64_t bv_linux_machine_memory(const char *proc);
int64_t bv_linux_node_memory(const char *nodes, int node);

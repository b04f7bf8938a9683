/* For systems that place threads and pages by themselves, and have no cgroups. */
#include "os/pages.h"
#include "os/threads.h"

int bv_os_current_cpu(void) { return -1; }
void bv_os_leave_cpu(int cpu) {}

int64_t bv_os_container_memory(void) { return INT64_MAX; }
int64_t bv_os_node_memory(int node) { return INT64_MAX; }

/* bv_os_allowed_nodes has found one node, or has failed. */
bv_error bv_os_place_pages(bv_pages pages, bool binds, const bv_numa_nodes *nodes) { return 0; }

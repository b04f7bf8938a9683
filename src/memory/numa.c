/* NUMA policies, by system call so that the library needs no libnuma. */
#include <limits.h>
#include <unistd.h>

#include "core/os.h"
#include "memory/files.h"
#include "memory/pages.h"

#ifdef __linux__
#include <linux/mempolicy.h>
#include <sys/syscall.h>
#endif

enum { MOST_NODES = 1024, WORD_BITS = sizeof(long) * CHAR_BIT };

typedef struct node_set {
    unsigned long words[MOST_NODES / WORD_BITS];
} node_set;

static bool has_node(const node_set *set, int node) {
    return node >= 0 && node < MOST_NODES && set->words[node / WORD_BITS] >> node % WORD_BITS & 1;
}

#ifdef __linux__
static const long mask_bits = MOST_NODES + 1; /* the kernel reads one fewer than it is told */

static bv_error read_allowed(node_set *set) {
    const long flags = MPOL_F_MEMS_ALLOWED;
    return syscall(SYS_get_mempolicy, NULL, set->words, mask_bits, NULL, flags) == 0 ? 0 : errno;
}

static bv_error set_policy(bv_pages pages, bool binds, const node_set *set) {
    const long mode = binds ? MPOL_BIND : MPOL_INTERLEAVE;
    return syscall(SYS_mbind, pages.begin, pages.bytes, mode, set->words, mask_bits, 0L) == 0
               ? 0
               : errno;
}
#else
static bv_error read_allowed(node_set *set) { return ENOSYS; }
static bv_error set_policy(bv_pages pages, bool binds, const node_set *set) { return ENOSYS; }
#endif

static bevel_status check_node_memory(bevel_context *context, const node_set *set, int64_t bytes) {
    int64_t left = 0;
    for (int node = 0; node < MOST_NODES && left < bytes; node++)
        if (has_node(set, node))
            left += bv_min(bv_os_node_memory("/sys/devices/system/node", node), bytes);
    if (left >= bytes)
        return BEVEL_OK;
    return BV_FAIL(context, BEVEL_ERROR_MEMORY,
                   "%" PRId64 " bytes are needed, but the nodes to bind to have %" PRId64 " left",
                   bytes, left);
}

bevel_status bv_place_on_nodes(bevel_context *context, bv_pages pages,
                               const bevel_region_options *options) {
    if (options->numa == BEVEL_NUMA_DEFAULT)
        return BEVEL_OK;
    node_set allowed = {{1}}; /* a system without NUMA is one node, and meets any policy */
    const bv_error unknown = read_allowed(&allowed);
    if (unknown && unknown != ENOSYS)
        return BV_FAIL_OS(context, unknown, "list the NUMA nodes", NULL);

    node_set chosen = options->nodes ? (node_set){{0}} : allowed;
    for (int i = 0; options->nodes && i < options->node_count; i++) {
        const int node = options->nodes[i];
        if (!has_node(&allowed, node))
            return BV_FAIL(context, BEVEL_ERROR_VALUE,
                           "nodes[%d] is %d, which is not a NUMA node that this process may use", i,
                           node);
        chosen.words[node / WORD_BITS] |= 1UL << node % WORD_BITS;
    }
    const bool binds = options->numa == BEVEL_NUMA_BIND;
    if (binds && memcmp(&chosen, &allowed, sizeof chosen) != 0)
        BV_TRY(check_node_memory(context, &chosen, pages.bytes));
    const bv_error error = unknown ? 0 : set_policy(pages, binds, &chosen);
    return error ? BV_FAIL_OS(context, error, "set the NUMA policy", NULL) : BEVEL_OK;
}

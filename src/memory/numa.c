#include "memory/numa.h"

#include "memory/failures.h"

static bool has_node(const bv_numa_nodes *set, int node) {
    return node >= 0 && node < BV_MOST_NUMA_NODES && set->words[node / 64] >> node % 64 & 1;
}

static bevel_status check_node_memory(bevel_context *context, const bv_numa_nodes *set,
                                      int64_t bytes) {
    int64_t left = 0;
    for (int node = 0; node < BV_MOST_NUMA_NODES && left < bytes; node++)
        if (has_node(set, node))
            left += bv_min(bv_os_node_memory(node), bytes);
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
    bv_numa_nodes allowed;
    BV_TRY(bv_check_os(context, bv_os_allowed_nodes(&allowed), "list the NUMA nodes", NULL));
    bv_numa_nodes chosen = options->nodes ? (bv_numa_nodes){{0}} : allowed;
    for (int i = 0; options->nodes && i < options->node_count; i++) {
        const int node = options->nodes[i];
        if (!has_node(&allowed, node))
            return BV_FAIL(context, BEVEL_ERROR_VALUE,
                           "nodes[%d] is %d, which is not a NUMA node that this process may use", i,
                           node);
        chosen.words[node / 64] |= UINT64_C(1) << node % 64;
    }
    const bool binds = options->numa == BEVEL_NUMA_BIND;
    if (binds && memcmp(&chosen, &allowed, sizeof chosen) != 0)
        BV_TRY(check_node_memory(context, &chosen, pages.bytes));
    return bv_check_os(context, bv_os_place_pages(pages, binds, &chosen), "set the NUMA policy",
                       NULL);
}

#include "network/passes/passes.h"
#include "network/plan.h"

static bool has_only_constant_inputs(const bv_node *node) {
    for (int i = 0; i < node->input_count; i++)
        if (node->inputs[i] && !node->inputs[i]->constant)
            return false;
    return true;
}

bevel_status bv_fold_constants(bevel_context *context, bevel_network *network, bv_graph *graph) {
    for (bv_node *node = graph->first, *next; node; node = next) {
        next = node->next;
        if (!has_only_constant_inputs(node))
            continue;
        bool folded;
        const bevel_status status = bv_fold_node(context, network, node, &folded);
        /* A branch that is never taken may be invalid. */
        if (status != BEVEL_OK && (graph->depth == 0 || status == BEVEL_ERROR_MEMORY))
            return status;
        if (!folded)
            continue;
        bv_remove_node(network, graph, node);
        for (int i = 0; i < node->output_count; i++)
            bv_release_if_unused(network, node->outputs[i]);
    }
    return BEVEL_OK;
}

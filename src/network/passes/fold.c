#include "network/passes/passes.h"
#include "network/passes/quantized.h"
#include "network/plan.h"

static bool has_only_constant_inputs(const bv_node *node) {
    for (int i = 0; i < node->input_count; i++)
        if (node->inputs[i] && !node->inputs[i]->constant)
            return false;
    return true;
}

bevel_status bv_fold_if_constant(bevel_context *context, bevel_network *network, bv_graph *graph,
                                 bv_node *node) {
    if (!has_only_constant_inputs(node))
        return BEVEL_OK;
    bool folded;
    const bevel_status status = bv_fold_node(context, network, node, &folded);
    /* A branch that is never taken may be invalid. */
    if (status != BEVEL_OK && (graph->depth == 0 || status == BEVEL_ERROR_MEMORY))
        return status;
    if (!folded)
        return BEVEL_OK;
    bv_remove_node(network, graph, node);
    for (int i = 0; i < node->output_count; i++)
        bv_release_if_unused(network, node->outputs[i]);
    return BEVEL_OK;
}

static bevel_status fold(bevel_context *context, bevel_network *network, bv_graph *graph,
                         bool keeps_codes) {
    for (bv_node *node = graph->first, *next; node; node = next) {
        next = node->next;
        if (!keeps_codes || !bv_holds_constant_codes(node))
            BV_TRY(bv_fold_if_constant(context, network, graph, node));
    }
    return BEVEL_OK;
}

bevel_status bv_fold_all_but_codes(bevel_context *context, bevel_network *network,
                                   bv_graph *graph) {
    return fold(context, network, graph, true);
}

bevel_status bv_fold_constants(bevel_context *context, bevel_network *network, bv_graph *graph) {
    return fold(context, network, graph, false);
}

#include "network/passes/passes.h"

typedef bevel_status (*pass)(bevel_context *context, bevel_network *network, bv_graph *graph);

static const pass passes[] = {
    bv_fold_all_but_codes,
    bv_clean_up,
    bv_fuse_norms,
    bv_fuse_activations,
    bv_move_codes,
    bv_lower_quantized_layers,
    bv_lower_quantized_operators,
    bv_fold_constants,
    bv_fuse_attention,
    bv_fuse_deformable_attention,
    bv_flatten_volumes,
    bv_fuse_convolutions,
    bv_fuse_linear_layers,
    bv_merge_linear_layers,
    bv_pack_recurrent_layers,
    bv_mark_padding,
    bv_fuse_chains,
};

// NOLINTNEXTLINE(misc-no-recursion): subgraphs nest at most BV_MOST_NESTING deep
static bevel_status apply(bevel_context *context, bevel_network *network, bv_graph *graph,
                          pass run) {
    BV_TRY(run(context, network, graph));
    for (const bv_node *node = graph->first; node; node = node->next)
        for (int i = 0; i < node->attribute_count; i++)
            if (bv_subgraph_at(node, i))
                BV_TRY(apply(context, network, bv_subgraph_at(node, i), run));
    bv_prune(network, graph);
    return BEVEL_OK;
}

bevel_status bv_optimize(bevel_context *context, bevel_network *network) {
    bv_prune(network, &network->graph);
    for (int i = 0; i < BV_COUNT(passes); i++)
        BV_TRY(apply(context, network, &network->graph, passes[i]));
    context->message[0] = '\0'; /* a pass leaves a node that it finds invalid to the planner */
    return BEVEL_OK;
}

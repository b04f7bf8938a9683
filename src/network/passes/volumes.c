/* Turns convolutions of volumes into those of images, so that the later passes pack and fuse them.
 */
#include "network/volumes.h"

#include "network/passes/layer.h"
#include "network/passes/passes.h"

static bevel_status swap_axes(const bv_rewriter *r, int ndim, bv_edge **weights) {
    const int64_t perm[] = {1, 0, 2, 3, 4};
    return bv_evaluate(r,
                       &(bv_node_spec){"Transpose", BV_INPUTS(*weights),
                                       BV_ATTRIBUTES({"perm", BEVEL_ATTRIBUTE_INTS, ndim, perm})},
                       weights);
}

/* *weights becomes NULL if that would take too much. */
static bevel_status unfold_weights(const bv_rewriter *r, const bv_volume_window *w,
                                   bv_edge **weights) {
    if (w->is_transposed)
        BV_TRY(swap_axes(r, 5, weights));
    if (*weights)
        BV_TRY(bv_evaluate(r,
                           &(bv_node_spec){"UnfoldDepth", BV_INPUTS(*weights),
                                           BV_WEIGHT_DEPTH_ATTRIBUTES, w->of_weights},
                           weights));
    return *weights && w->is_transposed ? swap_axes(r, 4, weights) : BEVEL_OK;
}

/* Whether it does to frames what it does to their volumes. */
static bool commutes(const bv_node *node, const bv_node *before) {
    if (!node || node->inputs[0] != before->outputs[0] || node->output_count > 1)
        return false;
    for (int i = 1; i < node->input_count; i++)
        if (node->inputs[i] && !node->inputs[i]->constant)
            return false;
    return bv_is_kind(node, "BatchNormalization") || bv_is_activation(node, &(bv_activation){0});
}

static bevel_status flatten(const bv_rewriter *r, bv_node *node) {
    bv_edge *weights = node->inputs[1], *bias = bv_input_or_null(node, 2);
    bv_volume_window w;
    if (bv_split_volume_window(r->context, node, weights->constant->shape, &w) != BEVEL_OK)
        return BEVEL_OK;
    BV_TRY(unfold_weights(r, &w, &weights));
    if (!weights)
        return BEVEL_OK;
    bv_node *unfolded, *moved, *last = node;
    BV_TRY(bv_insert_node(r->context, r->network, r->graph, node,
                          &(bv_node_spec){"UnfoldDepth", node->name, 1, node->inputs,
                                          BV_DEPTH_ATTRIBUTES, w.of_input, 2},
                          &unfolded));
    BV_TRY(bv_rewrite_node(r->context, r->network, node,
                           &(bv_node_spec){node->kind->name,
                                           BV_INPUTS(unfolded->outputs[0], weights, bias),
                                           w.plane_count, w.of_plane}));
    while (commutes(bv_only_user(last), last))
        last = bv_only_user(last);
    /* The last node's result keeps its users, so a copy takes its place in the layer. */
    BV_TRY(bv_insert_node(r->context, r->network, r->graph, last,
                          &(bv_node_spec){last->kind->name, last->name, last->input_count,
                                          last->inputs, last->attribute_count, last->attributes},
                          &moved));
    return bv_rewrite_node(
        r->context, r->network, last,
        &(bv_node_spec){"FoldDepth", BV_INPUTS(moved->outputs[0], unfolded->outputs[1])});
}

bevel_status bv_flatten_volumes(bevel_context *context, bevel_network *network, bv_graph *graph) {
    const bv_rewriter r = {context, network, graph};
    for (bv_node *node = graph->first; node; node = node->next)
        if ((bv_is_kind(node, "Conv") || bv_is_kind(node, "ConvTranspose")) &&
            bv_is_float_constant(node->inputs[1]) && node->inputs[1]->constant->ndim == 5)
            BV_TRY(flatten(&r, node));
    return BEVEL_OK;
}

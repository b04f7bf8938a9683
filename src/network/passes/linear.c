/* Turns products with constant weights into Linear nodes, which take in what follows them: scales
 * and shifts of the columns, an activation, and a residual. Then merges those that share an input.
 */
#include "dense/panels.h"
#include "network/passes/layer.h"
#include "network/passes/passes.h"

enum { MOST_MERGED = 8 };

typedef struct layer {
    bv_layer_tail tail;
    bv_edge *x, *panels, *residual;
    const bevel_attribute *perm;
} layer;

/* ---- Products ---- */

static bevel_status pack(const bv_rewriter *r, bv_edge *weights, bool is_transposed,
                         bv_edge **panels) {
    if (is_transposed)
        BV_TRY(bv_evaluate(r, &(bv_node_spec){"Transpose", BV_INPUTS(weights)}, &weights));
    *panels = NULL;
    return weights ? bv_evaluate(r, &(bv_node_spec){"PackMatrix", BV_INPUTS(weights)}, panels)
                   : BEVEL_OK;
}

static void scale_panels(const layer *l) {
    const bv_view *v = l->panels->constant;
    float *row = (float *)v->data;
    for (int64_t first = 0; first < l->tail.channels; first += BV_PANEL)
        for (int64_t k = 0; k < v->shape[1]; k++, row += BV_PANEL)
            for (int64_t n = 0; n < bv_min(BV_PANEL, l->tail.channels - first); n++)
                row[n] *= l->tail.scales[first + n];
}

static void extend(layer *l, bool may_scale) {
    bv_extend_tail(&l->tail, may_scale);
    bv_node *node = bv_only_user(l->tail.last);
    /* ConvNeXt's blocks turn back to [N, C, H, W] before they add. */
    const bevel_attribute *perm =
        bv_is_kind(node, "Transpose") ? bv_find_attribute(node, "perm") : NULL;
    bv_node *sum = perm ? bv_only_user(node) : node;
    if (!bv_is_kind(sum, "Add"))
        return;
    l->perm = perm;
    l->tail.last = perm ? node : l->tail.last;
    l->residual = bv_other_input(&l->tail, sum);
    l->tail.last = sum;
}

static bevel_status new_bias(const bv_rewriter *r, int ndim, int64_t columns, bv_edge **bias) {
    int64_t shape[BEVEL_MAX_DIMS];
    for (int d = 0; d < ndim; d++)
        shape[d] = d == ndim - 1 ? columns : 1;
    return bv_new_constant(r->context, r->network, NULL, BV_F32, ndim, shape, bias);
}

static bevel_status write_layer(const bv_rewriter *r, const layer *l, const char *name) {
    bv_edge *bias;
    BV_TRY(new_bias(r, (int)bv_max(l->tail.bias_ndim, 1), l->tail.channels, &bias));
    memcpy(bias->constant->data, l->tail.bias, l->tail.channels * sizeof(float));
    if (l->tail.has_scales)
        scale_panels(l);
    bevel_attribute attributes[5] = {BV_INT("columns", l->tail.channels),
                                     BV_ACTIVATION(l->tail.activation)};
    int count = l->tail.activation.kind == BV_ACTIVATION_NONE ? 1 : 3;
    if (l->perm)
        attributes[count++] = *l->perm;
    const bevel_attribute skips_zeros = BV_INT("skips_zeros", 1);
    if (bv_is_rectified(r->context, l->x) && bv_is_finite_constant(l->panels))
        attributes[count++] = skips_zeros;
    return bv_rewrite_node(r->context, r->network, l->tail.last,
                           &(bv_node_spec){"Linear", name,
                                           BV_INPUTS(l->x, l->panels, bias, l->residual), count,
                                           attributes});
}

/* Weights that several products share are packed by the first. */
typedef struct packed_weights {
    const bv_edge *weights;
    bool is_transposed;
    bv_edge *panels;
} packed_weights;

static bevel_status fuse_product(const bv_rewriter *r, bv_node *node, packed_weights *remembered) {
    bv_edge *weights = node->inputs[1];
    if (!bv_is_float_constant(weights) || weights->constant->ndim != 2 ||
        weights->constant->count == 0 || bv_int_attribute(node, "transA", 0))
        return BEVEL_OK;
    const bool is_transposed = bv_int_attribute(node, "transB", 0);
    const float alpha = bv_float_attribute(node, "alpha", 1);
    const float beta = bv_float_attribute(node, "beta", 1);
    bv_edge *addend = beta != 0 ? bv_input_or_null(node, 2) : NULL;
    layer l = {.tail = {.last = node,
                        .channels = weights->constant->shape[!is_transposed],
                        .ndim = bv_int_attribute(node, "is_matrix", 0) ? 2 : 0},
               .x = node->inputs[0]};
    if (addend && !bv_is_per_channel(&l.tail, addend))
        l.residual = addend;
    if (!bv_is_foldable(alpha) || (l.residual && beta != 1))
        return BEVEL_OK;

    packed_weights *known = &remembered[weights->id % BV_REMEMBERED_WEIGHTS];
    const bool is_shared = (weights->uses > 1 || known->weights == weights) && alpha == 1;
    if (is_shared && known->weights == weights && known->is_transposed == is_transposed)
        l.panels = known->panels;
    else
        BV_TRY(pack(r, weights, is_transposed, &l.panels));
    if (!l.panels)
        return BEVEL_OK;
    if (is_shared)
        *known = (packed_weights){weights, is_transposed, l.panels};

    BV_TRY(bv_begin_tail(r->context, &l.tail, alpha, l.residual ? NULL : addend, beta));
    if (!l.residual)
        extend(&l, !is_shared);
    BV_TRY(write_layer(r, &l, *node->name ? node->name : NULL));
    /* This frees the weights at once, which keeps the peak of memory low. */
    for (int i = 0; l.tail.last != node && i < node->input_count; i++)
        bv_redirect(r->network, &node->inputs[i], NULL);
    return BEVEL_OK;
}

bevel_status bv_fuse_linear_layers(bevel_context *context, bevel_network *network,
                                   bv_graph *graph) {
    const bv_rewriter r = {context, network, graph};
    packed_weights remembered[BV_REMEMBERED_WEIGHTS] = {0};
    for (bv_node *node = graph->first; node; node = node->next) {
        if (!bv_is_kind(node, "MatMul") && !bv_is_kind(node, "Gemm"))
            continue;
        const int64_t mark = bv_scratch_mark(context);
        BV_TRY(fuse_product(&r, node, remembered));
        bv_scratch_rewind(context, mark);
    }
    return BEVEL_OK;
}

/* ---- Merging, as of Q, K and V, or of experts ---- */

/* It has no epilogue but a bias and an activation, and whole panels of its own. */
static bool can_merge(const bv_node *node) {
    if (!bv_is_kind(node, "Linear") || bv_find_attribute(node, "perm") ||
        bv_find_attribute(node, "skips_zeros") || node->input_count != 4 || node->inputs[3] ||
        !bv_is_float_constant(node->inputs[1]) || !bv_is_float_constant(node->inputs[2]))
        return false;
    const bv_view *panels = node->inputs[1]->constant, *bias = node->inputs[2]->constant;
    return node->inputs[1]->uses == 1 && panels->ndim == 3 && panels->shape[2] == BV_PANEL &&
           bias->ndim == 1 && bias->count == bv_product(panels->shape[0], BV_PANEL) &&
           bias->count == bv_int_attribute(node, "columns", 0);
}

static bv_activation activation_of(const bv_rewriter *r, const bv_node *node) {
    bv_activation activation = {BV_ACTIVATION_NONE};
    bv_read_activation(r->context, node, &activation);
    return activation;
}

static bool has_same_activation(const bv_rewriter *r, const bv_node *a, const bv_node *b) {
    const bv_activation x = activation_of(r, a), y = activation_of(r, b);
    return x.kind == y.kind && x.alpha == y.alpha && x.beta == y.beta;
}

static bevel_status concatenate(const bv_rewriter *r, bv_node **nodes, int count, int input,
                                bv_edge **joined) {
    bv_edge *parts[MOST_MERGED];
    for (int i = 0; i < count; i++)
        parts[i] = nodes[i]->inputs[input];
    return bv_evaluate(
        r, &(bv_node_spec){"Concat", NULL, count, parts, BV_ATTRIBUTES(BV_INT("axis", 0))}, joined);
}

/* Puts one Linear and a Split in their place, ahead of the first. */
static bevel_status merge(const bv_rewriter *r, bv_node **nodes, int count, bv_node **split) {
    bv_edge *panels, *bias, *sizes;
    bv_node *merged;
    BV_TRY(concatenate(r, nodes, count, 1, &panels));
    BV_TRY(concatenate(r, nodes, count, 2, &bias));
    if (!panels || !bias)
        return BEVEL_OK;
    BV_TRY(bv_new_constant(r->context, r->network, NULL, BV_I64, 1, (int64_t[]){count}, &sizes));
    for (int i = 0; i < count; i++)
        ((int64_t *)sizes->constant->data)[i] = nodes[i]->inputs[2]->constant->count;
    const bv_activation activation = activation_of(r, nodes[0]);
    const bevel_attribute attributes[] = {BV_INT("columns", bias->constant->count),
                                          BV_ACTIVATION(activation)};
    BV_TRY(
        bv_insert_node(r->context, r->network, r->graph, nodes[0],
                       &(bv_node_spec){"Linear", BV_INPUTS(nodes[0]->inputs[0], panels, bias),
                                       activation.kind == BV_ACTIVATION_NONE ? 1 : 3, attributes},
                       &merged));
    BV_TRY(bv_insert_node(r->context, r->network, r->graph, nodes[0],
                          &(bv_node_spec){"Split", BV_INPUTS(merged->outputs[0], sizes),
                                          BV_ATTRIBUTES(BV_INT("axis", -1)), .output_count = count},
                          split));
    for (int i = 0; i < count; i++) {
        (*split)->outputs[i] = nodes[i]->outputs[0];
        (*split)->outputs[i]->producer = *split;
        bv_remove_node(r->network, r->graph, nodes[i]);
    }
    return BEVEL_OK;
}

bevel_status bv_merge_linear_layers(bevel_context *context, bevel_network *network,
                                    bv_graph *graph) {
    const bv_rewriter r = {context, network, graph};
    for (bv_node *node = graph->first; node; node = node->next) {
        if (!can_merge(node))
            continue;
        bv_node *nodes[MOST_MERGED] = {node}, *other = node->next;
        int count = 1;
        for (int seen = 0; other && seen < BV_PATTERN_REACH && count < MOST_MERGED;
             other = other->next, seen++)
            if (can_merge(other) && other->inputs[0] == node->inputs[0] &&
                has_same_activation(&r, node, other) &&
                other->inputs[1]->constant->shape[1] == node->inputs[1]->constant->shape[1])
                nodes[count++] = other;
        if (count > 1)
            BV_TRY(merge(&r, nodes, count, &node));
    }
    return BEVEL_OK;
}

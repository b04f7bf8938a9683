/* Turns products with constant weights into Linear nodes, which take in what follows them: scales
 * and shifts of the columns, an activation, and a residual. Then merges those that share an input.
 */
#include <math.h>

#include "dense/panels.h"
#include "network/activation.h"
#include "network/passes/passes.h"
#include "network/plan.h"

enum {
    REACH = 128, /* how many nodes ahead a pattern may go on, which keeps the pass linear */
    MOST_MERGED = 8,
};

typedef struct rewriter {
    bevel_context *context;
    bevel_network *network;
    bv_graph *graph;
} rewriter;

/* What the nodes from a product up to `last` compute. */
typedef struct layer {
    bv_node *last;
    bv_edge *x, *panels, *residual;
    int64_t columns;
    bool is_matrix;       /* the result has two dimensions, whatever the inputs' shapes */
    float *scales, *bias; /* for each column */
    bool has_scales;      /* which go into the panels */
    int bias_ndim;        /* broadcasting gives the result at least so many */
    bv_activation activation;
    const bevel_attribute *perm;
} layer;

/* ---- Constants ---- */

static bool is_floats(const bv_edge *edge) {
    return edge && edge->constant && edge->constant->type == BV_F32;
}

/* One value, or one for each column. */
static bool is_per_column(const bv_edge *edge, int64_t columns) {
    if (!is_floats(edge))
        return false;
    const bv_view *v = edge->constant;
    return v->count == 1 || (v->count == columns && v->shape[v->ndim - 1] == columns);
}

static float at_column(const bv_edge *edge, int64_t column) {
    const bv_view *v = edge->constant;
    return *(const float *)(v->data + (v->count == 1 ? 0 : column * v->strides[v->ndim - 1]));
}

/* Evaluates a node of constants. *edge is NULL if that would take too much. */
static bevel_status evaluate(const rewriter *r, const bv_node_spec *spec, bv_edge **edge) {
    bv_node *node;
    bool folded;
    BV_TRY(bv_insert_node(r->context, r->network, r->graph, NULL, spec, &node));
    BV_TRY(bv_fold_node(r->context, r->network, node, &folded));
    *edge = folded ? node->outputs[0] : NULL;
    bv_remove_node(r->network, r->graph, node);
    return BEVEL_OK;
}

static bevel_status pack(const rewriter *r, bv_edge *weights, bool is_transposed,
                         bv_edge **panels) {
    if (is_transposed)
        BV_TRY(evaluate(r, &(bv_node_spec){"Transpose", BV_INPUTS(weights)}, &weights));
    *panels = NULL;
    return weights ? evaluate(r, &(bv_node_spec){"PackMatrix", BV_INPUTS(weights)}, panels)
                   : BEVEL_OK;
}

static void scale_panels(const layer *l) {
    const bv_view *v = l->panels->constant;
    float *row = (float *)v->data;
    for (int64_t first = 0; first < l->columns; first += BV_PANEL)
        for (int64_t k = 0; k < v->shape[1]; k++, row += BV_PANEL)
            for (int64_t n = 0; n < bv_min(BV_PANEL, l->columns - first); n++)
                row[n] *= l->scales[first + n];
}

/* ---- What follows a product ---- */

/* The node of this graph that alone uses the result, or NULL. */
static bv_node *only_user(const bv_node *producer) {
    const bv_edge *edge = producer->outputs[0];
    bv_node *node = edge->uses == 1 ? producer->next : NULL;
    for (int seen = 0; node && seen < REACH; node = node->next, seen++)
        for (int i = 0; i < node->input_count && i < 2; i++)
            if (node->inputs[i] == edge)
                return node;
    return NULL;
}

static bv_edge *other_input(const layer *l, const bv_node *node) {
    return node->inputs[node->inputs[0] == l->last->outputs[0]];
}

static void shift(layer *l, const bv_edge *addend, float factor) {
    for (int64_t n = 0; n < l->columns; n++)
        l->bias[n] += factor * at_column(addend, n);
    l->bias_ndim = (int)bv_max(l->bias_ndim, addend->constant->ndim);
}

/* Far from 1, a factor could overflow or flush weights whose products would not. */
static bool is_foldable(float factor) {
    return factor == 0 || (fabsf(factor) > 0x1p-40F && fabsf(factor) < 0x1p40F);
}

static float factor_at(const bv_node *node, const bv_edge *operand, int64_t n) {
    if (bv_is_kind(node, "BatchNormalization"))
        return at_column(node->inputs[1], n) /
               sqrtf(at_column(node->inputs[4], n) + bv_float_attribute(node, "epsilon", 1e-5F));
    return bv_is_kind(node, "Div") ? 1 / at_column(operand, n) : at_column(operand, n);
}

static bool take_factors(layer *l, const bv_node *node, const bv_edge *operand) {
    for (int64_t n = 0; n < l->columns; n++)
        if (!is_foldable(factor_at(node, operand, n) * l->scales[n]))
            return false;
    for (int64_t n = 0; n < l->columns; n++) {
        const float factor = factor_at(node, operand, n);
        l->scales[n] *= factor;
        l->bias[n] *= factor;
    }
    return l->has_scales = true;
}

static bool take_batch_norm(layer *l, const bv_node *node) {
    if (!l->is_matrix || l->bias_ndim > 2 || node->output_count > 1 ||
        bv_int_attribute(node, "training_mode", 0))
        return false;
    for (int i = 1; i < 5; i++)
        if (!is_per_column(node->inputs[i], l->columns))
            return false;
    if (!take_factors(l, node, NULL))
        return false;
    for (int64_t n = 0; n < l->columns; n++)
        l->bias[n] += at_column(node->inputs[2], n) -
                      at_column(node->inputs[3], n) * factor_at(node, NULL, n);
    return true;
}

/* Weights that others use too are not scaled, so that they are packed once. */
static bool take_affine(layer *l, const bv_node *node, bool may_scale) {
    if (bv_is_kind(node, "BatchNormalization"))
        return may_scale && take_batch_norm(l, node);
    if (node->input_count != 2 || !is_per_column(other_input(l, node), l->columns))
        return false;
    const bv_edge *operand = other_input(l, node);
    const bool is_second = operand == node->inputs[1];
    if (bv_is_kind(node, "Add") || (bv_is_kind(node, "Sub") && is_second)) {
        shift(l, operand, bv_is_kind(node, "Add") ? 1 : -1);
        return true;
    }
    const bool scales = bv_is_kind(node, "Mul") || (bv_is_kind(node, "Div") && is_second);
    if (!scales || !may_scale || !take_factors(l, node, operand))
        return false;
    l->bias_ndim = (int)bv_max(l->bias_ndim, operand->constant->ndim);
    return true;
}

/* Swallowed nodes are left for bv_prune. */
static void extend(layer *l, bool may_scale) {
    bv_node *node = only_user(l->last);
    for (int taken = 0; node && taken < MOST_MERGED && take_affine(l, node, may_scale); taken++)
        node = only_user(l->last = node);
    if (node && node->inputs[0] == l->last->outputs[0] && bv_is_activation(node, &l->activation))
        node = only_user(l->last = node);
    /* ConvNeXt's blocks turn back to [N, C, H, W] before they add. */
    const bevel_attribute *perm =
        bv_is_kind(node, "Transpose") ? bv_find_attribute(node, "perm") : NULL;
    bv_node *sum = perm ? only_user(node) : node;
    if (!bv_is_kind(sum, "Add"))
        return;
    l->perm = perm;
    l->last = perm ? node : l->last;
    l->residual = other_input(l, sum);
    l->last = sum;
}

/* ---- Products ---- */

static bevel_status new_bias(const rewriter *r, int ndim, int64_t columns, bv_edge **bias) {
    int64_t shape[BEVEL_MAX_DIMS];
    for (int d = 0; d < ndim; d++)
        shape[d] = d == ndim - 1 ? columns : 1;
    return bv_new_constant(r->context, r->network, NULL, BV_F32, ndim, shape, bias);
}

static bevel_status write_layer(const rewriter *r, const layer *l, const char *name) {
    bv_edge *bias;
    BV_TRY(new_bias(r, (int)bv_max(l->bias_ndim, 1), l->columns, &bias));
    memcpy(bias->constant->data, l->bias, l->columns * sizeof(float));
    if (l->has_scales)
        scale_panels(l);
    bevel_attribute attributes[4] = {BV_INT("columns", l->columns), BV_ACTIVATION(l->activation)};
    int count = l->activation.kind == BV_ACTIVATION_NONE ? 1 : 3;
    if (l->perm)
        attributes[count++] = *l->perm;
    return bv_rewrite_node(r->context, r->network, l->last,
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

enum { REMEMBERED_WEIGHTS = 256 };

static bevel_status fuse_product(const rewriter *r, bv_node *node, packed_weights *remembered) {
    bv_edge *weights = node->inputs[1];
    if (!is_floats(weights) || weights->constant->ndim != 2 || weights->constant->count == 0 ||
        bv_int_attribute(node, "transA", 0))
        return BEVEL_OK;
    const bool is_transposed = bv_int_attribute(node, "transB", 0);
    const float alpha = bv_float_attribute(node, "alpha", 1);
    const float beta = bv_float_attribute(node, "beta", 1);
    bv_edge *addend = node->input_count > 2 && beta != 0 ? node->inputs[2] : NULL;
    layer l = {.last = node,
               .x = node->inputs[0],
               .columns = weights->constant->shape[!is_transposed],
               .is_matrix = bv_int_attribute(node, "is_matrix", 0),
               .has_scales = alpha != 1};
    if (addend && !is_per_column(addend, l.columns))
        l.residual = addend;
    if (!is_foldable(alpha) || (l.residual && beta != 1))
        return BEVEL_OK;

    packed_weights *known = &remembered[weights->id % REMEMBERED_WEIGHTS];
    const bool is_shared = (weights->uses > 1 || known->weights == weights) && !l.has_scales;
    if (is_shared && known->weights == weights && known->is_transposed == is_transposed)
        l.panels = known->panels;
    else
        BV_TRY(pack(r, weights, is_transposed, &l.panels));
    if (!l.panels)
        return BEVEL_OK;
    if (is_shared)
        *known = (packed_weights){weights, is_transposed, l.panels};

    BV_TRY(bv_scratch_take(r->context, l.columns, sizeof(float), &l.scales));
    BV_TRY(bv_scratch_take_zeroed(r->context, l.columns, sizeof(float), &l.bias));
    for (int64_t n = 0; n < l.columns; n++)
        l.scales[n] = alpha;
    if (addend && !l.residual)
        shift(&l, addend, beta);
    if (!l.residual)
        extend(&l, !is_shared);
    BV_TRY(write_layer(r, &l, *node->name ? node->name : NULL));
    /* This frees the weights at once, which keeps the peak of memory low. */
    for (int i = 0; l.last != node && i < node->input_count; i++)
        bv_redirect(r->network, &node->inputs[i], NULL);
    return BEVEL_OK;
}

bevel_status bv_fuse_linear_layers(bevel_context *context, bevel_network *network,
                                   bv_graph *graph) {
    const rewriter r = {context, network, graph};
    packed_weights remembered[REMEMBERED_WEIGHTS] = {0};
    for (bv_node *node = graph->first; node; node = node->next) {
        if (!bv_is_kind(node, "MatMul") && !bv_is_kind(node, "Gemm"))
            continue;
        const int64_t mark = bv_scratch_mark(context);
        BV_TRY(fuse_product(&r, node, remembered));
        bv_scratch_rewind(context, mark);
    }
    return BEVEL_OK;
}

/* ---- Merging, as of Q, K and V ---- */

/* It has no epilogue but a bias, and whole panels of its own. */
static bool can_merge(const bv_node *node) {
    if (!bv_is_kind(node, "Linear") || node->attribute_count != 1 || node->input_count != 4 ||
        node->inputs[3] || !is_floats(node->inputs[1]) || !is_floats(node->inputs[2]))
        return false;
    const bv_view *panels = node->inputs[1]->constant, *bias = node->inputs[2]->constant;
    return node->inputs[1]->uses == 1 && panels->ndim == 3 && panels->shape[2] == BV_PANEL &&
           bias->ndim == 1 && bias->count == bv_product(panels->shape[0], BV_PANEL) &&
           bias->count == bv_int_attribute(node, "columns", 0);
}

static bevel_status concatenate(const rewriter *r, bv_node **nodes, int count, int input,
                                bv_edge **joined) {
    bv_edge *parts[MOST_MERGED];
    for (int i = 0; i < count; i++)
        parts[i] = nodes[i]->inputs[input];
    return evaluate(
        r, &(bv_node_spec){"Concat", NULL, count, parts, BV_ATTRIBUTES(BV_INT("axis", 0))}, joined);
}

/* Puts one Linear and a Split in their place, ahead of the first. */
static bevel_status merge(const rewriter *r, bv_node **nodes, int count, bv_node **split) {
    bv_edge *panels, *bias, *sizes;
    bv_node *merged;
    BV_TRY(concatenate(r, nodes, count, 1, &panels));
    BV_TRY(concatenate(r, nodes, count, 2, &bias));
    if (!panels || !bias)
        return BEVEL_OK;
    BV_TRY(bv_new_constant(r->context, r->network, NULL, BV_I64, 1, (int64_t[]){count}, &sizes));
    for (int i = 0; i < count; i++)
        ((int64_t *)sizes->constant->data)[i] = nodes[i]->inputs[2]->constant->count;
    BV_TRY(bv_insert_node(r->context, r->network, r->graph, nodes[0],
                          &(bv_node_spec){"Linear", BV_INPUTS(nodes[0]->inputs[0], panels, bias),
                                          BV_ATTRIBUTES(BV_INT("columns", bias->constant->count))},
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
    const rewriter r = {context, network, graph};
    for (bv_node *node = graph->first; node; node = node->next) {
        if (!can_merge(node))
            continue;
        bv_node *nodes[MOST_MERGED] = {node}, *other = node->next;
        int count = 1;
        for (int seen = 0; other && seen < REACH && count < MOST_MERGED;
             other = other->next, seen++)
            if (can_merge(other) && other->inputs[0] == node->inputs[0] &&
                other->inputs[1]->constant->shape[1] == node->inputs[1]->constant->shape[1])
                nodes[count++] = other;
        if (count > 1)
            BV_TRY(merge(&r, nodes, count, &node));
    }
    return BEVEL_OK;
}

/* Finds layer, RMS and group norms that are spelled out, with the scale and bias after them. */
#include "core/numbers.h"
#include "network/passes/passes.h"
#include "network/passes/scalars.h"

typedef struct axis_list {
    int count;
    int64_t axes[BEVEL_MAX_DIMS];
} axis_list;

static const bv_node *made_by(const bv_edge *edge, const char *kind) {
    return edge && bv_is_kind(edge->producer, kind) ? edge->producer : NULL;
}

static bool read_list(const bv_edge *edge, axis_list *list) {
    const bv_view *v = edge ? edge->constant : NULL;
    if (!v || v->type != BV_I64 || v->ndim != 1 || v->count < 1 || v->count > BEVEL_MAX_DIMS)
        return false;
    *list = (axis_list){(int)v->count};
    for (int i = 0; i < list->count; i++)
        list->axes[i] = bv_load_integer(BV_I64, v->data + i * v->strides[0]);
    return true;
}

/* ---- Layer and RMS norms ---- */

/* The ReduceMean that makes the edge, if it keeps its axes and lists them. */
static const bv_node *mean_of(const bv_edge *edge) {
    const bv_node *mean = made_by(edge, "ReduceMean");
    axis_list list;
    return mean && mean->input_count == 2 && bv_int_attribute(mean, "keepdims", 1) &&
                   read_list(mean->inputs[1], &list)
               ? mean
               : NULL;
}

static bv_edge *base_of_square(const bv_edge *edge) {
    const bv_node *power = made_by(edge, "Pow"), *product = made_by(edge, "Mul");
    if (power && bv_is_scalar_of(power->inputs[1], 2))
        return power->inputs[0];
    return product && product->inputs[0] == product->inputs[1] ? product->inputs[0] : NULL;
}

static const bv_edge *under_root(const bv_edge *edge) {
    const bv_node *root = made_by(edge, "Sqrt"), *power = made_by(edge, "Pow");
    return root                                              ? root->inputs[0]
           : power && bv_is_scalar_of(power->inputs[1], 0.5) ? power->inputs[0]
                                                             : NULL;
}

static const bv_edge *under_inverse_root(const bv_edge *edge) {
    const bv_node *node = edge->producer;
    if (bv_is_kind(node, "Reciprocal"))
        return under_root(node->inputs[0]);
    if (bv_is_kind(node, "Div") && bv_is_scalar_of(node->inputs[0], 1))
        return under_root(node->inputs[1]);
    return bv_is_kind(node, "Pow") && bv_is_scalar_of(node->inputs[1], -0.5) ? node->inputs[0]
                                                                             : NULL;
}

/* The node divides `x` by the square root of `spread`, which may be NULL. */
static bevel_status try_norm(bevel_context *context, bevel_network *network, bv_node *node,
                             bv_edge *x, const bv_edge *spread) {
    const bv_node *sum = made_by(spread, "Add");
    float epsilon;
    const int first = sum && sum->inputs[0]->constant;
    const bv_node *variance = sum ? mean_of(sum->inputs[first]) : NULL;
    axis_list list;
    if (!variance || !bv_is_float_scalar(sum->inputs[1 - first], &epsilon) ||
        base_of_square(variance->inputs[0]) != x || !read_list(variance->inputs[1], &list))
        return BEVEL_OK;
    const bv_node *difference = made_by(x, "Sub"),
                  *mean = difference ? mean_of(difference->inputs[1]) : NULL;
    const bool is_centered =
        mean && mean->inputs[0] == difference->inputs[0] && mean->inputs[1] == variance->inputs[1];
    return bv_rewrite_node(
        context, network, node,
        &(bv_node_spec){"Normalize", BV_INPUTS(is_centered ? mean->inputs[0] : x),
                        BV_ATTRIBUTES({"axes", BEVEL_ATTRIBUTE_INTS, list.count, list.axes},
                                      BV_INT("centered", is_centered),
                                      BV_FLOAT("epsilon", epsilon))});
}

/* Over the last axes, it is one of ONNX's own, which later passes know. */
static bevel_status rename_norm(bevel_context *context, bevel_network *network, bv_node *node) {
    const int64_t *axes, count = bv_ints_attribute(node, "axes", &axes);
    const bool is_centered = bv_int_attribute(node, "centered", 1);
    bool is_standard =
        count > 0 && bv_input_or_null(node, 1) && (is_centered || node->input_count == 2);
    for (int64_t i = 0; i < count; i++)
        is_standard = is_standard && axes[i] == i - count;
    if (!is_standard)
        return BEVEL_OK;
    return bv_rewrite_node(
        context, network, node,
        &(bv_node_spec){
            is_centered ? "LayerNormalization" : "RMSNormalization", NULL, node->input_count,
            node->inputs,
            BV_ATTRIBUTES(BV_INT("axis", -count),
                          BV_FLOAT("epsilon", bv_float_attribute(node, "epsilon", 1e-5F)))});
}

/* ---- Group norms ---- */

static bool is_filled(const bv_edge *edge, int64_t count, float value) {
    const bv_view *v = edge->constant;
    bool is_so = v && v->type == BV_F32 && v->ndim == 1 && v->count == count && count <= 1 << 16;
    for (int64_t i = 0; is_so && i < count; i++)
        is_so = *(const float *)(v->data + i * v->strides[0]) == value;
    return is_so;
}

static bevel_status try_groups(bevel_context *context, bevel_network *network, bv_node *reshape) {
    const bv_node *norm = made_by(reshape->inputs[0], "InstanceNormalization");
    const bv_node *split = norm ? made_by(norm->inputs[0], "Reshape") : NULL;
    axis_list sizes;
    if (!split || norm->outputs[0]->uses > 1 || bv_find_attribute(norm, "activation") ||
        bv_int_attribute(split, "allowzero", 0) || !read_list(split->inputs[1], &sizes))
        return BEVEL_OK;
    const int64_t groups = sizes.axes[1];
    if (sizes.count != 3 || sizes.axes[0] != 0 || groups < 1 || sizes.axes[2] != -1 ||
        !is_filled(norm->inputs[1], groups, 1) || !is_filled(norm->inputs[2], groups, 0))
        return BEVEL_OK;
    return bv_rewrite_node(
        context, network, reshape,
        &(bv_node_spec){
            "NormalizeGroups", BV_INPUTS(split->inputs[0], reshape->inputs[1]),
            BV_ATTRIBUTES(BV_INT("groups", groups),
                          BV_FLOAT("epsilon", bv_float_attribute(norm, "epsilon", 1e-5F)),
                          BV_INT("allowzero", bv_int_attribute(reshape, "allowzero", 0)))});
}

/* ---- Scale and bias ---- */

/* It varies along one axis at most. */
static bool is_vector(const bv_edge *edge) {
    const bv_view *v = edge->constant;
    int long_axes = 0;
    for (int d = 0; v && d < v->ndim; d++)
        long_axes += v->shape[d] != 1;
    return v && v->type == BV_F32 && long_axes <= 1;
}

/* The norm takes a Mul as its next input, and then an Add. */
static bevel_status take_parameter(bevel_context *context, bevel_network *network, bv_node *node) {
    const int first = node->inputs[0]->constant != NULL;
    const bv_node *norm = node->inputs[first]->producer;
    const int plain_inputs = bv_is_kind(norm, "Normalize")         ? 1
                             : bv_is_kind(norm, "NormalizeGroups") ? 2
                                                                   : 0;
    if (!plain_inputs || norm->input_count != plain_inputs + bv_is_kind(node, "Add") ||
        norm->outputs[0]->uses > 1 || bv_find_attribute(norm, "activation") ||
        !is_vector(node->inputs[1 - first]))
        return BEVEL_OK;
    bv_edge *inputs[4];
    memcpy(inputs, norm->inputs, norm->input_count * sizeof(bv_edge *));
    inputs[norm->input_count] = node->inputs[1 - first];
    return bv_rewrite_node(context, network, node,
                           &(bv_node_spec){norm->kind->name, NULL, norm->input_count + 1, inputs,
                                           norm->attribute_count, norm->attributes});
}

bevel_status bv_fuse_norms(bevel_context *context, bevel_network *network, bv_graph *graph) {
    for (bv_node *node = graph->first; node; node = node->next) {
        if (bv_is_kind(node, "Reshape"))
            BV_TRY(try_groups(context, network, node));
        if (bv_is_kind(node, "Div"))
            BV_TRY(try_norm(context, network, node, node->inputs[0], under_root(node->inputs[1])));
        for (int i = 0; i < 2 && bv_is_kind(node, "Mul"); i++)
            BV_TRY(try_norm(context, network, node, node->inputs[i],
                            under_inverse_root(node->inputs[1 - i])));
        if (bv_is_kind(node, "Mul") || bv_is_kind(node, "Add"))
            BV_TRY(take_parameter(context, network, node));
    }
    for (bv_node *node = graph->first; node; node = node->next)
        if (bv_is_kind(node, "Normalize"))
            BV_TRY(rename_norm(context, network, node));
    return BEVEL_OK;
}

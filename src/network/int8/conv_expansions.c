/* Joins a pointwise int8 layer and the float depthwise one that alone reads it. */
#include "network/int8/conv.h"
#include "network/int8/conv_forms.h"
#include "quantized/kernels/strip_depthwise.h"

static bool are_all(const bv_node *node, const char *name, int64_t expected) {
    const int64_t *values;
    for (int64_t i = bv_ints_attribute(node, name, &values); i > 0; i--)
        if (values[i - 1] != expected)
            return false;
    return true;
}

static bool ends_with_activation(const bv_node *node, int residual) {
    return (node->input_count <= residual || !node->inputs[residual]) &&
           strcmp(bv_text_attribute(node, "after", "None"), "None") == 0;
}

static bool is_plain_pointwise(const bv_node *node) {
    const int64_t *kernel;
    const bool is_int8 = bv_is_kind(node, "Int8Conv");
    return (is_int8 || bv_is_kind(node, "PackedConv")) &&
           bv_ints_attribute(node, "kernel_shape", &kernel) == 2 &&
           are_all(node, "kernel_shape", 1) && are_all(node, "strides", 1) &&
           are_all(node, "pads", 0) && bv_int_attribute(node, "group", 1) == 1 &&
           ends_with_activation(node, is_int8 ? BV_INT8_CONV_RESIDUAL : BV_CONV_RESIDUAL);
}

bool bv_follows_expansion(const bv_node *node, const bv_conv_layer *l) {
    const bv_edge *x = node->inputs[BV_CONV_X];
    return !l->is_deformable && l->axes == 2 && bv_is_depthwise(&l->conv) &&
           l->conv.out_channels == l->conv.groups && bv_suits_strips(&l->conv) &&
           !l->has_wide_padding && ends_with_activation(node, BV_CONV_RESIDUAL) &&
           node->input_count > BV_CONV_BIAS && node->inputs[BV_CONV_BIAS] && x->uses == 1 &&
           is_plain_pointwise(x->producer);
}

static bevel_status join(const bv_rewriter *r, const bv_node *pointwise, bv_activation after,
                         bv_node *depthwise) {
    bv_edge *inputs[BV_INT8_EXPANSION_INPUTS] = {[BV_INT8_CONV_DEPTHWISE_WEIGHTS] =
                                                     depthwise->inputs[BV_CONV_PACKED],
                                                 depthwise->inputs[BV_CONV_BIAS]};
    memcpy(inputs, pointwise->inputs, BV_INT8_CONV_INPUTS * sizeof(bv_edge *));
    bv_activation first;
    BV_TRY(bv_read_activation(r->context, pointwise, &first));
    static const char *const kept[] = {"auto_pad", "kernel_shape", "pads", "strides"};
    bevel_attribute attributes[5 + BV_COUNT(kept)] = {
        BV_INT("small_codes", bv_int_attribute(pointwise, "small_codes", 0)), BV_ACTIVATION(first),
        BV_NAMED_ACTIVATION("after", after)};
    bv_node_spec spec = {"Int8Expansion", NULL, BV_INT8_EXPANSION_INPUTS, inputs, 5, attributes};
    for (int i = 0; i < BV_COUNT(kept); i++)
        if (bv_find_attribute(depthwise, kept[i]))
            attributes[spec.attribute_count++] = *bv_find_attribute(depthwise, kept[i]);
    return bv_rewrite_node(r->context, r->network, depthwise, &spec);
}

bevel_status bv_join_expansions(const bv_rewriter *r) {
    for (bv_node *node = r->graph->first; node; node = node->next) {
        bv_conv_layer l;
        if (!bv_conv_family.has_layer(node))
            continue;
        const bv_node *before = node->inputs[BV_CONV_X]->producer;
        if (bv_is_converted_conv(before) && bv_read_conv_layer(r->context, node, &l) &&
            l.follows_expansion)
            BV_TRY(join(r, before, l.conv.activation, node));
    }
    bv_prune(r->network, r->graph);
    return BEVEL_OK;
}

/* Along them, and perhaps along other axes too. */
static bool averages_rows(const bv_node *node) {
    const bv_edge *edge = node->input_count > 1 ? node->inputs[1] : NULL;
    const bv_view *axes = edge ? edge->constant : NULL;
    if (!bv_is_kind(node, "ReduceMean") || !axes || axes->type != BV_I64 || axes->count != 2 ||
        !bv_is_dense(axes))
        return bv_is_kind(node, "GlobalAveragePool");
    const int64_t *given = (const int64_t *)axes->data;
    return given[0] == 3 || given[0] == -1 || given[1] == 3 || given[1] == -1;
}

bevel_status bv_pool_row_means(const bv_rewriter *r) {
    for (bv_node *node = r->graph->first; node; node = node->next) {
        bv_node *before = averages_rows(node) ? node->inputs[0]->producer : NULL;
        if (!bv_is_kind(before, "Int8Expansion") || before->output_count > 1)
            continue;
        bv_edge *marks, *means;
        BV_TRY(bv_add_node_output(r, before, &marks));
        BV_TRY(bv_add_node_output(r, before, &means));
        bv_redirect(r->network, &node->inputs[0], means);
    }
    return BEVEL_OK;
}

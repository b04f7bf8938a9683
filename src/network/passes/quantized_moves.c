/* Lets nodes that only move or choose elements work on codes. DequantizeLinear sinks below them,
 * and QuantizeLinear rises above a Concat, so that they meet the operators that absorb them. */
#include "network/nodes/elementwise.h"
#include "network/passes/passes.h"
#include "network/passes/quantized.h"
#include "network/plan.h"
#include "quantized/qparams.h"

bv_node *bv_dequantizer_of(const bv_edge *edge) {
    bv_node *node = edge ? edge->producer : NULL;
    return bv_is_kind(node, "DequantizeLinear") && !bv_int_attribute(node, "output_dtype", 0)
               ? node
               : NULL;
}

bool bv_has_fixed_qparams(const bv_node *node, const char *kind) {
    if (!bv_is_kind(node, kind))
        return false;
    const bv_coded c = bv_coded_at(node, 0);
    const int64_t result = bv_int_attribute(node, "output_dtype", 0);
    return bv_is_constant(c.scale, BV_F32, 1) && bv_is_constant(c.zero_point, BV_BYTES, 1) &&
           bv_is_usable_scale(*(const float *)c.scale->constant->data) &&
           (!result || bv_cast_type(result) == c.zero_point->constant->type);
}

bool bv_holds_constant_codes(const bv_node *node) {
    const bv_view *codes = bv_is_kind(node, "DequantizeLinear") ? node->inputs[0]->constant : NULL;
    return codes && codes->type & BV_BYTES && codes->ndim > 0;
}

/* The graph has no types, so the passes read that of the codes from their zero point. */
static bevel_status give_zero_point(const bv_rewriter *r, bv_node *node) {
    const bv_coded c = bv_coded_at(node, 0);
    const bv_node *maker = bv_is_kind(node, "QuantizeLinear") ? node : c.x->producer;
    bv_type type = maker != node && c.x->constant ? c.x->constant->type : 0;
    if (bv_is_kind(maker, "QuantizeLinear")) {
        const bv_edge *given = bv_input_or_null(maker, 2);
        type = !given            ? bv_cast_type(bv_int_attribute(maker, "output_dtype", 2))
               : given->constant ? given->constant->type
                                 : 0;
    }
    if (c.zero_point || !(type & BV_BYTES) || !bv_is_constant(c.scale, BV_F32, 1))
        return BEVEL_OK;
    bv_edge *zero;
    BV_TRY(bv_new_constant(r->context, r->network, NULL, type, 0, NULL, &zero));
    *zero->constant->data = 0;
    return bv_rewrite_node(r->context, r->network, node,
                           &(bv_node_spec){node->kind->name, BV_INPUTS(c.x, c.scale, zero),
                                           node->attribute_count, node->attributes});
}

/* ---- Sinking ---- */

static bool pads_with_zeros(const bv_node *node) {
    const bv_edge *value = bv_input_or_null(node, 2);
    return !value ||
           (bv_is_constant(value, BV_F32, 1) && *(const float *)value->constant->data == 0);
}

/* Whether each of its results is an element of input 0, or for Pad a zero. */
static bool only_moves(const bv_node *node) {
    static const char *const kinds[] = {"Reshape", "Transpose", "Flatten",      "Squeeze",
                                        "Slice",   "Unsqueeze", "DepthToSpace", "SpaceToDepth",
                                        "Split",   "Gather"};
    for (int i = 0; i < BV_COUNT(kinds); i++)
        if (bv_is_kind(node, kinds[i]))
            return true;
    if (bv_is_kind(node, "Resize"))
        return strcmp(bv_text_attribute(node, "mode", "nearest"), "nearest") == 0 &&
               strcmp(bv_text_attribute(node, "coordinate_transformation_mode", ""),
                      "tf_crop_and_resize") != 0;
    return bv_is_kind(node, "Pad") ? pads_with_zeros(node)
                                   : bv_is_kind(node, "MaxPool") && node->output_count == 1;
}

/* Where a Transpose of weights puts their axis of channels, or -1. */
static int64_t transposed_axis(const bv_node *node, const bv_node *dequantizer) {
    if (!bv_is_kind(node, "Transpose") || !bv_holds_constant_codes(dequantizer) ||
        bv_int_attribute(dequantizer, "block_size", 0))
        return -1;
    const int64_t ndim = dequantizer->inputs[0]->constant->ndim, *perm;
    const int64_t given = bv_int_attribute(dequantizer, "axis", 1);
    const int64_t axis = given < 0 ? given + ndim : given;
    const int64_t count = bv_ints_attribute(node, "perm", &perm);
    for (int64_t d = 0; d < ndim && (count == 0 || count == ndim); d++)
        if ((count ? perm[d] : ndim - 1 - d) == axis)
            return d;
    return -1;
}

/* The node's outputs pass to new DequantizeLinear nodes, and it moves codes ahead of them. */
static bevel_status sink(const bv_rewriter *r, bv_node *node, bv_coded c, int64_t axis) {
    for (int i = 0; i < node->output_count; i++) {
        bv_node *after;
        BV_TRY(bv_insert_node(r->context, r->network, r->graph, node->next,
                              &(bv_node_spec){"DequantizeLinear", node->name,
                                              BV_INPUTS(c.x, c.scale, c.zero_point),
                                              BV_ATTRIBUTES(BV_INT("axis", axis))},
                              &after));
        bv_edge *floats = node->outputs[i], *codes = after->outputs[0];
        node->outputs[i] = codes;
        codes->producer = node;
        after->outputs[0] = floats;
        floats->producer = after;
        bv_redirect(r->network, &after->inputs[0], codes);
    }
    bv_redirect(r->network, &node->inputs[0], c.x);
    if (!bv_is_kind(node, "Pad"))
        return BEVEL_OK;
    return bv_rewrite_node(
        r->context, r->network, node,
        &(bv_node_spec){"Pad",
                        BV_INPUTS(c.x, node->inputs[1], c.zero_point, bv_input_or_null(node, 3)),
                        node->attribute_count, node->attributes});
}

/* ---- Rising ---- */

static bevel_status quantize_before_concat(const bv_rewriter *r, bv_node *node) {
    bv_node *concat = node->inputs[0]->producer;
    if (!bv_is_kind(concat, "Concat") || concat->outputs[0]->uses != 1)
        return BEVEL_OK;
    bv_edge **parts;
    BV_TRY(bv_network_take(r->context, r->network, concat->input_count, sizeof(bv_edge *), &parts));
    for (int i = 0; i < concat->input_count; i++) {
        bv_node *part;
        BV_TRY(bv_insert_node(
            r->context, r->network, r->graph, node,
            &(bv_node_spec){"QuantizeLinear",
                            BV_INPUTS(concat->inputs[i], node->inputs[1], node->inputs[2]),
                            node->attribute_count, node->attributes},
            &part));
        parts[i] = part->outputs[0];
    }
    return bv_rewrite_node(r->context, r->network, node,
                           &(bv_node_spec){"Concat", concat->name, concat->input_count, parts,
                                           concat->attribute_count, concat->attributes});
}

/* ---- The pass ---- */

static bevel_status visit(const bv_rewriter *r, bv_node *node) {
    if (bv_is_kind(node, "QuantizeLinear") || bv_is_kind(node, "DequantizeLinear"))
        BV_TRY(give_zero_point(r, node));
    if (bv_has_fixed_qparams(node, "QuantizeLinear"))
        return quantize_before_concat(r, node);
    const bv_node *source = bv_dequantizer_of(bv_input_or_null(node, 0));
    if (!source)
        return BEVEL_OK;
    if (bv_is_kind(node, "Shape") || bv_is_kind(node, "Size")) {
        bv_redirect(r->network, &node->inputs[0], source->inputs[0]);
        return BEVEL_OK;
    }
    const int64_t axis = bv_has_fixed_qparams(source, "DequantizeLinear") && only_moves(node)
                             ? 0
                             : transposed_axis(node, source);
    if (axis < 0)
        return BEVEL_OK;
    BV_TRY(sink(r, node, bv_coded_at(source, 0), axis));
    return bv_fold_if_constant(r->context, r->network, r->graph, node);
}

bevel_status bv_move_codes(bevel_context *context, bevel_network *network, bv_graph *graph) {
    const bv_rewriter r = {context, network, graph};
    for (bv_node *node = graph->first, *next; node; node = next) {
        next = node->next;
        BV_TRY(visit(&r, node));
    }
    return BEVEL_OK;
}

/* Joins each QuantizeLinear with the operators and DequantizeLinear nodes before it, where a kind
 * from codes to codes does their work. */
#include <math.h>

#include "network/nodes/elementwise.h"
#include "network/passes/passes.h"
#include "network/passes/quantized.h"
#include "network/passes/scalars.h"
#include "quantized/lookup.h"

enum { MOST_TABULATED = 32 };

/* ---- Functions of one code, which become tables ---- */

typedef struct function {
    bv_edge *codes;
    bv_type type;
    int visits;
} function;

/* How many of its first inputs it treats element by element: 0 if it does anything else. */
static int elementwise_inputs(const bv_node *node) {
    int count;
    float parameters[2];
    if (bv_has_fixed_qparams(node, "QuantizeLinear"))
        return 1;
    return node && bv_chain_link(node, &count, parameters) ? count : 0;
}

/* Codes that an earlier table made count as a function of that table's. */
static const bv_node *table_of(const bv_edge *codes) {
    const bv_node *node = codes->producer;
    const bv_view *table = bv_is_kind(node, "Lookup") ? node->inputs[1]->constant : NULL;
    return table && table->type & BV_BYTES && table->ndim == 1 && table->count == BEVEL_LOOKUP_SIZE
               ? node
               : NULL;
}

// NOLINTBEGIN(misc-no-recursion): at most MOST_TABULATED visits
static bool is_function_of_codes(const bv_edge *edge, function *f) {
    const bv_node *node = edge->producer;
    float number;
    if (bv_is_float_scalar(edge, &number))
        return true;
    if (++f->visits > MOST_TABULATED)
        return false;
    if (bv_has_fixed_qparams(node, "DequantizeLinear")) {
        const bv_node *earlier = table_of(node->inputs[0]);
        const bv_type type = node->inputs[2]->constant->type;
        bv_edge *codes = (earlier ? earlier : node)->inputs[0];
        if ((f->codes && f->codes != codes) ||
            (earlier && earlier->inputs[1]->constant->type != type))
            return false;
        f->codes = codes;
        f->type = earlier ? f->type : type;
        return true;
    }
    const int count =
        f->visits > 1 && bv_is_kind(node, "QuantizeLinear") ? 0 : elementwise_inputs(node);
    for (int i = 0; i < count; i++)
        if (!is_function_of_codes(node->inputs[i], f))
            return false;
    return count > 0;
}

static bevel_status every_code(const bv_rewriter *r, bv_type type, bv_edge **codes) {
    BV_TRY(bv_new_constant(r->context, r->network, NULL, type, 1, (int64_t[]){BEVEL_LOOKUP_SIZE},
                           codes));
    for (int i = 0; i < BEVEL_LOOKUP_SIZE; i++)
        ((uint8_t *)(*codes)->constant->data)[i] = (uint8_t)i;
    return BEVEL_OK;
}

/* Runs the nodes themselves on every code, so the table has just their results. */
static bevel_status tabulate(const bv_rewriter *r, bv_edge *edge, bv_edge **table) {
    const bv_node *node = edge->producer;
    bv_edge *in[3];
    *table = edge;
    if (edge->constant)
        return BEVEL_OK;
    memcpy(in, node->inputs, node->input_count * sizeof(bv_edge *));
    if (!bv_is_kind(node, "DequantizeLinear"))
        for (int i = 0; i < elementwise_inputs(node); i++)
            BV_TRY(tabulate(r, node->inputs[i], &in[i]));
    else if (table_of(in[0]))
        in[0] = table_of(in[0])->inputs[1];
    else
        BV_TRY(every_code(r, in[2]->constant->type, &in[0]));
    return bv_evaluate(r,
                       &(bv_node_spec){node->kind->name, node->name, node->input_count, in,
                                       node->attribute_count, node->attributes},
                       table);
}
// NOLINTEND(misc-no-recursion)

static bevel_status write_table(const bv_rewriter *r, bv_node *node, const function *f) {
    bv_edge *table;
    BV_TRY(tabulate(r, node->outputs[0], &table));
    bool is_identity = table->constant->type == f->type;
    for (int i = 0; i < BEVEL_LOOKUP_SIZE; i++)
        is_identity &= ((const uint8_t *)table->constant->data)[i] == i;
    BV_TRY(bv_rewrite_node(r->context, r->network, node,
                           is_identity ? &(bv_node_spec){"Identity", BV_INPUTS(f->codes)}
                                       : &(bv_node_spec){"Lookup", BV_INPUTS(f->codes, table)}));
    bv_release_if_unused(r->network, table);
    return BEVEL_OK;
}

/* ---- Operators with kernels of their own ---- */

/* NULL unless nothing else needs its floats. */
static const bv_node *sole_source(const bv_node *node) {
    return node->inputs[0]->uses == 1 ? node->inputs[0]->producer : NULL;
}

static bool read_codes(const bv_node *node, int input, bv_coded *codes) {
    const bv_node *source = node->inputs[input]->producer;
    if (!bv_has_fixed_qparams(source, "DequantizeLinear"))
        return false;
    *codes = bv_coded_at(source, 0);
    return true;
}

static bevel_status join_two_inputs(const bv_rewriter *r, bv_node *node, const bv_node *source) {
    bv_activation clamp;
    const bool has_relu = bv_is_activation(source, &clamp) && clamp.kind == BV_ACTIVATION_CLAMP &&
                          clamp.alpha == 0 && clamp.beta == INFINITY;
    source = has_relu ? sole_source(source) : source;
    const bool is_product = bv_is_kind(source, "MatMul") && !has_relu;
    const char *kind = bv_is_kind(source, "Add")   ? "QuantizedAdd"
                       : bv_is_kind(source, "Mul") ? "QuantizedMul"
                       : is_product                ? "QLinearMatMul"
                                                   : NULL;
    bv_coded a, b;
    if (!kind || !read_codes(source, 0, &a) || !read_codes(source, 1, &b))
        return BEVEL_OK;
    return bv_rewrite_node(
        r->context, r->network, node,
        &(bv_node_spec){kind, source->name,
                        BV_INPUTS(a.x, a.scale, a.zero_point, b.x, b.scale, b.zero_point,
                                  node->inputs[1], node->inputs[2]),
                        has_relu, &(bevel_attribute)BV_INT("relu", 1)});
}

static bevel_status join_mean(const bv_rewriter *r, bv_node *node, const bv_node *mean) {
    const bv_edge *listed = bv_input_or_null(mean, 1);
    const bv_view *axes = listed ? listed->constant : NULL;
    bv_coded x;
    if (!read_codes(mean, 0, &x) ||
        (bv_is_kind(mean, "ReduceMean") &&
         !(axes && axes->type == BV_I64 && axes->count > 0 && bv_is_dense(axes))))
        return BEVEL_OK;
    const bevel_attribute attributes[] = {
        BV_INT("keepdims", bv_int_attribute(mean, "keepdims", 1)),
        {"axes", BEVEL_ATTRIBUTE_INTS, axes ? axes->count : 0, axes ? axes->data : NULL}};
    return bv_rewrite_node(
        r->context, r->network, node,
        &(bv_node_spec){"QuantizedMean", mean->name,
                        BV_INPUTS(x.x, x.scale, x.zero_point, node->inputs[1], node->inputs[2]),
                        axes ? 2 : 1, attributes});
}

static bevel_status join(const bv_rewriter *r, bv_node *node) {
    function f = {0};
    if (is_function_of_codes(node->outputs[0], &f) && f.codes)
        return write_table(r, node, &f);
    const bv_node *source = sole_source(node);
    if (bv_is_kind(source, "GlobalAveragePool") || bv_is_kind(source, "ReduceMean"))
        return join_mean(r, node, source);
    return join_two_inputs(r, node, source);
}

bevel_status bv_lower_quantized_operators(bevel_context *context, bevel_network *network,
                                          bv_graph *graph) {
    const bv_rewriter r = {context, network, graph};
    bool has_identities = false;
    for (bv_node *node = graph->first; node; node = node->next)
        if (bv_has_fixed_qparams(node, "QuantizeLinear")) {
            BV_TRY(join(&r, node));
            has_identities |= bv_is_kind(node, "Identity");
        }
    return has_identities ? bv_clean_up(context, network, graph) : BEVEL_OK;
}

/* Packs the constant weights of recurrent layers, which each new length of sequence would otherwise
 * pack again. nodes/recurrent.c describes `is_packed`. */
#include "dense/panels.h"
#include "network/passes/layer.h"
#include "network/passes/passes.h"

enum { WEIGHTS = 1, RECURRENCE = 2 };

static bool can_pack(const bv_edge *weights) {
    return bv_is_float_constant(weights) && weights->uses == 1 && weights->constant->ndim == 3 &&
           weights->constant->count > 0 && weights->constant->shape[1] % BV_PANEL == 0;
}

/* *edge becomes NULL if that would take too much. */
static bevel_status pack(const bv_rewriter *r, bv_edge **edge) {
    bv_edge *shape;
    BV_TRY(bv_evaluate(r, &(bv_node_spec){"Shape", BV_INPUTS(*edge)}, &shape));
    const bv_node_spec stages[] = {{"Flatten", NULL, 1, edge, BV_ATTRIBUTES(BV_INT("axis", 2))},
                                   {"Transpose", NULL, 1, edge},
                                   {"PackMatrix", NULL, 1, edge}};
    *edge = shape ? *edge : NULL;
    for (int i = 0; i < BV_COUNT(stages) && *edge; i++)
        BV_TRY(bv_evaluate(r, &stages[i], edge));
    return *edge ? bv_evaluate(r, &(bv_node_spec){"Reshape", BV_INPUTS(*edge, shape)}, edge)
                 : BEVEL_OK;
}

static bevel_status pack_layer(const bv_rewriter *r, bv_node *node) {
    bv_edge *weights = node->inputs[WEIGHTS], *recurrence = node->inputs[RECURRENCE];
    if (bv_find_attribute(node, "is_packed") || !can_pack(weights) || !can_pack(recurrence) ||
        recurrence->constant->shape[2] % BV_PANEL != 0)
        return BEVEL_OK;
    BV_TRY(pack(r, &weights));
    BV_TRY(pack(r, &recurrence));
    if (!weights || !recurrence)
        return BEVEL_OK;
    const int count = node->attribute_count;
    const bevel_attribute is_packed = BV_INT("is_packed", 1);
    bevel_attribute *attributes;
    BV_TRY(bv_scratch_take(r->context, count + 1, sizeof *attributes, &attributes));
    for (int i = 0; i <= count; i++)
        attributes[i] = i < count ? node->attributes[i] : is_packed;
    bv_redirect(r->network, &node->inputs[WEIGHTS], weights);
    bv_redirect(r->network, &node->inputs[RECURRENCE], recurrence);
    return bv_rewrite_node(r->context, r->network, node,
                           &(bv_node_spec){node->kind->name, NULL, node->input_count, node->inputs,
                                           count + 1, attributes});
}

bevel_status bv_pack_recurrent_layers(bevel_context *context, bevel_network *network,
                                      bv_graph *graph) {
    const bv_rewriter r = {context, network, graph};
    for (bv_node *node = graph->first; node; node = node->next)
        if (bv_is_kind(node, "LSTM") || bv_is_kind(node, "GRU") || bv_is_kind(node, "RNN"))
            BV_TRY(pack_layer(&r, node));
    return BEVEL_OK;
}

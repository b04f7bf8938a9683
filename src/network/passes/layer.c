#include "network/passes/layer.h"

#include <math.h>

#include "network/plan.h"

enum { MOST_AFFINE_NODES = 8 };

bevel_status bv_evaluate(const bv_rewriter *r, const bv_node_spec *spec, bv_edge **edge) {
    bv_node *node;
    bool folded;
    BV_TRY(bv_insert_node(r->context, r->network, r->graph, NULL, spec, &node));
    BV_TRY(bv_fold_node(r->context, r->network, node, &folded));
    *edge = folded ? node->outputs[0] : NULL;
    bv_remove_node(r->network, r->graph, node);
    return BEVEL_OK;
}

bv_node *bv_only_user(const bv_node *producer) {
    const bv_edge *edge = producer->outputs[0];
    bv_node *node = edge->uses == 1 ? producer->next : NULL;
    for (int seen = 0; node && seen < BV_PATTERN_REACH; node = node->next, seen++)
        for (int i = 0; i < node->input_count && i < 2; i++)
            if (node->inputs[i] == edge)
                return node;
    return NULL;
}

bv_edge *bv_other_input(const bv_layer_tail *tail, const bv_node *node) {
    return node->inputs[node->inputs[0] == tail->last->outputs[0]];
}

bool bv_is_foldable(float factor) {
    return factor == 0 || (fabsf(factor) > 0x1p-40F && fabsf(factor) < 0x1p40F);
}

bool bv_is_per_channel(const bv_layer_tail *tail, const bv_edge *edge) {
    if (!bv_is_float_constant(edge))
        return false;
    const bv_view *v = edge->constant;
    const int axis = v->ndim - 1 - tail->inner_axes;
    if (tail->inner_axes > 0 && v->ndim > tail->ndim)
        return false;
    return v->count == 1 || (v->count == tail->channels && axis >= 0 && v->shape[axis] == v->count);
}

/* At most one of its axes is longer than 1. */
static float at_channel(const bv_edge *edge, int64_t channel) {
    const bv_view *v = edge->constant;
    for (int d = 0; d < v->ndim; d++)
        if (v->shape[d] > 1)
            return *(const float *)(v->data + channel * v->strides[d]);
    return *(const float *)v->data;
}

static void shift(bv_layer_tail *tail, const bv_edge *addend, float factor) {
    for (int64_t n = 0; n < tail->channels; n++)
        tail->bias[n] += factor * at_channel(addend, n);
    tail->bias_ndim = (int)bv_max(tail->bias_ndim, addend->constant->ndim);
}

bevel_status bv_begin_tail(bevel_context *context, bv_layer_tail *tail, float scale,
                           const bv_edge *addend, float factor) {
    BV_TRY(bv_scratch_take(context, tail->channels, sizeof(float), &tail->scales));
    BV_TRY(bv_scratch_take_zeroed(context, tail->channels, sizeof(float), &tail->bias));
    for (int64_t n = 0; n < tail->channels; n++)
        tail->scales[n] = scale;
    tail->has_scales = scale != 1;
    if (addend)
        shift(tail, addend, factor);
    return BEVEL_OK;
}

static float factor_at(const bv_node *node, const bv_edge *operand, int64_t n) {
    if (bv_is_kind(node, "BatchNormalization"))
        return at_channel(node->inputs[1], n) /
               sqrtf(at_channel(node->inputs[4], n) + bv_float_attribute(node, "epsilon", 1e-5F));
    return bv_is_kind(node, "Div") ? 1 / at_channel(operand, n) : at_channel(operand, n);
}

static bool take_factors(bv_layer_tail *tail, const bv_node *node, const bv_edge *operand) {
    for (int64_t n = 0; n < tail->channels; n++)
        if (!bv_is_foldable(factor_at(node, operand, n) * tail->scales[n]))
            return false;
    for (int64_t n = 0; n < tail->channels; n++) {
        const float factor = factor_at(node, operand, n);
        tail->scales[n] *= factor;
        tail->bias[n] *= factor;
    }
    return tail->has_scales = true;
}

static bool take_batch_norm(bv_layer_tail *tail, const bv_node *node) {
    if (tail->ndim != tail->inner_axes + 2 || tail->bias_ndim > tail->ndim ||
        node->output_count > 1 || bv_int_attribute(node, "training_mode", 0))
        return false;
    for (int i = 1; i < 5; i++)
        if (!bv_is_float_constant(node->inputs[i]) || node->inputs[i]->constant->ndim != 1 ||
            node->inputs[i]->constant->count != tail->channels)
            return false;
    if (!take_factors(tail, node, NULL))
        return false;
    for (int64_t n = 0; n < tail->channels; n++)
        tail->bias[n] += at_channel(node->inputs[2], n) -
                         at_channel(node->inputs[3], n) * factor_at(node, NULL, n);
    return true;
}

static bool take_affine(bv_layer_tail *tail, const bv_node *node, bool may_scale) {
    if (bv_is_kind(node, "BatchNormalization"))
        return may_scale && take_batch_norm(tail, node);
    if (node->input_count != 2 || !bv_is_per_channel(tail, bv_other_input(tail, node)))
        return false;
    const bv_edge *operand = bv_other_input(tail, node);
    const bool is_second = operand == node->inputs[1];
    if (bv_is_kind(node, "Add") || (bv_is_kind(node, "Sub") && is_second)) {
        shift(tail, operand, bv_is_kind(node, "Add") ? 1 : -1);
        return true;
    }
    const bool scales = bv_is_kind(node, "Mul") || (bv_is_kind(node, "Div") && is_second);
    if (!scales || !may_scale || !take_factors(tail, node, operand))
        return false;
    tail->bias_ndim = (int)bv_max(tail->bias_ndim, operand->constant->ndim);
    return true;
}

void bv_take_activation(bv_layer_tail *tail, bv_activation *activation) {
    bv_node *node = bv_only_user(tail->last);
    if (node && node->inputs[0] == tail->last->outputs[0] && bv_is_activation(node, activation))
        tail->last = node;
}

void bv_extend_tail(bv_layer_tail *tail, bool may_scale) {
    for (int taken = 0; taken < MOST_AFFINE_NODES; taken++) {
        bv_node *node = bv_only_user(tail->last);
        if (!node || !take_affine(tail, node, may_scale))
            break;
        tail->last = node;
    }
    bv_take_activation(tail, &tail->activation);
}

bool bv_is_rectified(bevel_context *context, const bv_edge *edge) {
    const bv_node *node = edge->producer;
    if (bv_is_kind(node, "Concat"))
        node = node->inputs[0]->producer;
    bv_activation last = {BV_ACTIVATION_NONE};
    if (node && !bv_is_activation(node, &last)) {
        const bool has_residual = bv_input_or_null(node, 3) != NULL;
        bv_read_named_activation(context, node, has_residual ? "after" : "activation", &last);
    }
    return last.kind == BV_ACTIVATION_CLAMP && last.alpha == 0;
}

bool bv_is_finite_constant(const bv_edge *edge) {
    const float *values = (const float *)edge->constant->data;
    int finite = 1;
    for (int64_t i = 0; i < edge->constant->count; i++)
        finite &= fabsf(values[i]) < INFINITY;
    return finite;
}

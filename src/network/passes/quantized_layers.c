/* Makes Int8Linear and Int8Conv of the products of codes with constant codes. Files spell them in
 * these ways:
 *
 *     MatMul, Gemm or Conv of two DequantizeLinear
 *     QLinearMatMul or QLinearConv
 *     MatMulInteger or ConvInteger, then Cast, then Mul by the product of both scales
 *     MatMulInteger within the nodes that passes/rotated_layers.c recognises
 *
 * A layer takes in the bias, activation, residual and QuantizeLinear that follow it. One that is
 * not valid stays as it is, for its plan to refuse. */
#include "network/int8/conv.h"
#include "network/int8/linear.h"
#include "network/nodes/elementwise.h"
#include "network/passes/passes.h"
#include "network/passes/quantized.h"
#include "quantized/qparams.h"

typedef struct layer {
    bv_node *product;
    bool is_conv;
    int axis; /* of the weights' output channels */
    bv_coded x, weights, residual, out;
    const bv_edge *channel_scales; /* of x, which a depthwise layer's weights take over */
    bv_edge *rotation;
    bv_layer_tail tail;
    bv_activation after;
} layer;

/* ---- Operands ---- */

/* One constant, or that output of a DynamicQuantizeLinear. */
static bool is_single(const bv_edge *edge, unsigned types, int output) {
    const bv_node *node = edge->producer;
    return bv_is_constant(edge, types, 1) ||
           (bv_is_kind(node, "DynamicQuantizeLinear") && output < node->output_count &&
            node->outputs[output] == edge);
}

static bool has_single_qparams(bv_coded x) {
    return (!x.scale || is_single(x.scale, BV_F32, 1)) &&
           (!x.zero_point || is_single(x.zero_point, BV_BYTES, 2));
}

/* A constant with one value, or a list of `count`. */
static bool is_list(const bv_edge *edge, unsigned types, int64_t count) {
    const bool is_vector = edge && edge->constant && edge->constant->ndim == 1;
    return bv_is_constant(edge, types, 1) || (is_vector && bv_is_constant(edge, types, count));
}

static const char *list_entry(const bv_edge *edge, int64_t index) {
    const bv_view *v = edge->constant;
    return v->data + (v->count == 1 ? 0 : index * v->strides[0]);
}

static float float_entry(const bv_edge *edge, int64_t index) {
    return *(const float *)list_entry(edge, index);
}

static bool read_weights(layer *l, bv_coded weights) {
    const bv_view *v = weights.x->constant;
    if (!v || !(v->type & BV_BYTES) || v->count == 0 ||
        (l->is_conv ? v->ndim != 3 && v->ndim != 4 : v->ndim != 2))
        return false;
    const int64_t channels = v->shape[l->axis];
    const int matrix_ndim = bv_int_attribute(l->product, "is_matrix", 0) ? 2 : 0;
    l->weights = weights;
    l->tail =
        (bv_layer_tail){l->product, channels, v->ndim - 2, l->is_conv ? v->ndim : matrix_ndim};
    return (!weights.scale || is_list(weights.scale, BV_F32, channels)) &&
           (!weights.zero_point || is_list(weights.zero_point, v->type, channels));
}

/* Whether it has one scale, or one for each index along that axis. */
static bool is_along(const bv_node *node, int axis, int ndim) {
    const int64_t given = bv_int_attribute(node, "axis", 1);
    return bv_is_constant(node->inputs[1], BV_F32, 1) ||
           ((given == axis || given == axis - ndim) && !bv_int_attribute(node, "block_size", 0));
}

/* NNCF gives the input of a depthwise layer a scale for each channel. */
static bool take_channel_scales(layer *l, const bv_node *dequantizer) {
    const int64_t groups = bv_int_attribute(l->product, "group", 1);
    if (!l->is_conv || l->weights.x->constant->shape[1] != 1 || groups < 1 ||
        l->tail.channels % groups != 0 || !is_along(dequantizer, 1, l->tail.ndim) ||
        !is_list(l->x.scale, BV_F32, groups) || !is_list(l->x.zero_point, BV_BYTES, groups))
        return false;
    for (int64_t c = 0; c < groups; c++)
        if (*list_entry(l->x.zero_point, c) != *list_entry(l->x.zero_point, 0))
            return false;
    l->channel_scales = l->x.scale;
    l->x.scale = NULL;
    return true;
}

static bevel_status begin_tail(const bv_rewriter *r, layer *l, float alpha, const bv_edge *bias,
                               float beta) {
    bv_layer_tail *tail = &l->tail;
    BV_TRY(bv_begin_tail(r->context, tail, alpha, bias, beta));
    for (int64_t n = 0; n < tail->channels && l->weights.scale; n++)
        tail->scales[n] *= float_entry(l->weights.scale, n);
    if (!l->channel_scales)
        return BEVEL_OK;
    const int64_t outputs = tail->channels / l->channel_scales->constant->count;
    for (int64_t n = 0; n < tail->channels; n++)
        tail->scales[n] *= float_entry(l->channel_scales, n / outputs);
    const bv_view *zero_points = l->x.zero_point->constant;
    BV_TRY(bv_new_constant(r->context, r->network, NULL, zero_points->type, 0, NULL,
                           &l->x.zero_point));
    *l->x.zero_point->constant->data = *zero_points->data;
    return BEVEL_OK;
}

/* ---- What follows the product ---- */

static void take_residual(layer *l, bv_edge *residual) {
    const bv_node *source = bv_dequantizer_of(residual);
    const bool stays_codes = l->is_conv && bv_has_fixed_qparams(source, "DequantizeLinear");
    l->residual = stays_codes ? bv_coded_at(source, 0) : (bv_coded){residual};
}

static bool has_usable_scales(const bv_edge *scales, int64_t channels) {
    bool are_usable = is_list(scales, BV_F32, channels);
    for (int64_t n = 0; are_usable && n < channels; n++)
        are_usable = bv_is_usable_scale(float_entry(scales, n));
    return are_usable;
}

static void take_quantizer(layer *l) {
    bv_node *node = bv_only_user(l->tail.last);
    if (!bv_is_kind(node, "QuantizeLinear") || node->inputs[0] != l->tail.last->outputs[0])
        return;
    const bv_coded out = bv_coded_at(node, 0);
    const bool is_per_channel = l->is_conv && !l->residual.x && is_along(node, 1, l->tail.ndim) &&
                                has_usable_scales(out.scale, l->tail.channels) &&
                                is_list(out.zero_point, BV_BYTES, l->tail.channels);
    if (is_per_channel || bv_has_fixed_qparams(node, "QuantizeLinear")) {
        l->out = out;
        l->tail.last = node;
    }
}

static void extend(layer *l) {
    if (!l->residual.x) {
        bv_extend_tail(&l->tail, !l->rotation); /* whose means are added after the scales */
        bv_node *sum = bv_only_user(l->tail.last);
        if (bv_is_kind(sum, "Add")) {
            take_residual(l, bv_other_input(&l->tail, sum));
            l->tail.last = sum;
        }
        if (l->is_conv && l->residual.x)
            bv_take_activation(&l->tail, &l->after);
    }
    take_quantizer(l);
}

/* ---- The spellings. Each leaves tail.scales NULL if it does not match. ---- */

static bevel_status read_dequantized(const bv_rewriter *r, layer *l) {
    const bv_node *node = l->product, *x = bv_dequantizer_of(node->inputs[0]);
    const bv_node *weights = bv_dequantizer_of(node->inputs[1]);
    const float alpha = bv_float_attribute(node, "alpha", 1);
    const float beta = bv_float_attribute(node, "beta", 1);
    bv_edge *addend = beta != 0 ? bv_input_or_null(node, 2) : NULL;
    if (!x || !weights || bv_int_attribute(node, "transA", 0) || !bv_is_foldable(alpha) ||
        !read_weights(l, bv_coded_at(weights, 0)) ||
        !is_along(weights, l->axis, l->weights.x->constant->ndim))
        return BEVEL_OK;
    l->x = bv_coded_at(x, 0);
    if (!l->x.zero_point || !(has_single_qparams(l->x) || take_channel_scales(l, x)))
        return BEVEL_OK;
    if (addend && l->is_conv &&
        !(bv_is_constant(addend, BV_F32, l->tail.channels) && addend->constant->ndim == 1))
        return BEVEL_OK;
    if (addend && !l->is_conv && !bv_is_per_channel(&l->tail, addend)) {
        if (beta != 1)
            return BEVEL_OK;
        take_residual(l, addend);
    }
    BV_TRY(begin_tail(r, l, alpha, l->residual.x ? NULL : addend, beta));
    extend(l);
    return BEVEL_OK;
}

static bevel_status read_qlinear(const bv_rewriter *r, layer *l) {
    const bv_node *node = l->product;
    const bv_edge *bias = bv_input_or_null(node, 8);
    l->x = bv_coded_at(node, 0);
    l->out = bv_coded_at(node, 5);
    if (!has_single_qparams(l->x) || !read_weights(l, bv_coded_at(node, 3)) ||
        !has_usable_scales(l->out.scale, 1) || !bv_is_constant(l->out.zero_point, BV_BYTES, 1))
        return BEVEL_OK;
    if (bias && !(l->x.scale->constant && bv_is_constant(bias, BV_I32, l->tail.channels) &&
                  bias->constant->ndim == 1))
        return BEVEL_OK;
    BV_TRY(begin_tail(r, l, 1, NULL, 1));
    for (int64_t n = 0; bias && n < l->tail.channels; n++)
        l->tail.bias[n] = (float)*(const int32_t *)list_entry(bias, n) *
                          (float_entry(l->x.scale, 0) * l->tail.scales[n]);
    return BEVEL_OK;
}

/* Takes the Mul by x's scale times the weights'. Folding has joined the two if both are constant,
 * and then the tail takes it like any other. */
static void take_dynamic_scales(layer *l) {
    bv_node *node = bv_only_user(l->tail.last);
    const bv_node *both = bv_is_kind(node, "Mul") ? bv_other_input(&l->tail, node)->producer : NULL;
    if (!bv_is_kind(both, "Mul"))
        return;
    const int own = both->inputs[1]->constant != NULL;
    bv_edge *of_weights = both->inputs[own], *of_x = both->inputs[!own];
    if (!is_single(of_x, BV_F32, 1) || !is_list(of_weights, BV_F32, l->tail.channels) ||
        !bv_is_per_channel(&l->tail, of_weights))
        return;
    l->x.scale = of_x;
    l->weights.scale = of_weights;
    l->tail.last = node;
}

static bevel_status read_integer(const bv_rewriter *r, layer *l) {
    const bv_node *node = l->product;
    bv_node *cast = bv_only_user(node);
    l->x = (bv_coded){node->inputs[0], NULL, bv_input_or_null(node, 2)};
    if (!bv_is_kind(cast, "Cast") || bv_cast_type(bv_int_attribute(cast, "to", 0)) != BV_F32 ||
        !has_single_qparams(l->x) ||
        !read_weights(l, (bv_coded){node->inputs[1], NULL, bv_input_or_null(node, 3)}))
        return BEVEL_OK;
    l->tail.last = cast;
    take_dynamic_scales(l);
    BV_TRY(begin_tail(r, l, 1, NULL, 1));
    if (!l->x.scale) { /* which the layer would take for floats to be rounded */
        BV_TRY(bv_new_constant(r->context, r->network, NULL, BV_F32, 0, NULL, &l->x.scale));
        *(float *)l->x.scale->constant->data = 1;
    }
    extend(l);
    return BEVEL_OK;
}

static bevel_status read_integer_matmul(const bv_rewriter *r, layer *l) {
    bv_rotated_layer rotated;
    BV_TRY(bv_read_rotated_layer(r, l->product, &rotated));
    if (!rotated.last || !read_weights(l, (bv_coded){rotated.codes, rotated.scales}))
        return read_integer(r, l);
    l->x = (bv_coded){rotated.x};
    l->rotation = rotated.terms;
    l->tail.last = rotated.last;
    BV_TRY(begin_tail(r, l, 1, NULL, 1));
    extend(l);
    return BEVEL_OK;
}

/* ---- Writing ---- */

/* The channels are the last of `ndim` axes. */
static bevel_status new_channel_values(const bv_rewriter *r, const layer *l, int ndim,
                                       const float *values, bv_edge **edge) {
    int64_t shape[BEVEL_MAX_DIMS];
    for (int d = 0; d < ndim; d++)
        shape[d] = d == ndim - 1 ? l->tail.channels : 1;
    BV_TRY(bv_new_constant(r->context, r->network, NULL, BV_F32, ndim, shape, edge));
    memcpy((*edge)->constant->data, values, l->tail.channels * sizeof(float));
    return BEVEL_OK;
}

static bevel_status write_linear(const bv_rewriter *r, const layer *l) {
    bv_edge *in[] = {[BV_INT8_LINEAR_X] = l->x.x,
                     [BV_INT8_LINEAR_WEIGHTS] = l->weights.x,
                     [BV_INT8_LINEAR_RESIDUAL] = l->residual.x,
                     [BV_INT8_LINEAR_ZERO_POINTS] = l->weights.zero_point,
                     [BV_INT8_LINEAR_X_SCALE] = l->x.scale,
                     [BV_INT8_LINEAR_X_ZERO_POINT] = l->x.zero_point,
                     [BV_INT8_LINEAR_OUT_SCALE] = l->out.scale,
                     [BV_INT8_LINEAR_OUT_ZERO_POINT] = l->out.zero_point,
                     [BV_INT8_LINEAR_ROTATION] = l->rotation};
    if (l->axis == 1)
        BV_TRY(bv_evaluate(r, &(bv_node_spec){"Transpose", BV_INPUTS(l->weights.x)},
                           &in[BV_INT8_LINEAR_WEIGHTS]));
    if (!in[BV_INT8_LINEAR_WEIGHTS])
        return BEVEL_OK;
    BV_TRY(new_channel_values(r, l, 1, l->tail.scales, &in[BV_INT8_LINEAR_SCALES]));
    BV_TRY(new_channel_values(r, l, (int)bv_max(l->tail.bias_ndim, 1), l->tail.bias,
                              &in[BV_INT8_LINEAR_BIAS]));
    const bevel_attribute activation[] = {BV_ACTIVATION(l->tail.activation)};
    return bv_rewrite_node(r->context, r->network, l->tail.last,
                           &(bv_node_spec){"Int8Linear", l->product->name, BV_COUNT(in), in,
                                           l->tail.activation.kind ? 2 : 0, activation});
}

static bevel_status write_conv(const bv_rewriter *r, const layer *l) {
    bv_edge *in[] = {[BV_INT8_CONV_X] = l->x.x,
                     [BV_INT8_CONV_WEIGHTS] = l->weights.x,
                     [BV_INT8_CONV_ZERO_POINTS] = l->weights.zero_point,
                     [BV_INT8_CONV_X_SCALE] = l->x.scale,
                     [BV_INT8_CONV_X_ZERO_POINT] = l->x.zero_point,
                     [BV_INT8_CONV_OUT_SCALE] = l->out.scale,
                     [BV_INT8_CONV_OUT_ZERO_POINT] = l->out.zero_point,
                     [BV_INT8_CONV_RESIDUAL] = l->residual.x,
                     [BV_INT8_CONV_RESIDUAL_SCALE] = l->residual.scale,
                     [BV_INT8_CONV_RESIDUAL_ZERO_POINT] = l->residual.zero_point};
    BV_TRY(new_channel_values(r, l, 1, l->tail.scales, &in[BV_INT8_CONV_SCALES]));
    BV_TRY(new_channel_values(r, l, 1, l->tail.bias, &in[BV_INT8_CONV_BIAS]));
    const bevel_attribute fused[] = {BV_ACTIVATION(l->tail.activation),
                                     BV_NAMED_ACTIVATION("after", l->after)};
    const int own = l->product->attribute_count;
    bevel_attribute *attributes;
    BV_TRY(bv_scratch_take(r->context, own + BV_COUNT(fused), sizeof *attributes, &attributes));
    memcpy(attributes, l->product->attributes, own * sizeof *attributes);
    memcpy(attributes + own, fused, sizeof fused);
    return bv_rewrite_node(r->context, r->network, l->tail.last,
                           &(bv_node_spec){"Int8Conv", l->product->name, BV_COUNT(in), in,
                                           own + BV_COUNT(fused), attributes});
}

static const struct {
    const char *kind;
    bevel_status (*read)(const bv_rewriter *r, layer *l);
    bool is_conv;
} spellings[] = {
    {"MatMul", read_dequantized},        {"Gemm", read_dequantized},
    {"Conv", read_dequantized, true},    {"QLinearMatMul", read_qlinear},
    {"QLinearConv", read_qlinear, true}, {"MatMulInteger", read_integer_matmul},
    {"ConvInteger", read_integer, true},
};

static bevel_status lower(const bv_rewriter *r, bv_node *node) {
    int i = 0;
    while (i < BV_COUNT(spellings) && !bv_is_kind(node, spellings[i].kind))
        i++;
    if (i == BV_COUNT(spellings))
        return BEVEL_OK;
    layer l = {node, spellings[i].is_conv,
               !spellings[i].is_conv && !bv_int_attribute(node, "transB", 0)};
    BV_TRY(spellings[i].read(r, &l));
    if (!l.tail.scales)
        return BEVEL_OK;
    return l.is_conv ? write_conv(r, &l) : write_linear(r, &l);
}

bevel_status bv_lower_quantized_layers(bevel_context *context, bevel_network *network,
                                       bv_graph *graph) {
    const bv_rewriter r = {context, network, graph};
    for (bv_node *node = graph->first; node; node = node->next) {
        const int64_t mark = bv_scratch_mark(context);
        BV_TRY(lower(&r, node));
        bv_scratch_rewind(context, mark);
    }
    return BEVEL_OK;
}

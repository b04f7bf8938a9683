/* ONNX Runtime's own quantized operators, which its quantizers and optimizers write. Most are a
 * float operator between DequantizeLinear and QuantizeLinear, which the passes join again. */
#include "onnx/lowering.h"

/* From codes, a scale and a zero point that follow each other. */
static bv_edge *dequantized(bv_lowering *l, bv_edge *const *in, int64_t axis) {
    return BV_LOWER(l, "DequantizeLinear", NULL, 3, in, BV_ATTRIBUTES(BV_INT("axis", axis)));
}

/* Quantizes the node's result. Without a zero point, its codes have the type of `like`. */
static void quantize_result(bv_lowering *l, bv_edge *y, bv_edge *const *qparams, bv_edge *like) {
    bv_edge *zero_point =
        qparams[1] ? qparams[1] : BV_LOWER(l, "CastLike", BV_INPUTS(bv_lower_float(l, 0), like));
    l->node.outputs[0] = BV_LOWER(l, "QuantizeLinear", BV_INPUTS(y, qparams[0], zero_point));
}

/* Adds a node with the attributes that are left of the file's. */
static bv_edge *with_attributes(bv_lowering *l, const char *kind, int count, bv_edge *const *in) {
    bv_edge *y = BV_LOWER(l, kind, NULL, count, in, l->node.attribute_count, l->node.attributes);
    l->node.attribute_count = 0;
    return y;
}

static bv_edge *to_float(bv_lowering *l, bv_edge *x) {
    return BV_LOWER(l, "Cast", BV_INPUTS(x), BV_ATTRIBUTES(BV_INT("to", BV_ONNX_FLOAT)));
}

/* Between [N, ..., C] and [N, C, ...], whatever the rank. Einsum only permutes the strides. */
static bv_edge *channels_to(bv_lowering *l, bv_edge *x, bool first) {
    const char *equation = first ? "n...c->nc..." : "nc...->n...c";
    return BV_LOWER(l, "Einsum", BV_INPUTS(x), BV_ATTRIBUTES(BV_TEXT("equation", equation)));
}

/* ---- Operators without weights ---- */

static const char *float_kind(const bv_lowering *l) { return l->kind + strlen("QLinear"); }

static void lower_unary(bv_lowering *l) {
    bv_edge **in = l->node.inputs;
    const bool is_last = bv_take_int(l, "channels_last", 0);
    const bevel_attribute axes = bv_take_attribute(l, "axes", BEVEL_ATTRIBUTE_INTS);
    bv_edge *x = is_last ? channels_to(l, in[0], true) : in[0];
    bv_edge *operands[] = {dequantized(l, (bv_edge *[]){x, in[1], in[2]}, 1),
                           axes.name ? bv_lower_constant(l, BV_I64, axes.count, axes.values)
                                     : NULL};
    quantize_result(l, with_attributes(l, float_kind(l), 2, operands), in + 3, in[0]);
    if (is_last)
        l->node.outputs[0] = channels_to(l, l->node.outputs[0], false);
}

static void lower_softmax(bv_lowering *l) {
    bv_edge **in = l->node.inputs, *codes = in[0];
    const int64_t opset = bv_take_int(l, "opset", BV_ONNX_LATEST_OPSET);
    const bv_lowering_rule *old = bv_find_rule(bv_standard_rules, "Softmax", opset);
    in[0] = dequantized(l, in, 1);
    l->kind = "Softmax";
    if (old) {
        const bevel_attribute axis = BV_INT("axis", bv_take_int(l, "axis", -1));
        bv_give_attribute(l, axis);
        old->lower(l);
    } else {
        bv_lower_as(l, "Softmax", 1);
    }
    quantize_result(l, l->node.outputs[0], in + 3, codes);
}

static void lower_binary(bv_lowering *l) {
    bv_edge **in = l->node.inputs, *a = dequantized(l, in, 1), *b = dequantized(l, in + 3, 1);
    quantize_result(l, BV_LOWER(l, float_kind(l), BV_INPUTS(a, b)), in + 6, in[0]);
}

static void lower_where(bv_lowering *l) {
    bv_edge **in = l->node.inputs, *a = dequantized(l, in + 1, 1), *b = dequantized(l, in + 4, 1);
    quantize_result(l, BV_LOWER(l, "Where", BV_INPUTS(in[0], a, b)), in + 7, in[1]);
}

static void lower_concat(bv_lowering *l) {
    bv_edge **in = l->node.inputs, *qparams[] = {in[0], in[1]}, *like = in[2];
    const int count = (l->node.input_count - 2) / 3;
    if (l->node.input_count != 2 + 3 * count)
        BV_LOWERING_FAIL(l, "each of its inputs needs a scale and a zero point");
    for (int64_t i = 0; i < count; i++)
        in[i] = dequantized(l, in + 2 + 3 * i, 1);
    quantize_result(l, with_attributes(l, "Concat", count, in), qparams, like);
}

static void lower_max_pool(bv_lowering *l) {
    bv_edge *x = channels_to(l, l->node.inputs[0], true);
    l->node.outputs[0] = channels_to(l, with_attributes(l, "MaxPool", 1, &x), false);
}

/* ---- Layers ---- */

static void lower_conv(bv_lowering *l) {
    const bool is_last = bv_take_int(l, "channels_last", 0);
    if (is_last)
        l->node.inputs[0] = channels_to(l, l->node.inputs[0], true);
    bv_lower_as_is(l);
    if (is_last)
        l->node.outputs[0] = channels_to(l, l->node.outputs[0], false);
}

/* C holds sums, so alpha and both scales apply to it too. */
static void lower_gemm(bv_lowering *l) {
    enum { A, A_SCALE, B = 3, B_SCALE, C = 6, Y_SCALE };
    bv_edge **in = l->node.inputs;
    const float alpha = bv_take_float(l, "alpha", 1);
    const int64_t turns_a = bv_take_int(l, "transA", 0), turns_b = bv_take_int(l, "transB", 0);
    bv_edge *a = dequantized(l, in + A, 1), *b = dequantized(l, in + B, !turns_b), *addend = NULL;
    if (in[C]) {
        bv_edge *scales = BV_LOWER(l, "Mul", BV_INPUTS(in[A_SCALE], in[B_SCALE]));
        addend = BV_LOWER(l, "Mul", BV_INPUTS(to_float(l, in[C]), scales));
    }
    l->node.outputs[0] = BV_LOWER(l, "Gemm", BV_INPUTS(a, b, addend),
                                  BV_ATTRIBUTES(BV_FLOAT("alpha", alpha), BV_FLOAT("beta", alpha),
                                                BV_INT("transA", turns_a),
                                                BV_INT("transB", turns_b), BV_INT("is_matrix", 1)));
    if (in[Y_SCALE])
        quantize_result(l, l->node.outputs[0], in + Y_SCALE, in[A]);
}

enum { A, B, A_SCALE, B_SCALE, A_ZERO_POINT, B_ZERO_POINT, BIAS };

/* As quantize_dynamic spells it. */
static void multiply_to_float(bv_lowering *l, bv_edge *const *in) {
    bv_edge *sums =
        BV_LOWER(l, "MatMulInteger", BV_INPUTS(in[A], in[B], in[A_ZERO_POINT], in[B_ZERO_POINT]));
    bv_edge *scales = BV_LOWER(l, "Mul", BV_INPUTS(in[A_SCALE], in[B_SCALE]));
    bv_edge *y = BV_LOWER(l, "Mul", BV_INPUTS(to_float(l, sums), scales));
    l->node.outputs[0] = in[BIAS] ? BV_LOWER(l, "Add", BV_INPUTS(y, in[BIAS])) : y;
}

static void lower_matmul_to_float(bv_lowering *l) { multiply_to_float(l, l->node.inputs); }

static void lower_dynamic_matmul(bv_lowering *l) {
    bv_edge **in = l->node.inputs;
    bv_edge *codes = BV_LOWER(l, "DynamicQuantizeLinear", BV_INPUTS(in[0]), .output_count = 3);
    if (!codes)
        return;
    bv_edge **a = codes->producer->outputs;
    multiply_to_float(l, (bv_edge *[]){codes, in[1], a[1], in[2], a[2], in[3], in[4]});
}

/* Gives the node these inputs, and lowers it as the float operator. */
static void lower_as_float(bv_lowering *l, const char *op_type, int count, bv_edge *const *in) {
    memset(l->node.inputs, 0, BV_LOWERING_OPERANDS * sizeof(bv_edge *));
    l->node.input_count = 0;
    for (int i = 0; i < count; i++)
        bv_give_input(l, i, in[i]);
    if (l->status == BEVEL_OK)
        bv_find_rule(bv_microsoft_rules, op_type, l->opset)->lower(l);
}

static void lower_attention(bv_lowering *l) {
    enum { X, W, OWN_BIAS, X_SCALE, W_SCALE, MASK, X_ZERO_POINT, W_ZERO_POINT, PAST };
    bv_edge **in = l->node.inputs;
    bv_edge *x = dequantized(l, (bv_edge *[]){in[X], in[X_SCALE], in[X_ZERO_POINT]}, 1);
    bv_edge *w = dequantized(l, (bv_edge *[]){in[W], in[W_SCALE], in[W_ZERO_POINT]}, 1);
    lower_as_float(l, "Attention", 5, (bv_edge *[]){x, w, in[OWN_BIAS], in[MASK], in[PAST]});
}

/* Its five tables have a scale and a zero point each, after the mask. */
static void lower_embed_norm(bv_lowering *l) {
    enum { FIRST_TABLE = 2, MASK = 7, TO_SCALE = 6, TO_ZERO_POINT = 11 };
    bv_edge **in = l->node.inputs, *floats[MASK + 1];
    memcpy(floats, in, sizeof floats);
    for (int i = FIRST_TABLE; i < MASK; i++)
        if (in[i])
            floats[i] =
                dequantized(l, (bv_edge *[]){in[i], in[i + TO_SCALE], in[i + TO_ZERO_POINT]}, 1);
    lower_as_float(l, "EmbedLayerNormalization", BV_COUNT(floats), floats);
}

/* From [directions, inputs, gates], with qparams for each direction or for each gate too. */
static bv_edge *recurrent_weights(bv_lowering *l, bv_edge *codes, bv_edge *const *qparams) {
    bv_edge *shape = BV_LOWER_INTS(l, 0, 1, -1);
    bv_edge *scales = BV_LOWER(l, "Reshape", BV_INPUTS(qparams[0], shape));
    bv_edge *zero_points = BV_LOWER(l, "Reshape", BV_INPUTS(to_float(l, qparams[1]), shape));
    bv_edge *steps = BV_LOWER(l, "Sub", BV_INPUTS(to_float(l, codes), zero_points));
    return BV_LOWER(l, "Transpose", BV_INPUTS(BV_LOWER(l, "Mul", BV_INPUTS(steps, scales))),
                    BV_ATTRIBUTES({"perm", BEVEL_ATTRIBUTE_INTS, 3, (int64_t[]){0, 2, 1}}));
}

/* The schema does not say how inputs and states are rounded, so they stay floats. */
static void lower_lstm(bv_lowering *l) {
    enum { W = 1, R, W_SCALE = 8, R_SCALE = 10 };
    bv_edge **in = l->node.inputs;
    in[W] = recurrent_weights(l, in[W], in + W_SCALE);
    in[R] = recurrent_weights(l, in[R], in + R_SCALE);
    bv_lower_as(l, "LSTM", W_SCALE);
}

const bv_lowering_rule bv_microsoft_quantized_rules[] = {
    {"DequantizeLinear", BV_ANY_OPSET, bv_lower_as_is},
    {"DynamicQuantizeLSTM", BV_ANY_OPSET, lower_lstm, 3, 3},
    {"DynamicQuantizeMatMul", BV_ANY_OPSET, lower_dynamic_matmul, 3, 1},
    {"MatMulIntegerToFloat", BV_ANY_OPSET, lower_matmul_to_float, 4, 1},
    {"NhwcMaxPool", BV_ANY_OPSET, lower_max_pool, 1, 1},
    {"QAttention", BV_ANY_OPSET, lower_attention, 5, 2},
    {"QEmbedLayerNormalization", BV_ANY_OPSET, lower_embed_norm, 1, 2},
    {"QGemm", BV_ANY_OPSET, lower_gemm, 2, 1},
    {"QLinearAdd", BV_ANY_OPSET, lower_binary, 2, 1},
    {"QLinearAveragePool", BV_ANY_OPSET, lower_unary, 2, 1},
    {"QLinearConcat", BV_ANY_OPSET, lower_concat, 4, 1},
    {"QLinearConv", BV_ANY_OPSET, lower_conv, 1, 1},
    {"QLinearGlobalAveragePool", BV_ANY_OPSET, lower_unary, 2, 1},
    {"QLinearLeakyRelu", BV_ANY_OPSET, lower_unary, 2, 1},
    {"QLinearMul", BV_ANY_OPSET, lower_binary, 2, 1},
    {"QLinearReduceMean", BV_ANY_OPSET, lower_unary, 2, 1},
    {"QLinearSigmoid", BV_ANY_OPSET, lower_unary, 2, 1},
    {"QLinearSoftmax", BV_ANY_OPSET, lower_softmax, 2, 1},
    {"QLinearWhere", BV_ANY_OPSET, lower_where, 3, 1},
    {"QuantizeLinear", BV_ANY_OPSET, bv_lower_as_is},
    {0},
};

/* ONNX Runtime's own float operators, which its optimizers write. Each is spelled out in standard
 * ones, for the passes to fuse again. */
#include "onnx/lowering.h"

/* Either may be left out. */
static bv_edge *add(bv_lowering *l, bv_edge *a, bv_edge *b) {
    return a && b ? BV_LOWER(l, "Add", BV_INPUTS(a, b)) : a ? a : b;
}

static bv_edge *times(bv_lowering *l, bv_edge *x, float factor) {
    return factor == 1 ? x : BV_LOWER(l, "Mul", BV_INPUTS(x, bv_lower_float(l, factor)));
}

static void refuse_inputs_from(bv_lowering *l, int first) {
    if (l->node.input_count > first)
        BV_LOWERING_FAIL(l, "its input %d is not supported", l->node.input_count - 1);
}

/* ---- Activations and layers ---- */

static void lower_gelu(bv_lowering *l) {
    bv_edge **in = l->node.inputs;
    const char *form = strcmp(l->kind, "FastGelu") == 0 ? "tanh" : "none";
    l->node.outputs[0] = BV_LOWER(l, "Gelu", BV_INPUTS(add(l, in[0], in[1])),
                                  BV_ATTRIBUTES(BV_TEXT("approximate", form)));
}

static void lower_quick_gelu(bv_lowering *l) {
    bv_edge *x = l->node.inputs[0], *scaled = times(l, x, bv_take_float(l, "alpha", 1.702F));
    l->node.outputs[0] =
        BV_LOWER(l, "Mul", BV_INPUTS(x, BV_LOWER(l, "Sigmoid", BV_INPUTS(scaled))));
}

/* `batch` moves the first axis to just before the last, and then `matrix` swaps the last two.
 * Attention is recognised by its Transposes, so one is used where the rank is plain to see. */
static bv_edge *transposed(bv_lowering *l, bv_edge *x, bool batch, bool matrix) {
    const int64_t *earlier;
    const int64_t ndim =
        bv_is_kind(x->producer, "Transpose") ? bv_ints_attribute(x->producer, "perm", &earlier) : 0;
    if (!batch && !matrix)
        return x;
    if (ndim < 2 || ndim > BEVEL_MAX_DIMS) {
        const char *equation = !batch ? "...ij->...ji" : matrix ? "i...j->...ji" : "i...j->...ij";
        return BV_LOWER(l, "Einsum", BV_INPUTS(x), BV_ATTRIBUTES(BV_TEXT("equation", equation)));
    }
    int64_t perm[BEVEL_MAX_DIMS];
    for (int d = 0; d < ndim - 2; d++)
        perm[d] = earlier[d + batch];
    perm[ndim - 2 + matrix] = earlier[batch ? 0 : ndim - 2];
    perm[ndim - 1 - matrix] = earlier[ndim - 1];
    return BV_LOWER(l, "Transpose", BV_INPUTS(x->producer->inputs[0]),
                    BV_ATTRIBUTES({"perm", BEVEL_ATTRIBUTE_INTS, ndim, perm}));
}

static void lower_fused_matmul(bv_lowering *l) {
    bv_edge **in = l->node.inputs;
    bv_edge *a =
        transposed(l, in[0], bv_take_int(l, "transBatchA", 0), bv_take_int(l, "transA", 0));
    bv_edge *b =
        transposed(l, in[1], bv_take_int(l, "transBatchB", 0), bv_take_int(l, "transB", 0));
    const float alpha = bv_take_float(l, "alpha", 1);
    l->node.outputs[0] = times(l, BV_LOWER(l, "MatMul", BV_INPUTS(a, b)), alpha);
}

static void lower_fused_conv(bv_lowering *l) {
    const char *activation = bv_take_text(l, "activation", "Identity");
    const bevel_attribute list = bv_take_attribute(l, "activation_params", BEVEL_ATTRIBUTE_FLOATS);
    float numbers[2] = {0};
    if (list.count > 0)
        memcpy(numbers, list.values, bv_min(list.count, 2) * sizeof *numbers);
    bv_edge *residual = l->node.inputs[3], **out = l->node.outputs;
    bv_lower_as(l, "Conv", 3);
    *out = add(l, *out, residual);
    if (strcmp(activation, "Clip") == 0 && list.count == 2)
        *out =
            BV_LOWER(l, "Clip",
                     BV_INPUTS(*out, bv_lower_float(l, numbers[0]), bv_lower_float(l, numbers[1])));
    else
        *out =
            BV_LOWER(l, activation, BV_INPUTS(*out), .attribute_count = (int)bv_min(list.count, 2),
                     .attributes = (bevel_attribute[]){BV_FLOAT("alpha", numbers[0]),
                                                       BV_FLOAT("beta", numbers[1])});
}

static void lower_fused_gemm(bv_lowering *l) {
    static const char *const names[] = {"activation_alpha", "activation_beta", "activation_gamma"};
    const char *activation = bv_take_text(l, "activation", "Identity");
    bevel_attribute own[BV_COUNT(names)];
    int count = 0;
    for (int i = 0; i < BV_COUNT(names); i++)
        if ((own[count] = bv_take_attribute(l, names[i], BEVEL_ATTRIBUTE_FLOATS)).name)
            own[count++].name = names[i] + strlen("activation_");
    bv_lower_as(l, "Gemm", 3);
    l->node.outputs[0] = BV_LOWER(l, activation, BV_INPUTS(l->node.outputs[0]), count, own);
}

/* ---- Norms ---- */

static bv_edge *normalized(bv_lowering *l, const char *kind, bv_edge *x, bv_edge *scale,
                           bv_edge *shift) {
    const float epsilon = bv_take_float(l, "epsilon", 1e-12F);
    return BV_LOWER(l, kind, BV_INPUTS(x, scale, shift),
                    BV_ATTRIBUTES(BV_FLOAT("epsilon", epsilon)));
}

static void lower_skip_norm(bv_lowering *l) {
    enum { X, SKIP, GAMMA, BETA, BIAS };
    bv_edge **in = l->node.inputs, **out = l->node.outputs;
    out[3] = add(l, add(l, in[X], in[BIAS]), in[SKIP]);
    out[0] = normalized(l, "LayerNormalization", out[3], in[GAMMA], in[BETA]);
}

static void lower_skip_rms_norm(bv_lowering *l) {
    enum { X, SKIP, GAMMA, BIAS };
    bv_edge **in = l->node.inputs, **out = l->node.outputs;
    out[3] = add(l, add(l, in[X], in[BIAS]), in[SKIP]);
    out[0] = normalized(l, "RMSNormalization", out[3], in[GAMMA], NULL);
}

static bv_edge *rows_of(bv_lowering *l, bv_edge *table, bv_edge *ids) {
    return BV_LOWER(l, "Gather", BV_INPUTS(table, ids));
}

static bv_edge *size_of(bv_lowering *l, bv_edge *x, int64_t axis) {
    return BV_LOWER(l, "Shape", BV_INPUTS(x),
                    BV_ATTRIBUTES(BV_INT("start", axis), BV_INT("end", axis + 1)));
}

/* The ones in each row of a mask, or zeros without one. */
static bv_edge *lengths_of(bv_lowering *l, bv_edge *mask, bv_edge *ids) {
    if (!mask)
        return BV_LOWER(
            l, "ConstantOfShape",
            BV_INPUTS(size_of(l, ids, 0), bv_lower_constant(l, BV_I32, 1, &(int32_t){0})));
    bv_edge *kept =
        BV_LOWER(l, "Equal", BV_INPUTS(mask, bv_lower_constant(l, BV_I32, -1, &(int32_t){1})));
    bv_edge *ones =
        BV_LOWER(l, "Cast", BV_INPUTS(kept), BV_ATTRIBUTES(BV_INT("to", BV_ONNX_INT32)));
    return BV_LOWER(l, "ReduceSum", BV_INPUTS(ones, BV_LOWER_INTS(l, 1)),
                    BV_ATTRIBUTES(BV_INT("keepdims", 0)));
}

static void lower_embed_norm(bv_lowering *l) {
    enum { IDS, SEGMENT_IDS, WORDS, POSITIONS, SEGMENTS, GAMMA, BETA, MASK, POSITION_IDS };
    bv_edge **in = l->node.inputs, **out = l->node.outputs;
    bv_take_int(l, "mask_index_type", 1);
    if (!in[WORDS] || !in[POSITIONS])
        BV_LOWERING_FAIL(l, "its word or position embedding is missing");
    bv_edge *positions =
        in[POSITION_IDS]
            ? rows_of(l, in[POSITIONS], in[POSITION_IDS])
            : BV_LOWER(l, "Slice",
                       BV_INPUTS(in[POSITIONS], BV_LOWER_INTS(l, 0), size_of(l, in[IDS], 1)));
    out[2] = add(l, rows_of(l, in[WORDS], in[IDS]), positions);
    if (in[SEGMENT_IDS] || in[SEGMENTS])
        out[2] = add(l, out[2], rows_of(l, in[SEGMENTS], in[SEGMENT_IDS]));
    out[0] = normalized(l, "LayerNormalization", out[2], in[GAMMA], in[BETA]);
    out[1] = lengths_of(l, in[MASK], in[IDS]);
}

/* ---- Attention ---- */

enum { Q, K, V, SCORE_BIAS, PAST_K, PAST_V, ATTENTION_INPUTS };

/* `sizes` may be NULL, for equal parts. */
static void split_in_three(bv_lowering *l, bv_edge *x, bv_edge *sizes, bv_edge *parts[3]) {
    const bv_edge *first = BV_LOWER(l, "Split", BV_INPUTS(x, sizes),
                                    BV_ATTRIBUTES(BV_INT("axis", -1)), .output_count = 3);
    for (int i = 0; i < 3; i++)
        parts[i] = first ? first->producer->outputs[i] : NULL;
}

/* `tokens` has the batch and the new keys as its first two sizes. Padding can be skipped only in
 * what comes after the mask, so that should be the input of the projections. */
static bv_edge *mask_bias(bv_lowering *l, bv_edge *mask, bv_edge *tokens, bv_edge *past) {
    const float filter = bv_take_float(l, "mask_filter_value", -10000);
    if (!mask)
        return NULL;
    bv_edge *keys = add(l, size_of(l, tokens, 1), past ? size_of(l, past, 2) : NULL);
    bv_edge *kept = BV_LOWER(l, "KeyMask", BV_INPUTS(mask, size_of(l, tokens, 0), keys));
    return BV_LOWER(l, "Where", BV_INPUTS(kept, bv_lower_float(l, 0), bv_lower_float(l, filter)));
}

/* Gives the result, and if the node has more outputs the present keys and values after it. */
static void attend(bv_lowering *l, bv_edge *in[ATTENTION_INPUTS], bv_edge *mask, bv_edge *tokens,
                   bv_edge *out[3]) {
    const int64_t heads = bv_take_int(l, "num_heads", 0);
    const int64_t is_causal = bv_take_int(l, "unidirectional", 0);
    const float scale = bv_take_float(l, "scale", 0); /* 0 stands for the usual one */
    const bevel_attribute attributes[] = {BV_INT("q_num_heads", heads),
                                          BV_INT("kv_num_heads", heads),
                                          BV_INT("is_causal", is_causal), BV_FLOAT("scale", scale)};
    in[SCORE_BIAS] = add(l, in[SCORE_BIAS], mask_bias(l, mask, tokens, in[PAST_K]));
    const bv_edge *first = BV_LOWER(l, "Attention", NULL, ATTENTION_INPUTS, in, scale == 0 ? 3 : 4,
                                    attributes, l->node.output_count > 1 ? 3 : 1);
    for (int i = 0; first && i < first->producer->output_count; i++)
        out[i] = first->producer->outputs[i];
}

static void lower_attention(bv_lowering *l) {
    enum { X, WEIGHTS, BIAS, MASK, PAST, ATTENTION_BIAS, SUPPORTED };
    bv_edge **given = l->node.inputs,
            *in[ATTENTION_INPUTS] = {[SCORE_BIAS] = given[ATTENTION_BIAS]};
    bv_edge *out[3] = {0};
    const bevel_attribute sizes = bv_take_attribute(l, "qkv_hidden_sizes", BEVEL_ATTRIBUTE_INTS);
    refuse_inputs_from(l, SUPPORTED);
    bv_take_int(l, "rotary_embedding_dim", 0);
    if (bv_take_int(l, "do_rotary", 0) || bv_take_int(l, "past_present_share_buffer", 0))
        BV_LOWERING_FAIL(l, "do_rotary and past_present_share_buffer are not supported");
    bv_edge *product = BV_LOWER(l, "MatMul", BV_INPUTS(given[X], given[WEIGHTS]));
    split_in_three(l, add(l, product, given[BIAS]),
                   sizes.count ? bv_lower_constant(l, BV_I64, sizes.count, sizes.values) : NULL,
                   in);
    for (int64_t i = 0; given[PAST] && i < 2; i++)
        in[PAST_K + i] = rows_of(l, given[PAST], bv_lower_constant(l, BV_I64, -1, &i));
    attend(l, in, given[MASK], given[X], out);
    l->node.outputs[0] = out[0];
    if (l->node.output_count == 1)
        return;
    for (int i = 1; i < 3; i++)
        out[i] = BV_LOWER(l, "Unsqueeze", BV_INPUTS(out[i], BV_LOWER_INTS(l, 0)));
    l->node.outputs[1] =
        BV_LOWER(l, "Concat", BV_INPUTS(out[1], out[2]), BV_ATTRIBUTES(BV_INT("axis", 0)));
}

/* The product with constant weights that makes x, or NULL. */
static const bv_node *projection_of(const bv_edge *x) {
    const bv_view *weights =
        bv_is_kind(x->producer, "MatMul") ? x->producer->inputs[1]->constant : NULL;
    return weights && weights->ndim == 2 ? x->producer : NULL;
}

/* Taken from the weights where possible, so that the bias is split by folding and can be fused. */
static bv_edge *width_of(bv_lowering *l, bv_edge *x) {
    const bv_node *projection = projection_of(x);
    return projection ? size_of(l, projection->inputs[1], 1) : size_of(l, x, 2);
}

static void lower_multi_head_attention(bv_lowering *l) {
    enum { BIAS = V + 1, MASK, ATTENTION_BIAS, PAST_KEY, PAST_VALUE, SUPPORTED };
    bv_edge **given = l->node.inputs, *biases[3] = {0};
    bv_edge *in[ATTENTION_INPUTS] = {
        [SCORE_BIAS] = given[ATTENTION_BIAS], given[PAST_KEY], given[PAST_VALUE]};
    refuse_inputs_from(l, SUPPORTED);
    if (given[BIAS]) {
        bv_edge *widths[] = {width_of(l, given[Q]), width_of(l, given[K]), width_of(l, given[V])};
        split_in_three(l, given[BIAS],
                       BV_LOWER(l, "Concat", NULL, 3, widths, BV_ATTRIBUTES(BV_INT("axis", 0))),
                       biases);
    }
    for (int i = Q; i <= V; i++)
        in[i] = add(l, given[i], biases[i]);
    const bv_node *projection = projection_of(given[K]);
    attend(l, in, given[MASK], projection ? projection->inputs[0] : given[K], l->node.outputs);
}

const bv_lowering_rule bv_microsoft_rules[] = {
    {"Attention", BV_ANY_OPSET, lower_attention, 2, 2},
    {"BiasGelu", BV_ANY_OPSET, lower_gelu, 2, 1},
    {"EmbedLayerNormalization", BV_ANY_OPSET, lower_embed_norm, 1, 3},
    {"FastGelu", BV_ANY_OPSET, lower_gelu, 1, 1},
    {"FusedConv", BV_ANY_OPSET, lower_fused_conv, 2, 1},
    {"FusedGemm", BV_ANY_OPSET, lower_fused_gemm, 2, 1},
    {"FusedMatMul", BV_ANY_OPSET, lower_fused_matmul, 2, 1},
    {"Gelu", BV_ANY_OPSET, lower_gelu, 1, 1},
    {"MultiHeadAttention", BV_ANY_OPSET, lower_multi_head_attention, 3, 4},
    {"QuickGelu", BV_ANY_OPSET, lower_quick_gelu, 1, 1},
    {"SkipLayerNormalization", BV_ANY_OPSET, lower_skip_norm, 3, 4},
    {"SkipSimplifiedLayerNormalization", BV_ANY_OPSET, lower_skip_rms_norm, 3, 4},
    {0},
};

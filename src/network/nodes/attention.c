/* ONNX's Attention and RotaryEmbedding, and attention within jagged segments. */
#include "network/attention.h"

#include <math.h>

#include "network/nodes/indexing.h"

enum { Q, K, V, MASK, PAST_KEY, PAST_VALUE, LENGTHS };

static const int heads_and_tokens_swapped[] = {0, 2, 1, 3};

static bevel_status apply(bv_planner *p, const char *kind, const bv_value *a, const bv_value *b,
                          bv_value *out) {
    return bv_apply(p, &(bv_application){kind, b ? 2 : 1, (const bv_value *[]){a, b}}, out);
}

static bevel_status apply_number(bv_planner *p, const char *kind, float number, bv_value *x) {
    bv_value operand;
    BV_TRY(bv_known_value(p, BV_F32, 0, NULL, &number, &operand));
    return apply(p, kind, x, &operand, x);
}

static bevel_status concatenate(bv_planner *p, const bv_value *a, const bv_value *b, int axis,
                                bv_value *out) {
    return bv_apply(
        p, &(bv_application){"Concat", BV_OPERANDS(a, b), BV_ATTRIBUTES(BV_INT("axis", axis))},
        out);
}

/* To [batch, heads, tokens, size], from that or from [batch, tokens, heads * size]. */
static bevel_status split_heads(bv_planner *p, const bv_node *node, const char *attribute,
                                const bv_value *x, bv_value *out) {
    const int64_t *shape = x->view.shape, heads = bv_int_attribute(node, attribute, 0);
    *out = *x;
    if (x->view.ndim != 3)
        return bv_expect_ndim(bv_context_of(p), &x->view, 4, "[batch, heads, tokens, size]");
    if (heads <= 0 || shape[2] % heads != 0)
        return BV_FAIL(bv_context_of(p), BEVEL_ERROR_VALUE,
                       "%s is %" PRId64 ", which does not divide the %" PRId64
                       " features of '%.100s'",
                       attribute, heads, shape[2], x->view.name);
    BV_TRY(bv_reshape(p, x, 4, (int64_t[]){shape[0], shape[1], heads, shape[2] / heads}, out));
    *out = bv_permuted(out, heads_and_tokens_swapped);
    return BEVEL_OK;
}

static bevel_status join_heads(bv_planner *p, bv_value *x) {
    const bv_value y = bv_permuted(x, heads_and_tokens_swapped);
    const int64_t *shape = y.view.shape;
    return bv_reshape(p, &y, 3, (int64_t[]){shape[0], shape[1], bv_product(shape[2], shape[3])}, x);
}

/* ---- Masks ---- */

/* A short mask hides the keys past its end. */
static bevel_status add_mask(bv_planner *p, bv_value mask, bv_attention_values *a) {
    const int last = mask.view.ndim - 1;
    const int64_t keys = a->k.view.shape[2], given = last < 0 ? keys : mask.view.shape[last];
    BV_TRY(bv_expect_type(p, &mask, BV_F32 | BV_BOOL));
    if (mask.view.type == BV_BOOL) {
        const bv_view whole = mask.view;
        BV_TRY(bv_bias_where(p, &mask, false, -INFINITY, NULL, &mask));
        BV_TRY(bv_broadcast(p, &mask, whole.ndim, whole.shape, &mask));
    }
    if (given < keys) {
        bv_value rest;
        bv_view missing = mask.view;
        missing.shape[last] = keys - given;
        BV_TRY(bv_known_value(p, BV_F32, 0, NULL, &(float){-INFINITY}, &rest));
        BV_TRY(bv_broadcast(p, &rest, missing.ndim, missing.shape, &rest));
        BV_TRY(concatenate(p, &mask, &rest, last, &mask));
    }
    return bv_add_to_scores(p, &mask, a);
}

/* A query sees so many keys before and after its own place, which is `past` on from its index. */
typedef struct window {
    int64_t queries, past, before, after;
} window;

static int64_t length_at(const bv_view *lengths, int64_t sample) {
    const int64_t length = *(const int64_t *)(lengths->data + sample * lengths->strides[0]);
    return bv_clamp(length, -BV_MAX_BYTES, BV_MAX_BYTES);
}

static bevel_status run_diagonals(bevel_context *context, const void *plan, const bv_view *operands,
                                  void *scratch) {
    const window *w = plan;
    const bv_view *lengths = &operands[0], *diagonals = &operands[1];
    float *bias = (float *)diagonals->data;
    for (int64_t sample = 0; sample < diagonals->shape[0]; sample++) {
        const int64_t past = lengths->data ? length_at(lengths, sample) - w->queries : w->past;
        for (int64_t i = 0; i < diagonals->shape[3]; i++) {
            const int64_t ahead = i - (w->queries - 1) - past;
            *bias++ = ahead <= w->after && -ahead <= w->before ? 0 : -INFINITY;
        }
    }
    return BEVEL_OK;
}

/* The bias of a causal or sliding window is a Toeplitz matrix: one row, under strides of -1 and 1.
 */
static bevel_status add_window(bv_planner *p, const bv_node *node, const bv_value *in,
                               bv_attention_values *a) {
    const bool is_jagged = bv_is_given(&a->segments);
    const int64_t queries = is_jagged ? a->longest : a->q.view.shape[2],
                  keys = is_jagged ? a->longest : a->k.view.shape[2];
    window w = {queries, bv_is_given(&in[PAST_KEY]) ? in[PAST_KEY].view.shape[2] : 0,
                bv_int_attribute(node, "left_window_size", -1),
                bv_int_attribute(node, "right_window_size", -1)};
    if (w.before < -1 || w.after < -1)
        return BV_FAIL(bv_context_of(p), BEVEL_ERROR_VALUE,
                       "a window's size is %" PRId64 ", expected -1 or more",
                       bv_min(w.before, w.after));
    w.after = bv_int_attribute(node, "is_causal", 0) ? 0 : w.after;
    if ((w.before < 0 && w.after < 0) || queries == 0 || keys == 0)
        return BEVEL_OK;
    w.before = w.before < 0 ? INT64_MAX : w.before;
    w.after = w.after < 0 ? INT64_MAX : w.after;
    const int64_t samples = bv_is_given(&in[LENGTHS]) ? a->q.view.shape[0] : 1;
    bv_value row, bias;
    BV_TRY(bv_new_value(p, BV_F32, 4, (int64_t[]){samples, 1, 1, queries + keys - 1}, NULL, &row));
    BV_TRY(bv_emit(p, &(bv_step_spec){run_diagonals, BV_PLAN(w), BV_OPERANDS(&in[LENGTHS], &row)}));
    bias = bv_sliced(&row, 3, queries - 1, keys, 1);
    BV_TRY(bv_broadcast(p, &bias, 4, (int64_t[]){samples, 1, queries, keys}, &bias));
    bias.view.strides[2] = -(int64_t)sizeof(float);
    return bv_add_to_scores(p, &bias, a);
}

static bevel_status run_lengths(bevel_context *context, const void *plan, const bv_view *operands,
                                void *scratch) {
    float *bias = (float *)operands[1].data;
    for (int64_t sample = 0; sample < operands[1].shape[0]; sample++)
        for (int64_t key = 0; key < operands[1].shape[3]; key++)
            *bias++ = key < length_at(&operands[0], sample) ? 0 : -INFINITY;
    return BEVEL_OK;
}

static bevel_status add_lengths(bv_planner *p, const bv_value *lengths, bv_attention_values *a) {
    const int64_t samples = a->q.view.shape[0];
    bv_value bias;
    BV_TRY(bv_expect_type(p, lengths, BV_I64));
    BV_TRY(bv_expect_shape(bv_context_of(p), &lengths->view, 1, &samples, "[batch]"));
    BV_TRY(bv_new_value(p, BV_F32, 4, (int64_t[]){samples, 1, 1, a->k.view.shape[2]}, NULL, &bias));
    BV_TRY(bv_emit(p, &(bv_step_spec){run_lengths, BV_OPERANDS(lengths, &bias)}));
    return bv_add_to_scores(p, &bias, a);
}

/* ---- Attention ---- */

/* The optional output of the scores, at a stage from the scaled product to the softmax. */
static bevel_status plan_scores(bv_planner *p, const bv_attention_values *a, int64_t stage,
                                bv_value *out) {
    enum { PRODUCT, CAPPED, BIASED, WEIGHTS };
    if (stage < PRODUCT || stage > WEIGHTS)
        return BV_FAIL(bv_context_of(p), BEVEL_ERROR_VALUE,
                       "qk_matmul_output_mode is %" PRId64 ", expected 0 to 3", stage);
    const int64_t *q = a->q.view.shape, *k = a->k.view.shape;
    const bv_value transposed = bv_permuted(&a->k, (int[]){0, 1, 3, 2});
    const int64_t rows = bv_product(q[1] / bv_max(k[1], 1), q[2]);
    BV_TRY(bv_reshape(p, &a->q, 4, (int64_t[]){q[0], k[1], rows, q[3]}, out));
    BV_TRY(apply(p, "MatMul", out, &transposed, out));
    BV_TRY(bv_reshape(p, out, 4, (int64_t[]){q[0], q[1], q[2], k[2]}, out));
    BV_TRY(apply_number(p, "Mul", a->scoring.scale, out));
    if (stage >= CAPPED && a->scoring.softcap != 0) {
        BV_TRY(apply_number(p, "Div", a->scoring.softcap, out));
        BV_TRY(apply(p, "Tanh", out, NULL, out));
        BV_TRY(apply_number(p, "Mul", a->scoring.softcap, out));
    }
    if (stage >= BIASED && bv_is_given(&a->bias))
        BV_TRY(apply(p, "Add", out, &a->bias, out));
    if (stage >= BIASED && bv_is_given(&a->key_bias))
        BV_TRY(apply(p, "Add", out, &a->key_bias, out));
    if (stage < WEIGHTS)
        return BEVEL_OK;
    bv_value is_masked = *out;
    BV_TRY(apply_number(p, "Equal", -INFINITY, &is_masked));
    BV_TRY(apply(p, "Softmax", out, NULL, out));
    return bv_bias_where(p, &is_masked, true, 0, out, out);
}

static bevel_status plan_attention(bv_planner *p, const bv_node *node, const bv_value *in,
                                   bv_value *out) {
    bv_attention_values a = {.allows_int16 = bv_int_attribute(node, "int16", 0)};
    BV_TRY(split_heads(p, node, "q_num_heads", &in[Q], &a.q));
    BV_TRY(split_heads(p, node, "kv_num_heads", &in[K], &a.k));
    BV_TRY(split_heads(p, node, "kv_num_heads", &in[V], &a.v));
    const bool has_past = bv_is_given(&in[PAST_KEY]);
    if (has_past != bv_is_given(&in[PAST_VALUE]) || (has_past && bv_is_given(&in[LENGTHS])))
        return BV_FAIL(bv_context_of(p), BEVEL_ERROR_VALUE,
                       "past_key and past_value go together, and without nonpad_kv_seqlen");
    if (has_past) {
        BV_TRY(concatenate(p, &in[PAST_KEY], &a.k, 2, &a.k));
        BV_TRY(concatenate(p, &in[PAST_VALUE], &a.v, 2, &a.v));
    }
    a.scoring = (bv_scoring){
        .scale = bv_float_attribute(node, "scale", 1 / sqrtf((float)a.q.view.shape[3])),
        .softcap = bv_float_attribute(node, "softcap", 0),
        .zeroed = BV_ZERO_MASKED_ROWS};
    a.scoring.softcap = a.scoring.softcap > 0 ? a.scoring.softcap : 0;
    if (bv_is_given(&in[MASK]))
        BV_TRY(add_mask(p, in[MASK], &a));
    if (bv_is_given(&in[LENGTHS]))
        BV_TRY(add_lengths(p, &in[LENGTHS], &a));
    BV_TRY(add_window(p, node, in, &a));
    BV_TRY(bv_attend(p, &a, out));
    for (int i = 1; i < node->output_count && i < 3; i++)
        out[i] = i == 1 ? a.k : a.v;
    if (node->output_count > 3)
        BV_TRY(plan_scores(p, &a, bv_int_attribute(node, "qk_matmul_output_mode", 0), &out[3]));
    return in[Q].view.ndim == 3 ? join_heads(p, out) : BEVEL_OK;
}

/* ---- JaggedAttention(q, k, v [rows, heads, size], offsets), with is_causal and scale ---- */

/* Its operands are the offsets, the segments, and the length of the longest. */
static bevel_status run_segments(bevel_context *context, const void *plan, const bv_view *operands,
                                 void *scratch) {
    const bv_view *offsets = &operands[0];
    const int64_t rows = *(const int64_t *)plan, last = offsets->count - 1;
    bv_jagged_tokens *segments = (bv_jagged_tokens *)operands[1].data;
    int64_t longest = 0;
    for (int64_t i = 0, begin = 0; i <= last; i++) {
        const int64_t end = bv_load_index(BV_I64, offsets->data + i * offsets->strides[0]);
        if (end < (i == last ? rows : begin) || end > (i == 0 ? 0 : rows))
            return BV_FAIL(context, BEVEL_ERROR_INDEX,
                           "'%.100s'[%" PRId64 "] is %" PRId64
                           ", expected offsets that rise from 0 to %" PRId64,
                           offsets->name, i, end, rows);
        if (i > 0)
            segments[i - 1] = (bv_jagged_tokens){{0, end - begin}, begin};
        longest = bv_max(longest, end - begin);
        begin = end;
    }
    memcpy(operands[2].data, &longest, sizeof longest);
    return BEVEL_OK;
}

static bevel_status find_segments(bv_planner *p, const bv_value *offsets, int64_t rows,
                                  bv_attention_values *a) {
    enum { WORDS = sizeof(bv_jagged_tokens) / sizeof(int64_t) };
    bv_value longest;
    int count;
    BV_TRY(bv_expect_type(p, offsets, BV_I64));
    BV_TRY(bv_expect_dims(p, offsets, 1, 1));
    if (offsets->view.count == 0)
        return BV_FAIL(bv_context_of(p), BEVEL_ERROR_VALUE,
                       "'%.100s' is empty, expected [samples + 1] offsets", offsets->view.name);
    BV_TRY(bv_new_value(p, BV_I64, 2, (int64_t[]){offsets->view.count - 1, WORDS}, NULL,
                        &a->segments));
    BV_TRY(bv_new_value(p, BV_I64, 0, NULL, NULL, &longest));
    BV_TRY(bv_emit(p, &(bv_step_spec){run_segments, BV_PLAN(rows),
                                      BV_OPERANDS(offsets, &a->segments, &longest)}));
    return bv_read_ints(p, &longest, 1, &a->longest, &count);
}

static bevel_status plan_jagged_attention(bv_planner *p, const bv_node *node, const bv_value *in,
                                          bv_value *out) {
    static const bv_value no_inputs[LENGTHS + 1];
    bv_attention_values a = {0};
    for (int i = Q; i <= V; i++) {
        bv_value *x = (bv_value *[]){&a.q, &a.k, &a.v}[i];
        const int64_t *shape = in[i].view.shape;
        BV_TRY(bv_expect_dims(p, &in[i], 3, 3));
        BV_TRY(bv_expect_shape(bv_context_of(p), &in[i].view, 3,
                               (int64_t[]){in[Q].view.shape[0], shape[1], shape[2]},
                               "as many rows as the queries have"));
        BV_TRY(bv_reshape(p, &in[i], 4, (int64_t[]){1, shape[0], shape[1], shape[2]}, x));
        *x = bv_permuted(x, heads_and_tokens_swapped);
    }
    BV_TRY(find_segments(p, &in[V + 1], in[Q].view.shape[0], &a));
    a.scoring.scale = bv_float_attribute(node, "scale", 1 / sqrtf((float)a.q.view.shape[3]));
    BV_TRY(add_window(p, node, no_inputs, &a));
    BV_TRY(bv_attend(p, &a, out));
    const bv_value rows = bv_permuted(out, heads_and_tokens_swapped);
    return bv_reshape(p, &rows, 3, rows.view.shape + 1, out);
}

/* ---- RotaryEmbedding ---- */

/* To [batch, 1, tokens, pairs, 1]. */
static bevel_status read_angles(bv_planner *p, const bv_value *cache, const bv_value *positions,
                                const int64_t *x, int64_t pairs, bv_value *out) {
    *out = *cache;
    if (bv_is_given(positions))
        BV_TRY(apply(p, "Gather", cache, positions, out));
    const int last = out->view.ndim - 1;
    if (last < 0 || out->view.shape[last] != pairs)
        return BV_FAIL(bv_context_of(p), BEVEL_ERROR_VALUE,
                       "'%.100s' has shape %s, expected %" PRId64 " angles for each position",
                       cache->view.name, bv_shape_text(cache->view.ndim, cache->view.shape).letters,
                       pairs);
    BV_TRY(bv_broadcast(p, out, 3, (int64_t[]){x[0], x[2], pairs}, out));
    return bv_reshape(p, out, 5, (int64_t[]){x[0], 1, x[2], pairs, 1}, out);
}

/* Of a * b and c * d. */
static bevel_status combine_products(bv_planner *p, const char *kind, const bv_value *const f[4],
                                     bv_value *out) {
    bv_value second;
    BV_TRY(apply(p, "Mul", f[0], f[1], out));
    BV_TRY(apply(p, "Mul", f[2], f[3], &second));
    return apply(p, kind, out, &second, out);
}

static bevel_status plan_rotary(bv_planner *p, const bv_node *node, const bv_value *in,
                                bv_value *out) {
    bv_value x, cosines, sines, halves[2], turned[2];
    BV_TRY(bv_expect_type(p, in, BV_F32));
    BV_TRY(split_heads(p, node, "num_heads", in, &x));
    const int64_t *shape = x.view.shape, given = bv_int_attribute(node, "rotary_embedding_dim", 0);
    const int64_t size = given ? given : shape[3], pairs = size / 2;
    if (size < 0 || size > shape[3] || size % 2 != 0)
        return BV_FAIL(bv_context_of(p), BEVEL_ERROR_VALUE,
                       "cannot rotate %" PRId64 " of a head's %" PRId64 " features in pairs", size,
                       shape[3]);
    BV_TRY(read_angles(p, &in[1], &in[3], shape, pairs, &cosines));
    BV_TRY(read_angles(p, &in[2], &in[3], shape, pairs, &sines));
    const bool is_interleaved = bv_int_attribute(node, "interleaved", 0);
    for (int i = 0; i < 2; i++) {
        halves[i] = bv_sliced(&x, 3, is_interleaved ? i : i * pairs, pairs, is_interleaved ? 2 : 1);
        BV_TRY(bv_reshape(p, &halves[i], 5, (int64_t[]){shape[0], shape[1], shape[2], pairs, 1},
                          &halves[i]));
    }
    BV_TRY(combine_products(
        p, "Sub", (const bv_value *[]){&halves[0], &cosines, &halves[1], &sines}, &turned[0]));
    BV_TRY(combine_products(
        p, "Add", (const bv_value *[]){&halves[0], &sines, &halves[1], &cosines}, &turned[1]));
    BV_TRY(concatenate(p, &turned[0], &turned[1], is_interleaved ? 4 : 3, out));
    BV_TRY(bv_reshape(p, out, 4, (int64_t[]){shape[0], shape[1], shape[2], size}, out));
    if (size < shape[3]) {
        const bv_value rest = bv_sliced(&x, 3, size, shape[3] - size, 1);
        BV_TRY(concatenate(p, out, &rest, 3, out));
    }
    return in->view.ndim == 3 ? join_heads(p, out) : BEVEL_OK;
}

const bv_node_kind bv_attention_nodes[] = {
    {"Attention", plan_attention, 3, 7, 4,
     "int16:int is_causal:int kv_num_heads:int left_window_size:int q_num_heads:int "
     "qk_matmul_output_mode:int right_window_size:int scale:float softcap:float "
     "softmax_precision:int"},
    {"JaggedAttention", plan_jagged_attention, 4, 4, 1, "is_causal:int scale:float"},
    {"RotaryEmbedding", plan_rotary, 3, 4, 1,
     "interleaved:int num_heads:int rotary_embedding_dim:int"},
    {0},
};

#include "network/attention.h"

#include "network/padding.h"

static const int token_major[] = {0, 2, 1, 3};

bv_value bv_without_repeats(const bv_value *x, int ndim) {
    bv_value out = *x;
    const int added = (int)bv_max(ndim - x->view.ndim, 0);
    out.view.ndim += added;
    for (int d = 0; d < out.view.ndim; d++) {
        out.view.shape[d] = d < added ? 1 : x->view.shape[d - added];
        out.view.strides[d] = d < added ? 0 : x->view.strides[d - added];
    }
    for (int d = 0; d < out.view.ndim && out.view.count > 0; d++)
        if (out.view.strides[d] == 0)
            out = bv_sliced(&out, d, 0, 1, 1);
    return out;
}

bevel_status bv_bias_where(bv_planner *p, const bv_value *mask, bool when, float bias,
                           const bv_value *otherwise, bv_value *out) {
    const bv_value condition = bv_without_repeats(mask, 0);
    bv_value choices[2];
    BV_TRY(bv_known_value(p, BV_F32, 0, NULL, &bias, &choices[when]));
    if (otherwise)
        choices[!when] = *otherwise;
    else
        BV_TRY(bv_known_value(p, BV_F32, 0, NULL, &(float){0}, &choices[!when]));
    return bv_apply(
        p, &(bv_application){"Where", BV_OPERANDS(&condition, &choices[1], &choices[0])}, out);
}

/* As exporters leave them where there is no mask. */
static bevel_status is_known_to_be_zero(bv_planner *p, const bv_value *x, bool *is_zero) {
    const float *data;
    *is_zero = bv_is_known(x) && bv_has_order(x, NULL);
    if (*is_zero)
        BV_TRY(bv_contents(p, x, &data));
    for (int64_t i = 0; *is_zero && i < x->view.count; i++)
        *is_zero = data[i] == 0;
    return BEVEL_OK;
}

/* A key mask is kept apart, since its sum with a bias for each head is as large as the scores. */
bevel_status bv_add_to_scores(bv_planner *p, const bv_value *term, bv_attention_values *a) {
    const bv_value x = bv_without_repeats(term, 4);
    bool is_zero;
    BV_TRY(bv_expect_type(p, &x, BV_F32));
    BV_TRY(bv_expect_ndim(bv_context_of(p), &x.view, 4, "[batch, heads, queries, keys] at most"));
    BV_TRY(is_known_to_be_zero(p, &x, &is_zero));
    bv_value *sum = x.view.shape[2] == 1 ? &a->key_bias : &a->bias;
    if (is_zero)
        return BEVEL_OK;
    if (bv_is_given(sum))
        return bv_apply(p, &(bv_application){"Add", BV_OPERANDS(sum, &x)}, sum);
    *sum = x;
    return BEVEL_OK;
}

static bevel_status run_attention(bevel_context *context, const void *plan, const bv_view *operands,
                                  void *scratch) {
    bv_run_attention(context, plan,
                     (bv_attention_operands){&operands[0],
                                             &operands[1],
                                             &operands[2],
                                             &operands[3],
                                             {&operands[4], &operands[5]},
                                             (const bv_jagged_tokens *)operands[6].data,
                                             (const bv_jagged_tokens *)operands[7].data},
                     scratch);
    return BEVEL_OK;
}

static bevel_status read_sizes(bv_planner *p, const bv_attention_values *a, bv_attention *sizes) {
    bevel_context *context = bv_context_of(p);
    for (int i = 0; i < 3; i++) {
        const bv_value *x = (const bv_value *[]){&a->q, &a->k, &a->v}[i];
        BV_TRY(bv_expect_type(p, x, BV_F32));
        BV_TRY(bv_expect_ndim(context, &x->view, 4, "[batch, heads, tokens, size]"));
    }
    const int64_t *q = a->q.view.shape, *k = a->k.view.shape, value_size = a->v.view.shape[3];
    BV_TRY(bv_expect_shape(context, &a->k.view, 4, (int64_t[]){q[0], k[1], k[2], q[3]},
                           "the queries' batch and head size"));
    BV_TRY(bv_expect_shape(context, &a->v.view, 4, (int64_t[]){q[0], k[1], k[2], value_size},
                           "the keys' batch, heads and tokens"));
    if (q[1] > 0 && (k[1] == 0 || q[1] % k[1] != 0))
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "%" PRId64 " heads of queries cannot share %" PRId64 " heads of keys", q[1],
                       k[1]);
    *sizes = (bv_attention){
        q[0],       q[1],           q[2], k[2], q[3], value_size, q[1] / bv_max(k[1], 1),
        a->scoring, a->allows_int16};
    return BEVEL_OK;
}

static bevel_status broadcast_bias(bv_planner *p, const bv_attention *s, bv_value *bias) {
    if (bv_is_given(bias))
        return bv_broadcast(p, bias, 4, (int64_t[]){s->samples, s->heads, s->queries, s->keys},
                            bias);
    *bias = (bv_value){0};
    return BEVEL_OK;
}

bevel_status bv_attend(bv_planner *p, const bv_attention_values *values, bv_value *out) {
    bv_attention_values a = *values;
    bv_attention sizes;
    BV_TRY(read_sizes(p, &a, &sizes));
    int64_t shape[] = {sizes.samples, sizes.heads, sizes.queries, sizes.value_size};
    const bv_value *segments = bv_is_given(&a.segments) ? &a.segments : NULL;
    if (segments) {
        sizes.samples = segments->view.shape[0];
        sizes.queries = sizes.keys = a.longest;
    }
    BV_TRY(broadcast_bias(p, &sizes, &a.bias));
    BV_TRY(broadcast_bias(p, &sizes, &a.key_bias));
    if (a.key_bias.view.ndim > 0)
        a.key_bias.view.strides[2] = 0;
    if (sizes.keys == 0 || !shape[0] || !shape[1] || !shape[2] || !shape[3]) {
        BV_TRY(bv_known_value(p, BV_F32, 0, NULL, &(float){0}, out));
        return bv_broadcast(p, out, 4, shape, out);
    }

    bv_live_tokens *queries = bv_live_tokens_of(&a.q);
    bv_live_tokens *keys = bv_live_tokens_of(bv_live_tokens_of(&a.k) ? &a.k : &a.v);
    if (queries) {
        BV_TRY(bv_live_rows_of_heads(p, queries, &a.q));
        shape[0] = 1;
        shape[2] = queries->rows;
    }
    if (keys) {
        BV_TRY(bv_live_rows_of_heads(p, keys, &a.k));
        BV_TRY(bv_live_rows_of_heads(p, keys, &a.v));
        BV_TRY(bv_check_hidden_keys(p, keys, queries, &a.bias, &a.key_bias));
    }
    bv_attention_plan plan;
    bv_plan_attention(bv_context_of(p), &sizes, (bv_attention_mask){&a.bias.view, &a.key_bias.view},
                      segments || queries || keys, &plan);
    BV_TRY(bv_new_value(p, BV_F32, 4, shape, token_major, out));
    BV_TRY(bv_emit(p, &(bv_step_spec){run_attention, BV_PLAN(plan), .scratch = plan.scratch,
                                      BV_OPERANDS(&a.q, &a.k, &a.v, out, &a.bias, &a.key_bias,
                                                  queries ? &queries->spans : segments,
                                                  keys ? &keys->spans : segments)}));
    return queries ? bv_as_padded(p, queries, (bv_token_axes){0, 2}, out) : BEVEL_OK;
}

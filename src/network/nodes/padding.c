/* SkipPadding(x, mask) is x, perhaps as a padded value: see padding.h. The mask is additive, or a
 * boolean one that hides a key where it equals `hides`. With `is_seen`, an output has every token,
 * so only the option skip_padding lets it skip. The mask is just a guess, which attention checks.
 */
#include "network/padding.h"

#include <math.h>

#include "network/attention.h"
#include "network/plan.h"

/* Older exports mask with -10000, which hides a key from any scores but far-fetched ones. */
static float hiding_bias(bv_planner *p) {
    return bv_padding_of(p)->is_asked ? -9000 : BV_HIDING_BIAS;
}

static bool hides_other_keys(bv_attention_mask mask, const int64_t shape[4], int64_t sample,
                             bv_token_span queries, bv_token_span keys, float hiding) {
    const int64_t heads = bv_mask_varies(mask, 1) ? shape[1] : 1;
    if (keys.end - keys.begin == shape[3] || queries.begin == queries.end)
        return true;
    for (int64_t head = 0; head < heads; head++) {
        const bv_token_span visible =
            bv_visible_keys(mask, sample, head, queries, (bv_token_span){0, shape[3]}, hiding);
        if (visible.begin < keys.begin || visible.end > keys.end)
            return false;
    }
    return true;
}

/* ---- Finding the live tokens ---- */

typedef struct search_plan {
    float hiding;
    bool keeps_first;
} search_plan;

/* All that the rest of the plan depends on. */
typedef struct summary {
    int64_t rows, has_first_tokens, has_hidden_tokens;
} summary;

static void find_hidden_keys(const bv_view *mask, int64_t sample, float hiding, char *hidden) {
    const int64_t *strides = mask->strides, keys = mask->shape[3], step = strides[3];
    memset(hidden, true, keys);
    for (int64_t head = 0; head < mask->shape[1]; head++)
        for (int64_t query = 0; query < mask->shape[2]; query++) {
            const char *row =
                mask->data + sample * strides[0] + head * strides[1] + query * strides[2];
            if (query > 0 && step == sizeof(float) && !memcmp(row, row - strides[2], keys * step))
                continue;
            for (int64_t key = 0; key < keys; key++)
                hidden[key] = (char)(hidden[key] && *(const float *)(row + key * step) <= hiding);
        }
}

static bv_token_span find_span(const search_plan *plan, const bv_view *mask, int64_t sample,
                               const char *hidden) {
    const bv_token_span all = {0, mask->shape[3]};
    bv_token_span span = all;
    while (span.end > 0 && hidden[span.end - 1])
        span.end--;
    while (!plan->keeps_first && span.begin < span.end && hidden[span.begin])
        span.begin++;
    if (span.end == 0)
        return plan->keeps_first ? all : span;
    /* A query that sees no key weighs them all. */
    const bv_token_span queries =
        mask->shape[2] == all.end ? span : (bv_token_span){0, mask->shape[2]};
    return hides_other_keys((bv_attention_mask){mask, &(bv_view){0}}, mask->shape, sample, queries,
                            span, plan->hiding)
               ? span
               : all;
}

static bevel_status run_search(bevel_context *context, const void *plan, const bv_view *operands,
                               void *scratch) {
    const bv_view *mask = &operands[0];
    const int64_t samples = mask->shape[0], tokens = mask->shape[3];
    bv_jagged_tokens *spans = (bv_jagged_tokens *)operands[1].data;
    summary found = {0, true, false};
    for (int64_t sample = 0; sample < samples; sample++) {
        char *hidden = operands[2].data + sample * tokens;
        find_hidden_keys(mask, sample, ((const search_plan *)plan)->hiding, hidden);
        bv_token_span span = find_span(plan, mask, sample, hidden);
        if (sample == samples - 1 && found.rows + span.end == 0) /* so that no value is empty */
            span.end = tokens;
        spans[sample] = (bv_jagged_tokens){span, found.rows};
        found.rows += span.end - span.begin;
        found.has_first_tokens &= span.begin == 0 && span.end > 0;
        found.has_hidden_tokens |= memchr(hidden, true, tokens) != NULL;
    }
    memcpy(operands[3].data, &found, sizeof found);
    return BEVEL_OK;
}

static bevel_status search(bv_planner *p, const bv_value *mask, bv_live_tokens *live,
                           const summary **found) {
    const search_plan plan = {hiding_bias(p), bv_padding_of(p)->skipping == BV_SKIP_TRAILING};
    const int64_t span_size = sizeof(bv_jagged_tokens) / sizeof(int64_t);
    bv_value result;
    BV_TRY(bv_new_value(p, BV_I64, 2, (int64_t[]){live->samples, span_size}, NULL, &live->spans));
    BV_TRY(
        bv_new_value(p, BV_BOOL, 2, (int64_t[]){live->samples, live->tokens}, NULL, &live->hidden));
    BV_TRY(
        bv_new_value(p, BV_I64, 1, (int64_t[]){sizeof **found / sizeof(int64_t)}, NULL, &result));
    live->spans.storage->last_node = live->hidden.storage->last_node = INT64_MAX;
    BV_TRY(bv_emit(p, &(bv_step_spec){run_search, BV_PLAN(plan),
                                      BV_OPERANDS(mask, &live->spans, &live->hidden, &result)}));
    return bv_contents(p, &result, found);
}

/* 0 unless x is [samples, tokens, features] or [samples * tokens, features] for the mask's keys. */
static int64_t count_samples(const bv_view *x, const bv_view *mask) {
    if (x->count == 0 || mask->count == 0 || mask->ndim != 4 || mask->shape[3] == 1)
        return 0;
    const int64_t tokens = mask->shape[3];
    const int64_t samples = x->ndim == 3 && x->shape[1] == tokens       ? x->shape[0]
                            : x->ndim == 2 && x->shape[0] % tokens == 0 ? x->shape[0] / tokens
                                                                        : 0;
    return mask->shape[0] == 1 || mask->shape[0] == samples ? samples : 0;
}

static bevel_status plan_skip_padding(bv_planner *p, const bv_node *node, const bv_value *in,
                                      bv_value *out) {
    bv_padding_state *state = bv_padding_of(p);
    bv_value mask = bv_without_repeats(&in[1], 4);
    *out = *in;
    const int64_t samples = count_samples(&in->view, &mask.view);
    if (state->skipping == BV_SKIP_NOTHING || samples == 0 || bv_live_tokens_of(in) ||
        bv_live_tokens_of(&mask) || bv_is_known(&mask) || !(mask.view.type & (BV_F32 | BV_BOOL)) ||
        (bv_int_attribute(node, "is_seen", 0) && !state->is_asked))
        return BEVEL_OK;
    if (mask.view.type == BV_BOOL)
        BV_TRY(bv_bias_where(p, &mask, bv_int_attribute(node, "hides", 0), -INFINITY, NULL, &mask));
    bv_view wide = mask.view;
    wide.shape[0] = samples;
    BV_TRY(bv_broadcast(p, &mask, 4, wide.shape, &mask));

    bv_live_tokens *live;
    const summary *found;
    BV_TRY(bv_scratch_take(bv_context_of(p), 1, sizeof *live, &live));
    *live = (bv_live_tokens){samples, wide.shape[3]};
    BV_TRY(search(p, &mask, live, &found));
    live->rows = found->rows;
    live->has_first_tokens = found->has_first_tokens;
    if (live->rows == live->samples * live->tokens &&
        !(state->is_asked && found->has_hidden_tokens))
        return BEVEL_OK;
    state->has_skipped = true;
    state->has_skipped_first |= !live->has_first_tokens;
    const bv_token_axes axes = {in->view.ndim - 3, in->view.ndim - 2};
    BV_TRY(bv_gather_live_rows(p, live, axes, out));
    return bv_as_padded(p, live, axes, out);
}

/* ---- Checking them against each attention's mask ---- */

static bevel_status run_check(bevel_context *context, const void *plan, const bv_view *operands,
                              void *scratch) {
    const bv_attention_mask mask = {&operands[0], &operands[1]};
    const int64_t *shape = operands[!operands[0].data].shape;
    const bv_jagged_tokens *keys = (const bv_jagged_tokens *)operands[2].data;
    const bv_jagged_tokens *queries = (const bv_jagged_tokens *)operands[3].data;
    bool hides = true;
    for (int64_t sample = 0; sample < shape[0] && hides; sample++)
        hides = hides_other_keys(mask, shape, sample,
                                 queries ? queries[sample].span : (bv_token_span){0, shape[2]},
                                 keys[sample].span, *(const float *)plan);
    *operands[4].data = (char)hides;
    return BEVEL_OK;
}

static bool is_same_bias(const bv_value *a, const bv_value *b) {
    return a->storage == b->storage && a->offset == b->offset &&
           memcmp(a->view.shape, b->view.shape, 4 * sizeof(int64_t)) == 0 &&
           memcmp(a->view.strides, b->view.strides, 4 * sizeof(int64_t)) == 0;
}

bevel_status bv_check_hidden_keys(bv_planner *p, bv_live_tokens *keys,
                                  const bv_live_tokens *queries, const bv_value *bias,
                                  const bv_value *key_bias) {
    if (!bv_is_given(bias) && !bv_is_given(key_bias))
        return BV_PADDING_IS_SEEN(p);
    if (keys == queries && is_same_bias(bias, &keys->checked[0]) &&
        is_same_bias(key_bias, &keys->checked[1]))
        return BEVEL_OK;
    const float hiding = hiding_bias(p);
    const char *hides;
    bv_value flag;
    BV_TRY(bv_new_value(p, BV_BOOL, 0, NULL, NULL, &flag));
    BV_TRY(bv_emit(p, &(bv_step_spec){run_check, BV_PLAN(hiding),
                                      BV_OPERANDS(bias, key_bias, &keys->spans,
                                                  queries ? &queries->spans : NULL, &flag)}));
    BV_TRY(bv_contents(p, &flag, &hides));
    if (keys == queries) {
        keys->checked[0] = *bias;
        keys->checked[1] = *key_bias;
    }
    bv_padding_of(p)->failed_a_check |= !*hides;
    return *hides ? BEVEL_OK : BV_PADDING_IS_SEEN(p);
}

const bv_node_kind bv_padding_nodes[] = {
    {"SkipPadding", plan_skip_padding, 2, 2, 1, "hides:int is_seen:int"},
    {0},
};

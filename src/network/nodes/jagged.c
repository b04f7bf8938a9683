/* FBGEMM's conversions between jagged and padded tensors, with int64 offsets [samples + 1]:
 *
 *     JaggedToPadded(values[rows, ...], offsets, length, padding?) gives [samples, length, ...].
 *         It cuts longer samples, and pads shorter ones at the end, by default with zeros.
 *     PaddedToJagged(x[samples, length, ...], offsets) gives [the last offset, ...], with zeros for
 *         the rows past `length`.
 *     SamplesOfRows(offsets) gives int64 [the last offset]: the sample of each row.
 *
 * Rows of floats are not padded unless something reads the padding: see padding.h. */
#include "dense/attention.h"
#include "network/nodes/indexing.h"
#include "network/plan.h"

/* ---- Offsets ---- */

static bevel_status expect_offsets(bv_planner *p, const bv_value *given, bv_value *offsets) {
    BV_TRY(bv_expect_type(p, given, BV_I64));
    BV_TRY(bv_expect_dims(p, given, 1, 1));
    if (given->view.count == 0)
        return BV_FAIL(bv_context_of(p), BEVEL_ERROR_VALUE,
                       "'%.100s' is empty, expected [samples + 1] offsets", given->view.name);
    return bv_in_order(p, given, NULL, offsets);
}

static bevel_status read_total(bv_planner *p, const bv_value *offsets, int64_t *rows) {
    const bv_value last = bv_sliced(offsets, 0, offsets->view.count - 1, 1, 1);
    int count;
    return bv_read_ints(p, &last, 1, rows, &count);
}

/* The rows of a sample, which are checked where they are used. */
static bevel_status read_bounds(bevel_context *context, const bv_view *offsets, int64_t sample,
                                int64_t rows, bv_token_span *bounds) {
    const char *at = offsets->data + sample * (int64_t)sizeof(int64_t);
    *bounds = (bv_token_span){bv_load_index(BV_I64, at), bv_load_index(BV_I64, at + 8)};
    if (0 <= bounds->begin && bounds->begin <= bounds->end && bounds->end <= rows)
        return BEVEL_OK;
    return BV_FAIL(context, BEVEL_ERROR_INDEX,
                   "'%.100s' gives sample %" PRId64 " the rows %" PRId64 " to %" PRId64
                   ", of %" PRId64,
                   offsets->name, sample, bounds->begin, bounds->end, rows);
}

/* Of a dense view, along its first `outer` axes. */
static int64_t bytes_per_row(const bv_view *x, int outer) {
    int64_t bytes = bv_type_size(x->type);
    for (int d = outer; d < x->ndim; d++)
        bytes = bv_product(bytes, x->shape[d]);
    return bytes;
}

/* ---- Padding ---- */

/* Its operands are the values, the offsets, the padding or none, the spans or none, and the result.
 * With spans that has only their rows. */
static bevel_status run_padding(bevel_context *context, const void *plan, const bv_view *operands,
                                void *scratch) {
    const bv_view *values = &operands[0], *padding = &operands[2], *out = &operands[4];
    const bv_jagged_tokens *spans = (const bv_jagged_tokens *)operands[3].data;
    const int64_t row_bytes = bytes_per_row(values, 1), size = bv_type_size(values->type);
    char *to = out->data;
    for (int64_t sample = 0; sample < operands[1].count - 1; sample++) {
        bv_token_span bounds;
        BV_TRY(read_bounds(context, &operands[1], sample, values->shape[0], &bounds));
        const int64_t length = spans ? spans[sample].span.end : out->shape[1];
        const int64_t bytes = bv_min(bounds.end - bounds.begin, length) * row_bytes;
        if (bytes > 0)
            memcpy(to, values->data + bounds.begin * row_bytes, bytes);
        if (!padding->data)
            memset(to + bytes, 0, length * row_bytes - bytes);
        for (int64_t at = bytes; padding->data && at < length * row_bytes; at += size)
            bv_move_bytes(to + at, padding->data, size);
        to += length * row_bytes;
    }
    return BEVEL_OK;
}

/* All that the rest of the plan depends on. */
typedef struct span_summary {
    int64_t rows, is_as_before, has_empty_samples;
} span_summary;

/* An empty sample keeps one token of padding, which is where most models look for its last. If
 * that fails it keeps them all, which spares the other samples their padding. */
typedef struct span_plan {
    int64_t length, length_if_empty;
} span_plan;

/* Its operands are the offsets, some earlier spans or none, the spans and their summary. */
static bevel_status run_spans(bevel_context *context, const void *plan, const bv_view *operands,
                              void *scratch) {
    const span_plan *limits = plan;
    const int64_t samples = operands[0].count - 1;
    bv_jagged_tokens *spans = (bv_jagged_tokens *)operands[2].data;
    span_summary found = {0};
    for (int64_t sample = 0; sample < samples; sample++) {
        bv_token_span bounds;
        BV_TRY(read_bounds(context, &operands[0], sample, INT64_MAX, &bounds));
        const int64_t length = bv_min(bounds.end - bounds.begin, limits->length);
        spans[sample] =
            (bv_jagged_tokens){{0, length > 0 ? length : limits->length_if_empty}, found.rows};
        found.has_empty_samples |= length == 0;
        found.rows += spans[sample].span.end;
    }
    found.is_as_before =
        operands[1].data && memcmp(operands[1].data, spans, samples * sizeof *spans) == 0;
    memcpy(operands[3].data, &found, sizeof found);
    return BEVEL_OK;
}

/* Features of one history, such as its items and their categories, share their live tokens, so that
 * they can be added. */
static bevel_status find_live_tokens(bv_planner *p, const bv_value *offsets, int64_t length,
                                     bv_live_tokens **live) {
    enum { WORD = sizeof(int64_t) };
    const int64_t samples = offsets->view.count - 1;
    bv_padding_state *state = bv_padding_of(p);
    const span_plan plan = {length, state->skipping == BV_SKIP_BOTH_ENDS ? 1 : length};
    bv_live_tokens *before = state->last_jagged;
    const bool may_share = before && before->samples == samples && before->tokens == length;
    const span_summary *found;
    bv_value spans, summary;
    BV_TRY(bv_new_value(p, BV_I64, 2, (int64_t[]){samples, sizeof(bv_jagged_tokens) / WORD}, NULL,
                        &spans));
    BV_TRY(bv_new_value(p, BV_I64, 1, (int64_t[]){sizeof *found / WORD}, NULL, &summary));
    spans.storage->last_node = INT64_MAX;
    BV_TRY(bv_emit(p, &(bv_step_spec){run_spans, BV_PLAN(plan),
                                      BV_OPERANDS(offsets, may_share ? &before->spans : NULL,
                                                  &spans, &summary)}));
    BV_TRY(bv_contents(p, &summary, &found));
    state->has_skipped_first |= found->has_empty_samples && plan.length_if_empty < length;
    *live = before;
    if (found->is_as_before)
        return BEVEL_OK;
    BV_TRY(bv_scratch_take(bv_context_of(p), 1, sizeof **live, live));
    **live = (bv_live_tokens){samples, length, found->rows, spans, .has_first_tokens = true};
    state->last_jagged = *live;
    return BEVEL_OK;
}

static bevel_status plan_jagged_to_padded(bv_planner *p, const bv_node *node, const bv_value *in,
                                          bv_value *out) {
    bv_value values, offsets;
    int64_t length = -1;
    int count;
    BV_TRY(bv_expect_dims(p, in, 1, BEVEL_MAX_DIMS - 1));
    BV_TRY(bv_in_order(p, in, NULL, &values));
    BV_TRY(expect_offsets(p, &in[1], &offsets));
    BV_TRY(bv_read_ints(p, &in[2], 1, &length, &count));
    if (bv_is_given(&in[3])) {
        BV_TRY(bv_expect_type(p, &in[3], values.view.type));
        BV_TRY(bv_expect_dims(p, &in[3], 0, 0));
    }
    bevel_shape shape = {.ndim = 2, .sizes = {offsets.view.count - 1, length}};
    bv_view whole;
    BV_TRY(bv_append_sizes(p, &shape, values.view.shape + 1, values.view.ndim - 1));
    BV_TRY(bv_view_of_shape(bv_context_of(p), "the result", values.view.type, shape.ndim,
                            shape.sizes, &whole));

    bv_padding_state *state = bv_padding_of(p);
    bv_live_tokens *live = NULL;
    if (state->skipping != BV_SKIP_NOTHING && whole.type == BV_F32 && whole.ndim > 2 &&
        whole.count > 0 && length > 1 && !bv_is_given(&in[3]) && !bv_is_known(&offsets))
        BV_TRY(find_live_tokens(p, &offsets, length, &live));
    if (live && live->rows == live->samples * live->tokens)
        live = NULL;
    if (live) {
        state->has_skipped = true;
        shape.sizes[0] = 1;
        shape.sizes[1] = live->rows;
    }
    BV_TRY(bv_new_value(p, whole.type, shape.ndim, shape.sizes, NULL, out));
    if (whole.count > 0)
        BV_TRY(
            bv_emit(p, &(bv_step_spec){run_padding, BV_OPERANDS(&values, &offsets, &in[3],
                                                                live ? &live->spans : NULL, out)}));
    if (!live)
        return BEVEL_OK;
    BV_TRY(bv_as_padded(p, live, (bv_token_axes){0, 1}, out));
    out->storage->padded->are_others_zero = true;
    return BEVEL_OK;
}

/* ---- Unpadding ---- */

static bevel_status run_unpadding(bevel_context *context, const void *plan, const bv_view *operands,
                                  void *scratch) {
    const bv_view *x = &operands[0], *out = &operands[2];
    const int64_t row_bytes = bytes_per_row(x, 2), length = x->shape[1];
    memset(out->data, 0, out->shape[0] * row_bytes);
    for (int64_t sample = 0; sample < x->shape[0]; sample++) {
        bv_token_span bounds;
        BV_TRY(read_bounds(context, &operands[1], sample, out->shape[0], &bounds));
        const int64_t rows = bv_min(bounds.end - bounds.begin, length);
        if (rows > 0)
            memcpy(out->data + bounds.begin * row_bytes, x->data + sample * length * row_bytes,
                   rows * row_bytes);
    }
    return BEVEL_OK;
}

static bevel_status plan_padded_to_jagged(bv_planner *p, const bv_node *node, const bv_value *in,
                                          bv_value *out) {
    bv_value x, offsets;
    bevel_shape shape = {.ndim = 1};
    BV_TRY(bv_expect_dims(p, in, 2, BEVEL_MAX_DIMS));
    BV_TRY(expect_offsets(p, &in[1], &offsets));
    BV_TRY(bv_expect_shape(bv_context_of(p), &offsets.view, 1, (int64_t[]){in->view.shape[0] + 1},
                           "[samples + 1]"));
    BV_TRY(read_total(p, &offsets, shape.sizes));
    BV_TRY(bv_append_sizes(p, &shape, in->view.shape + 2, in->view.ndim - 2));
    BV_TRY(bv_in_order(p, in, NULL, &x));
    BV_TRY(bv_new_value(p, x.view.type, shape.ndim, shape.sizes, NULL, out));
    return out->view.count > 0
               ? bv_emit(p, &(bv_step_spec){run_unpadding, BV_OPERANDS(&x, &offsets, out)})
               : BEVEL_OK;
}

static bevel_status run_samples(bevel_context *context, const void *plan, const bv_view *operands,
                                void *scratch) {
    int64_t *samples = (int64_t *)operands[1].data;
    memset(samples, 0, operands[1].count * sizeof *samples);
    for (int64_t sample = 0; sample < operands[0].count - 1; sample++) {
        bv_token_span bounds;
        BV_TRY(read_bounds(context, &operands[0], sample, operands[1].count, &bounds));
        for (int64_t row = bounds.begin; row < bounds.end; row++)
            samples[row] = sample;
    }
    return BEVEL_OK;
}

static bevel_status plan_samples_of_rows(bv_planner *p, const bv_node *node, const bv_value *in,
                                         bv_value *out) {
    bv_value offsets;
    int64_t rows;
    BV_TRY(expect_offsets(p, in, &offsets));
    BV_TRY(read_total(p, &offsets, &rows));
    BV_TRY(bv_new_value(p, BV_I64, 1, &rows, NULL, out));
    return bv_emit(p, &(bv_step_spec){run_samples, BV_OPERANDS(&offsets, out)});
}

const bv_node_kind bv_jagged_nodes[] = {
    {"JaggedToPadded", plan_jagged_to_padded, 3, 4, 1},
    {"PaddedToJagged", plan_padded_to_jagged, 2, 2, 1},
    {"SamplesOfRows", plan_samples_of_rows, 1, 1, 1},
    {0},
};

/* Scores exist for one block of queries at a time, and the backward pass computes them again. It
 * gives a whole segment of one head to a worker, which so adds up the gradients of the keys and
 * values in a fixed order, without atomics. */
#include "jagged/attention.h"

#include <math.h>

#include "core/copy.h"
#include "jagged/operands.h"

enum { BLOCK = BV_SCORE_COLUMNS, ROWS_PER_TASK = 2 * BLOCK, VALUES_PER_WORKER = 4 << 10 };

void bv_plan_jagged_attention(const bevel_context *context, const bv_view *q, const bv_view *v,
                              int64_t longest, const bevel_attention_options *options,
                              bv_jagged_attention_plan *plan) {
    const bv_type type = bv_arithmetic_type(q->type);
    const int64_t size = q->shape[q->ndim - 1], row = BLOCK * bv_type_size(type);
    *plan = (bv_jagged_attention_plan){.kernels = bv_segment_arithmetic_for(context, type),
                                       .type = type,
                                       .rows = q->shape[0],
                                       .heads = q->ndim > 2 ? q->shape[1] : 1,
                                       .size = size,
                                       .value_size = v->shape[v->ndim - 1],
                                       .scale = isnan(options->scale) ? 1 / sqrt((double)size)
                                                                      : options->scale,
                                       .causal = options->causal,
                                       .workers = bv_workers(context, q->count, VALUES_PER_WORKER)};
    int64_t *bytes = &plan->workspace_bytes;
    plan->transposed = bv_reserve(bytes, bv_max(size, plan->value_size), row);
    plan->scores = bv_reserve(bytes, longest, row);
    plan->score_gradients = bv_reserve(bytes, longest, row);
    plan->scratch = bv_product(plan->workers, *bytes);
}

typedef struct attention_job {
    const bevel_context *context;
    const bv_jagged_attention_plan *plan;
    const bv_indices *offsets;
    const bv_jagged_attention_data *data;
    char *workspaces;
} attention_job;

/* Some queries of one head, and the keys of their segment that they see. */
typedef struct query_block {
    const attention_job *job;
    char *workspace;
    int64_t head, first_query, queries, first_key, keys;
} query_block;

static char *row_at(const query_block *b, const char *operand, int64_t row, int64_t size) {
    const bv_jagged_attention_plan *plan = b->job->plan;
    return (char *)operand + (row * plan->heads + b->head) * size * bv_type_size(plan->type);
}

/* scores[key][query] = by_key[key] . by_query[query] */
static void score(const query_block *b, const char *by_key, const char *by_query, int64_t size,
                  void *scores) {
    const bv_jagged_attention_plan *plan = b->job->plan;
    const int64_t stride = plan->heads * size, item = bv_type_size(plan->type);
    void *transposed = bv_slot_at(b->workspace, plan->transposed);
    const bv_matrix rows =
        bv_row_major(row_at(b, by_query, b->first_query, size), plan->type, stride * item);
    bv_copy_matrix(b->job->context, size, b->queries, bv_transposed(rows),
                   bv_row_major(transposed, plan->type, BLOCK * item));
    plan->kernels->multiply(&(bv_segment_product){b->keys, b->queries, size,
                                                  row_at(b, by_key, b->first_key, size), stride, 1,
                                                  transposed, BLOCK, scores, BLOCK});
}

/* by_query = scores' by_key */
static void sum_over_keys(const query_block *b, const void *scores, const char *by_key,
                          int64_t size, char *by_query) {
    const int64_t stride = b->job->plan->heads * size;
    b->job->plan->kernels->multiply(&(bv_segment_product){
        b->queries, size, b->keys, scores, 1, BLOCK, row_at(b, by_key, b->first_key, size), stride,
        row_at(b, by_query, b->first_query, size), stride});
}

/* by_key = scores by_query, or += */
static void sum_over_queries(const query_block *b, const void *scores, const char *by_query,
                             int64_t size, char *by_key, bool accumulates) {
    const int64_t stride = b->job->plan->heads * size;
    b->job->plan->kernels->multiply(&(bv_segment_product){
        b->keys, size, b->queries, scores, BLOCK, 1, row_at(b, by_query, b->first_query, size),
        stride, row_at(b, by_key, b->first_key, size), stride, accumulates});
}

/* The block that starts at row `first` of the segment from `begin` to `end`. */
static void attend(query_block *b, int64_t begin, int64_t first, int64_t end) {
    const bv_jagged_attention_plan *plan = b->job->plan;
    const bv_jagged_attention_data *d = b->job->data;
    b->first_query = first;
    b->queries = bv_min(BLOCK, end - first);
    b->first_key = begin;
    b->keys = (plan->causal ? first + b->queries : end) - begin;
    const bv_score_block weights = {bv_slot_at(b->workspace, plan->scores), b->keys, b->queries,
                                    plan->causal ? first - begin : b->keys, plan->scale};
    score(b, d->k, d->q, plan->size, weights.scores);
    plan->kernels->softmax(&weights);
    if (!d->grad_q) {
        sum_over_keys(b, weights.scores, d->v, plan->value_size, d->out);
        return;
    }
    void *gradients = bv_slot_at(b->workspace, plan->score_gradients);
    const bool accumulates = first + b->queries < end;
    score(b, d->v, d->out, plan->value_size, gradients);
    plan->kernels->softmax_backward(&weights, gradients);
    sum_over_queries(b, weights.scores, d->out, plan->value_size, d->grad_v, accumulates);
    sum_over_queries(b, gradients, d->q, plan->size, d->grad_k, accumulates);
    sum_over_keys(b, gradients, d->k, plan->size, d->grad_q);
}

static int64_t segment_of(const bv_indices *offsets, int64_t row) {
    int64_t low = 0;
    for (int64_t count = offsets->count; count > 1; count -= count / 2)
        low += bv_index_at(offsets, low + count / 2) <= row ? count / 2 : 0;
    return low;
}

/* A task has the blocks that start in its rows, or in the backward pass the segments that do. */
static void attend_rows(void *argument, int64_t task, int worker) {
    const attention_job *job = argument;
    const bv_jagged_attention_plan *plan = job->plan;
    const int64_t low = task / plan->heads * ROWS_PER_TASK,
                  high = bv_min(low + ROWS_PER_TASK, plan->rows);
    query_block b = {job, job->workspaces + worker * plan->workspace_bytes, task % plan->heads};
    for (int64_t row = low, end; row < high; row = end) {
        const int64_t segment = segment_of(job->offsets, row);
        const int64_t begin = bv_index_at(job->offsets, segment);
        end = bv_index_at(job->offsets, segment + 1);
        if (!job->data->grad_q)
            for (int64_t first = begin + bv_round_up(row - begin, BLOCK); first < bv_min(end, high);
                 first += BLOCK)
                attend(&b, begin, first, end);
        else if (begin >= low) /* the last block sees all keys, so it starts their sums */
            for (int64_t block = (end - begin - 1) / BLOCK; block >= 0; block--)
                attend(&b, begin, begin + block * BLOCK, end);
    }
}

void bv_run_jagged_attention(bevel_context *context, const bv_jagged_attention_plan *plan,
                             const bv_indices *offsets, const bv_jagged_attention_data *data,
                             void *scratch) {
    BV_ASSERT(offsets->is_private);
    bv_parallel(context, plan->workers, bv_ceil_div(plan->rows, ROWS_PER_TASK) * plan->heads,
                attend_rows, &(attention_job){context, plan, offsets, data, scratch});
}

typedef struct attention_call {
    bv_view q, k, v;
    bv_indices offsets;
    bv_jagged_attention_plan plan;
    bv_jagged_attention_data data;
    void *scratch;
} attention_call;

static bevel_status prepare(bevel_context *context, const bevel_tensor *q, const bevel_tensor *k,
                            const bevel_tensor *v, const bevel_tensor *offsets,
                            const bevel_attention_options *given, attention_call *c) {
    bevel_attention_options options = bevel_attention_defaults();
    BV_TRY(bv_read_options(context, given, "options", &options));
    BV_TRY(bv_view_jagged(context, q, "q", BV_FLOATS, &c->q));
    if (c->q.ndim != 2)
        BV_TRY(bv_expect_ndim(context, &c->q, 3, "[total, heads, size]"));
    const int last = c->q.ndim - 1;
    BV_TRY(bv_view_jagged_like(context, k, "k", c->q.type, &c->q, c->q.shape[0], &c->k));
    BV_TRY(bv_view_of(context, v, "v", c->q.type, &c->v));
    bv_view like = c->q;
    like.shape[last] = c->v.ndim > 0 ? c->v.shape[c->v.ndim - 1] : 0;
    BV_TRY(
        bv_expect_shape(context, &c->v, like.ndim, like.shape, "that of q, but for the last size"));
    if (c->q.shape[last] == 0 || c->v.shape[last] == 0)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "a head's size is 0");
    BV_TRY(bv_read_covering_offsets(context, offsets, c->q.shape[0], "q", &c->offsets));
    int64_t longest = 0;
    for (int64_t i = 1; i < c->offsets.count && c->q.count > 0; i++)
        longest = bv_max(longest, bv_index_at(&c->offsets, i) - bv_index_at(&c->offsets, i - 1));
    bv_plan_jagged_attention(context, &c->q, &c->v, longest, &options, &c->plan);
    c->data = (bv_jagged_attention_data){0};
    BV_TRY(bv_read(context, &c->q, c->plan.type, &c->data.q));
    BV_TRY(bv_read(context, &c->k, c->plan.type, &c->data.k));
    BV_TRY(bv_read(context, &c->v, c->plan.type, &c->data.v));
    return bv_scratch_take(context, c->plan.scratch, 1, &c->scratch);
}

static bevel_status stage_like(bevel_context *context, const bevel_tensor *tensor, const char *name,
                               const bv_view *like, bool writes, char **data) {
    bv_view view;
    BV_TRY(bv_view_jagged_like(context, tensor, name, like->type, like, like->shape[0], &view));
    return (writes ? bv_write : bv_read)(context, &view, bv_arithmetic_type(like->type), data);
}

bevel_status bevel_jagged_attention(bevel_context *context, const bevel_tensor *q,
                                    const bevel_tensor *k, const bevel_tensor *v,
                                    const bevel_tensor *offsets,
                                    const bevel_attention_options *options,
                                    const bevel_tensor *out) {
    attention_call c;
    BV_CALL(context);
    BV_TRY(prepare(context, q, k, v, offsets, options, &c));
    BV_TRY(stage_like(context, out, "out", &c.v, true, &c.data.out));
    bv_run_jagged_attention(context, &c.plan, &c.offsets, &c.data, c.scratch);
    return bv_call_end(context);
}

bevel_status bevel_jagged_attention_backward(bevel_context *context, const bevel_tensor *q,
                                             const bevel_tensor *k, const bevel_tensor *v,
                                             const bevel_tensor *offsets,
                                             const bevel_attention_options *options,
                                             const bevel_tensor *grad_out,
                                             const bevel_tensor *grad_q, const bevel_tensor *grad_k,
                                             const bevel_tensor *grad_v) {
    attention_call c;
    BV_CALL(context);
    BV_TRY(prepare(context, q, k, v, offsets, options, &c));
    BV_TRY(stage_like(context, grad_out, "grad_out", &c.v, false, &c.data.out));
    BV_TRY(stage_like(context, grad_q, "grad_q", &c.q, true, &c.data.grad_q));
    BV_TRY(stage_like(context, grad_k, "grad_k", &c.k, true, &c.data.grad_k));
    BV_TRY(stage_like(context, grad_v, "grad_v", &c.v, true, &c.data.grad_v));
    bv_run_jagged_attention(context, &c.plan, &c.offsets, &c.data, c.scratch);
    return bv_call_end(context);
}

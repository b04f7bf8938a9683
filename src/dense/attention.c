/* A task is a block of one head's queries. A worker packs the head's keys and values once for all
 * its blocks: in place, their rows lie a whole projection apart, and so fall into few cache sets.
 */
#include "dense/attention.h"

#include <math.h>

#include "core/context.h"
#include "core/parallel.h"
#include "dense/panels.h"
#include "dispatch/attention_kernel.h"
#include "dispatch/attention_product_f32.h"
#include "dispatch/attention_product_i32.h"
#include "dispatch/attention_rounding_kernels.h"

enum {
    PRODUCTS_PER_WORKER = 96 << 10,
    BIASES_PER_WORKER = 16 << 10,
    MOST_INT16_SIZE = 512, /* which leaves queries and keys 11 bits */
};

/* The keys and values that a worker's workspace holds. */
typedef struct packed_head {
    _Alignas(BV_CACHE_LINE) int64_t index;
    bv_token_span keys;
    bool is_int16;
} packed_head;

typedef struct attention_job {
    const bevel_context *context;
    const bv_attention_plan *plan;
    bv_attention_operands operands;
    bv_token_span *visible;
    packed_head *packed;
    char *workspaces;
} attention_job;

static void plan_rounding(const bevel_context *context, bv_attention_plan *plan) {
    const bv_attention *a = &plan->attention;
    const int64_t keys = bv_min(a->keys, BV_MOST_INT16_KEYS), size = sizeof(float);
    int64_t *bytes = &plan->workspace_bytes;
    plan->int16_product = bv_attention_product_i32_for(context->tiers);
    plan->rounding = bv_attention_rounding_kernels_for(context->tiers);
    plan->q_words = bv_reserve(bytes, BV_QUERY_BLOCK, bv_feature_pairs(a->size) * size);
    plan->q_scales = bv_reserve(bytes, BV_QUERY_BLOCK, size);
    plan->k_scales = bv_reserve(bytes, keys, size);
    plan->v_scales = bv_reserve(bytes, keys, size);
    plan->rows =
        bv_reserve(bytes, bv_max(keys, BV_QUERY_BLOCK) * size, bv_max(a->size, a->value_size));
}

void bv_plan_attention(const bevel_context *context, const bv_attention *a, bv_attention_mask mask,
                       bool is_jagged, bv_attention_plan *plan) {
    *plan = (bv_attention_plan){.attention = *a,
                                .kernel = bv_attention_kernel_for(context->tiers),
                                .float_product = bv_attention_product_f32_for(context->tiers),
                                .blocks = bv_ceil_div(a->queries, BV_QUERY_BLOCK)};
    int64_t *shape = plan->visible_shape, *bytes = &plan->workspace_bytes;
    shape[0] = is_jagged || bv_mask_varies(mask, 0) ? a->samples : 1;
    shape[1] = bv_mask_varies(mask, 1) ? a->heads : 1;
    shape[2] = bv_mask_varies(mask, 2) ? plan->blocks : 1;
    const int64_t spans = shape[0] * shape[1] * shape[2];
    const int64_t scores = bv_product(a->samples * a->heads, bv_product(a->queries, a->keys));
    plan->workers =
        bv_workers(context, bv_product(scores, a->size + a->value_size), PRODUCTS_PER_WORKER);
    plan->mask_workers = bv_workers(
        context, bv_product(spans, bv_mask_varies(mask, 2) ? a->keys * BV_QUERY_BLOCK : a->keys),
        BIASES_PER_WORKER);

    const int64_t block_row = BV_QUERY_BLOCK * sizeof(float);
    plan->q = bv_reserve(bytes, a->size, block_row);
    plan->k = bv_reserve(bytes, bv_product(a->keys, a->size), sizeof(float));
    /* An odd number of rows keeps the panels in different cache sets. */
    plan->v = bv_reserve(bytes, bv_panel_floats(a->keys | 1, a->value_size), sizeof(float));
    plan->bias = bv_reserve(bytes, mask.bias->ndim > 0 ? a->keys : 0, block_row);
    plan->scores = bv_reserve(bytes, a->keys, block_row);
    plan->sums = bv_reserve(bytes, bv_round_up(a->value_size, BV_PANEL), block_row);
    if (a->allows_int16 && a->size > 0 && a->size <= MOST_INT16_SIZE)
        plan_rounding(context, plan);
    plan->visible = bv_reserve(&plan->scratch, spans, sizeof(bv_token_span));
    plan->packed_heads = bv_reserve(&plan->scratch, plan->workers, sizeof(packed_head));
    plan->workspaces = bv_reserve(&plan->scratch, plan->workers, *bytes);
}

static bv_token_span tokens_of(const bv_jagged_tokens *jagged, int64_t sample, int64_t count) {
    return jagged ? jagged[sample].span : (bv_token_span){0, count};
}

static bv_token_span queries_of(const attention_job *job, int64_t sample, int64_t block) {
    const bv_token_span all =
        tokens_of(job->operands.jagged_queries, sample, job->plan->attention.queries);
    const int64_t begin = all.begin + block * BV_QUERY_BLOCK;
    return (bv_token_span){begin, bv_min(begin + BV_QUERY_BLOCK, all.end)};
}

/* [tokens][size], from `token` on. */
static bv_matrix head_from(const bv_view *x, const bv_jagged_tokens *jagged, int64_t sample,
                           int64_t head, int64_t token) {
    const int64_t row = jagged ? jagged[sample].row + token - jagged[sample].span.begin : token;
    return (bv_matrix){x->data + (jagged ? 0 : sample * x->strides[0]) + head * x->strides[1] +
                           row * x->strides[2],
                       BV_F32, x->strides[2], x->strides[3]};
}

static void find_visible_keys(void *argument, int64_t task, int worker) {
    const attention_job *job = argument;
    const int64_t *shape = job->plan->visible_shape, sample = task / shape[2] / shape[1];
    job->visible[task] = bv_visible_keys(
        job->operands.mask, sample, task / shape[2] % shape[1],
        queries_of(job, sample, task % shape[2]),
        tokens_of(job->operands.jagged_keys, sample, job->plan->attention.keys), BV_HIDING_BIAS);
}

/* ---- Packing ---- */

/* The next head is likely to be this worker's too. */
static bv_token_rows rows_to_round(const attention_job *job, const bv_view *x, bv_matrix head,
                                   int64_t count, char *workspace) {
    const int64_t size = x->shape[3], bytes = sizeof(float);
    if (head.column_stride != bytes) {
        const bv_matrix copy =
            bv_row_major(bv_slot_at(workspace, job->plan->rows), BV_F32, size * bytes);
        bv_copy_matrix(job->context, count, size, head, copy);
        return (bv_token_rows){(const float *)copy.data, count, size, size};
    }
    return (bv_token_rows){(const float *)head.data, count, size, head.row_stride / bytes,
                           x->strides[1]};
}

/* Queries or keys, with the most bits whose products cannot overflow. */
static void round_features(const attention_job *job, bv_token_rows rows, float *scales,
                           float *words) {
    rows.scales = scales;
    rows.most_code = (float)(int)sqrtf(0x1p30F / (float)bv_feature_pairs(rows.size)) - 1;
    job->plan->rounding->pair_features(&rows, words);
}

static void round_head(const attention_job *job, bv_matrix k, bv_matrix v, int64_t count,
                       char *workspace) {
    const bv_attention_plan *plan = job->plan;
    round_features(job, rows_to_round(job, job->operands.k, k, count, workspace),
                   bv_slot_at(workspace, plan->k_scales), bv_slot_at(workspace, plan->k));
    bv_token_rows values = rows_to_round(job, job->operands.v, v, count, workspace);
    values.scales = bv_slot_at(workspace, plan->v_scales);
    values.most_code = BV_MOST_VALUE_CODE;
    plan->rounding->pair_tokens(&values, bv_slot_at(workspace, plan->v),
                                (plan->attention.keys | 1) * BV_PANEL);
}

/* Gives their words, in rows. */
static bv_matrix round_queries(const attention_job *job, bv_matrix q, int64_t count,
                               char *workspace) {
    const bv_attention_plan *plan = job->plan;
    float *scales = bv_slot_at(workspace, plan->q_scales);
    float *words = bv_slot_at(workspace, plan->q_words);
    memset(scales, 0, BV_QUERY_BLOCK * sizeof *scales);
    round_features(job, rows_to_round(job, job->operands.q, q, count, workspace), scales, words);
    return bv_row_major(words, BV_F32,
                        bv_feature_pairs(plan->attention.size) * (int64_t)sizeof *words);
}

/* Packs the keys that any block of the head sees, unless the workspace has them. */
static void pack_head(const attention_job *job, int64_t sample, int64_t head,
                      const bv_token_span *visible, packed_head *packed, char *workspace) {
    const bv_attention_plan *plan = job->plan;
    const bv_attention *a = &plan->attention;
    const bv_attention_operands *o = &job->operands;
    const int64_t shared = head / a->group;
    const int64_t index = sample * a->heads + (plan->visible_shape[1] > 1 ? head : shared);
    if (packed->index == index)
        return;
    bv_token_span keys = visible[0];
    for (int64_t i = 1; i < plan->visible_shape[2]; i++)
        keys =
            (bv_token_span){bv_min(keys.begin, visible[i].begin), bv_max(keys.end, visible[i].end)};
    const int64_t count = keys.end - keys.begin;
    const bv_matrix k = head_from(o->k, o->jagged_keys, sample, shared, keys.begin);
    const bv_matrix v = head_from(o->v, o->jagged_keys, sample, shared, keys.begin);
    *packed = (packed_head){index, keys, plan->rounding && count <= BV_MOST_INT16_KEYS};
    if (packed->is_int16) {
        round_head(job, k, v, count, workspace);
        return;
    }
    bv_copy_matrix(
        job->context, count, a->size, k,
        bv_row_major(bv_slot_at(workspace, plan->k), BV_F32, a->size * (int64_t)sizeof(float)));
    bv_pack_matrix(job->context, count, a->value_size, v, bv_slot_at(workspace, plan->v),
                   (a->keys | 1) * BV_PANEL);
}

/* ---- Attending ---- */

static void attend_block(void *argument, int64_t task, int worker) {
    const attention_job *job = argument;
    const bv_attention_plan *plan = job->plan;
    const bv_attention *a = &plan->attention;
    const bv_attention_operands *o = &job->operands;
    const int64_t index = task % plan->blocks, head = task / plan->blocks % a->heads;
    const int64_t sample = task / plan->blocks / a->heads, *shape = plan->visible_shape;
    const bv_token_span queries = queries_of(job, sample, index);
    if (queries.begin >= queries.end)
        return;
    const bv_token_span *visible =
        job->visible +
        ((shape[0] > 1 ? sample : 0) * shape[1] + (shape[1] > 1 ? head : 0)) * shape[2];
    const packed_head *packed = &job->packed[worker];
    char *workspace = bv_scratch_of_worker(job->context, job->workspaces, plan->workers,
                                           plan->workspace_bytes, worker);
    pack_head(job, sample, head, visible, &job->packed[worker], workspace);

    /* Two values share a word, so a hidden key may have to come along. */
    const int64_t per_word = packed->is_int16 ? 2 : 1, size = bv_ceil_div(a->size, per_word);
    bv_token_span keys = visible[shape[2] > 1 ? index : 0];
    keys.begin -= (keys.begin - packed->keys.begin) % per_word;
    const int64_t skipped = keys.begin - packed->keys.begin;
    const bv_matrix out = head_from(o->out, o->jagged_queries, sample, head, queries.begin);
    float *q = bv_slot_at(workspace, plan->q);
    bv_attention_block block = {
        .queries = queries.end - queries.begin,
        .keys = keys.end - keys.begin,
        .size = size,
        .value_size = a->value_size,
        .scoring = a->scoring,
        .product = packed->is_int16 ? plan->int16_product : plan->float_product,
        .q = q,
        .k = (float *)bv_slot_at(workspace, plan->k) + skipped * size,
        .v = (float *)bv_slot_at(workspace, plan->v) + skipped / per_word * BV_PANEL,
        .v_panel_stride = (a->keys | 1) * BV_PANEL,
        .out = out.data,
        .out_stride = out.row_stride / (int64_t)sizeof(float),
        .scores = bv_slot_at(workspace, plan->scores),
        .sums = bv_slot_at(workspace, plan->sums)};
    bv_matrix given = head_from(o->q, o->jagged_queries, sample, head, queries.begin);
    if (packed->is_int16) {
        given = round_queries(job, given, block.queries, workspace);
        block.q_scales = bv_slot_at(workspace, plan->q_scales);
        block.k_scales = (float *)bv_slot_at(workspace, plan->k_scales) + skipped;
        block.v_scales = (float *)bv_slot_at(workspace, plan->v_scales) + skipped;
    }
    bv_pack_matrix(job->context, size, block.queries, bv_transposed(given), q, size * BV_PANEL);
    if (o->mask.bias->data) {
        const bv_matrix rows = head_from(o->mask.bias, NULL, sample, head, queries.begin);
        float *bias = bv_slot_at(workspace, plan->bias);
        bv_pack_matrix(job->context, block.keys, block.queries,
                       bv_transposed(bv_matrix_from(rows, 0, keys.begin)), bias,
                       block.keys * BV_PANEL);
        block.bias = bias;
    }
    if (o->mask.key_bias->data) {
        const bv_matrix row = head_from(o->mask.key_bias, NULL, sample, head, 0);
        block.key_bias = bv_matrix_from(row, 0, keys.begin).data;
        block.key_bias_stride = row.column_stride / (int64_t)sizeof(float);
    }
    plan->kernel->attend(&block);
}

void bv_run_attention(bevel_context *context, const bv_attention_plan *plan,
                      bv_attention_operands operands, void *scratch) {
    const int64_t *shape = plan->visible_shape;
    attention_job job = {context,
                         plan,
                         operands,
                         bv_slot_at(scratch, plan->visible),
                         bv_slot_at(scratch, plan->packed_heads),
                         bv_slot_at(scratch, plan->workspaces)};
    for (int worker = 0; worker < plan->workers; worker++)
        job.packed[worker].index = -1;
    bv_parallel(context, plan->mask_workers, shape[0] * shape[1] * shape[2], find_visible_keys,
                &job);
    bv_parallel(context, plan->workers,
                plan->attention.samples * plan->attention.heads * plan->blocks, attend_block, &job);
}

#include "jagged/bucketize.h"

#include "core/copy.h"

enum { ID_COST = 32 };

/* Where one key's ids go. */
typedef struct bv_shard_rule {
    uint64_t shards, blocks;
    uint64_t span, limit;      /* the ids that a shard's blocks hold, and that all hold */
    const int64_t *boundaries; /* or NULL, for even shards */
    int64_t boundary_count;
} rule;

typedef struct bucket_job {
    const bv_bucketize_plan *plan;
    const bv_bucketize_operands *operands;
    bv_partition keys;  /* of the segments */
    uint16_t *shard_of; /* each id */
    int64_t *cursors;   /* [tasks][cursor_stride] */
} bucket_job;

/* The last of the boundaries that is not past `id`. */
static uint64_t boundary_below(rule r, uint64_t id) {
    uint64_t low = 0;
    for (int64_t count = r.boundary_count; count > 1; count -= count / 2)
        low += (uint64_t)r.boundaries[low + count / 2] <= id ? count / 2 : 0;
    return low;
}

BV_INLINE uint64_t shard_for(rule r, uint64_t id) {
    if (!r.boundaries)
        return id < r.limit ? id / r.span : id % r.blocks / (r.blocks / r.shards);
    if (r.span == 0)
        id = id % r.blocks * r.boundaries[r.boundary_count - 1] / r.blocks;
    const uint64_t shard = boundary_below(r, id);
    // NOLINTNEXTLINE(clang-analyzer-core.DivideZero): there is at least one shard
    return shard < r.shards ? shard : id % r.shards;
}

BV_INLINE uint64_t local_id(rule r, uint64_t id, uint64_t shard) {
    if (!r.boundaries || r.span == 0)
        return id < r.limit ? id - shard * r.span : id / r.blocks;
    const bool is_held =
        (uint64_t)r.boundary_count <= r.shards || id < (uint64_t)r.boundaries[r.shards];
    return is_held ? id - r.boundaries[shard] : id / r.shards;
}

BV_INLINE uint64_t id_at(const char *ids, bool wide, int64_t i) {
    return wide ? ((const uint64_t *)ids)[i] : ((const uint32_t *)ids)[i];
}

/* Only the pieces of one long segment can meet in a length. */
static void add_length(const bv_indices *lengths, int64_t at, int64_t count) {
    if (lengths->wide)
        __atomic_fetch_add((int64_t *)lengths->data + at, count, __ATOMIC_RELAXED);
    else
        __atomic_fetch_add((int32_t *)lengths->data + at, (int32_t)count, __ATOMIC_RELAXED);
}

/* Calls `visit` on the parts of a span that belong to one key each. */
BV_INLINE void for_each_key(const bucket_job *job, const bv_span *span,
                            void (*visit)(const bucket_job *, const bv_span *, rule)) {
    const int64_t end = span->segment + span->count;
    int64_t key = 0;
    for (int64_t count = job->keys.segments; count > 1; count -= count / 2)
        key += bv_segment_start(&job->keys, key + count / 2) <= span->segment ? count / 2 : 0;
    for (bv_span part = *span; part.segment < end;
         part.segment += part.count, part.bounds += part.count, key++) {
        part.count = bv_min(end, bv_segment_start(&job->keys, key + 1)) - part.segment;
        visit(job, &part, job->plan->rules[key]);
    }
}

static void find_shards(const bucket_job *job, const bv_span *span, rule r) {
    const bool wide = job->plan->wide_ids;
    const char *ids = job->operands->from.values;
    uint16_t *shard_of = job->shard_of;
    for (int64_t i = span->bounds[0], end = span->bounds[span->count]; i < end; i++) {
        uint64_t id = id_at(ids, wide, i);
        __asm__("" : "+r"(id)); /* or the compiler could check one load and divide another */
        shard_of[i] = (uint16_t)shard_for(r, id);
    }
}

static void count_span(void *argument, const bv_span *span) {
    const bucket_job *job = argument;
    const bv_indices lengths = bv_indices_in(&job->plan->lengths, job->operands->to.lengths);
    const uint16_t *shard_of = job->shard_of;
    const int64_t segments = lengths.count, shards = job->plan->shards;
    int64_t *counts = job->cursors + span->task * job->plan->cursor_stride;
    for_each_key(job, span, find_shards);
    if (span->is_piece) {
        int64_t *here = counts + shards; /* zeros, before and after */
        for (int64_t i = span->bounds[0]; i < span->bounds[1]; i++)
            here[shard_of[i]]++;
        for (int64_t shard = 0; shard < shards; shard++) {
            add_length(&lengths, shard * segments + span->segment, here[shard]);
            counts[shard] += here[shard];
            here[shard] = 0;
        }
        return;
    }
    for (int64_t s = 0; s < span->count; s++)
        for (int64_t i = span->bounds[s], end = span->bounds[s + 1]; i < end; i++) {
            const int64_t at = shard_of[i] * segments + span->segment + s;
            if (lengths.wide)
                ((uint64_t *)lengths.data)[at]++;
            else
                ((uint32_t *)lengths.data)[at]++;
            counts[shard_of[i]]++;
        }
}

static void deal_ids(const bucket_job *job, const bv_span *span, rule r) {
    const bv_indices out = {.data = job->operands->to.values, .wide = job->plan->wide_ids};
    const bv_indices inverse = bv_indices_in(&out, job->operands->inverse),
                     shards = bv_indices_in(&out, job->operands->shard_of),
                     positions = bv_indices_in(&out, job->operands->positions);
    const bool keeps_ids = job->plan->keeps_ids;
    const char *ids = job->operands->from.values, *weights = job->operands->from.weights;
    char *out_weights = job->operands->to.weights;
    const int64_t weight_bytes = job->plan->weight_bytes;
    const uint16_t *shard_of = job->shard_of;
    int64_t *cursors = job->cursors + span->task * job->plan->cursor_stride;
    const int64_t *segment = span->bounds;
    for (int64_t i = span->bounds[0], end = span->bounds[span->count]; i < end; i++) {
        const uint64_t id = id_at(ids, out.wide, i);
        const int64_t to = cursors[shard_of[i]]++;
        bv_set_index(&out, to, (int64_t)(keeps_ids ? id : local_id(r, id, shard_of[i])));
        if (weight_bytes == 4)
            memcpy(out_weights + to * 4, weights + i * 4, 4);
        else if (weight_bytes > 0)
            memcpy(out_weights + to * weight_bytes, weights + i * weight_bytes, weight_bytes);
        if (inverse.data)
            bv_set_index(&inverse, i, to);
        if (shards.data)
            bv_set_index(&shards, i, shard_of[i]);
        if (positions.data) {
            while (segment[1] <= i)
                segment++;
            bv_set_index(&positions, to, span->skipped + i - segment[0]);
        }
    }
}

static void deal_span(void *job, const bv_span *span) { for_each_key(job, span, deal_ids); }

bevel_status bv_run_bucketize(bevel_context *context, const bv_bucketize_plan *plan,
                              const bv_bucketize_operands *operands, void *scratch) {
    const bv_indices lengths = bv_indices_in(&plan->lengths, operands->from.lengths),
                     strides = bv_indices_in(&plan->strides, operands->strides),
                     offsets = bv_indices_at(scratch, &plan->offsets),
                     key_starts = bv_indices_at(scratch, &plan->key_starts);
    bucket_job job = {plan, operands, .shard_of = bv_slot_at(scratch, plan->shard_of),
                      .cursors = bv_slot_at(scratch, plan->cursors)};
    BV_TRY(bv_partition_keys(context, &lengths, strides.name ? &strides : NULL, plan->keys,
                             &key_starts, &job.keys));
    BV_TRY(bv_offsets_of_rows(context, &lengths, plan->total, &offsets));
    const bv_partition partition = bv_partition_over(&plan->partition, &offsets);
    const int64_t tasks = bv_partition_tasks(&partition);
    bv_zero(context, job.cursors, plan->cursors.bytes);
    bv_zero(context, operands->to.lengths, plan->shards * lengths.count * bv_index_size(&lengths));
    bv_for_each_span(context, &partition, count_span, &job);
    for (int64_t shard = 0, next = 0; shard < plan->shards; shard++)
        for (int64_t task = 0; task < tasks; task++) {
            int64_t *cursor = &job.cursors[task * plan->cursor_stride + shard];
            next += *cursor;
            *cursor = next - *cursor;
        }
    bv_for_each_span(context, &partition, deal_span, &job);
    return BEVEL_OK;
}

/* ---- The plan ---- */

static bevel_status read_per_key(bevel_context *context, const bevel_tensor *tensor,
                                 const char *name, int64_t keys, bv_indices *list) {
    BV_TRY(bv_read_indices(context, tensor, name, list));
    if (list->count == keys)
        return BEVEL_OK;
    return BV_FAIL(context, BEVEL_ERROR_VALUE,
                   "%s has %" PRId64 " entries, expected one for each of %" PRId64 " keys", name,
                   list->count, keys);
}

static bevel_status read_boundaries(bevel_context *context, const bevel_tensor *list, int64_t key,
                                    rule *r) {
    bv_view view;
    BV_TRY(bv_view_of(context, list, "boundaries", BV_INDICES, &view));
    BV_TRY(bv_expect_ndim(context, &view, 1, "a list of ids"));
    BV_TRY(bv_read(context, &view, BV_I64, &r->boundaries));
    r->boundary_count = view.count;
    bool rises = view.count > 0 && r->boundaries[0] == 0;
    for (int64_t i = 1; i < view.count; i++)
        rises &= r->boundaries[i] >= r->boundaries[i - 1];
    if (rises)
        return BEVEL_OK;
    return BV_FAIL(context, BEVEL_ERROR_VALUE,
                   "the boundaries of key %" PRId64 " do not rise from 0", key);
}

static bevel_status read_rules(bevel_context *context, const bevel_tensor *block_sizes,
                               const bevel_bucketize_options *options, bv_bucketize_plan *plan) {
    const int64_t keys = plan->keys, shards = plan->shards;
    bv_indices sizes, counts;
    BV_TRY(read_per_key(context, block_sizes, "block_sizes", keys, &sizes));
    if (options->block_counts)
        BV_TRY(read_per_key(context, options->block_counts, "block_counts", keys, &counts));
    BV_TRY(bv_scratch_take(context, keys, sizeof *plan->rules, &plan->rules));
    for (int64_t key = 0; key < keys; key++) {
        const int64_t size = bv_index_at(&sizes, key),
                      blocks = options->block_counts ? bv_index_at(&counts, key) : shards;
        if (size < 0)
            return BV_FAIL(context, BEVEL_ERROR_VALUE,
                           "block_sizes[%" PRId64 "] is %" PRId64 ", expected 0 or more", key,
                           size);
        if (blocks < 1 || blocks % shards != 0)
            return BV_FAIL(context, BEVEL_ERROR_VALUE,
                           "block_counts[%" PRId64 "] is %" PRId64
                           ", expected a positive multiple of the %" PRId64 " shards",
                           key, blocks, shards);
        rule *r = &plan->rules[key];
        *r = (rule){.shards = shards, .blocks = blocks};
        if (__builtin_mul_overflow(size, blocks / shards, &r->span))
            r->span = UINT64_MAX;
        if (__builtin_mul_overflow(size, blocks, &r->limit))
            r->limit = UINT64_MAX;
        if (options->boundaries)
            BV_TRY(read_boundaries(context, &options->boundaries[key], key, r));
    }
    return BEVEL_OK;
}

bevel_status bv_plan_bucketize(bevel_context *context, const bv_jagged_views *from,
                               const bv_indices *strides, int64_t shards,
                               const bevel_tensor *block_sizes,
                               const bevel_bucketize_options *options, bv_bucketize_plan *plan) {
    if (shards < 1 || shards > BEVEL_MAX_SHARDS)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "there are %" PRId64 " shards, expected 1 to %d",
                       shards, BEVEL_MAX_SHARDS);
    const int64_t segments = from->lengths.count, total = from->values.count;
    if (total > BV_MAX_BYTES / ID_COST || segments > BV_MAX_BYTES / BV_CACHE_LINE)
        return BV_FAIL(context, BEVEL_ERROR_OVERFLOW, "the batch has over 2^54 ids or segments");
    *plan = (bv_bucketize_plan){.keys = strides ? strides->count : from->lengths.shape[0],
                                .shards = shards,
                                .total = total,
                                .weight_bytes = bv_jagged_row_bytes(&from->weights),
                                .wide_ids = from->values.type == BV_I64,
                                .keeps_ids = options->keeps_ids,
                                .lengths = bv_indices_like(context, &from->lengths),
                                .strides = strides ? bv_indices_in(strides, NULL) : (bv_indices){0},
                                .partition = bv_plan_partition(segments, total, ID_COST),
                                .cursor_stride =
                                    bv_round_up(2 * shards, 2 * BV_CACHE_LINE / sizeof(int64_t))};
    /* With many shards, tasks and pieces grow, so that a histogram stays small beside its ids. */
    plan->partition.block = bv_max(plan->partition.block, 8 * shards);
    plan->partition.task_cost = 4 * plan->partition.block * ID_COST;
    plan->offsets = bv_reserve_indices(context, &plan->scratch, "lengths", segments + 1,
                                       plan->lengths.wide || total > INT32_MAX);
    plan->key_starts = bv_reserve_indices(context, &plan->scratch, "stride_per_key",
                                          plan->strides.count + 1, true);
    plan->shard_of = bv_reserve(&plan->scratch, total, sizeof(uint16_t));
    plan->cursors =
        bv_reserve(&plan->scratch, bv_partition_tasks(&plan->partition) * plan->cursor_stride,
                   sizeof(int64_t));
    return read_rules(context, block_sizes, options, plan);
}

/* ---- The call ---- */

static bevel_status write_per_id(bevel_context *context, const bevel_tensor *tensor,
                                 const char *name, const bv_view *ids, char **data) {
    bv_view view;
    if (!tensor)
        return BEVEL_OK;
    if (ids->type == BV_I32 && ids->count > INT32_MAX)
        return BV_FAIL(context, BEVEL_ERROR_OVERFLOW, "%s overflows int32: use int64 ids", name);
    BV_TRY(bv_view_jagged_like(context, tensor, name, ids->type, ids, ids->count, &view));
    return bv_write(context, &view, view.type, data);
}

static bevel_status view_operands(bevel_context *context, const bevel_jagged *input,
                                  bool has_strides, const bevel_jagged *out, bv_jagged_views *from,
                                  bv_jagged_views *to) {
    const bv_view *lengths = &from->lengths;
    BV_TRY(bv_require(context, input, "input"));
    BV_TRY(bv_require(context, out, "out"));
    BV_TRY(bv_view_of(context, input->lengths, "lengths", BV_INDICES, &from->lengths));
    BV_TRY(bv_expect_ndim(context, lengths, has_strides ? 1 : 2,
                          has_strides ? "[segments]" : "[keys, samples]"));
    BV_TRY(bv_view_of(context, out->lengths, "out.lengths", lengths->type, &to->lengths));
    const int64_t shape[] = {to->lengths.ndim > 0 ? to->lengths.shape[0] : 0, lengths->shape[0],
                             lengths->shape[lengths->ndim - 1]};
    BV_TRY(bv_expect_shape(context, &to->lengths, lengths->ndim + 1, shape,
                           "the lengths, for each shard"));
    BV_TRY(bv_view_list(context, input->values, "values", &from->values));
    return bv_view_payloads(context, input, out, from->values.count, from, to);
}

bevel_status bevel_block_bucketize(bevel_context *context, const bevel_jagged *input,
                                   const bevel_tensor *block_sizes,
                                   const bevel_bucketize_options *given, const bevel_jagged *out) {
    bevel_bucketize_options options = bevel_bucketize_defaults();
    bv_jagged_views from, to;
    bv_indices strides = {0};
    BV_CALL(context);
    BV_TRY(bv_read_options(context, given, "options", &options));
    BV_TRY(view_operands(context, input, options.stride_per_key, out, &from, &to));
    if (options.stride_per_key)
        BV_TRY(bv_read_indices(context, options.stride_per_key, "stride_per_key", &strides));

    bv_bucketize_plan plan;
    bv_bucketize_operands operands = {.strides = strides.data};
    void *scratch;
    BV_TRY(bv_plan_bucketize(context, &from, strides.name ? &strides : NULL, to.lengths.shape[0],
                             block_sizes, &options, &plan));
    BV_TRY(bv_stage_jagged(context, &from, bv_read, &operands.from));
    BV_TRY(bv_stage_jagged(context, &to, bv_write, &operands.to));
    BV_TRY(write_per_id(context, options.inverse, "inverse", &from.values, &operands.inverse));
    BV_TRY(write_per_id(context, options.shard_of, "shard_of", &from.values, &operands.shard_of));
    BV_TRY(
        write_per_id(context, options.positions, "positions", &from.values, &operands.positions));
    BV_TRY(bv_scratch_take(context, plan.scratch, 1, &scratch));
    BV_TRY(bv_run_bucketize(context, &plan, &operands, scratch));
    return bv_call_end(context);
}

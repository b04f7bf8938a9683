/* bevel_block_bucketize: a stable counting sort by shard. Each task counts what it has for each
 * shard, and the running totals of those counts say where it then writes. */
#include "core/copy.h"
#include "core/partition.h"
#include "jagged/operands.h"

enum { ID_COST = 32 };

/* Where one key's ids go. */
typedef struct rule {
    uint64_t shards, blocks;
    uint64_t span, limit;      /* the ids that a shard's blocks hold, and that all hold */
    const int64_t *boundaries; /* or NULL, for even shards */
    int64_t boundary_count;
} rule;

typedef struct bucket_job {
    int64_t shards, segments;
    bv_partition keys; /* of the segments */
    bv_indices key_bounds, out_lengths;
    rule *rules;
    bool keeps_ids;
    bv_payload ids, weights;
    bv_indices inverse, out_shards, positions; /* any may have no data */
    uint16_t *shard_of;                        /* each id */
    int64_t *cursors;                          /* [tasks][cursor_stride] */
    int64_t cursor_stride;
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

/* As bv_index_at, but unsigned. */
BV_INLINE uint64_t id_at(const char *ids, bool wide, int64_t i) {
    return wide ? ((const volatile uint64_t *)ids)[i] : ((const volatile uint32_t *)ids)[i];
}

/* Only the pieces of one long segment can meet in a length. */
static void add_length(const bv_indices *lengths, int64_t at, int64_t count) {
    if (lengths->wide)
        __atomic_fetch_add((int64_t *)lengths->data + at, count, __ATOMIC_RELAXED);
    else
        __atomic_fetch_add((int32_t *)lengths->data + at, (int32_t)count, __ATOMIC_RELAXED);
}

/* Calls `visit` on the parts of a run that belong to one key each. */
BV_INLINE void for_each_key(const bucket_job *job, const bv_span *span,
                            void (*visit)(const bucket_job *, const bv_span *, rule)) {
    const int64_t end = span->segment + span->count;
    int64_t key = 0;
    for (int64_t count = job->keys.segments; count > 1; count -= count / 2)
        key += bv_segment_start(&job->keys, key + count / 2) <= span->segment ? count / 2 : 0;
    for (bv_span part = *span; part.segment < end;
         part.segment += part.count, part.bounds += part.count, key++) {
        part.count = bv_min(end, bv_segment_start(&job->keys, key + 1)) - part.segment;
        visit(job, &part, job->rules[key]);
    }
}

static void find_shards(const bucket_job *job, const bv_span *span, rule r) {
    const bool wide = job->ids.row_bytes == 8;
    const char *ids = job->ids.from;
    uint16_t *shard_of = job->shard_of;
    for (int64_t i = span->bounds[0], end = span->bounds[span->count]; i < end; i++)
        shard_of[i] = (uint16_t)shard_for(r, id_at(ids, wide, i));
}

static void count_span(void *argument, const bv_span *span) {
    const bucket_job *job = argument;
    const bv_indices lengths = job->out_lengths;
    const uint16_t *shard_of = job->shard_of;
    const int64_t segments = job->segments;
    int64_t *counts = job->cursors + span->task * job->cursor_stride;
    for_each_key(job, span, find_shards);
    if (span->is_piece) {
        int64_t *here = counts + job->shards; /* zeros, before and after */
        for (int64_t i = span->bounds[0]; i < span->bounds[1]; i++)
            here[shard_of[i]]++;
        for (int64_t shard = 0; shard < job->shards; shard++) {
            add_length(&lengths, shard * segments + span->segment, here[shard]);
            counts[shard] += here[shard];
            here[shard] = 0;
        }
        return;
    }
    for (int64_t s = 0; s < span->count; s++)
        for (int64_t i = span->bounds[s], end = span->bounds[s + 1]; i < end; i++) {
            const int64_t at = shard_of[i] * segments + span->segment + s;
            bv_set_index(&lengths, at, (int64_t)((uint64_t)bv_index_at(&lengths, at) + 1));
            counts[shard_of[i]]++;
        }
}

static void deal_ids(const bucket_job *job, const bv_span *span, rule r) {
    const bv_indices out = {.data = job->ids.to, .wide = job->ids.row_bytes == 8};
    const bv_indices inverse = job->inverse, shards = job->out_shards, positions = job->positions;
    const bool keeps_ids = job->keeps_ids;
    const char *ids = job->ids.from, *weights = job->weights.from;
    char *out_weights = job->weights.to;
    const int64_t weight_bytes = job->weights.row_bytes;
    const uint16_t *shard_of = job->shard_of;
    int64_t *cursors = job->cursors + span->task * job->cursor_stride;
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

static bevel_status open_per_id(bevel_context *context, const bevel_tensor *tensor,
                                const char *name, const bv_view *ids, bv_indices *list) {
    bv_view view;
    *list = (bv_indices){0};
    if (!tensor)
        return BEVEL_OK;
    if (ids->type == BV_I32 && ids->count > INT32_MAX)
        return BV_FAIL(context, BEVEL_ERROR_OVERFLOW, "%s overflows int32: use int64 ids", name);
    BV_TRY(bv_view_jagged_like(context, tensor, name, ids->type, ids, ids->count, &view));
    return bv_indices_to_write(context, &view, list);
}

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
                               const bevel_bucketize_options *options, bucket_job *job) {
    const int64_t keys = job->keys.segments, shards = job->shards;
    bv_indices sizes, counts;
    BV_TRY(read_per_key(context, block_sizes, "block_sizes", keys, &sizes));
    if (options->block_counts)
        BV_TRY(read_per_key(context, options->block_counts, "block_counts", keys, &counts));
    BV_TRY(bv_scratch_take(context, keys, sizeof *job->rules, &job->rules));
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
        rule *r = &job->rules[key];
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

static bevel_status read_lengths(bevel_context *context, const bevel_jagged *input,
                                 const bevel_tensor *stride_per_key, const bevel_jagged *out,
                                 bucket_job *job, bv_indices *offsets, bv_view *out_lengths) {
    bv_view view;
    bv_indices lengths, strides;
    BV_TRY(bv_view_of(context, input->lengths, "lengths", BV_INDICES, &view));
    BV_TRY(bv_expect_ndim(context, &view, stride_per_key ? 1 : 2,
                          stride_per_key ? "[segments]" : "[keys, samples]"));
    BV_TRY(bv_view_of(context, out->lengths, "out.lengths", view.type, out_lengths));
    job->shards = out_lengths->ndim > 0 ? out_lengths->shape[0] : 0;
    BV_TRY(bv_expect_shape(context, out_lengths, view.ndim + 1,
                           (int64_t[]){job->shards, view.shape[0], view.shape[view.ndim - 1]},
                           "the lengths, for each shard"));
    if (job->shards < 1 || job->shards > BEVEL_MAX_SHARDS)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "there are %" PRId64 " shards, expected 1 to %d",
                       job->shards, BEVEL_MAX_SHARDS);
    job->segments = view.count;
    BV_TRY(bv_indices_to_read(context, &view, &lengths));
    if (stride_per_key)
        BV_TRY(bv_read_indices(context, stride_per_key, "stride_per_key", &strides));
    BV_TRY(bv_take_indices(context, "", stride_per_key ? strides.count + 1 : 0, true,
                           &job->key_bounds));
    BV_TRY(bv_partition_keys(context, &lengths, stride_per_key ? &strides : NULL,
                             stride_per_key ? strides.count : view.shape[0], &job->key_bounds,
                             &job->keys));
    return bv_offsets_of(context, &lengths, offsets);
}

bevel_status bevel_block_bucketize(bevel_context *context, const bevel_jagged *input,
                                   const bevel_tensor *block_sizes,
                                   const bevel_bucketize_options *given, const bevel_jagged *out) {
    bevel_bucketize_options options = bevel_bucketize_defaults();
    bucket_job job = {0};
    bv_indices offsets;
    bv_view out_lengths;
    BV_CALL(context);
    BV_TRY(bv_require(context, input, "input"));
    BV_TRY(bv_require(context, out, "out"));
    BV_TRY(bv_require(context, input->values, "values"));
    BV_TRY(bv_read_options(context, given, "options", &options));
    BV_TRY(read_lengths(context, input, options.stride_per_key, out, &job, &offsets, &out_lengths));
    BV_TRY(read_rules(context, block_sizes, &options, &job));
    job.keeps_ids = options.keeps_ids;
    const int64_t total = bv_index_at(&offsets, job.segments);
    BV_TRY(bv_read_payload(context, input->values, "values", BV_INDICES, total, out->values,
                           "out.values", total, &job.ids));
    BV_TRY(bv_expect_ndim(context, &job.ids.input, 1, "a list of ids"));
    BV_TRY(bv_read_payload(context, input->weights, "weights", BV_ANY, total, out->weights,
                           "out.weights", total, &job.weights));
    BV_TRY(bv_write_payload(context, &job.ids));
    BV_TRY(bv_write_payload(context, &job.weights));
    BV_TRY(bv_indices_to_write(context, &out_lengths, &job.out_lengths));
    BV_TRY(open_per_id(context, options.inverse, "inverse", &job.ids.input, &job.inverse));
    BV_TRY(open_per_id(context, options.shard_of, "shard_of", &job.ids.input, &job.out_shards));
    BV_TRY(open_per_id(context, options.positions, "positions", &job.ids.input, &job.positions));

    /* With many shards, tasks and pieces grow, so that their counters stay small beside their ids.
     */
    bv_partition partition = bv_partition_of(&offsets, ID_COST);
    partition.block = bv_max(partition.block, 8 * job.shards);
    partition.task_cost = 4 * partition.block * ID_COST;
    const int64_t tasks = bv_partition_tasks(&partition);
    job.cursor_stride = bv_round_up(2 * job.shards, 2 * BV_CACHE_LINE / sizeof(int64_t));
    BV_TRY(bv_scratch_take(context, total, sizeof *job.shard_of, &job.shard_of));
    BV_TRY(
        bv_scratch_take_zeroed(context, tasks * job.cursor_stride, sizeof(int64_t), &job.cursors));
    bv_zero(context, job.out_lengths.data, out_lengths.count * bv_type_size(out_lengths.type));
    bv_for_each_span(context, &partition, count_span, &job);
    for (int64_t shard = 0, next = 0; shard < job.shards; shard++)
        for (int64_t task = 0; task < tasks; task++) {
            int64_t *cursor = &job.cursors[task * job.cursor_stride + shard];
            next += *cursor;
            *cursor = next - *cursor;
        }
    bv_for_each_span(context, &partition, deal_span, &job);
    return bv_call_end(context);
}

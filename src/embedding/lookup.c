/* A worker checks ids and turns them into a list of row addresses, which runs on across bags and
 * features. Padding, pruning and bad ids are settled in the list, so one kernel for each row type
 * serves every case. Kernels prefetch along it, so even one sample overlaps its misses. */
#include "embedding/lookup.h"

#include "embedding/direct.h"
#include "embedding/gpu/lookup_params.h"
#include "gpu/gpu.h"

enum { MOST_LISTED = 2048, MOST_SHARES = 64, MOST_BOUNDS = BV_MOST_SPAN_SEGMENTS + MOST_SHARES };
/* Listing this many ids takes about as long as the prefetches in flight. */
enum { IDS_PER_SHARE = 96, IDS_PER_CACHED_SHARE = 256 };
enum { SLOTS_PER_TASK = 1024, VALUES_PER_TASK = 64 << 10 };

/* What one piece of a long bag gives one feature. */
typedef struct piece {
    bv_piece_counts counts;
    float values[];
} piece;

typedef struct lookup_job {
    const bv_embedding_plan *plan;
    float *out, *bags; /* the same, but for inverse indices */
    char *pieces;
    int64_t *first_of; /* for each slot, 1 + the segment whose first piece it holds, or 0 */
    _Atomic int64_t first_bad, bad_count;
} lookup_job;

/* Some bags of one feature. */
typedef struct share {
    const bv_embedding_feature *feature;
    bv_row_bags bags;
    bool divides;
} share;

typedef struct row_list {
    lookup_job *job;
    int64_t count, bound_count, share_count, bad_count;
    int64_t fetched, pooled; /* the rows prefetched before any kernel ran, and the shares done */
    share shares[MOST_SHARES];
    int64_t bounds[MOST_BOUNDS];
    int32_t counted[MOST_BOUNDS]; /* for a mean, beside each bag's first bound */
    const char *rows[MOST_LISTED + BV_PREFETCH_ROWS];
    float weights[MOST_LISTED];
} row_list;

static piece *piece_at(const lookup_job *job, int64_t slot, const bv_embedding_feature *f) {
    return (piece *)(job->pieces +
                     (slot * job->plan->pieces_per_slot + f->later) * job->plan->piece_bytes);
}

static float *pooled_row(const lookup_job *job, const bv_embedding_feature *f, int64_t bag) {
    const bv_bag_layout *layout = &job->plan->layouts[f->number];
    return job->bags + layout->at + bag * layout->stride;
}

static void take_mean(const bv_embedding_plan *plan, float *sums, int64_t dim, float count) {
    if (plan->collection->rounds_as_fbgemm)
        plan->steps->multiply(sums, dim, 1 / count);
    else
        plan->steps->divide(sums, dim, count);
}

/* Pools the shares that end by row `limit`. */
static void pool_until(row_list *list, int64_t limit) {
    for (; list->pooled == 0 && list->fetched < bv_min(list->count, BV_PREFETCH_ROWS);
         list->fetched++)
        bv_prefetch_row(list->rows[list->fetched],
                        list->shares[list->share_count - 1].feature->table->format.bytes);
    for (; list->pooled < list->share_count; list->pooled++) {
        const share *s = &list->shares[list->pooled];
        const bv_embedding_table *table = s->feature->table;
        const bv_row_bags *bags = &s->bags;
        if (bags->bounds[bags->count] > limit)
            return;
        const bool takes_max = s->feature->given.pooling == BEVEL_POOL_MAX;
        (takes_max ? table->kernels->max : table->kernels->sum)(&table->format, bags);
        const int32_t *counted = list->counted + (bags->bounds - list->bounds);
        for (int64_t i = 0; i < bags->count && s->divides; i++)
            if (counted[i] > 1)
                take_mean(list->job->plan, bags->out + i * bags->stride, s->feature->dim,
                          (float)counted[i]);
    }
}

static void clear(row_list *list) {
    list->count = list->bound_count = list->share_count = list->fetched = list->pooled = 0;
}

static void pool_listed(row_list *list) {
    for (int i = 0; i < BV_PREFETCH_ROWS; i++)
        list->rows[list->count + i] = (const char *)list->rows;
    pool_until(list, list->count);
    clear(list);
}

/* The usual case, where every id is its own row. Otherwise it leaves the list as it was. */
static bool list_plainly(row_list *list, const bv_embedding_feature *f, const int64_t *bounds,
                         int64_t count) {
    const bv_keyed_batch *batch = list->job->plan->batch;
    const int64_t begin = bounds[0], end = bounds[count];
    const bv_view *rows = &f->table->view;
    if (f->given.remap || f->given.padding >= 0 ||
        !batch->ids.kernels->locate(bv_index_address(&batch->ids, begin), end - begin, rows->data,
                                    rows->strides[0], f->table->count, list->rows + list->count))
        return false;
    if (batch->weights)
        memcpy(list->weights + list->count, batch->weights + begin, (end - begin) * sizeof(float));
    int64_t *restrict moved = list->bounds + list->bound_count;
    for (int64_t i = 0, shift = list->count - begin; i < count; i++)
        moved[i] = bounds[i] + shift;
    for (int64_t i = 0; i < count && f->given.pooling == BEVEL_POOL_MEAN; i++)
        list->counted[list->bound_count + i] = (int32_t)(bounds[i + 1] - bounds[i]);
    list->count += end - begin;
    return true;
}

static void list_with_care(row_list *list, const bv_embedding_feature *f, const int64_t *bounds,
                           int64_t count) {
    const bv_embedding_plan *plan = list->job->plan;
    int64_t listed = list->count, bad_count = 0;
    for (int64_t i = 0; i < count; i++) {
        int32_t counted = 0;
        list->bounds[list->bound_count + i] = listed;
        for (int64_t position = bounds[i]; position < bounds[i + 1]; position++) {
            const int64_t row = bv_resolve_id(plan, f, position, &list->job->first_bad, &bad_count);
            list->rows[listed] = bv_table_row(f->table, bv_max(row, 0));
            list->weights[listed] = plan->batch->weights ? plan->batch->weights[position] : 1;
            listed += row >= 0;
            counted += row != BV_LEFT_OUT;
        }
        list->counted[list->bound_count + i] = counted;
    }
    list->count = listed;
    list->bad_count += bad_count;
}

/* Beside large tables, a small one stays in L2 if it has more ids than rows. With few ids, the
 * kernels mostly prefetch the next feature's rows. */
static bool stays_cached(const bv_embedding_plan *plan, const bv_embedding_feature *f) {
    enum { MOST_BYTES = 512 << 10, LEAST_IDS = 1024 };
    return plan->is_cached ||
           (bv_table_bytes(f->table) <= MOST_BYTES &&
            bv_ids_of(plan->batch, f->given.key) >= bv_max(f->table->count, LEAST_IDS));
}

static void list_share(void *argument, const bv_embedding_feature *f, const bv_span *span) {
    row_list *list = argument;
    const bv_embedding_plan *plan = list->job->plan;
    const bv_indices *ids = &plan->batch->ids;
    const bool cached = stays_cached(plan, f);
    const int64_t most_ids = cached ? IDS_PER_CACHED_SHARE : IDS_PER_SHARE;
    for (int64_t first = 0, count; first < span->count; first += count) {
        const int64_t *bounds = span->bounds + first;
        count = bv_bags_within(bounds, span->count - first, most_ids);
        if (list->count + bounds[count] - bounds[0] > MOST_LISTED ||
            list->bound_count + count >= MOST_BOUNDS || list->share_count == MOST_SHARES)
            pool_listed(list);
        const int64_t before = list->count;
        const char *later_ids =
            bv_index_address(ids, bounds[count]) + most_ids * bv_index_size(ids);
        if (!cached)
            bv_prefetch_row(later_ids, (bounds[count] - bounds[0]) * bv_index_size(ids));
        if (!list_plainly(list, f, bounds, count))
            list_with_care(list, f, bounds, count);
        bv_follow_patches(f->table, list->rows + before, list->count - before);
        share *s = &list->shares[list->share_count++];
        *s = (share){f,
                     {bv_rows_at(list->rows), plan->batch->weights ? list->weights : NULL,
                      list->bounds + list->bound_count, count,
                      pooled_row(list->job, f, span->segment + first),
                      plan->layouts[f->number].stride, plan->collection->pooled ? 0.0F : -0.0F,
                      cached ? BV_PREFETCH_CACHED_ROWS : BV_PREFETCH_ROWS, cached,
                      later_ids - before * (int64_t)sizeof(int64_t), NULL},
                     f->given.pooling == BEVEL_POOL_MEAN && !span->is_piece};
        list->bounds[list->bound_count + count] = list->count;
        if (span->is_piece) {
            piece *p = piece_at(list->job, span->slot, f);
            p->counts.rows = (int32_t)(list->count - s->bags.bounds[0]);
            p->counts.counted =
                f->given.pooling == BEVEL_POOL_MEAN ? list->counted[list->bound_count] : 0;
            s->bags.out = p->values;
        }
        list->bound_count += count + 1;
        pool_until(list, list->count - BV_PREFETCH_ROWS);
    }
}

static void pool_span(void *argument, const bv_span *span) {
    lookup_job *job = argument;
    row_list list;
    list.job = job;
    list.bad_count = 0;
    clear(&list);
    bv_for_each_feature(job->plan, span, list_share, &list);
    pool_listed(&list);
    if (list.bad_count)
        job->bad_count += list.bad_count;
    if (span->is_piece && span->skipped == 0)
        job->first_of[span->slot] = span->segment + 1;
}

/* Sums are joined in float64, so that the error does not grow with the number of pieces. */
static void join_pieces(void *argument, const bv_embedding_feature *f, const bv_span *bag) {
    enum { COLUMNS = 64 };
    const lookup_job *job = argument;
    const int64_t pieces = bv_ceil_div(bag->bounds[1] - bag->bounds[0], job->plan->partition.block);
    const int pooling = f->given.pooling;
    float *out = pooled_row(job, f, bag->segment);
    for (int64_t column = 0; column < f->dim; column += COLUMNS) {
        const int64_t width = bv_min(COLUMNS, f->dim - column);
        double joined[COLUMNS] = {0};
        int64_t rows = 0, counted = 0;
        for (int64_t i = 0; i < pieces; i++) {
            const piece *p = piece_at(job, bag->slot + i, f);
            for (int64_t c = 0; c < width && p->counts.rows > 0; c++) {
                const double x = p->values[column + c];
                if (pooling != BEVEL_POOL_MAX)
                    joined[c] += x;
                else if (rows == 0 || x > joined[c] || x != x)
                    joined[c] = x;
            }
            rows += p->counts.rows;
            counted += p->counts.counted;
        }
        const double divisor = pooling == BEVEL_POOL_MEAN ? (double)bv_max(counted, 1) : 1;
        for (int64_t c = 0; c < width; c++)
            out[column + c] = (float)(joined[c] / divisor);
    }
}

static void join_slots(int64_t begin, int64_t end, void *argument) {
    const lookup_job *job = argument;
    const bv_partition *p = &job->plan->partition;
    for (int64_t slot = begin; slot < end; slot++) {
        const int64_t segment = job->first_of[slot] - 1;
        if (segment < 0)
            continue;
        const int64_t bounds[] = {bv_segment_start(p, segment), bv_segment_start(p, segment + 1)};
        const bv_span bag = {.segment = segment, .count = 1, .bounds = bounds, .slot = slot};
        bv_for_each_feature(job->plan, &bag, join_pieces, argument);
    }
}

static void expand_samples(int64_t begin, int64_t end, void *argument) {
    const lookup_job *job = argument;
    const bv_embedding_plan *plan = job->plan;
    for (const bv_embedding_feature *f = plan->collection->features; f < plan->collection->end; f++)
        for (int64_t i = begin; i < end; i++)
            memcpy(job->out + i * plan->shape.sizes[1] + plan->layouts[f->number].column,
                   pooled_row(job, f, bv_bag_of_sample(plan->batch, f->given.key, i)),
                   f->dim * sizeof(float));
}

bv_bad_ids bv_run_embedding(bevel_context *context, const bv_embedding_plan *plan, float *out,
                            void *scratch) {
    const bool expands = plan->batch->inverse.name != NULL;
    lookup_job job = {.plan = plan,
                      .out = out,
                      .bags = expands ? bv_slot_at(scratch, plan->bags) : out,
                      .pieces = bv_slot_at(scratch, plan->pieces),
                      .first_of =
                          memset(bv_slot_at(scratch, plan->first_of), 0, plan->first_of.bytes),
                      .first_bad = INT64_MAX};
    bv_for_each_span(context, &plan->partition, pool_span, &job);
    bv_parallel_ranges(context, plan->piece_slots, SLOTS_PER_TASK, join_slots, &job);
    if (expands && plan->collection->feature_count > 0)
        bv_parallel_ranges(context, plan->shape.sizes[0],
                           bv_ceil_div(VALUES_PER_TASK, plan->shape.sizes[1]), expand_samples,
                           &job);
    return (bv_bad_ids){job.bad_count, job.first_bad};
}

/* A float32 that lies halfway between two bfloat16 moves just past that, away from zero. */
static void break_ties(int64_t begin, int64_t end, void *values) {
    for (int64_t i = begin; i < end; i++) {
        uint32_t bits;
        memcpy(&bits, (float *)values + i, sizeof bits);
        bits |= (bits & 0xffff) == 0x8000;
        memcpy((float *)values + i, &bits, sizeof bits);
    }
}

/* The CPU's results are float32, and a GPU's have their final type. */
static bevel_status stage_output(bevel_context *context, const bv_embedding_plan *plan,
                                 const bevel_tensor *out, bv_view *view, void *results) {
    BV_TRY(bv_view_of(context, out, "out", BV_FLOATS, view));
    BV_TRY(
        bv_expect_shape(context, view, plan->shape.ndim, plan->shape.sizes, "the lookup's shape"));
    bool overlaps = false; /* there may be more tables than the call frame keeps track of */
    for (int64_t i = 0; i < plan->collection->table_count; i++)
        overlaps |= bv_overlap(view, &plan->collection->tables[i].view);
    return (overlaps ? bv_write_later
                     : bv_write)(context, view, bv_on_gpu(context) ? view->type : BV_F32, results);
}

bevel_status bevel_embedding_output_shape(bevel_context *context,
                                          const bevel_collection *collection,
                                          const bevel_batch *batch, bevel_shape *shape) {
    bv_embedding_operands operands;
    bv_embedding_plan plan;
    BV_CALL(context);
    BV_TRY(bv_read_embedding_operands(context, collection, batch, true, &operands));
    BV_TRY(bv_require(context, shape, "shape"));
    BV_TRY(bv_plan_embedding(context, &operands.collection, &operands.batch, &plan));
    *shape = plan.shape;
    return bv_call_end(context);
}

bevel_status bevel_embedding_lookup(bevel_context *context, const bevel_collection *collection,
                                    const bevel_batch *batch, const bevel_tensor *out,
                                    int64_t *bad_ids) {
    bv_embedding_operands operands;
    bv_embedding_plan plan;
    bv_view view;
    void *results, *scratch;
    BV_CALL(context);
    if (bv_try_direct_lookup(context, collection, batch, out)) {
        if (bad_ids)
            *bad_ids = 0;
        return BEVEL_OK;
    }
    BV_TRY(bv_read_embedding_operands(context, collection, batch, true, &operands));
    BV_TRY(bv_plan_embedding(context, &operands.collection, &operands.batch, &plan));
    BV_TRY(stage_output(context, &plan, out, &view, &results));
    if (bv_on_gpu(context)) {
        BV_TRY(bv_gpu_embedding_lookup(context, &plan, view.type, results, bad_ids));
        return bv_call_end(context);
    }
    BV_TRY(bv_scratch_take(context, plan.scratch, 1, &scratch));
    const bv_bad_ids bad = bv_run_embedding(context, &plan, results, scratch);
    BV_TRY(bv_check_ids(context, &plan, bad.first));
    if (bad_ids)
        *bad_ids = bad.count;
    if (operands.collection.rounds_as_fbgemm && view.type == BV_BF16)
        bv_parallel_ranges(context, view.count, VALUES_PER_TASK, break_ties, results);
    return bv_call_end(context);
}

bevel_status bevel_embedding_bag(bevel_context *context, const bevel_table *table,
                                 const bevel_tensor *ids, const bevel_tensor *offsets,
                                 bevel_pooling pooling, const bevel_tensor *out) {
    const bevel_feature feature = bevel_feature_of(0, 0, pooling);
    const bevel_collection collection = bevel_collection_of(table, 1, &feature, 1);
    bevel_batch batch = bevel_batch_of(1, ids, NULL);
    batch.offsets = offsets;
    return bevel_embedding_lookup(context, &collection, &batch, out, NULL);
}

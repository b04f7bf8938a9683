/* Ids are checked and turned into a list of rows, which runs on across bags and features. Kernels
 * fetch ahead along it, so even a batch of one sample has many rows on their way at once. */
#include "embedding/plan.h"
#include "gpu/gpu.h"

enum { MOST_LISTED = 2048, MOST_SHARES = 64, MOST_BOUNDS = BV_MOST_SPAN_SEGMENTS + MOST_SHARES };
/* Listing this many takes about as long as the rows on their way need to arrive. */
enum { IDS_PER_SHARE = 96, IDS_PER_CACHED_SHARE = 512 };

/* What one piece of a long bag gives one feature. */
typedef struct piece {
    int32_t rows, counted;
    float values[];
} piece;

typedef struct lookup_job {
    bv_plan plan;
    float *results;
    char *pieces;
    int64_t piece_bytes, pieces_per_slot;
    int64_t *first_of; /* for each slot, 1 + the segment whose first piece it holds, or 0 */
} lookup_job;

/* Some bags of one feature. */
typedef struct share {
    const bv_feature *feature;
    bv_bags bags;
    bool divides;
} share;

typedef struct row_list {
    lookup_job *job;
    int64_t count, bound_count, share_count, bad_count;
    int64_t fetched, pooled; /* the rows asked for before any kernel ran, and the shares done */
    share shares[MOST_SHARES];
    int64_t bounds[MOST_BOUNDS];
    int32_t counted[MOST_BOUNDS]; /* for a mean, beside each bag's first bound */
    const char *rows[MOST_LISTED + BV_ROWS_AHEAD];
    float weights[MOST_LISTED];
} row_list;

static piece *piece_at(const lookup_job *job, int64_t slot, const bv_feature *f) {
    return (piece *)(job->pieces + (slot * job->pieces_per_slot + f->later) * job->piece_bytes);
}

static void take_mean(const bv_plan *plan, float *sums, int64_t dim, float count) {
    if (plan->rounds_as_fbgemm)
        plan->steps->multiply(sums, dim, 1 / count);
    else
        plan->steps->divide(sums, dim, count);
}

/* Pools the shares that end by row `limit`. */
static void pool_until(row_list *list, int64_t limit) {
    for (; list->pooled == 0 && list->fetched < bv_min(list->count, BV_ROWS_AHEAD); list->fetched++)
        bv_fetch_row(list->rows[list->fetched],
                     list->shares[list->share_count - 1].feature->table->format.bytes);
    for (; list->pooled < list->share_count; list->pooled++) {
        const share *s = &list->shares[list->pooled];
        const bv_table *table = s->feature->table;
        const bv_bags *bags = &s->bags;
        if (bags->bounds[bags->count] > limit)
            return;
        const bool takes_max = s->feature->given.pooling == BEVEL_POOL_MAX;
        (takes_max ? table->kernels->max : table->kernels->sum)(&table->format, bags);
        const int32_t *counted = list->counted + (bags->bounds - list->bounds);
        for (int64_t i = 0; i < bags->count && s->divides; i++)
            if (counted[i] > 1)
                take_mean(&list->job->plan, bags->out + i * bags->stride, s->feature->dim,
                          (float)counted[i]);
    }
}

static void clear(row_list *list) {
    list->count = list->bound_count = list->share_count = list->fetched = list->pooled = 0;
}

static void pool_listed(row_list *list) {
    for (int i = 0; i < BV_ROWS_AHEAD; i++)
        list->rows[list->count + i] = (const char *)list->rows;
    pool_until(list, list->count);
    clear(list);
}

/* The usual case, where every id is its own row. Otherwise it leaves the list as it was. */
static bool list_plainly(row_list *list, const bv_feature *f, const int64_t *bounds,
                         int64_t count) {
    const bv_plan *plan = &list->job->plan;
    const int64_t begin = bounds[0], end = bounds[count];
    const bv_view *rows = &f->table->view;
    if (f->given.remap || f->given.padding >= 0 ||
        !plan->ids.kernels->locate(bv_index_address(&plan->ids, begin), end - begin, rows->data,
                                   rows->strides[0], f->table->count, list->rows + list->count))
        return false;
    if (plan->weights)
        memcpy(list->weights + list->count, plan->weights + begin, (end - begin) * sizeof(float));
    for (int64_t i = 0; i < count; i++) {
        list->bounds[list->bound_count + i] = list->count + bounds[i] - begin;
        list->counted[list->bound_count + i] = (int32_t)(bounds[i + 1] - bounds[i]);
    }
    list->count += end - begin;
    return true;
}

static void list_with_care(row_list *list, const bv_feature *f, const int64_t *bounds,
                           int64_t count) {
    bv_plan *plan = &list->job->plan;
    int64_t listed = list->count, bad_count = 0;
    for (int64_t i = 0; i < count; i++) {
        int32_t counted = 0;
        list->bounds[list->bound_count + i] = listed;
        for (int64_t position = bounds[i]; position < bounds[i + 1]; position++) {
            const int64_t row = bv_resolve(plan, f, position, &bad_count);
            list->rows[listed] = bv_row(f->table, bv_max(row, 0));
            list->weights[listed] = plan->weights ? plan->weights[position] : 1;
            listed += row >= 0;
            counted += row != BV_LEFT_OUT;
        }
        list->counted[list->bound_count + i] = counted;
    }
    list->count = listed;
    list->bad_count += bad_count;
}

/* Whether the batch itself keeps the table in the second level of cache. With few ids, the kernels
 * must still fetch the next feature's rows. */
static bool stays_cached(const bv_plan *plan, const bv_feature *f) {
    enum { MOST_BYTES = 512 << 10, LEAST_IDS = 1024 };
    return f->table->count * f->table->format.bytes <= MOST_BYTES &&
           bv_ids_of(plan, f) >= bv_max(f->table->count, LEAST_IDS);
}

static void list_share(void *argument, const bv_feature *f, const bv_span *span) {
    row_list *list = argument;
    const bv_plan *plan = &list->job->plan;
    const bool cached = stays_cached(plan, f);
    const int64_t most_ids = cached ? IDS_PER_CACHED_SHARE : IDS_PER_SHARE;
    for (int64_t first = 0, count; first < span->count; first += count) {
        const int64_t *bounds = span->bounds + first;
        for (count = 1; first + count < span->count && bounds[count + 1] - bounds[0] <= most_ids;)
            count++;
        if (list->count + bounds[count] - bounds[0] > MOST_LISTED ||
            list->bound_count + count >= MOST_BOUNDS || list->share_count == MOST_SHARES)
            pool_listed(list);
        bv_fetch_row(
            bv_index_address(&plan->ids, bv_min(bounds[count] + most_ids, plan->ids.count)),
            (bounds[count] - bounds[0]) * (plan->ids.wide ? 8 : 4));
        if (!list_plainly(list, f, bounds, count))
            list_with_care(list, f, bounds, count);
        share *s = &list->shares[list->share_count++];
        *s = (share){f,
                     {list->rows, plan->weights ? list->weights : NULL,
                      list->bounds + list->bound_count, count,
                      f->bags.data + (span->segment + first) * f->bags.stride, f->bags.stride,
                      plan->pooled ? 0.0F : -0.0F, cached},
                     f->given.pooling == BEVEL_POOL_MEAN && !span->is_piece};
        list->bounds[list->bound_count + count] = list->count;
        if (span->is_piece) {
            piece *p = piece_at(list->job, span->slot, f);
            p->rows = (int32_t)(list->count - s->bags.bounds[0]);
            p->counted = list->counted[list->bound_count];
            s->bags.out = p->values;
        }
        list->bound_count += count + 1;
        pool_until(list, list->count - BV_ROWS_AHEAD);
    }
}

static void pool_span(void *argument, const bv_span *span) {
    lookup_job *job = argument;
    row_list list;
    list.job = job;
    list.bad_count = 0;
    clear(&list);
    bv_for_each_feature(&job->plan, span, list_share, &list);
    pool_listed(&list);
    if (list.bad_count)
        job->plan.bad_count += list.bad_count;
    if (span->is_piece && span->skipped == 0)
        job->first_of[span->slot] = span->segment + 1;
}

/* Sums are joined in float64, so that the error does not grow with the number of pieces. */
static void join_pieces(void *argument, const bv_feature *f, const bv_span *bag) {
    enum { COLUMNS = 64 };
    const lookup_job *job = argument;
    const int64_t pieces = bv_ceil_div(bag->bounds[1] - bag->bounds[0], job->plan.partition.block);
    const int pooling = f->given.pooling;
    for (int64_t column = 0; column < f->dim; column += COLUMNS) {
        const int64_t width = bv_min(COLUMNS, f->dim - column);
        double joined[COLUMNS] = {0};
        int64_t rows = 0, counted = 0;
        for (int64_t i = 0; i < pieces; i++) {
            const piece *p = piece_at(job, bag->slot + i, f);
            for (int64_t c = 0; c < width && p->rows > 0; c++) {
                const double x = p->values[column + c];
                if (pooling != BEVEL_POOL_MAX)
                    joined[c] += x;
                else if (rows == 0 || x > joined[c] || x != x)
                    joined[c] = x;
            }
            rows += p->rows;
            counted += p->counted;
        }
        const double divisor = pooling == BEVEL_POOL_MEAN ? (double)bv_max(counted, 1) : 1;
        for (int64_t c = 0; c < width; c++)
            f->bags.data[bag->segment * f->bags.stride + column + c] = (float)(joined[c] / divisor);
    }
}

static void join_slots(int64_t begin, int64_t end, void *argument) {
    const lookup_job *job = argument;
    const bv_partition *p = &job->plan.partition;
    for (int64_t slot = begin; slot < end; slot++) {
        const int64_t segment = job->first_of[slot] - 1;
        if (segment < 0)
            continue;
        const int64_t bounds[] = {bv_segment_start(p, segment), bv_segment_start(p, segment + 1)};
        const bv_span bag = {.segment = segment, .count = 1, .bounds = bounds, .slot = slot};
        bv_for_each_feature(&job->plan, &bag, join_pieces, argument);
    }
}

static bevel_status take_pieces(bevel_context *context, lookup_job *job, int64_t slots) {
    const bv_plan *plan = &job->plan;
    job->piece_bytes = job->pieces_per_slot = 0;
    for (const bv_feature *f = plan->features; f < plan->features + plan->feature_count; f++) {
        job->piece_bytes =
            bv_max(job->piece_bytes, (int64_t)(sizeof(piece) + f->dim * sizeof(float)));
        job->pieces_per_slot = bv_max(job->pieces_per_slot, f->later + 1);
    }
    BV_TRY(bv_scratch_take(context, slots, job->piece_bytes * job->pieces_per_slot, &job->pieces));
    return bv_scratch_take_zeroed(context, slots, sizeof *job->first_of, &job->first_of);
}

static void expand_samples(int64_t begin, int64_t end, void *argument) {
    const bv_plan *plan = argument;
    for (const bv_feature *f = plan->features; f < plan->features + plan->feature_count; f++)
        for (int64_t i = begin; i < end; i++) {
            const int64_t bag =
                bv_index_at(&plan->inverse, f->given.key * plan->shape.sizes[0] + i);
            memcpy(f->samples.data + i * f->samples.stride, f->bags.data + bag * f->bags.stride,
                   f->dim * sizeof(float));
        }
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
static bevel_status open_output(bevel_context *context, const bv_plan *plan,
                                const bevel_tensor *out, bv_view *view, void *results) {
    BV_TRY(bv_view_of(context, out, "out", BV_FLOATS, view));
    BV_TRY(
        bv_expect_shape(context, view, plan->shape.ndim, plan->shape.sizes, "the lookup's shape"));
    bool overlaps = false; /* there may be more tables than the call frame keeps track of */
    for (int64_t i = 0; i < plan->table_count; i++)
        overlaps |= bv_overlap(view, &plan->tables[i].view);
    return (overlaps ? bv_write_later
                     : bv_write)(context, view, bv_on_gpu(context) ? view->type : BV_F32, results);
}

bevel_status bevel_embedding_lookup(bevel_context *context, const bevel_collection *collection,
                                    const bevel_batch *batch, const bevel_tensor *out,
                                    int64_t *bad_ids) {
    enum { SLOTS_PER_TASK = 1024, VALUES_PER_TASK = 64 << 10 };
    lookup_job job;
    bv_plan *plan = &job.plan;
    bv_view view;
    BV_CALL(context);
    BV_TRY(bv_read_plan_anywhere(context, collection, batch, plan));
    BV_TRY(open_output(context, plan, out, &view, &job.results));
    if (bv_on_gpu(context)) {
        BV_TRY(bv_gpu_embedding_lookup(context, plan, view.type, job.results, bad_ids));
        return bv_call_end(context);
    }
    BV_TRY(bv_place_rows(context, plan, job.results));
    const int64_t slots = bv_piece_slots(&plan->partition);
    BV_TRY(take_pieces(context, &job, slots));
    bv_for_each_span(context, &plan->partition, pool_span, &job);
    BV_TRY(bv_check_ids(context, plan));
    bv_parallel_ranges(context, slots, SLOTS_PER_TASK, join_slots, &job);
    if (plan->inverse.name && plan->feature_count > 0)
        bv_parallel_ranges(context, plan->shape.sizes[0],
                           bv_ceil_div(VALUES_PER_TASK, plan->shape.sizes[1]), expand_samples,
                           plan);
    if (plan->rounds_as_fbgemm && view.type == BV_BF16)
        bv_parallel_ranges(context, view.count, VALUES_PER_TASK, break_ties, job.results);
    if (bad_ids)
        *bad_ids = plan->bad_count;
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

/* Plain bags of one table. The kernel reads and checks the caller's ids itself, which spares a
 * plan, a list of addresses, and private copies that other cores would have to fetch. Whatever is
 * unusual or wrong is left to the general path, which gives the same bits. */
#include "embedding/direct.h"

#include "dispatch/copy_kernels.h"
#include "dispatch/optimizer_kernels.h"
#include "embedding/gpu/lookup_params.h"
#include "embedding/lookup.h"

enum { STAGED_VALUES = 4096 }; /* of 16-bit results, on their way from float32 */

/* A row that is not in cache may also miss the TLB, which takes as long as moving this many bytes.
 */
enum { PAGE_WALK_COST = 2048 };

/* Wide rows are prefetched less far ahead, or they would evict each other from L1. So are those
 * of a short call, whose first burst would stall with nothing to pool. */
enum { BYTES_AHEAD = 6 << 10, FEWEST_ROWS_AHEAD = 16 };

typedef struct direct_job {
    const bevel_context *context;
    bv_embedding_table table;
    bv_indices ids, offsets;
    bv_partition partition; /* without a last bag that no offset closes */
    const char *weights;
    bv_type weight_type;
    bv_matrix out;
    int64_t bags, lead;
    int pooling;
    bool is_cached;
    bool is_staged;      /* results pass through float32 */
    atomic_bool gave_up; /* at a bad id */
} direct_job;

/* ---- Which calls ---- */

static bool is_plain(const bevel_collection *c, const bevel_batch *b) {
    if (!c || c->size != bevel_collection_of(NULL, 0, NULL, 0).size || c->table_count != 1 ||
        c->feature_count != 1 || !c->features || c->rounds_as_fbgemm ||
        (unsigned)c->on_bad_id > BEVEL_BAD_ID_ROW_0)
        return false;
    if (!b || b->size != sizeof *b || b->keys != 1 || b->lengths || (b->offsets && b->starts) ||
        b->stride_per_key || b->inverse_indices || !b->ids ||
        b->ids->device.type != BEVEL_DEVICE_CPU)
        return false;
    const bevel_feature *f = c->features;
    return f->size == bevel_feature_of(0, 0, BEVEL_POOL_SUM).size && f->table == 0 && f->key == 0 &&
           f->padding < 0 && !f->remap &&
           (f->pooling == BEVEL_POOL_SUM || f->pooling == BEVEL_POOL_MEAN ||
            (f->pooling == BEVEL_POOL_MAX && !b->weights));
}

/* The general path refuses what bv_view_of does here, and so replaces its message. */
static bool view_dense(bevel_context *context, const bevel_tensor *tensor, unsigned types, int ndim,
                       bv_view *view) {
    return bv_view_of(context, tensor, "", types, view) == BEVEL_OK && view->ndim == ndim &&
           bv_is_dense(view);
}

static bool read_list(bevel_context *context, const bevel_tensor *tensor, int ndim,
                      const bv_view *results, bv_indices *list) {
    bv_view view;
    if (!view_dense(context, tensor, BV_INDICES, ndim, &view) || bv_overlap(&view, results))
        return false;
    *list = bv_indices_like(context, &view);
    list->data = view.data;
    return true;
}

static bool read_weights(bevel_context *context, const bevel_batch *batch, const bv_view *results,
                         direct_job *job) {
    bv_view view;
    job->weights = NULL;
    if (!batch->weights)
        return true;
    if (!view_dense(context, batch->weights, BV_FLOATS, batch->ids->ndim, &view) ||
        view.type == BV_F64 || view.count != job->ids.count ||
        view.shape[0] != batch->ids->shape[0] || bv_overlap(&view, results))
        return false;
    job->weights = view.data;
    job->weight_type = view.type;
    return true;
}

/* Such a bag must be pooled in pieces. The offsets rise, so a short run of bags has none. */
static bool has_long_bag(const bv_partition *p) {
    if (p->last <= BV_PIECE_IDS)
        return false;
    const int64_t step = bv_max(BV_PIECE_IDS / 2 / (p->last / (p->segments + 1) + 1), 1);
    for (int64_t run = 0; run < p->segments; run += step) {
        const int64_t end = bv_min(run + step, p->segments);
        if (bv_segment_start(p, end) - bv_segment_start(p, run) <= BV_PIECE_IDS)
            continue;
        for (int64_t bag = run; bag < end; bag++)
            if (bv_segment_start(p, bag + 1) - bv_segment_start(p, bag) > BV_PIECE_IDS)
                return true;
    }
    return false;
}

static bool read_bags(bevel_context *context, const bevel_batch *batch, const bv_view *results,
                      direct_job *job) {
    const bevel_tensor *given = batch->offsets ? batch->offsets : batch->starts;
    const bv_indices *offsets = &job->offsets;
    if (!read_list(context, batch->ids, given ? 1 : 2, results, &job->ids))
        return false;
    if (!given) {
        job->bags = batch->ids->shape[0];
        job->partition = bv_even_partition(job->bags, batch->ids->shape[1], 1);
        return job->bags > 0 && batch->ids->shape[1] <= BV_PIECE_IDS;
    }
    if (!read_list(context, given, 1, results, &job->offsets) ||
        (job->bags = offsets->count - (batch->offsets != NULL)) <= 0)
        return false;
    const int64_t last = bv_index_at(offsets, offsets->count - 1);
    if (bv_index_at(offsets, 0) != 0 || last > job->ids.count ||
        last < job->ids.count - (batch->starts ? BV_PIECE_IDS : 0) ||
        !offsets->kernels->ascends(offsets->data, offsets->count - 1))
        return false;
    const bv_partition planned = bv_plan_partition(offsets->count - 1, job->ids.count, 1);
    job->partition = bv_partition_over(&planned, offsets);
    return !has_long_bag(&job->partition);
}

static bool read_operands(bevel_context *context, const bevel_table *table,
                          const bevel_batch *batch, const bevel_tensor *out, direct_job *job) {
    bv_view results;
    if (!view_dense(context, out, BV_FLOATS, 2, &results) || results.type == BV_F64 ||
        !read_bags(context, batch, &results, job) || !read_weights(context, batch, &results, job) ||
        bv_read_table(context, table, &job->table) != BEVEL_OK)
        return false;
    const int64_t dim = job->table.format.dim;
    job->out = bv_row_major(results.data, results.type, dim * bv_type_size(results.type));
    job->is_cached = bv_table_bytes(&job->table) <= BV_CACHED_TABLE_BYTES;
    job->is_staged = results.type != BV_F32 &&
                     (results.type != job->table.format.type || job->pooling != BEVEL_POOL_SUM ||
                      (job->weights && job->weight_type != results.type));
    return job->table.count > 0 && results.shape[0] == job->bags && results.shape[1] == dim &&
           (!job->is_staged || dim <= STAGED_VALUES) && !bv_overlap(&results, &job->table.view);
}

/* ---- Pooling ---- */

static void take_means(const direct_job *job, const bv_row_bags *bags) {
    const bv_optimizer_kernels *steps = bv_optimizer_kernels_for(job->context->tiers);
    for (int64_t i = 0; i < bags->count; i++)
        if (bags->bounds[i + 1] - bags->bounds[i] > 1)
            steps->divide(bags->out + i * bags->stride, bags->stride,
                          (float)(bags->bounds[i + 1] - bags->bounds[i]));
}

static bool is_short(const direct_job *job) { return job->ids.count <= BV_PIECE_IDS; }

static int64_t prefetch_distance(const direct_job *job) {
    const int64_t most = job->is_cached ? BV_PREFETCH_CACHED_ROWS : BV_PREFETCH_ROWS;
    return is_short(job) ? FEWEST_ROWS_AHEAD
                         : bv_clamp(BYTES_AHEAD / job->table.format.bytes, FEWEST_ROWS_AHEAD, most);
}

static bool needs_copies(const direct_job *job) {
    return !job->ids.wide || (job->weights && job->weight_type != BV_F32);
}

/* The kernel prefetches along the ids, but must not read them at `reach` or later. So it gets a
 * padded copy of the last ones, as it does of int32, and of those with 16-bit weights. */
static bool pool_bags(const direct_job *job, int64_t first, int64_t count, const int64_t *bounds,
                      int64_t reach) {
    const bv_embedding_table *table = &job->table;
    const int64_t begin = bounds[0], ids = bounds[count] - begin, dim = table->format.dim;
    const int64_t lead = job->lead;
    int64_t own_ids[BV_PIECE_IDS + BV_PREFETCH_ROWS], own_bounds[BV_MOST_BOUNDS];
    _Alignas(BV_CACHE_LINE) float staged[STAGED_VALUES], own_weights[BV_PIECE_IDS];
    const bv_copy_kernels *copies = bv_copy_kernels_for(job->context->tiers);
    const bv_matrix out = bv_matrix_from(job->out, first, 0);
    bv_row_bags bags = {.rows = bv_rows_of(table, (const int64_t *)job->ids.data),
                        .weights = (const float *)job->weights,
                        .bounds = bounds,
                        .count = count,
                        .out = job->is_staged ? staged : out.data,
                        .halves = job->is_staged || out.type == BV_F32 ? NULL : out.data,
                        .stride = dim,
                        .lead = lead,
                        .cached = job->is_cached};
    if (needs_copies(job) || bounds[count] + lead > reach) {
        if (ids > BV_PIECE_IDS) /* another thread has made a bag long since the check */
            return false;
        const int64_t listed = bv_min(ids + lead, reach - begin);
        job->ids.kernels->widen(bv_index_address(&job->ids, begin), listed, 1, own_ids);
        memset(own_ids + listed, 0, (ids + lead - listed) * sizeof *own_ids);
        for (int64_t i = 0; i <= count; i++)
            own_bounds[i] = bounds[i] - begin;
        bags.rows.entries = own_ids;
        const bool widens_weights = job->weights && job->weight_type != BV_F32;
        if (widens_weights)
            copies->widen(job->weight_type, job->weights + begin * sizeof(uint16_t), ids,
                          own_weights);
        if (job->weights)
            bags.weights = widens_weights ? own_weights : bags.weights + begin;
        bags.bounds = own_bounds;
    }
    if (!(job->pooling == BEVEL_POOL_MAX ? table->kernels->max
                                         : table->kernels->sum)(&table->format, &bags))
        return false;
    if (job->pooling == BEVEL_POOL_MEAN)
        take_means(job, &bags);
    if (job->is_staged)
        copies->narrow(out.type, staged, count * dim, out.data);
    return true;
}

/* How many of these to pool in one call: as many as need no copy, or else as fit in one. */
static int64_t bags_to_pool(const direct_job *job, const int64_t *bounds, int64_t count,
                            int64_t reach) {
    enum { IDS_WORTH_A_CALL = 256 };
    int64_t direct = needs_copies(job) || bounds[count] - bounds[0] < IDS_WORTH_A_CALL ? 0 : count;
    while (direct > 0 && bounds[direct] + job->lead > reach)
        direct--;
    return direct > 0 ? direct : bv_bags_within(bounds, count, BV_PIECE_IDS);
}

static void prefetch_rows(const direct_job *job, int64_t begin, int64_t end) {
    const bv_row_list rows = bv_rows_of(&job->table, NULL);
    for (int64_t i = begin; i < end; i++)
        bv_prefetch_row(bv_row_address(rows, bv_index_at(&job->ids, i)), job->table.format.bytes);
}

static void pool_span(void *argument, const bv_span *span) {
    direct_job *job = argument;
    /* In a long call, a worker mostly goes on with the bags after these. In a short one those are
     * another's, and nothing has prefetched the first of these. */
    const int64_t reach = is_short(job) ? span->bounds[span->count] : job->ids.count;
    if (is_short(job) && !job->is_cached)
        prefetch_rows(job, span->bounds[0], bv_min(span->bounds[0] + job->lead, reach));
    const int64_t most_bags = job->is_staged ? STAGED_VALUES / job->table.format.dim : span->count;
    for (int64_t first = 0, count; first < span->count && !job->gave_up; first += count) {
        const int64_t *bounds = span->bounds + first;
        count = bags_to_pool(job, bounds, bv_min(span->count - first, most_bags), reach);
        if (span->is_piece || !pool_bags(job, span->segment + first, count, bounds, reach))
            job->gave_up = true;
    }
}

/* From bag `first` on, which leaves no more than a span has. */
static void pool_rest(direct_job *job, int64_t first) {
    int64_t bounds[BV_MOST_BOUNDS];
    bv_read_bounds(&job->partition, first, job->bags - first - 1, bounds);
    bounds[job->bags - first] = job->ids.count;
    pool_span(job, &(bv_span){.segment = first, .count = job->bags - first, .bounds = bounds});
}

bool bv_try_direct_lookup(bevel_context *context, const bevel_collection *collection,
                          const bevel_batch *batch, const bevel_tensor *out) {
    enum { LEAST_SHARED_COST = 128 << 10 }; /* below this, sharing out takes longer than it saves */
    direct_job job;
    if (!is_plain(collection, batch))
        return false;
    job.context = context;
    job.pooling = collection->features->pooling;
    if (!read_operands(context, collection->tables, batch, out, &job))
        return false;
    job.lead = prefetch_distance(&job);
    atomic_init(&job.gave_up, false);
    const bv_row_format *format = &job.table.format;
    const int64_t id_cost = format->bytes + format->dim + (job.is_cached ? 0 : PAGE_WALK_COST),
                  bag_cost = format->dim * (int64_t)sizeof(float);
    if (job.bags <= BV_MOST_SPAN_SEGMENTS &&
        job.ids.count * id_cost + job.bags * bag_cost <= LEAST_SHARED_COST) {
        pool_rest(&job, 0);
        return !job.gave_up;
    }
    bv_share_out_bags(context, id_cost, bag_cost, true, &job.partition);
    bv_for_each_span(context, &job.partition, pool_span, &job);
    if (job.partition.segments < job.bags)
        pool_rest(&job, job.bags - 1);
    return !job.gave_up;
}

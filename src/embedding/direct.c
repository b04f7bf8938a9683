/* Bags of one table, where they are few or the table is in cache. Such a call is too quick to repay
 * a plan and private copies of its lists, which other cores would have to fetch. Whatever is
 * unusual or wrong is left to the general path, which gives the same bits. */
#include "embedding/direct.h"

#include "dispatch/optimizer_kernels.h"
#include "embedding/gpu/lookup_params.h"
#include "embedding/lookup.h"

enum { FEW_IDS = BV_PIECE_IDS, FEW_VALUES = 64 << 10 }; /* a second thread would gain nothing */

typedef struct direct_job {
    bv_embedding_table table;
    bv_indices ids, offsets;
    bv_partition partition;
    const float *weights;
    float *out;
    int64_t bags;
    int pooling;
    bool is_cached;
    const bv_optimizer_kernels *steps;
    atomic_bool gave_up; /* at a bad id, or at a bag that must be cut into pieces */
} direct_job;

/* ---- Which calls ---- */

static bool is_plain(const bevel_collection *c, const bevel_batch *b) {
    if (!c || c->size != bevel_collection_of(NULL, 0, NULL, 0).size || c->table_count != 1 ||
        c->feature_count != 1 || !c->features || c->rounds_as_fbgemm ||
        (unsigned)c->on_bad_id > BEVEL_BAD_ID_ROW_0)
        return false;
    if (!b || b->size != sizeof *b || b->keys != 1 || b->lengths || !b->offsets == !b->starts ||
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

static bool read_list(bevel_context *context, const bevel_tensor *tensor, const bv_view *results,
                      bv_indices *list) {
    bv_view view;
    if (!view_dense(context, tensor, BV_INDICES, 1, &view) || bv_overlap(&view, results))
        return false;
    *list = bv_indices_like(context, &view);
    list->data = view.data;
    return true;
}

static bool read_weights(bevel_context *context, const bevel_tensor *tensor, const bv_view *results,
                         direct_job *job) {
    bv_view view;
    job->weights = NULL;
    if (!tensor)
        return true;
    if (!view_dense(context, tensor, BV_FLOATS, 1, &view) || view.type != BV_F32 ||
        view.count != job->ids.count || bv_overlap(&view, results))
        return false;
    job->weights = (const float *)view.data;
    return true;
}

static bool offsets_are_sound(const direct_job *job) {
    const bv_indices *offsets = &job->offsets;
    const int64_t last = bv_index_at(offsets, offsets->count - 1);
    return bv_index_at(offsets, 0) == 0 &&
           (offsets->count > job->bags ? last == job->ids.count : last <= job->ids.count) &&
           offsets->kernels->ascends(offsets->data, offsets->count - 1);
}

static bool read_operands(bevel_context *context, const bevel_table *table,
                          const bevel_batch *batch, const bevel_tensor *out, direct_job *job) {
    bv_view results;
    if (!view_dense(context, out, BV_FLOATS, 2, &results) || results.type != BV_F32 ||
        !read_list(context, batch->ids, &results, &job->ids) ||
        !read_list(context, batch->offsets ? batch->offsets : batch->starts, &results,
                   &job->offsets) ||
        !read_weights(context, batch->weights, &results, job) ||
        bv_read_table(context, table, &job->table) != BEVEL_OK)
        return false;
    job->bags = job->offsets.count - (batch->offsets != NULL);
    job->out = (float *)results.data;
    job->is_cached = bv_table_bytes(&job->table) <= BV_CACHED_TABLE_BYTES;
    return job->bags > 0 && results.shape[0] == job->bags &&
           results.shape[1] == job->table.format.dim && !bv_overlap(&results, &job->table.view);
}

/* ---- Pooling ---- */

static void take_means(const direct_job *job, const bv_row_bags *bags) {
    for (int64_t i = 0; i < bags->count; i++)
        if (bags->bounds[i + 1] - bags->bounds[i] > 1)
            job->steps->divide(bags->out + i * bags->stride, bags->stride,
                               (float)(bags->bounds[i + 1] - bags->bounds[i]));
}

/* Of BV_PIECE_IDS ids at most. The list runs on into later bags, for the kernel's prefetching. */
static bool pool_bags(const direct_job *job, int64_t first, int64_t count, const int64_t *bounds) {
    const bv_embedding_table *table = &job->table;
    const int64_t begin = bounds[0], ids = bounds[count] - begin;
    const int64_t lead = job->is_cached ? BV_PREFETCH_CACHED_ROWS : BV_PREFETCH_ROWS;
    const int64_t listed = bv_min(ids + lead, job->ids.count - begin);
    const char *rows[BV_PIECE_IDS + BV_PREFETCH_ROWS];
    if (!job->ids.kernels->locate(bv_index_address(&job->ids, begin), listed, table->view.data,
                                  table->view.strides[0], table->count, rows))
        return false;
    for (int64_t i = 0; i < bv_min(ids, lead) && !job->is_cached; i++)
        bv_prefetch_row(rows[i], table->format.bytes);
    for (int64_t i = listed; i < ids + lead; i++)
        rows[i] = (const char *)rows;
    int64_t own_bounds[BV_MOST_BOUNDS];
    for (int64_t i = 0; i <= count && begin > 0; i++)
        own_bounds[i] = bounds[i] - begin;
    const bv_row_bags bags = {.rows = rows,
                              .weights = job->weights ? job->weights + begin : NULL,
                              .bounds = begin > 0 ? own_bounds : bounds,
                              .count = count,
                              .out = job->out + first * table->format.dim,
                              .stride = table->format.dim,
                              .lead = lead,
                              .cached = job->is_cached,
                              .later_ids = bv_index_address(&job->ids, begin + listed)};
    (job->pooling == BEVEL_POOL_MAX ? table->kernels->max : table->kernels->sum)(&table->format,
                                                                                 &bags);
    if (job->pooling == BEVEL_POOL_MEAN)
        take_means(job, &bags);
    return true;
}

static void pool_span(void *argument, const bv_span *span) {
    enum { IDS_AT_ONCE = 512 };
    direct_job *job = argument;
    for (int64_t first = 0, count; first < span->count && !job->gave_up; first += count) {
        const int64_t *bounds = span->bounds + first;
        count = bv_bags_within(bounds, span->count - first, IDS_AT_ONCE);
        if (span->is_piece || bounds[count] - bounds[0] > BV_PIECE_IDS ||
            !pool_bags(job, span->segment + first, count, bounds))
            job->gave_up = true;
    }
}

/* From bag `first` on, which leaves no more than a span has. */
static void pool_rest(direct_job *job, int64_t first) {
    int64_t bounds[BV_MOST_BOUNDS];
    const bv_indices *offsets = &job->offsets;
    offsets->kernels->read_bounds(bv_index_address(offsets, first), job->bags - first, 0,
                                  job->ids.count, 1, bounds);
    bounds[job->bags - first] = job->ids.count;
    pool_span(job, &(bv_span){.segment = first, .count = job->bags - first, .bounds = bounds});
}

static void pool_on_threads(bevel_context *context, direct_job *job) {
    const bv_row_format *format = &job->table.format;
    const bv_partition planned = bv_plan_partition(job->offsets.count - 1, job->ids.count, 1);
    job->partition = bv_partition_over(&planned, &job->offsets);
    bv_share_out_bags(context, format->bytes + format->dim, format->dim * (int64_t)sizeof(float),
                      true, &job->partition);
    bv_for_each_span(context, &job->partition, pool_span, job);
    if (job->partition.segments < job->bags) /* the last has no closing offset */
        pool_rest(job, job->bags - 1);
}

bool bv_try_direct_lookup(bevel_context *context, const bevel_collection *collection,
                          const bevel_batch *batch, const bevel_tensor *out) {
    direct_job job;
    if (!is_plain(collection, batch) ||
        !read_operands(context, collection->tables, batch, out, &job))
        return false;
    const bool is_few = job.ids.count <= FEW_IDS && job.bags <= BV_MOST_SPAN_SEGMENTS &&
                        (job.ids.count + job.bags) * job.table.format.dim <= FEW_VALUES;
    if (!(is_few || job.is_cached) || !offsets_are_sound(&job))
        return false;
    job.pooling = collection->features->pooling;
    job.steps = job.pooling == BEVEL_POOL_MEAN ? bv_optimizer_kernels_for(context->tiers) : NULL;
    atomic_init(&job.gave_up, false);
    if (is_few)
        pool_rest(&job, 0);
    else
        pool_on_threads(context, &job);
    return !job.gave_up;
}

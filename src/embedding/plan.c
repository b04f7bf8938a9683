#include "embedding/plan.h"

#include <stdio.h>

#include "dispatch/step_kernels.h"
#include "embedding/gpu_lookup.h"
#include "jagged/gpu/segments.h"

/* The cost of an id is in bytes, and a row's first miss weighs as much as many. */
enum { MISS_COST = 128, TASKS_PER_THREAD = 8, MOST_PARTS = 1 << 24 };

/* ---- The batch ---- */

static bevel_status read_starts(bevel_context *context, const bevel_tensor *given, int64_t total,
                                bv_indices *starts) {
    BV_TRY(bv_read_indices(context, given, "offsets", starts));
    if (starts->count == 0 && total > 0)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "offsets is empty, but there are ids");
    return BEVEL_OK;
}

static bevel_status close_starts(bevel_context *context, const bevel_tensor *given, int64_t total,
                                 bv_indices *offsets) {
    bv_indices starts;
    BV_TRY(read_starts(context, given, total, &starts));
    BV_TRY(bv_take_indices(context, "offsets", starts.count + 1, true, offsets));
    starts.kernels->widen(starts.data, starts.count, 1, (int64_t *)offsets->data);
    bv_set_index(offsets, starts.count, total);
    return bv_check_offsets(context, offsets, total);
}

/* Of the partition, the host knows only the number of bags. */
static bevel_status read_bags_on_gpu(bevel_context *context, const bevel_batch *batch,
                                     bv_plan *plan) {
    const int64_t total = plan->id_view.count;
    if (batch->lengths)
        BV_TRY(bv_read_indices(context, batch->lengths, "lengths", &plan->lengths));
    else if (batch->offsets)
        BV_TRY(bv_read_offsets(context, batch->offsets, total, &plan->offsets));
    else
        BV_TRY(read_starts(context, batch->starts, total, &plan->offsets));
    plan->partition.segments =
        batch->lengths ? plan->lengths.count : plan->offsets.count - !!batch->offsets;
    return BEVEL_OK;
}

static bevel_status read_bags(bevel_context *context, const bevel_batch *batch, bv_plan *plan) {
    const bv_view *ids = &plan->id_view;
    const int forms = !!batch->lengths + !!batch->offsets + !!batch->starts;
    if (ids->ndim + forms != 2 || forms > 1)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "ids has %d dimension(s) and %d list(s) of offsets or lengths: expected one "
                       "of each, or a matrix alone",
                       ids->ndim, forms);
    if (forms == 0) {
        plan->partition = bv_even_partition(ids->shape[0], ids->shape[1], 1);
        return BEVEL_OK;
    }
    if (bv_on_gpu(context))
        return read_bags_on_gpu(context, batch, plan);
    if (batch->lengths) {
        bv_indices lengths;
        BV_TRY(bv_read_indices(context, batch->lengths, "lengths", &lengths));
        BV_TRY(bv_offsets_of(context, &lengths, &plan->offsets));
    } else if (batch->offsets) {
        BV_TRY(bv_read_indices(context, batch->offsets, "offsets", &plan->offsets));
        BV_TRY(bv_make_private(context, &plan->offsets));
        BV_TRY(bv_check_offsets(context, &plan->offsets, ids->count));
    } else {
        BV_TRY(close_starts(context, batch->starts, ids->count, &plan->offsets));
    }
    plan->partition = bv_partition_of(&plan->offsets, 1);
    return bv_expect_cover(context, &plan->offsets, ids->count, "ids");
}

static bevel_status read_keys(bevel_context *context, const bevel_batch *batch, bv_plan *plan) {
    bv_indices strides, storage;
    bv_partition keys;
    plan->key_count = batch->keys;
    BV_TRY(bv_check_list(context, batch, batch->keys, MOST_PARTS, "keys"));
    if (batch->stride_per_key)
        BV_TRY(bv_read_host_indices(context, batch->stride_per_key, "stride_per_key", &strides));
    BV_TRY(bv_take_indices(context, "stride_per_key", batch->keys + 1, true, &storage));
    BV_TRY(bv_partition_keys(context, &(bv_indices){.count = plan->partition.segments},
                             batch->stride_per_key ? &strides : NULL, batch->keys, &storage,
                             &keys));
    BV_TRY(bv_scratch_take(context, batch->keys + 1, sizeof(int64_t), &plan->first_segment));
    for (int64_t key = 0; key <= batch->keys; key++)
        plan->first_segment[key] = bv_segment_start(&keys, key);
    return bv_scratch_take_zeroed(context, batch->keys, sizeof(void *), &plan->readers);
}

static bevel_status read_inverse(bevel_context *context, const bevel_tensor *given, bv_plan *plan) {
    bv_view view;
    BV_TRY(bv_view_of(context, given, "inverse_indices", BV_INDICES, &view));
    BV_TRY(bv_expect_ndim(context, &view, 2, "[keys, samples]"));
    const int64_t samples = plan->shape.sizes[0] = view.shape[1];
    BV_TRY(bv_expect_shape(context, &view, 2, (int64_t[]){plan->key_count, samples},
                           "[keys, samples]"));
    BV_TRY(bv_indices_to_read(context, &view, &plan->inverse));
    BV_TRY(bv_make_private(context, &plan->inverse));
    for (int64_t key = 0; key < plan->key_count && !view.on_gpu; key++) {
        const int64_t bags = plan->first_segment[key + 1] - plan->first_segment[key];
        for (int64_t i = 0; i < samples; i++)
            if ((uint64_t)bv_index_at(&plan->inverse, key * samples + i) >= (uint64_t)bags)
                return BV_FAIL(context, BEVEL_ERROR_INDEX,
                               "inverse_indices[%" PRId64 "][%" PRId64 "] is %" PRId64
                               ", but that key has %" PRId64 " bags",
                               key, i, bv_index_at(&plan->inverse, key * samples + i), bags);
    }
    return BEVEL_OK;
}

static bevel_status read_batch(bevel_context *context, const bevel_batch *batch, bv_plan *plan) {
    BV_TRY(bv_view_of(context, batch->ids, "ids", BV_INDICES, &plan->id_view));
    BV_TRY(read_bags(context, batch, plan));
    BV_TRY(bv_indices_to_read(context, &plan->id_view, &plan->ids));
    BV_TRY(read_keys(context, batch, plan));
    if (batch->weights) {
        bv_view view;
        BV_TRY(bv_view_of(context, batch->weights, "weights", BV_FLOATS, &view));
        BV_TRY(bv_expect_shape(context, &view, plan->id_view.ndim, plan->id_view.shape,
                               "that of the ids"));
        BV_TRY(bv_read(context, &view, BV_F32, &plan->weights));
    }
    return batch->inverse_indices ? read_inverse(context, batch->inverse_indices, plan) : BEVEL_OK;
}

/* ---- The collection ---- */

static bevel_status check_feature(bevel_context *context, const bv_plan *plan, bool weighted,
                                  bv_feature *f) {
    const bevel_feature *given = &f->given;
    if ((uint64_t)given->table >= (uint64_t)plan->table_count ||
        (uint64_t)given->key >= (uint64_t)plan->key_count)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "table %" PRId64 " and key %" PRId64 " are named, of %" PRId64
                       " and %" PRId64,
                       given->table, given->key, plan->table_count, plan->key_count);
    if ((unsigned)given->pooling > BEVEL_POOL_NONE)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "pooling is %d, expected a bevel_pooling",
                       given->pooling);
    if (given->pooling == BEVEL_POOL_MAX && weighted)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "max pooling takes no weights");
    f->table = &plan->tables[given->table];
    f->dim = f->table->format.dim;
    return given->remap ? bv_read_indices(context, given->remap, "remap", &f->remap) : BEVEL_OK;
}

static bevel_status read_collection(bevel_context *context, const bevel_collection *c,
                                    bool weighted, bv_plan *plan) {
    if ((unsigned)c->on_bad_id > BEVEL_BAD_ID_ROW_0)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "on_bad_id is %d, expected a bevel_bad_id_policy", c->on_bad_id);
    BV_TRY(bv_check_list(context, c->tables, c->table_count, MOST_PARTS, "tables"));
    BV_TRY(bv_check_list(context, c->features, c->feature_count, MOST_PARTS, "features"));
    plan->on_bad_id = c->on_bad_id;
    plan->rounds_as_fbgemm = c->rounds_as_fbgemm;
    plan->table_count = c->table_count;
    plan->feature_count = c->feature_count;
    BV_TRY(bv_scratch_take(context, c->table_count, sizeof *plan->tables, &plan->tables));
    BV_TRY(bv_scratch_take(context, c->feature_count, sizeof *plan->features, &plan->features));
    for (int64_t i = 0; i < c->table_count; i++)
        BV_TRY(bv_read_table(context, bv_struct_at(c->tables, i), &plan->tables[i]));
    for (int64_t i = 0; i < c->feature_count; i++) {
        bv_feature *f = &plan->features[i];
        f->given = bevel_feature_of(0, 0, BEVEL_POOL_SUM);
        BV_TRY(bv_read_options(context, bv_struct_at(c->features, i), "feature", &f->given));
        const char *name = f->given.name; /* a failure ends the scratch memory */
        BV_TRY(bv_blame(context, check_feature(context, plan, weighted, f), "feature", name));
    }
    for (int64_t i = c->feature_count - 1; i >= 0; i--) {
        bv_feature *f = &plan->features[i];
        f->next = plan->readers[f->given.key];
        f->later = f->next ? f->next->later + 1 : 0;
        plan->readers[f->given.key] = f;
        plan->pooled &= f->given.pooling != BEVEL_POOL_NONE;
    }
    return BEVEL_OK;
}

/* ---- The result ---- */

static bevel_status shape_sequence(bevel_context *context, bv_plan *plan) {
    for (const bv_feature *f = plan->features; f < plan->features + plan->feature_count; f++)
        if (f->given.pooling != BEVEL_POOL_NONE || f->dim != plan->features->dim || f->next ||
            plan->feature_count != plan->key_count || plan->inverse.name)
            return BV_FAIL(context, BEVEL_ERROR_VALUE,
                           "an unpooled lookup needs one unpooled feature for each key of the "
                           "batch, tables of one width, and no inverse indices");
    plan->shape.ndim = plan->id_view.ndim + 1;
    memcpy(plan->shape.sizes, plan->id_view.shape, plan->id_view.ndim * sizeof(int64_t));
    plan->shape.sizes[plan->id_view.ndim] = plan->features->dim;
    if (bv_on_gpu(context)) /* whose segments stay bags */
        return BEVEL_OK;
    for (int64_t key = 0; key <= plan->key_count; key++)
        plan->first_segment[key] = bv_first_id_of(plan, key);
    plan->partition = bv_even_partition(plan->ids.count, 1, 1);
    return BEVEL_OK;
}

static void shape_bags(bv_plan *plan) {
    bevel_shape *shape = &plan->shape;
    int64_t width = 0, flat = 0;
    bool even = true;
    for (const bv_feature *f = plan->features; f < plan->features + plan->feature_count; f++) {
        width += f->dim;
        flat = bv_min(flat + bv_min(bv_product(f->dim, bv_segments_of(plan, f)), BV_MAX_BYTES),
                      BV_MAX_BYTES);
        even &= bv_segments_of(plan, f) == bv_segments_of(plan, plan->features);
    }
    shape->ndim = plan->inverse.name || even ? 2 : 1;
    shape->sizes[1] = width;
    if (!plan->inverse.name)
        shape->sizes[0] = !even             ? flat
                          : width           ? flat / width
                          : plan->key_count ? plan->first_segment[1]
                                            : 0;
}

static void set_costs(const bevel_context *context, bv_plan *plan) {
    double bytes = 0, results = 0;
    for (const bv_feature *f = plan->features; f < plan->features + plan->feature_count; f++) {
        bytes += (double)bv_ids_of(plan, f) * (double)(f->table->format.bytes + f->dim);
        results += (double)bv_segments_of(plan, f) * (double)(f->dim * (int64_t)sizeof(float));
    }
    bv_partition *p = &plan->partition;
    p->block = BV_PIECE_IDS;
    p->value_cost = MISS_COST + (int64_t)(bytes / (double)bv_max(plan->ids.count, 1));
    p->segment_cost += (int64_t)(results / (double)bv_max(p->segments, 1));
    /* Few tasks, since each starts by waiting for memory. */
    p->task_cost =
        bv_product(p->value_cost, plan->ids.count) / (TASKS_PER_THREAD * context->threads);
}

static bevel_status read_plan(bevel_context *context, const bevel_collection *given_collection,
                              const bevel_batch *given_batch, bool anywhere, bv_plan *plan) {
    bevel_collection collection = bevel_collection_of(NULL, 0, NULL, 0);
    bevel_batch batch = bevel_batch_of(0, NULL, NULL);
    BV_TRY(bv_require(context, given_collection, "collection"));
    BV_TRY(bv_require(context, given_batch, "batch"));
    BV_TRY(bv_read_options(context, given_collection, "collection", &collection));
    BV_TRY(bv_read_options(context, given_batch, "batch", &batch));
    if (anywhere)
        BV_TRY(bv_call_on(context, batch.ids, "ids"));
    *plan = (bv_plan){
        .pooled = true, .steps = bv_step_kernels_for(context->tiers), .first_bad = INT64_MAX};
    BV_TRY(read_batch(context, &batch, plan));
    BV_TRY(read_collection(context, &collection, batch.weights, plan));
    if (plan->pooled)
        shape_bags(plan);
    else
        BV_TRY(shape_sequence(context, plan));
    if (!bv_on_gpu(context))
        set_costs(context, plan);
    return BEVEL_OK;
}

bevel_status bv_read_plan(bevel_context *context, const bevel_collection *collection,
                          const bevel_batch *batch, bv_plan *plan) {
    return read_plan(context, collection, batch, false, plan);
}

bevel_status bv_read_plan_anywhere(bevel_context *context, const bevel_collection *collection,
                                   const bevel_batch *batch, bv_plan *plan) {
    return read_plan(context, collection, batch, true, plan);
}

bevel_status bevel_embedding_output_shape(bevel_context *context,
                                          const bevel_collection *collection,
                                          const bevel_batch *batch, bevel_shape *shape) {
    bv_plan plan;
    BV_CALL(context);
    BV_TRY(bv_read_plan_anywhere(context, collection, batch, &plan));
    BV_TRY(bv_require(context, shape, "shape"));
    *shape = plan.shape;
    return bv_call_end(context);
}

bevel_status bv_place_rows(bevel_context *context, bv_plan *plan, float *data) {
    const bool side_by_side = plan->pooled && plan->shape.ndim == 2;
    int64_t at = 0;
    for (bv_feature *f = plan->features; f < plan->features + plan->feature_count; f++) {
        if (!plan->pooled)
            at = plan->first_segment[f->given.key] * f->dim;
        f->bags = f->samples =
            (bv_rows){data ? data + at : NULL, side_by_side ? plan->shape.sizes[1] : f->dim};
        at += side_by_side ? f->dim : f->dim * bv_segments_of(plan, f);
        if (plan->inverse.name) {
            f->bags.stride = f->dim;
            BV_TRY(bv_scratch_take_zeroed(context, bv_segments_of(plan, f),
                                          f->dim * (int64_t)sizeof(float), &f->bags.data));
        }
    }
    return BEVEL_OK;
}

/* ---- Walking ---- */

void bv_for_each_feature(const bv_plan *plan, const bv_span *span,
                         void (*function)(void *job, const bv_feature *f, const bv_span *share),
                         void *job) {
    const int64_t end = span->segment + span->count;
    const int64_t *starts = plan->first_segment;
    for (int64_t key = bv_last_at_most(starts, plan->key_count, span->segment); starts[key] < end;
         key++) {
        const int64_t first = bv_max(span->segment, starts[key]);
        bv_span share = *span;
        share.segment = first - starts[key];
        share.count = bv_min(end, starts[key + 1]) - first;
        share.bounds += first - span->segment;
        for (const bv_feature *f = plan->readers[key]; f && share.count > 0; f = f->next)
            function(job, f, &share);
    }
}

bevel_status bv_check_ids(bevel_context *context, const bv_plan *plan) {
    const int64_t position = plan->first_bad;
    if (position == INT64_MAX || plan->on_bad_id != BEVEL_BAD_ID_ERROR)
        return BEVEL_OK;
    int64_t key = 0;
    while (bv_first_id_of(plan, key + 1) <= position)
        key++;
    const int64_t id = bv_index_at(&plan->ids, position);
    const bv_feature *f = plan->readers[key];
    while (f->next && bv_row_of_id(f, id) != BV_BAD)
        f = f->next;
    char cause[100];
    if (f->given.remap && (uint64_t)id >= (uint64_t)f->remap.count)
        snprintf(cause, sizeof cause, "its remap has %" PRId64 " entries", f->remap.count);
    else if (f->given.remap)
        snprintf(cause, sizeof cause, "its remap gives row %" PRId64 " of %" PRId64,
                 bv_index_at(&f->remap, id), f->table->count);
    else
        snprintf(cause, sizeof cause, "the table has %" PRId64 " rows", f->table->count);
    char feature[140];
    if (f->given.name)
        snprintf(feature, sizeof feature, " of feature '%.100s'", f->given.name);
    else if (plan->feature_count > 1)
        snprintf(feature, sizeof feature, " of feature %td", f - plan->features);
    else
        feature[0] = '\0';
    return BV_FAIL(context, BEVEL_ERROR_INDEX,
                   "the id at position %" PRId64 "%s is %" PRId64 ", but %s",
                   position - bv_first_id_of(plan, key), feature, id, cause);
}

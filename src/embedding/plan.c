/* Checking a collection, and planning its lookup. */
#include <math.h>
#include <stdio.h>

#include "dispatch/optimizer_kernels.h"
#include "embedding/gpu/lookup_params.h"
#include "embedding/lookup.h"
#include "gpu/gpu.h"

/* An id's cost is in bytes, and the latency of a row's first miss weighs as much as MISS_COST. */
enum { MISS_COST = 128, QUICK_COST = 16 << 20, TASKS_PER_THREAD = 8 };

/* ---- Checks ---- */

static bevel_status check_feature(bevel_context *context, const bv_embedding_collection *c,
                                  int64_t key_count, bool weighted, bv_embedding_feature *f) {
    const bevel_feature *given = &f->given;
    if ((uint64_t)given->table >= (uint64_t)c->table_count ||
        (uint64_t)given->key >= (uint64_t)key_count)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "table %" PRId64 " and key %" PRId64 " are named, of %" PRId64
                       " and %" PRId64,
                       given->table, given->key, c->table_count, key_count);
    if ((unsigned)given->pooling > BEVEL_POOL_NONE)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "pooling is %d, expected a bevel_pooling",
                       given->pooling);
    if (given->pooling == BEVEL_POOL_MAX && weighted)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "max pooling takes no weights");
    f->table = &c->tables[given->table];
    f->dim = f->table->format.dim;
    return given->remap ? bv_read_indices(context, given->remap, "remap", &f->remap) : BEVEL_OK;
}

bevel_status bv_read_collection(bevel_context *context, const bevel_collection *given,
                                int64_t key_count, bool weighted, bv_embedding_collection *c) {
    bevel_collection g = bevel_collection_of(NULL, 0, NULL, 0);
    BV_TRY(bv_require(context, given, "collection"));
    BV_TRY(bv_read_options(context, given, "collection", &g));
    if ((unsigned)g.on_bad_id > BEVEL_BAD_ID_ROW_0)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "on_bad_id is %d, expected a bevel_bad_id_policy", g.on_bad_id);
    BV_TRY(bv_check_list(context, g.tables, g.table_count, BV_MOST_KEYS, "tables"));
    BV_TRY(bv_check_list(context, g.features, g.feature_count, BV_MOST_KEYS, "features"));
    *c = (bv_embedding_collection){.table_count = g.table_count,
                                   .feature_count = g.feature_count,
                                   .on_bad_id = g.on_bad_id,
                                   .pooled = true,
                                   .rounds_as_fbgemm = g.rounds_as_fbgemm};
    BV_TRY(bv_scratch_take(context, g.table_count, sizeof *c->tables, &c->tables));
    BV_TRY(bv_scratch_take(context, g.feature_count, sizeof *c->features, &c->features));
    BV_TRY(bv_scratch_take_zeroed(context, key_count, sizeof(void *), &c->readers));
    c->end = c->features + g.feature_count;
    for (int64_t i = 0; i < g.table_count; i++)
        BV_TRY(bv_read_table(context, bv_struct_at(g.tables, i), &c->tables[i]));
    for (int64_t i = 0; i < g.feature_count; i++) {
        bv_embedding_feature *f = &c->features[i];
        f->number = i;
        f->given = bevel_feature_of(0, 0, BEVEL_POOL_SUM);
        BV_TRY(bv_read_options(context, bv_struct_at(g.features, i), "feature", &f->given));
        BV_TRY(bv_blame(context, check_feature(context, c, key_count, weighted, f), "feature",
                        f->given.name));
    }
    for (int64_t i = g.feature_count - 1; i >= 0; i--) {
        bv_embedding_feature *f = &c->features[i];
        f->next = c->readers[f->given.key];
        f->later = f->next ? f->next->later + 1 : 0;
        c->readers[f->given.key] = f;
        c->pooled &= f->given.pooling != BEVEL_POOL_NONE;
    }
    return BEVEL_OK;
}

bevel_status bv_read_embedding_operands(bevel_context *context, const bevel_collection *collection,
                                        const bevel_batch *batch, bool anywhere,
                                        bv_embedding_operands *operands) {
    bv_embedding_collection *c = &operands->collection;
    bv_keyed_batch *b = &operands->batch;
    BV_TRY(bv_read_batch(context, batch, anywhere, b));
    BV_TRY(bv_read_collection(context, collection, b->key_count, b->weighted, c));
    if (c->pooled)
        return BEVEL_OK;
    for (const bv_embedding_feature *f = c->features; f < c->end; f++)
        if (f->given.pooling != BEVEL_POOL_NONE || f->dim != c->features->dim || f->next ||
            c->feature_count != b->key_count || b->inverse.name)
            return BV_FAIL(context, BEVEL_ERROR_VALUE,
                           "an unpooled lookup needs one unpooled feature for each key of the "
                           "batch, tables of one width, and no inverse indices");
    if (bv_on_gpu(context))
        return BEVEL_OK;
    for (int64_t key = 0; key <= b->key_count; key++)
        b->first_bag[key] = bv_first_id_of(b, key);
    b->bags = bv_even_partition(b->ids.count, 1, 1);
    return BEVEL_OK;
}

/* ---- The plan ---- */

/* Features lie side by side if their bags are the result's rows, and otherwise one after another.
 */
static void lay_out_pooled(bv_embedding_plan *plan) {
    const bv_embedding_collection *c = plan->collection;
    const bv_keyed_batch *b = plan->batch;
    int64_t width = 0, flat = 0;
    bool even = true;
    for (const bv_embedding_feature *f = c->features; f < c->end; f++) {
        const int64_t bags = bv_bags_of(b, f->given.key);
        plan->layouts[f->number] = (bv_bag_layout){flat, f->dim, width};
        width += f->dim;
        flat = bv_min(flat + bv_min(bv_product(f->dim, bags), BV_MAX_BYTES), BV_MAX_BYTES);
        even &= bags == bv_bags_of(b, c->features->given.key);
    }
    plan->bag_values = flat;
    if (b->inverse.name) {
        plan->shape = (bevel_shape){.ndim = 2, .sizes = {b->samples, width}};
    } else if (even) {
        const int64_t key = width ? c->features->given.key : 0;
        plan->shape =
            (bevel_shape){.ndim = 2, .sizes = {b->key_count ? bv_bags_of(b, key) : 0, width}};
        for (bv_bag_layout *l = plan->layouts; l < plan->layouts + c->feature_count; l++)
            *l = (bv_bag_layout){l->column, width, l->column};
    } else {
        plan->shape = (bevel_shape){.ndim = 1, .sizes = {flat}};
    }
}

static void lay_out_unpooled(bv_embedding_plan *plan) {
    const bv_embedding_collection *c = plan->collection;
    const bv_view *ids = &plan->batch->id_view;
    plan->shape.ndim = ids->ndim + 1;
    memcpy(plan->shape.sizes, ids->shape, ids->ndim * sizeof(int64_t));
    plan->shape.sizes[ids->ndim] = c->features->dim;
    for (const bv_embedding_feature *f = c->features; f < c->end;
         f++) { /* a GPU counts from id 0 */
        const int64_t first = ids->on_gpu ? 0 : plan->batch->first_bag[f->given.key];
        plan->layouts[f->number] = (bv_bag_layout){first * f->dim, f->dim, 0};
    }
}

/* Few tasks, since each stalls on memory until its prefetching is under way. Quick work on cached
 * tables gets one for each thread: its cost is predictable, and the results of a stolen task would
 * have to change caches. */
void bv_share_out_bags(const bevel_context *context, int64_t id_bytes, int64_t bag_bytes,
                       bool is_cached, bv_partition *p) {
    p->block = BV_PIECE_IDS;
    p->value_cost = MISS_COST + id_bytes;
    p->segment_cost += bag_bytes;
    const double cost = (double)p->value_cost * (double)p->last * (double)p->scale +
                        (double)p->segment_cost * (double)p->segments;
    const double share = fmin(cost / context->threads, (double)BV_MAX_BYTES);
    p->task_cost =
        (int64_t)(is_cached && share < QUICK_COST ? share : share / TASKS_PER_THREAD) + 1;
}

static void plan_tasks(const bevel_context *context, bv_embedding_plan *plan) {
    const bv_keyed_batch *b = plan->batch;
    double bytes = 0, results = 0, table_bytes = 0;
    for (const bv_embedding_feature *f = plan->collection->features; f < plan->collection->end;
         f++) {
        const int64_t result_bytes = f->dim * (int64_t)sizeof(float);
        bytes += (double)bv_ids_of(b, f->given.key) * (double)(f->table->format.bytes + f->dim);
        results += (double)bv_bags_of(b, f->given.key) * (double)result_bytes;
        table_bytes += (double)bv_table_bytes(f->table);
        plan->piece_bytes =
            bv_max(plan->piece_bytes, (int64_t)sizeof(bv_piece_counts) + result_bytes);
        plan->pieces_per_slot = bv_max(plan->pieces_per_slot, f->later + 1);
    }
    bv_partition *p = &plan->partition;
    *p = b->bags;
    plan->is_cached = table_bytes <= BV_CACHED_TABLE_BYTES;
    bv_share_out_bags(context, (int64_t)(bytes / (double)bv_max(b->ids.count, 1)),
                      (int64_t)(results / (double)bv_max(p->segments, 1)), plan->is_cached, p);

    plan->steps = bv_optimizer_kernels_for(context->tiers);
    plan->piece_slots = bv_piece_slots(p);
    plan->bags = bv_reserve(&plan->scratch, b->inverse.name ? plan->bag_values : 0, sizeof(float));
    plan->pieces =
        bv_reserve(&plan->scratch, plan->piece_slots, plan->piece_bytes * plan->pieces_per_slot);
    plan->first_of = bv_reserve(&plan->scratch, plan->piece_slots, sizeof(int64_t));
}

bevel_status bv_plan_embedding(bevel_context *context, const bv_embedding_collection *collection,
                               const bv_keyed_batch *batch, bv_embedding_plan *plan) {
    *plan = (bv_embedding_plan){.collection = collection, .batch = batch};
    BV_TRY(
        bv_scratch_take(context, collection->feature_count, sizeof *plan->layouts, &plan->layouts));
    (collection->pooled ? lay_out_pooled : lay_out_unpooled)(plan);
    if (!bv_on_gpu(context))
        plan_tasks(context, plan);
    return BEVEL_OK;
}

/* ---- For runs ---- */

void bv_for_each_feature(const bv_embedding_plan *plan, const bv_span *span,
                         void (*function)(void *job, const bv_embedding_feature *f,
                                          const bv_span *share),
                         void *job) {
    const int64_t end = span->segment + span->count;
    const int64_t *starts = plan->batch->first_bag;
    for (int64_t key = bv_last_at_most(starts, plan->batch->key_count, span->segment);
         starts[key] < end; key++) {
        const int64_t first = bv_max(span->segment, starts[key]);
        bv_span share = *span;
        share.segment = first - starts[key];
        share.count = bv_min(end, starts[key + 1]) - first;
        share.bounds += first - span->segment;
        for (const bv_embedding_feature *f = plan->collection->readers[key]; f && share.count > 0;
             f = f->next)
            function(job, f, &share);
    }
}

bevel_status bv_check_ids(bevel_context *context, const bv_embedding_plan *plan,
                          int64_t first_bad) {
    if (first_bad == INT64_MAX || plan->collection->on_bad_id != BEVEL_BAD_ID_ERROR)
        return BEVEL_OK;
    int64_t key = 0;
    while (bv_first_id_of(plan->batch, key + 1) <= first_bad)
        key++;
    const int64_t id = bv_index_at(&plan->batch->ids, first_bad);
    const bv_embedding_feature *f = plan->collection->readers[key];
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
    char feature[140] = "";
    if (f->given.name)
        snprintf(feature, sizeof feature, " of feature '%.100s'", f->given.name);
    else if (plan->collection->feature_count > 1)
        snprintf(feature, sizeof feature, " of feature %" PRId64, f->number);

    return BV_FAIL(context, BEVEL_ERROR_INDEX,
                   "the id at position %" PRId64 "%s is %" PRId64 ", but %s",
                   first_bad - bv_first_id_of(plan->batch, key), feature, id, cause);
}

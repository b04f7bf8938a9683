/* Lookups on a GPU: the features as its kernels take them, and which of them share a launch. */
#include "jagged/gpu/segments.h"

#include "embedding/gpu/lookup_params.h"
#include "embedding/lookup.h"
#include "gpu_sources/embedding_lookup.h"

enum { VECTOR_BYTES = 16, WIDEST_WAVE = 64 };

typedef struct lookup {
    const bv_embedding_plan *plan;
    bv_gpu_pooling job;
    bv_gpu_offsets bags;
    bv_gpu_feature *features; /* in the collection's order */
    char *results, *out;      /* the same, but for inverse indices */
    float *partials;
    bv_piece_counts *counts;
    bv_long_bag *long_bags;
    uint32_t *bad_ids;
} lookup;

/* The features that can be reached from two bases. */
typedef struct launch {
    const char *tables, *remaps;
    bv_gpu_feature *features;
    int count;
} launch;

static bool is_multiple(int64_t bits, int64_t size) { return (bits & (size - 1)) == 0; }

static int64_t places_of(const bv_embedding_table *table) {
    return (int64_t)(uintptr_t)table->view.data | table->view.strides[0];
}

static bv_row_loads choose_loads(const bv_embedding_table *table) {
    const bv_row_format *f = &table->format;
    if (f->type == BV_U8)
        return is_multiple(places_of(table) | f->bytes, 4) ? BV_CODE_WORDS : BV_CODE_BYTES;
    if (f->type == BV_F64 || f->step != bv_type_size(f->type) ||
        !is_multiple(places_of(table), f->step))
        return BV_OTHER_FLOATS;
    if (is_multiple(places_of(table) | f->bytes, VECTOR_BYTES))
        return f->type == BV_F32 ? BV_FLOAT32_VECTORS : BV_HALF_VECTORS;
    return f->type == BV_F32 ? BV_FLOAT32_ELEMENTS : BV_HALF_ELEMENTS;
}

static bv_gpu_feature describe(bevel_context *context, const bv_embedding_plan *plan,
                               const bv_embedding_feature *f) {
    static const bv_fault past_rows = {BEVEL_ERROR_INDEX,
                                       "the id at position %" PRId64 " is %" PRId64
                                       ", but the table has %" PRId64 " rows"},
                          no_row = {BEVEL_ERROR_INDEX,
                                    "the id at position %" PRId64 " of feature %" PRId64
                                    " is %" PRId64 ", which has no row"};
    const bv_row_format *format = &f->table->format;
    const bv_bag_layout *layout = &plan->layouts[f->number];
    const bool names_feature = plan->collection->feature_count > 1 || f->given.remap;
    return (bv_gpu_feature){
        .first_bag = plan->batch->first_bag[f->given.key],
        .bags = bv_bags_of(plan->batch, f->given.key),
        .row_stride = f->table->view.strides[0],
        .column_stride = format->step,
        .rows = f->table->count,
        .padding = f->given.padding,
        .remap_count = f->given.remap ? f->remap.count : -1,
        .out = layout->at,
        .out_stride = layout->stride,
        .key = f->given.key,
        .column = layout->column,
        .number = (int32_t)f->number,
        .dim = (int32_t)f->dim,
        .lanes = (int32_t)bv_ceil_div(f->dim, BV_LANE_COLUMNS),
        .loads = choose_loads(f->table),
        .type = format->type,
        .bits = format->bits,
        .half_scale = format->half_scale,
        .codes_at = (int32_t)format->codes_at,
        .scale_at = (int32_t)format->scale_at,
        .wide_remap = f->given.remap && f->remap.wide,
        .pruned = f->given.pruned,
        .takes_max = f->given.pooling == BEVEL_POOL_MAX,
        .divides = f->given.pooling == BEVEL_POOL_MEAN,
        .bad_id = (int32_t)bv_gpu_fault(context, names_feature ? &no_row : &past_rows),
        .names_feature = names_feature};
}

static bevel_status take_results(bevel_context *context, lookup *l) {
    const int64_t size = bv_type_size(l->job.out_type);
    l->results = l->out;
    if (l->plan->batch->inverse.name)
        BV_TRY(bv_gpu_take(context, l->plan->bag_values, size, &l->results));
    for (bv_gpu_feature *f = l->features; f < l->features + l->plan->collection->feature_count; f++)
        f->stores_vectors = size < 8 && is_multiple((int64_t)(uintptr_t)l->results |
                                                        (f->out | f->out_stride | f->dim) * size,
                                                    VECTOR_BYTES);
    return BEVEL_OK;
}

/* Pooling checks the offsets of its own bags. Any others get a kernel of their own. */
static bevel_status open_bags(bevel_context *context, lookup *l) {
    static const bv_fault disagrees = {BEVEL_ERROR_VALUE, "lengths add up to %" PRId64
                                                          ", but there are %" PRId64 " ids"};
    const bv_embedding_plan *plan = l->plan;
    const int64_t bags = plan->batch->bags.segments;
    if (plan->batch->lengths.name)
        return bv_gpu_offsets_of(context, &plan->batch->lengths, plan->batch->ids.count, &disagrees,
                                 &l->bags);
    if (!plan->batch->offsets.name) {
        l->bags = bv_gpu_even(bags, plan->batch->bags.scale);
        return BEVEL_OK;
    }
    l->bags = bv_gpu_listed(context, &plan->batch->offsets, plan->batch->ids.count, true);
    l->bags.bounds.segments = bags; /* one more if only their starts are listed */
    bool all_pooled = plan->collection->pooled && bags > 0;
    for (int64_t key = 0; key < plan->batch->key_count; key++)
        all_pooled &= plan->collection->readers[key] != NULL;
    return all_pooled ? BEVEL_OK : bv_gpu_differences(context, &l->bags, NULL);
}

/* The launches follow each other, so they share the memory. */
static bevel_status take_pieces(bevel_context *context, lookup *l) {
    const bv_embedding_plan *plan = l->plan;
    const bv_gpu_bounds *bags = &l->bags.bounds;
    const int64_t longest = bags->segments == 0 ? 0
                            : bags->listed      ? plan->batch->ids.count
                                                : bags->scale;
    if (!plan->collection->pooled || longest <= BV_PIECE_IDS)
        return BEVEL_OK;
    int64_t layers = 0, lanes = 0;
    for (const bv_embedding_feature *f = plan->collection->features; f < plan->collection->end;
         f++) {
        layers = bv_max(layers, f->later + 1);
        lanes = bv_max(lanes, l->features[f->number].lanes);
    }
    l->job.windows = bv_ceil_div(plan->batch->ids.count, BV_PIECE_IDS);
    const int64_t entries = bv_product(l->job.windows, layers);
    BV_TRY(bv_gpu_take(context, entries, 2 * lanes * BV_LANE_COLUMNS * (int64_t)sizeof(float),
                       &l->partials));
    BV_TRY(bv_gpu_take(context, entries, 2 * sizeof *l->counts, &l->counts));
    return bv_gpu_take(context, entries, sizeof *l->long_bags, &l->long_bags);
}

static bool can_join(const bevel_context *context, const char *base, const char *address) {
    return !base || !address || bv_gpu_can_reach(context, base, address);
}

/* The first address becomes the base. */
static int64_t distance_from(const char **base, const char *address) {
    *base = *base ? *base : address;
    return address ? (int64_t)((uintptr_t)address - (uintptr_t)*base) : 0;
}

/* Moves those of the `waiting` features that can share a launch with the first into `next`. */
static void fill_launch(const bevel_context *context, const lookup *l,
                        const bv_embedding_feature **waiting, int64_t *count, launch *next) {
    int64_t left = 0;
    for (int64_t i = 0; i < *count; i++) {
        const bv_embedding_feature *f = waiting[i];
        const char *table = f->table->count > 0 ? f->table->view.data : NULL,
                   *remap = f->given.remap && f->remap.count > 0 ? f->remap.data : NULL;
        if (!can_join(context, next->tables, table) || !can_join(context, next->remaps, remap)) {
            waiting[left++] = f;
            continue;
        }
        bv_gpu_feature *added = &next->features[next->count++];
        *added = l->features[f->number];
        added->table = distance_from(&next->tables, table);
        added->remap = distance_from(&next->remaps, remap);
        added->layer = next->count > 1 && added[-1].key == added->key ? added[-1].layer + 1 : 0;
    }
    *count = left;
}

/* A wave has items of one feature, so that its threads do not diverge. */
static bv_gpu_pooling number_items(const lookup *l, const launch *next) {
    bv_gpu_pooling job = l->job;
    bv_gpu_feature *const end = next->features + next->count;
    job.features = next->count;
    for (const bv_gpu_feature *f = next->features; f < end; f++) {
        job.layers = (int32_t)bv_max(job.layers, f->layer + 1);
        job.most_lanes = (int32_t)bv_max(job.most_lanes, f->lanes);
    }
    job.items = job.window_items =
        bv_round_up(job.windows * job.layers * job.most_lanes, WIDEST_WAVE);
    for (bv_gpu_feature *f = next->features; f < end; f++) {
        f->first_item = job.items;
        job.items += bv_round_up(f->bags * f->lanes, WIDEST_WAVE);
    }
    if (!job.pooled)
        job.items = l->plan->batch->ids.count * job.most_lanes;
    job.only = *next->features;
    return job;
}

static bevel_status run_launch(bevel_context *context, const lookup *l, const launch *next) {
    static const bv_fault bad_inverse = {BEVEL_ERROR_INDEX,
                                         "inverse_indices[%" PRId64 "][%" PRId64 "] is %" PRId64
                                         ", not a bag of that key"};
    const bv_embedding_plan *plan = l->plan;
    const bv_gpu_pooling job = number_items(l, next);
    void *list = NULL, *faults = bv_gpu_faults(context);
    if (next->count > 1)
        BV_TRY(bv_gpu_upload(context, next->features, next->count * (int64_t)sizeof(bv_gpu_feature),
                             &list));
    BV_TRY(bv_gpu_launch(
        context,
        &(bv_launch){bv_embedding_lookup_source,
                     "pool_bags",
                     {{"MANY", next->count > 1}},
                     .threads = 128,
                     .items = job.items,
                     .arguments = {bv_record(bv_gpu_pooling, &job), bv_pointer(list),
                                   bv_pointer(l->bags.data), bv_pointer(plan->batch->ids.data),
                                   bv_pointer(plan->batch->weights), bv_pointer(next->tables),
                                   bv_pointer(next->remaps), bv_pointer(l->results),
                                   bv_pointer(l->partials), bv_pointer(l->counts),
                                   bv_pointer(l->long_bags), bv_pointer(l->bad_ids),
                                   bv_pointer(faults)}}));
    BV_TRY(bv_gpu_launch(
        context, &(bv_launch){bv_embedding_lookup_source,
                              "join_bags",
                              {{"MANY", next->count > 1}},
                              .items = job.windows * job.layers * job.most_lanes * BV_LANE_COLUMNS,
                              .arguments = {bv_record(bv_gpu_pooling, &job), bv_pointer(list),
                                            bv_pointer(l->bags.data), bv_pointer(l->partials),
                                            bv_pointer(l->counts), bv_pointer(l->long_bags),
                                            bv_pointer(l->results)}}));
    if (!plan->batch->inverse.name)
        return BEVEL_OK;
    const int64_t samples = plan->shape.sizes[0];
    return bv_gpu_launch(
        context,
        &(bv_launch){bv_embedding_lookup_source,
                     "expand_samples",
                     {{"MANY", 1}},
                     .items = next->count * samples * job.most_lanes,
                     .arguments = {bv_record(bv_gpu_pooling, &job), bv_pointer(list),
                                   bv_pointer(plan->batch->inverse.data),
                                   bv_integer(plan->batch->inverse.wide), bv_integer(samples),
                                   bv_pointer(l->results), bv_pointer(l->out),
                                   bv_integer(plan->shape.sizes[1]), bv_pointer(faults),
                                   bv_integer(bv_gpu_fault(context, &bad_inverse))}});
}

static bevel_status run_launches(bevel_context *context, const lookup *l) {
    const bv_embedding_plan *plan = l->plan;
    const bv_embedding_feature **waiting;
    bv_gpu_feature *features;
    int64_t count = 0;
    BV_TRY(bv_scratch_take(context, plan->collection->feature_count, sizeof(void *), &waiting));
    BV_TRY(bv_scratch_take(context, plan->collection->feature_count, sizeof *features, &features));
    for (int64_t key = 0; key < plan->batch->key_count; key++)
        for (const bv_embedding_feature *f = plan->collection->readers[key]; f; f = f->next)
            waiting[count++] = f;
    while (count > 0) {
        launch next = {.features = features};
        fill_launch(context, l, waiting, &count, &next);
        BV_TRY(run_launch(context, l, &next));
    }
    return BEVEL_OK;
}

bevel_status bv_gpu_embedding_lookup(bevel_context *context, const bv_embedding_plan *plan,
                                     bv_type out_type, void *out, int64_t *bad_ids) {
    lookup l = {
        .plan = plan,
        .job = {.wide_ids = plan->batch->ids.wide,
                .weighted = plan->batch->weights != NULL,
                .pooled = plan->collection->pooled,
                .out_type = out_type,
                .rounds_as_fbgemm = plan->collection->rounds_as_fbgemm,
                .reports_bad_ids = plan->collection->on_bad_id == BEVEL_BAD_ID_ERROR,
                .counts_bad_ids = plan->collection->on_bad_id != BEVEL_BAD_ID_ERROR && bad_ids,
                .reads_row_0 = plan->collection->on_bad_id == BEVEL_BAD_ID_ROW_0},
        .out = out};
    BV_TRY(
        bv_scratch_take(context, plan->collection->feature_count, sizeof *l.features, &l.features));
    for (const bv_embedding_feature *f = plan->collection->features; f < plan->collection->end; f++)
        l.features[f->number] = describe(context, plan, f);
    BV_TRY(take_results(context, &l));
    BV_TRY(open_bags(context, &l));
    l.job.bags = l.bags.bounds;
    BV_TRY(take_pieces(context, &l));
    if (l.job.counts_bad_ids) {
        BV_TRY(bv_gpu_take(context, 1, sizeof *bad_ids, &l.bad_ids));
        BV_TRY(bv_gpu_zero(context, l.bad_ids, sizeof *bad_ids));
    }
    BV_TRY(run_launches(context, &l));
    if (l.job.counts_bad_ids)
        return bv_gpu_fetch(context, l.bad_ids, sizeof *bad_ids, bad_ids);
    if (bad_ids)
        *bad_ids = 0;
    return BEVEL_OK;
}

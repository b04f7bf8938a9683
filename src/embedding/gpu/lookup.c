/* Lookups on a GPU: the features as its kernels take them, and which of them share a launch. */
#include "embedding/gpu/features.h"
#include "embedding/gpu/lookup_params.h"
#include "gpu_sources/embedding_join.h"
#include "gpu_sources/embedding_lookup.h"

/* For each multiprocessor: the most that leave a thread registers for its rows in flight. */
static const int resident_threads[] = {
    [BV_FLOAT32_ROWS] = 768, [BV_HALF_ROWS] = 640, [BV_CODE_ROWS] = 640, [BV_OTHER_ROWS] = 768};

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

/* The features of one kind that can be reached from two bases. */
typedef struct launch {
    bv_row_kind kind;
    bv_gpu_bases bases;
    bv_gpu_feature *features;
    int count;
} launch;

static bv_row_kind kind_of(const bv_gpu_feature *f) {
    return f->access != BV_BY_VECTORS ? BV_OTHER_ROWS
           : f->type == BV_U8         ? BV_CODE_ROWS
           : f->type == BV_F32        ? BV_FLOAT32_ROWS
                                      : BV_HALF_ROWS;
}

static int64_t padded_width(const bv_gpu_feature *f) {
    return bv_round_up(f->dim, BV_EXPANDED_COLUMNS);
}

static bv_gpu_feature describe(bevel_context *context, const bv_embedding_plan *plan,
                               const bv_embedding_feature *given) {
    bv_gpu_feature f = bv_gpu_describe_feature(context, plan, given);
    const int64_t lanes = bv_ceil_div(f.dim, BV_LANE_COLUMNS(kind_of(&f)));
    f.team_bits = (uint8_t)bv_team_bits(context, lanes, BV_SMALLEST_TEAM);
    f.blocks = (int32_t)bv_ceil_div(lanes, 1 << f.team_bits);
    return f;
}

static bevel_status take_results(bevel_context *context, lookup *l) {
    const int64_t size = bv_type_size(l->job.out_type);
    l->results = l->out;
    if (l->plan->batch->inverse.name)
        BV_TRY(bv_gpu_take(context, l->plan->bag_values, size, &l->results));
    for (bv_gpu_feature *f = l->features; f < l->features + l->plan->collection->feature_count; f++)
        f->stores_vectors = size < 8 && (uintptr_t)l->results % (4 * size) == 0 &&
                            (f->out | f->out_stride | f->dim) % 4 == 0;
    return BEVEL_OK;
}

/* Pooling checks the offsets of its own bags. Any others get a kernel of their own. */
static bevel_status open_bags(bevel_context *context, lookup *l) {
    const bv_embedding_plan *plan = l->plan;
    BV_TRY(bv_gpu_open_bags(context, plan->batch, &l->bags));
    if (!plan->batch->offsets.name)
        return BEVEL_OK;
    bool all_pooled = plan->collection->pooled && plan->batch->bags.segments > 0;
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
    int64_t layers = 0, widest = 0;
    for (const bv_embedding_feature *f = plan->collection->features; f < plan->collection->end;
         f++) {
        layers = bv_max(layers, f->later + 1);
        widest = bv_max(widest, padded_width(&l->features[f->number]));
    }
    l->job.windows = bv_ceil_div(plan->batch->ids.count, BV_PIECE_IDS);
    const int64_t entries = bv_product(l->job.windows, layers);
    BV_TRY(bv_gpu_take(context, entries, 2 * widest * (int64_t)sizeof(float), &l->partials));
    BV_TRY(bv_gpu_take(context, entries, 2 * sizeof *l->counts, &l->counts));
    return bv_gpu_take(context, entries, sizeof *l->long_bags, &l->long_bags);
}

/* Moves those of the `waiting` features that can share a launch with the first into `next`. */
static void fill_launch(const bevel_context *context, const lookup *l,
                        const bv_embedding_feature **waiting, int64_t *count, launch *next) {
    int64_t left = 0;
    next->kind = kind_of(&l->features[waiting[0]->number]);
    for (int64_t i = 0; i < *count; i++) {
        bv_gpu_feature *added = &next->features[next->count];
        *added = l->features[waiting[i]->number];
        if (kind_of(added) != next->kind ||
            !bv_gpu_reach_feature(context, &next->bases, waiting[i], added)) {
            waiting[left++] = waiting[i];
            continue;
        }
        added->layer = next->count++ > 0 && added[-1].key == added->key ? added[-1].layer + 1 : 0;
    }
    *count = left;
}

static int64_t items_for(const bv_gpu_feature *f, int64_t rows, int wave) {
    return bv_ceil_div(rows, wave >> f->team_bits) * f->blocks;
}

static bv_gpu_pooling number_items(const lookup *l, const launch *next, int wave) {
    bv_gpu_pooling job = l->job;
    bv_gpu_feature *const end = next->features + next->count;
    job.features = next->count;
    for (const bv_gpu_feature *f = next->features; f < end; f++) {
        job.layers = (int32_t)bv_max(job.layers, f->layer + 1);
        job.widest = (int32_t)bv_max(job.widest, padded_width(f));
        job.window_blocks = (int32_t)bv_max(job.window_blocks, f->blocks);
    }
    job.items = job.window_items = job.windows * job.layers * job.window_blocks;
    for (bv_gpu_feature *f = next->features; f < end; f++) {
        f->first_item = job.items;
        job.items += items_for(f, f->bags, wave);
    }
    if (!job.pooled)
        job.items = items_for(next->features, l->plan->batch->ids.count, wave);
    return job;
}

static bevel_status run_launch(bevel_context *context, const lookup *l, const launch *next) {
    const bv_keyed_batch *batch = l->plan->batch;
    const int wave = bv_gpu_info(context)->wave, threads = bv_gpu_group_of_waves(context);
    const bv_gpu_pooling job = number_items(l, next, wave);
    const bv_argument params = bv_record(bv_gpu_pooling, &job),
                      features =
                          bv_table(next->features, next->count * (int64_t)sizeof(bv_gpu_feature)),
                      faults = bv_pointer(bv_gpu_faults(context));
    BV_TRY(bv_gpu_launch(
        context,
        &(bv_launch){bv_embedding_lookup_source,
                     "pool_bags",
                     {{"KIND", next->kind}},
                     .threads = threads,
                     .fewest_threads = wave,
                     .resident_groups = resident_threads[next->kind] / threads,
                     .local_bytes_per_thread = sizeof(uint32_t[4]),
                     .items = job.items * wave,
                     .arguments = {params, features, bv_pointer(l->bags.data),
                                   bv_pointer(batch->ids.data), bv_pointer(batch->weights),
                                   bv_pointer(next->bases.tables), bv_pointer(next->bases.others),
                                   bv_pointer(l->results), bv_pointer(l->partials),
                                   bv_pointer(l->counts), bv_pointer(l->long_bags),
                                   bv_pointer(l->bad_ids), faults}}));
    BV_TRY(bv_gpu_launch(
        context, &(bv_launch){bv_embedding_join_source, "join_bags",
                              .items = job.windows * job.layers * job.widest,
                              .arguments = {params, features, bv_pointer(l->bags.data),
                                            bv_pointer(l->partials), bv_pointer(l->counts),
                                            bv_pointer(l->long_bags), bv_pointer(l->results)}}));
    if (!batch->inverse.name)
        return BEVEL_OK;
    return bv_gpu_launch(
        context,
        &(bv_launch){bv_embedding_join_source, "expand_samples",
                     .items = next->count * batch->samples * (job.widest / BV_EXPANDED_COLUMNS),
                     .arguments = {params, features, bv_pointer(batch->inverse.data),
                                   bv_integer(batch->inverse.wide), bv_integer(batch->samples),
                                   bv_pointer(l->results), bv_pointer(l->out),
                                   bv_integer(l->plan->shape.sizes[1]), faults,
                                   bv_integer(bv_gpu_bad_inverse(context))}});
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

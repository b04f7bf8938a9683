/* A training step on a GPU: check the batch, list its contributions, sort them, and update. */
#include "embedding/gpu/step.h"

#include "embedding/gpu/features.h"
#include "embedding/gpu/sort.h"
#include "embedding/gpu/step_params.h"
#include "gpu_sources/embedding_contributions.h"
#include "gpu_sources/embedding_update.h"

/* For each multiprocessor. */
enum { RESIDENT_THREADS = 896, RESIDENT_LISTING_GROUPS = 5 };

typedef struct step {
    bv_gpu_step given;
    const bv_embedding_collection *collection;
    const bv_keyed_batch *batch;
    bv_gpu_listing job;
    int64_t *first_keys; /* of each table, or -1 if it is frozen */
    bv_gpu_feature *features;
    bv_gpu_bases *bases; /* of each launch that reads tables or remaps */
    int launches;
    bool takes_max, leaves_out;

    /* On the device. */
    bv_gpu_offsets bags;
    uint32_t *refusals, *left_out;
    int64_t *starts; /* of each feature's contributions, and their count */
    bv_gpu_keys keys, samples;
    bv_gpu_contribution *contributions;
    float *bag_gradients; /* with inverse indices */
    int32_t *winners;
} step;

static bool is_adam(const bevel_optimizer *o) {
    return o->kind == BEVEL_ADAM || o->kind == BEVEL_ROWWISE_ADAM;
}

static bool is_trained(const step *s, int64_t table) {
    const bool *frozen = s->given.optimizer->frozen;
    return s->collection->tables[table].count > 0 && !(frozen && frozen[table]);
}

/* A graph would replay one value of `step` for ever. */
static bevel_status check_capture(bevel_context *context, const step *s) {
    const bevel_optimizer *o = s->given.optimizer;
    bool dithers = false;
    for (int64_t i = 0; i < s->collection->table_count; i++)
        dithers |= o->stochastic_rounding && is_trained(s, i) &&
                   s->collection->tables[i].format.type & BV_HALVES;
    if (!(is_adam(o) || dithers) || !bv_gpu_is_capturing(context))
        return BEVEL_OK;
    return BV_FAIL(
        context, BEVEL_ERROR_DEVICE,
        "a step with %s cannot be captured in a graph, since it depends on the number of "
        "the step",
        is_adam(o) ? "Adam" : "stochastic rounding");
}

static bevel_status rank_rows(bevel_context *context, step *s) {
    const bv_embedding_collection *c = s->collection;
    BV_TRY(bv_scratch_take(context, c->table_count, sizeof *s->first_keys, &s->first_keys));
    for (int64_t i = 0; i < c->table_count; i++) {
        s->first_keys[i] = is_trained(s, i) ? s->job.nowhere : -1;
        s->job.nowhere += is_trained(s, i) ? c->tables[i].count : 0;
    }
    return BEVEL_OK;
}

/* A feature joins the first launch that reaches it. Where they add to the gradients of the same
 * weights, it comes after the earlier features of its key. */
static bevel_status describe_features(bevel_context *context, step *s) {
    const bv_embedding_collection *c = s->collection;
    int32_t *earliest;
    BV_TRY(bv_scratch_take(context, c->feature_count, sizeof *s->features, &s->features));
    BV_TRY(bv_scratch_take_zeroed(context, c->feature_count, sizeof *s->bases, &s->bases));
    BV_TRY(bv_scratch_take_zeroed(context, s->batch->key_count, sizeof *earliest, &earliest));
    for (const bv_embedding_feature *given = c->features; given < c->end; given++) {
        bv_gpu_feature *f = &s->features[given->number];
        *f = bv_gpu_describe_feature(context, s->given.plan, given);
        f->first_key = s->first_keys[given->given.table];
        f->first_item = s->job.feature_bags;
        for (f->launch = earliest[f->key];
             !bv_gpu_reach_feature(context, &s->bases[f->launch], given, f);)
            f->launch++;
        if (s->given.grad_weights)
            earliest[f->key] = f->launch + 1;
        s->launches = (int)bv_max(s->launches, f->launch + 1);
        s->job.feature_bags += f->bags;
        s->job.widest = (int32_t)bv_max(s->job.widest, f->dim);
        s->takes_max |= f->takes_max;
        s->leaves_out |= f->divides && (f->padding >= 0 || c->on_bad_id == BEVEL_BAD_ID_SKIP);
    }
    return BEVEL_OK;
}

/* The host does not know how many ids each key has, so any key may have all. */
static bevel_status take_lists(bevel_context *context, step *s) {
    const bv_embedding_collection *c = s->collection;
    const int64_t values = s->given.plan->bag_values;
    int64_t layers = 0;
    for (const bv_embedding_feature *f = c->features; f < c->end; f++)
        layers = bv_max(layers, f->later + 1);
    BV_TRY(bv_gpu_take_keys(context, bv_product(layers, s->batch->ids.count), s->job.nowhere,
                            "ids, counted once for each feature of a key", &s->keys));
    BV_TRY(bv_gpu_take(context, s->keys.most, sizeof *s->contributions, &s->contributions));
    BV_TRY(bv_gpu_take(context, 2 * c->feature_count + 1, sizeof *s->starts, &s->starts));
    s->keys.count = s->starts + c->feature_count;
    s->job.most = s->keys.most;
    s->job.index_bits = s->keys.index_bits;
    if (s->takes_max)
        BV_TRY(bv_gpu_take(context, values, sizeof *s->winners, &s->winners));
    if (s->batch->inverse.name) {
        BV_TRY(bv_gpu_take(context, values, sizeof(float), &s->bag_gradients));
        BV_TRY(bv_gpu_take_keys(context, s->batch->inverse.count, s->batch->bags.segments,
                                "inverse indices", &s->samples));
        s->job.sample_index_bits = s->samples.index_bits;
    }
    const int64_t words = BV_REFUSALS + (s->leaves_out ? s->job.feature_bags : 0);
    BV_TRY(bv_gpu_take(context, words, sizeof(uint32_t), &s->refusals));
    s->left_out = s->leaves_out ? s->refusals + BV_REFUSALS : NULL;
    return bv_gpu_zero(context, s->refusals, words * (int64_t)sizeof(uint32_t));
}

static bv_argument features_of(const step *s) {
    return bv_table(s->features, s->job.features * (int64_t)sizeof *s->features);
}

static const float *gradients_of(const step *s) {
    return s->batch->inverse.name ? s->bag_gradients : s->given.grad_out;
}

static bevel_status check_batch(bevel_context *context, step *s) {
    const bv_keyed_batch *b = s->batch;
    const int64_t features = s->job.features;
    const bv_indices id_counts = {
        .data = (char *)(s->starts + features + 1), .count = features, .wide = true};
    const int64_t listed_keys = b->inverse.name ? b->key_count + 1 : 0;
    BV_TRY(bv_gpu_open_bags(context, b, &s->bags));
    s->job.bags = s->bags.bounds;
    s->job.bags.covers = true;
    BV_TRY(bv_gpu_launch(
        context,
        &(bv_launch){bv_embedding_contributions_source, "check_batch",
                     .items = bv_max(bv_max(b->bags.segments, s->samples.most), features + 1),
                     .arguments = {bv_record(bv_gpu_listing, &s->job), features_of(s),
                                   bv_pointer(s->bags.data),
                                   bv_pointer(b->lengths.count ? b->lengths.data : NULL),
                                   bv_pointer(b->inverse.data),
                                   bv_table(b->first_bag, listed_keys * (int64_t)sizeof(int64_t)),
                                   bv_pointer(s->samples.data), bv_pointer(id_counts.data),
                                   bv_pointer(s->refusals), bv_pointer(bv_gpu_faults(context))}}));
    return bv_gpu_accumulate(
        context, &id_counts,
        &(bv_indices){.data = (char *)s->starts, .count = features + 1, .wide = true});
}

static bevel_status list_contributions(bevel_context *context, const step *s, int launch) {
    const bv_argument job = bv_record(bv_gpu_listing, &s->job), features = features_of(s),
                      offsets = bv_pointer(s->bags.data), ids = bv_pointer(s->batch->ids.data),
                      remaps = bv_pointer(s->bases[launch].others),
                      tables = bv_pointer(s->bases[launch].tables);
    for (int only_counts = s->leaves_out; only_counts >= 0; only_counts--)
        BV_TRY(bv_gpu_launch(
            context,
            &(bv_launch){bv_embedding_contributions_source, "list_ids",
                         .resident_groups = RESIDENT_LISTING_GROUPS, .items = s->job.most,
                         .arguments = {job, features, bv_integer(launch), bv_pointer(s->starts),
                                       offsets, ids, remaps, bv_pointer(s->left_out),
                                       bv_pointer(s->refusals), bv_integer(only_counts),
                                       bv_pointer(s->batch->weights), bv_pointer(s->keys.data),
                                       bv_pointer(s->contributions),
                                       bv_pointer(bv_gpu_faults(context))}}));
    if (s->takes_max || s->batch->inverse.name)
        BV_TRY(bv_gpu_launch(
            context,
            &(bv_launch){bv_embedding_contributions_source, "prepare_bags",
                         .items = s->job.feature_bags * s->job.widest,
                         .arguments = {job, features, bv_integer(launch), offsets, ids, remaps,
                                       tables, bv_pointer(s->refusals), bv_pointer(s->samples.data),
                                       bv_pointer(s->given.grad_out), bv_pointer(s->bag_gradients),
                                       bv_pointer(s->winners)}}));
    if (!s->given.grad_weights)
        return BEVEL_OK;
    return bv_gpu_launch(
        context,
        &(bv_launch){
            bv_embedding_contributions_source, "weigh_ids",
            .threads = bv_gpu_group_of_waves(context), .fewest_threads = bv_gpu_info(context)->wave,
            .local_bytes_per_thread = sizeof(float), .items = (int64_t)s->job.most * BV_DOT_CHAINS,
            .arguments = {job, features, bv_integer(launch), bv_pointer(s->starts), offsets, ids,
                          remaps, bv_pointer(s->left_out), bv_pointer(s->refusals), tables,
                          bv_pointer(gradients_of(s)), bv_pointer(s->given.grad_weights)}});
}

static bv_gpu_update describe_update(const bevel_context *context, const step *s) {
    const bevel_optimizer *o = s->given.optimizer;
    const int64_t quads = bv_ceil_div(s->job.widest, 4);
    const int team_bits = bv_team_bits(context, quads, BV_DOT_CHAINS / 4);
    bool sums_vectors = !s->takes_max && (uintptr_t)gradients_of(s) % sizeof(float[4]) == 0;
    for (const bv_gpu_feature *f = s->features; f < s->features + s->job.features; f++)
        sums_vectors &= f->first_key < 0 || (f->out | f->out_stride | f->dim) % 4 == 0;
    return (bv_gpu_update){.seed = o->seed,
                           .noise_step = (uint32_t)o->step + 1,
                           .most = s->job.most,
                           .index_bits = s->job.index_bits,
                           .team_bits = team_bits,
                           .blocks = (int32_t)bv_ceil_div(quads, 1 << team_bits),
                           .sums_vectors = sums_vectors,
                           .has_mean = is_adam(o),
                           .has_squares = o->kind != BEVEL_SGD,
                           .is_rowwise =
                               o->kind == BEVEL_ROWWISE_ADAGRAD || o->kind == BEVEL_ROWWISE_ADAM,
                           .dithers = o->stochastic_rounding,
                           .rate = s->given.rate,
                           .epsilon = o->epsilon,
                           .mean_share = (float)(1 - o->beta1),
                           .square_share = (float)(1 - o->beta2),
                           .shrink = o->decoupled ? 1 - o->learning_rate * o->weight_decay : 1,
                           .decay = o->decoupled ? 0 : o->weight_decay};
}

static bv_gpu_trained describe_table(const step *s, int64_t index) {
    const bv_embedding_table *table = &s->collection->tables[index];
    const bv_row_format *f = &table->format;
    const int64_t state_width = bv_state_width(s->given.optimizer->kind, f->dim);
    const bool has_state_vectors = (uintptr_t)s->given.states[index] % sizeof(float[4]) == 0 &&
                                   (state_width | f->dim) % 4 == 0;
    return (bv_gpu_trained){.first_key = s->first_keys[index],
                            .rows = table->count,
                            .row_stride = table->view.strides[0],
                            .column_stride = f->step,
                            .first_row = table->given.first_row,
                            .id = (uint32_t)table->given.id,
                            .dim = (int32_t)f->dim,
                            .type = f->type,
                            .access = bv_row_access_of(table, 4 * bv_type_size(f->type)),
                            .state_width = (int32_t)state_width,
                            .state_access = has_state_vectors ? BV_BY_VECTORS : BV_BY_ELEMENTS};
}

static bevel_status update_tables(bevel_context *context, const step *s, const bv_gpu_update *job,
                                  const bv_gpu_trained *tables, bv_gpu_bases bases,
                                  float *partials) {
    const int threads = bv_gpu_group_of_waves(context);
    const bv_argument params = bv_record(bv_gpu_update, job),
                      trained = bv_table(tables, job->tables * (int64_t)sizeof *tables),
                      count = bv_pointer(s->keys.count), refusals = bv_pointer(s->refusals),
                      keys = bv_pointer(s->keys.data), contributions = bv_pointer(s->contributions),
                      gradients = bv_pointer(gradients_of(s)), winners = bv_pointer(s->winners);
    const int64_t later_windows = (job->most - 1) / BV_PIECE_IDS;
    BV_TRY(bv_gpu_launch(
        context, &(bv_launch){bv_embedding_update_source, "sum_later_pieces", .threads = 64,
                              .items = later_windows * job->blocks << job->team_bits,
                              .arguments = {params, trained, count, refusals, keys, contributions,
                                            gradients, winners, bv_pointer(partials)}}));
    return bv_gpu_launch(
        context, &(bv_launch){bv_embedding_update_source, "update_rows", .threads = threads,
                              .fewest_threads = bv_gpu_info(context)->wave,
                              .resident_groups = RESIDENT_THREADS / threads,
                              .local_bytes_per_thread = sizeof(float[4]),
                              .items = (int64_t)job->most << job->team_bits,
                              .arguments = {params, trained, count, refusals, keys, contributions,
                                            gradients, winners, bv_pointer(partials),
                                            bv_pointer(bases.tables), bv_pointer(bases.others)}});
}

/* Neighbouring tables share a launch while it reaches them and their states. */
static bevel_status update(bevel_context *context, const step *s) {
    const bv_embedding_collection *c = s->collection;
    bv_gpu_update job = describe_update(context, s);
    bv_gpu_trained *tables;
    float *partials;
    BV_TRY(bv_scratch_take(context, c->table_count, sizeof *tables, &tables));
    BV_TRY(bv_gpu_take(context, bv_ceil_div(job.most, BV_PIECE_IDS) * job.blocks << job.team_bits,
                       sizeof(float[4]), &partials));
    for (int64_t i = 0; i < c->table_count;) {
        bv_gpu_bases bases = {0};
        for (job.tables = 0; i < c->table_count; i++) {
            if (!is_trained(s, i))
                continue;
            bv_gpu_trained *t = &tables[job.tables];
            *t = describe_table(s, i);
            if (!bv_gpu_reach(context, &bases, c->tables[i].view.data, s->given.states[i],
                              &t->table, &t->state))
                break;
            job.tables++;
        }
        if (job.tables > 0)
            BV_TRY(update_tables(context, s, &job, tables, bases, partials));
    }
    return BEVEL_OK;
}

bevel_status bv_gpu_embedding_step(bevel_context *context, const bv_gpu_step *given) {
    const bv_embedding_collection *c = given->plan->collection;
    const bv_keyed_batch *b = given->plan->batch;
    step s = {*given, c, b,
              .job = {.samples = b->samples,
                      .width = given->plan->shape.sizes[1],
                      .keys = b->key_count,
                      .features = (int32_t)c->feature_count,
                      .wide_ids = b->ids.wide,
                      .wide_lengths = b->lengths.wide,
                      .wide_inverse = b->inverse.wide,
                      .pooled = c->pooled,
                      .reports_bad_ids = c->on_bad_id == BEVEL_BAD_ID_ERROR,
                      .reads_row_0 = c->on_bad_id == BEVEL_BAD_ID_ROW_0,
                      .bad_inverse = bv_gpu_bad_inverse(context)}};
    BV_TRY(check_capture(context, &s));
    BV_TRY(rank_rows(context, &s));
    BV_TRY(describe_features(context, &s));
    BV_TRY(take_lists(context, &s));
    BV_TRY(check_batch(context, &s));
    if (given->grad_weights)
        BV_TRY(bv_gpu_zero(context, given->grad_weights, b->ids.count * (int64_t)sizeof(float)));
    if (s.job.most == 0)
        return BEVEL_OK;
    if (b->inverse.name)
        BV_TRY(bv_gpu_sort_keys(context, &s.samples));
    for (int launch = 0; launch < s.launches; launch++)
        BV_TRY(list_contributions(context, &s, launch));
    BV_TRY(bv_gpu_sort_keys(context, &s.keys));
    return update(context, &s);
}

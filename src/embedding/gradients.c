/* From the gradient of the output to that of each id. */
#include "embedding/gradients.h"

typedef struct feature_lists {
    bv_contribution *items; /* NULL if the table is frozen */
    float *winnings;        /* for max pooling, a row for each id */
} feature_lists;

typedef struct listing {
    bv_plan *plan;
    const int64_t *first_row;
    feature_lists *lists;
    float *grad_weights; /* or NULL */
    float *buffers;      /* two rows for each worker */
    int64_t widest;
} listing;

static void gather_samples(void *argument, int64_t feature, int worker) {
    const bv_plan *plan = argument;
    const bv_feature *f = &plan->features[feature];
    for (int64_t i = 0; i < plan->shape.sizes[0]; i++) {
        const int64_t bag = bv_index_at(&plan->inverse, f->given.key * plan->shape.sizes[0] + i);
        plan->steps->descend(f->bags.data + bag * f->bags.stride,
                             f->samples.data + i * f->samples.stride, f->dim, -1);
    }
}

/* Each column's gradient goes to the first id that has its maximum. */
static void award_columns(const listing *job, const bv_feature *f, bv_contribution *items,
                          int64_t count, const float *gradient, float *winnings, float *best) {
    const int64_t dim = f->dim, first_row = job->first_row[f->given.table];
    const uint64_t nowhere = job->first_row[job->plan->table_count];
    float *won = best + dim;
    for (int64_t c = 0; c < dim; c++)
        best[c] = -__builtin_inff();
    for (int64_t i = 0; i < count; i++) {
        if (items[i].row == nowhere)
            continue;
        float *values = winnings + i * dim;
        bv_decode_row(f->table, (int64_t)items[i].row - first_row, values);
        for (int64_t c = 0; c < dim; c++)
            best[c] = values[c] > best[c] || values[c] != values[c] ? values[c] : best[c];
    }
    memset(won, 0, dim * sizeof *won);
    for (int64_t i = 0; i < count; i++) {
        float *values = winnings + i * dim;
        items[i].gradient = values;
        for (int64_t c = 0; c < dim && items[i].row != nowhere; c++) {
            const bool wins = won[c] == 0 && !(values[c] < best[c]) &&
                              (best[c] == best[c] || values[c] != values[c]);
            won[c] += (float)wins;
            values[c] = wins ? gradient[c] : 0;
        }
    }
}

static void list_share(void *argument, const bv_feature *f, const bv_span *span) {
    const listing *job = argument;
    bv_plan *plan = job->plan;
    const feature_lists *lists = &job->lists[f - plan->features];
    const int64_t first_id = bv_first_id_of(plan, f->given.key);
    const int64_t first_row = job->first_row[f->given.table],
                  nowhere = job->first_row[plan->table_count];
    float *buffer = job->buffers + 2 * job->widest * span->worker;
    int64_t bad_count = 0;
    for (int64_t bag = 0; bag < span->count; bag++) {
        const int64_t begin = span->bounds[bag], end = span->bounds[bag + 1];
        const float *gradient = f->bags.data + (span->segment + bag) * f->bags.stride;
        int64_t counted = 0;
        for (int64_t at = begin; at < end && f->given.pooling == BEVEL_POOL_MEAN; at++)
            counted += bv_resolve(plan, f, at, &bad_count) != BV_LEFT_OUT;
        const float share = 1 / (float)bv_max(counted, 1);
        for (int64_t at = begin; at < end; at++) {
            const int64_t row = bv_resolve(plan, f, at, &bad_count);
            if (lists->items)
                lists->items[at - first_id] =
                    (bv_contribution){row < 0 ? nowhere : first_row + row, gradient,
                                      plan->weights ? plan->weights[at] * share : share};
            if (job->grad_weights && row >= 0) {
                bv_decode_row(f->table, row, buffer);
                job->grad_weights[at] += plan->steps->dot(gradient, buffer, f->dim) * share;
            }
        }
        if (lists->items && lists->winnings)
            award_columns(job, f, lists->items + (begin - first_id), end - begin, gradient,
                          lists->winnings + (begin - first_id) * f->dim, buffer);
    }
}

static void list_span(void *argument, const bv_span *span) {
    const listing *job = argument;
    bv_for_each_feature(job->plan, span, list_share, argument);
}

static bevel_status read_gradient(bevel_context *context, bv_plan *plan,
                                  const bevel_tensor *grad_out) {
    bv_view view;
    float *data;
    BV_TRY(bv_view_of(context, grad_out, "grad_out", BV_FLOATS, &view));
    BV_TRY(
        bv_expect_shape(context, &view, plan->shape.ndim, plan->shape.sizes, "the lookup's shape"));
    for (int64_t i = 0; i < plan->table_count; i++)
        BV_TRY(bv_set_apart(context, &view, &plan->tables[i].view));
    BV_TRY(bv_read(context, &view, BV_F32, &data));
    BV_TRY(bv_place_rows(context, plan, data));
    if (plan->inverse.name)
        bv_parallel(context, bv_workers(context, view.count, 64 << 10), plan->feature_count,
                    gather_samples, plan);
    return BEVEL_OK;
}

static bevel_status stage_weights(bevel_context *context, const bevel_tensor *grad_weights,
                                  listing *job) {
    const bv_view *ids = &job->plan->id_view;
    bv_view view;
    BV_TRY(bv_view_of(context, grad_weights, "grad_weights", BV_FLOATS, &view));
    BV_TRY(bv_expect_shape(context, &view, ids->ndim, ids->shape, "that of the ids"));
    BV_TRY(bv_write_later(context, &view, BV_F32, &job->grad_weights));
    bv_zero(context, job->grad_weights, ids->count * (int64_t)sizeof(float));
    return BEVEL_OK;
}

bevel_status bv_list_contributions(bevel_context *context, bv_plan *plan,
                                   const bevel_tensor *grad_out, const bool *frozen,
                                   const int64_t *first_row, const bevel_tensor *grad_weights,
                                   bv_contribution **items, int64_t *count) {
    listing job = {.plan = plan, .first_row = first_row};
    BV_TRY(read_gradient(context, plan, grad_out));
    if (grad_weights)
        BV_TRY(stage_weights(context, grad_weights, &job));
    *count = 0;
    for (const bv_feature *f = plan->features; f < plan->features + plan->feature_count; f++) {
        job.widest = bv_max(job.widest, bv_round_up(f->dim, BV_CACHE_LINE));
        *count += frozen && frozen[f->given.table] ? 0 : bv_ids_of(plan, f);
    }
    BV_TRY(bv_scratch_take(context, *count, sizeof **items, items));
    BV_TRY(
        bv_scratch_take(context, 2 * job.widest * context->threads, sizeof(float), &job.buffers));
    BV_TRY(bv_scratch_take_zeroed(context, plan->feature_count, sizeof *job.lists, &job.lists));
    for (int64_t i = 0, listed = 0; i < plan->feature_count; i++) {
        const bv_feature *f = &plan->features[i];
        if (frozen && frozen[f->given.table])
            continue;
        job.lists[i].items = *items + listed;
        listed += bv_ids_of(plan, f);
        if (f->given.pooling == BEVEL_POOL_MAX)
            BV_TRY(bv_scratch_take(context, bv_ids_of(plan, f), f->dim * (int64_t)sizeof(float),
                                   &job.lists[i].winnings));
    }
    bv_partition whole_bags = plan->partition; /* since a mean and a maximum need all of theirs */
    whole_bags.block = bv_max(plan->ids.count, 1);
    bv_for_each_span(context, &whole_bags, list_span, &job);
    return bv_check_ids(context, plan);
}

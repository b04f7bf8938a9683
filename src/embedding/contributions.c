/* From the gradient of the output to that of each id. */
#include "embedding/backward.h"

static void scatter_samples(void *argument, int64_t feature, int worker) {
    const bv_gradient_job *job = argument;
    const bv_embedding_plan *plan = &job->plan->lookup;
    const bv_embedding_feature *f = &plan->collection->features[feature];
    const bv_bag_layout layout = plan->layouts[feature];
    for (int64_t i = 0; i < plan->batch->samples; i++)
        plan->steps->descend(job->bags + layout.at +
                                 bv_bag_of_sample(plan->batch, f->given.key, i) * layout.stride,
                             job->grad_out + i * plan->shape.sizes[1] + layout.column, f->dim, -1);
}

/* Each column's gradient goes to the first id that has its maximum. */
static void award_columns(const bv_gradient_plan *plan, const bv_embedding_feature *f,
                          bv_contribution *items, int64_t count, const float *gradient,
                          float *winnings, float *best) {
    const int64_t dim = f->dim, first_row = plan->first_row[f->given.table];
    const uint64_t nowhere = plan->first_row[plan->lookup.collection->table_count];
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

static void list_share(void *argument, const bv_embedding_feature *f, const bv_span *span) {
    bv_gradient_job *job = argument;
    const bv_embedding_plan *plan = &job->plan->lookup;
    const struct bv_feature_start start = job->plan->starts[f->number];
    const bv_bag_layout layout = plan->layouts[f->number];
    const int64_t first_id = bv_first_id_of(plan->batch, f->given.key);
    const int64_t first_row = job->plan->first_row[f->given.table],
                  nowhere = job->plan->first_row[plan->collection->table_count];
    const float *weights = plan->batch->weights;
    bv_contribution *items = start.item < 0 ? NULL : job->items + start.item;
    float *buffer = job->buffers + span->worker * job->plan->buffer_floats;
    int64_t bad_count = 0;
    for (int64_t bag = 0; bag < span->count; bag++) {
        const int64_t begin = span->bounds[bag], end = span->bounds[bag + 1];
        const float *gradient = job->bags + layout.at + (span->segment + bag) * layout.stride;
        int64_t counted = 0;
        for (int64_t at = begin; at < end && f->given.pooling == BEVEL_POOL_MEAN; at++)
            counted += bv_resolve_id(plan, f, at, &job->first_bad, &bad_count) != BV_LEFT_OUT;
        const float share = 1 / (float)bv_max(counted, 1);
        for (int64_t at = begin; at < end; at++) {
            const int64_t row = bv_resolve_id(plan, f, at, &job->first_bad, &bad_count);
            if (items)
                items[at - first_id] =
                    (bv_contribution){row < 0 ? nowhere : first_row + row, gradient,
                                      weights ? weights[at] * share : share};
            if (job->grad_weights && row >= 0) {
                bv_decode_row(f->table, row, buffer);
                job->grad_weights[at] += plan->steps->dot(gradient, buffer, f->dim) * share;
            }
        }
        if (items && f->given.pooling == BEVEL_POOL_MAX)
            award_columns(job->plan, f, items + (begin - first_id), end - begin, gradient,
                          job->winnings + start.winning + (begin - first_id) * f->dim, buffer);
    }
}

static void list_span(void *argument, const bv_span *span) {
    const bv_gradient_job *job = argument;
    bv_for_each_feature(&job->plan->lookup, span, list_share, argument);
}

static bevel_status list_contributions(bevel_context *context, bv_gradient_job *job) {
    const bv_embedding_plan *plan = &job->plan->lookup;
    job->bags = (float *)job->grad_out;
    if (plan->batch->inverse.name) {
        const int workers =
            bv_workers(context, plan->shape.sizes[0] * plan->shape.sizes[1], 64 << 10);
        job->bags = bv_slot_at(job->scratch, plan->bags);
        bv_zero(context, job->bags, plan->bags.bytes);
        bv_parallel(context, workers, plan->collection->feature_count, scatter_samples, job);
    }
    if (job->grad_weights)
        bv_zero(context, job->grad_weights, plan->batch->ids.count * (int64_t)sizeof(float));
    bv_partition whole_bags = plan->partition; /* since a mean and a maximum need all of theirs */
    whole_bags.block = bv_max(plan->batch->ids.count, 1);
    job->first_bad = INT64_MAX;
    bv_for_each_span(context, &whole_bags, list_span, job);
    return bv_check_ids(context, plan, job->first_bad);
}

bevel_status bv_find_distinct_rows(bevel_context *context, bv_gradient_job *job) {
    const bv_gradient_plan *plan = job->plan;
    const int64_t count = plan->count, tables = plan->lookup.collection->table_count;
    job->items = bv_slot_at(job->scratch, plan->items);
    job->winnings = bv_slot_at(job->scratch, plan->winnings);
    job->buffers = bv_slot_at(job->scratch, plan->buffers);
    BV_TRY(list_contributions(context, job));
    const bv_contribution *items =
        bv_sort_contributions(context, job->items, bv_slot_at(job->scratch, plan->spare), count,
                              plan->first_row[tables], bv_slot_at(job->scratch, plan->counts));

    /* The lists that the kernel takes, with a bag for each row. */
    job->first_distinct = bv_slot_at(job->scratch, plan->first_distinct);
    job->rows = bv_slot_at(job->scratch, plan->rows);
    job->gradients = bv_slot_at(job->scratch, plan->gradients);
    job->weights = bv_slot_at(job->scratch, plan->weights);
    job->bounds = bv_indices_at(job->scratch, &plan->bounds);
    int64_t *bounds = (int64_t *)job->bounds.data, distinct = 0, i = 0;
    for (int64_t table = 0; table < tables; table++) {
        const uint64_t first = plan->first_row[table], end = plan->first_row[table + 1];
        job->first_distinct[table] = distinct;
        for (uint64_t before = end; i < count && items[i].row < end; before = items[i++].row) {
            job->gradients[i] = (const char *)items[i].gradient;
            job->weights[i] = items[i].weight;
            job->rows[distinct] = (int64_t)(items[i].row - first);
            bounds[distinct] = i;
            distinct += items[i].row != before;
        }
    }
    job->first_distinct[tables] = distinct;
    bounds[distinct] = i;
    job->bounds.count = distinct + 1;
    for (int spare = 0; spare < BV_PREFETCH_ROWS; spare++)
        job->gradients[i + spare] = (const char *)job;
    return BEVEL_OK;
}

#include "embedding/backward.h"

#include "dispatch/row_kernels.h"
#include "embedding/gradients.h"

/* Splits the sorted contributions into the lists that the kernel takes, with a bag for each row. */
static void find_distinct(bv_backward *b, const bv_contribution *items, int64_t count,
                          const int64_t *first_row) {
    int64_t *bounds = (int64_t *)b->bounds.data, distinct = 0, i = 0;
    for (int64_t table = 0; table < b->plan.table_count; table++) {
        const uint64_t first = first_row[table], end = first_row[table + 1];
        b->first_distinct[table] = distinct;
        for (uint64_t before = end; i < count && items[i].row < end; before = items[i++].row) {
            b->gradients[i] = (const char *)items[i].gradient;
            b->weights[i] = items[i].weight;
            b->rows[distinct] = (int64_t)(items[i].row - first);
            bounds[distinct] = i;
            distinct += items[i].row != before;
        }
    }
    b->first_distinct[b->plan.table_count] = distinct;
    bounds[distinct] = i;
    b->bounds.count = distinct + 1;
    for (int spare = 0; spare < BV_ROWS_AHEAD; spare++)
        b->gradients[i + spare] = (const char *)b;
}

static bevel_status number_rows(bevel_context *context, bv_backward *b, int64_t **first_row) {
    const bv_plan *plan = &b->plan;
    BV_TRY(bv_scratch_take_zeroed(context, plan->table_count + 1, sizeof(int64_t), first_row));
    b->widest = 1;
    for (int64_t i = 0; i < plan->table_count; i++) {
        b->widest = bv_max(b->widest, plan->tables[i].format.dim);
        if (((*first_row)[i + 1] = (*first_row)[i] + plan->tables[i].count) > BV_MAX_BYTES)
            return BV_FAIL(context, BEVEL_ERROR_OVERFLOW, "the tables have over 2^60 rows in all");
    }
    return BEVEL_OK;
}

bevel_status bv_prepare_backward(bevel_context *context, const bevel_tensor *grad_out,
                                 const bool *frozen, const bevel_tensor *grad_weights,
                                 bv_backward *b) {
    const int64_t tables = b->plan.table_count;
    int64_t *first_row, count;
    bv_contribution *items;
    BV_TRY(number_rows(context, b, &first_row));
    BV_TRY(bv_list_contributions(context, &b->plan, grad_out, frozen, first_row, grad_weights,
                                 &items, &count));
    BV_TRY(bv_sort_contributions(context, &items, count, first_row[tables]));
    BV_TRY(bv_scratch_take(context, tables + 1, sizeof(int64_t), &b->first_distinct));
    BV_TRY(bv_scratch_take(context, count + 1, sizeof *b->rows, &b->rows));
    BV_TRY(bv_scratch_take(context, count + BV_ROWS_AHEAD, sizeof *b->gradients, &b->gradients));
    BV_TRY(bv_scratch_take(context, count, sizeof *b->weights, &b->weights));
    BV_TRY(bv_take_indices(context, "bounds", count + 1, true, &b->bounds));
    find_distinct(b, items, count, first_row);

    b->partition = bv_partition_of(&b->bounds, b->plan.partition.value_cost);
    b->partition.block = b->plan.partition.block;
    b->partition.segment_cost += 2 * b->partition.value_cost;

    b->buffer_floats = bv_round_up(bv_max(b->widest, BV_GROUP_VALUES), BV_CACHE_LINE);
    const int64_t slots = bv_piece_slots(&b->partition);
    BV_TRY(
        bv_scratch_take(context, context->threads * b->buffer_floats, sizeof(float), &b->buffers));
    BV_TRY(bv_scratch_take(context, slots, b->widest * (int64_t)sizeof(float), &b->pieces));
    return bv_scratch_take_zeroed(context, slots, sizeof *b->first_of, &b->first_of);
}

typedef struct sum_job {
    const bv_backward *b;
    const bv_row_kernels *kernels;
    void (*function)(void *job, const bv_row_group *group);
    void *job;
} sum_job;

/* The longest that starts at distinct row `first` and has no more than `most`. */
static bv_row_group group_from(const bv_backward *b, int64_t first, int64_t most, int worker) {
    const int64_t table = bv_last_at_most(b->first_distinct, b->plan.table_count, first);
    const int64_t left = b->first_distinct[table + 1] - first;
    const int64_t fit =
        bv_clamp(BV_GROUP_VALUES / b->plan.tables[table].format.dim, 1, BV_MOST_GROUP_ROWS);
    const int64_t count = bv_min(bv_min(most, fit), left);
    return (bv_row_group){table,           count,        first - b->first_distinct[table],
                          b->rows + first, left - count, b->buffers + worker * b->buffer_floats,
                          worker};
}

static void sum_span(void *argument, const bv_span *span) {
    const sum_job *job = argument;
    const bv_backward *b = job->b;
    for (int64_t done = 0; done < span->count;) {
        const bv_row_group group =
            group_from(b, span->segment + done, span->count - done, span->worker);
        const bv_row_format format = bv_float_rows(BV_F32, b->plan.tables[group.table].format.dim);
        float *out = span->is_piece ? b->pieces + span->slot * b->widest : (float *)group.sums;
        job->kernels->sum(&format, &(bv_bags){b->gradients, b->weights, span->bounds + done,
                                              group.count, out, format.dim, 0, false});
        if (!span->is_piece)
            job->function(job->job, &group);
        else if (span->skipped == 0)
            b->first_of[span->slot] = span->segment + 1;
        done += group.count;
    }
}

void bv_sum_gradients(bevel_context *context, const bv_backward *b,
                      void (*function)(void *job, const bv_row_group *group), void *job) {
    bv_for_each_span(context, &b->partition, sum_span,
                     &(sum_job){b, bv_row_kernels_for(context->tiers), function, job});
    for (int64_t slot = 0, slots = bv_piece_slots(&b->partition); slot < slots; slot++) {
        const int64_t row = b->first_of[slot] - 1;
        if (row < 0)
            continue;
        const bv_row_group group = group_from(b, row, 1, 0);
        const int64_t pieces = bv_ceil_div(
            bv_index_at(&b->bounds, row + 1) - bv_index_at(&b->bounds, row), b->partition.block);
        for (int64_t c = 0; c < b->plan.tables[group.table].format.dim; c++) {
            double sum = 0;
            for (int64_t i = 0; i < pieces; i++)
                sum += b->pieces[(slot + i) * b->widest + c];
            b->buffers[c] = (float)sum;
        }
        function(job, &group);
    }
}

/* ---- The gradients themselves ---- */

typedef struct copy_job {
    const bv_plan *plan;
    struct destination {
        int64_t *rows;
        float *values;
        int64_t room;
    } * destinations;
} copy_job;

static void copy_group(void *argument, const bv_row_group *group) {
    const copy_job *job = argument;
    const struct destination *to = &job->destinations[group->table];
    const int64_t dim = job->plan->tables[group->table].format.dim;
    memcpy(to->rows + group->rank, group->rows, group->count * sizeof(int64_t));
    memcpy(to->values + group->rank * dim, group->sums, group->count * dim * sizeof(float));
}

static bevel_status open_destination(bevel_context *context, const bevel_row_gradients *given,
                                     int64_t dim, struct destination *to) {
    bv_view rows, values;
    BV_TRY(bv_view_of(context, given->rows, "a gradient's rows", BV_I64, &rows));
    BV_TRY(bv_view_of(context, given->values, "a gradient's values", BV_F32, &values));
    BV_TRY(bv_expect_ndim(context, &rows, 1, "[room]"));
    BV_TRY(bv_expect_shape(context, &values, 2, (int64_t[]){rows.count, dim}, "[room, width]"));
    if (!bv_is_dense(&rows) || !bv_is_dense(&values))
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "a gradient's rows and values must be dense and aligned");
    *to = (struct destination){(int64_t *)rows.data, (float *)values.data, rows.count};
    return BEVEL_OK;
}

bevel_status bevel_embedding_backward(bevel_context *context, const bevel_collection *collection,
                                      const bevel_batch *batch, const bevel_tensor *grad_out,
                                      bevel_row_gradients *gradients,
                                      const bevel_tensor *grad_weights) {
    bv_backward b;
    copy_job job = {.plan = &b.plan};
    bool *unwanted;
    BV_CALL(context);
    BV_TRY(bv_read_plan(context, collection, batch, &b.plan));
    const int64_t tables = b.plan.table_count;
    if (tables > 0)
        BV_TRY(bv_require(context, gradients, "gradients"));
    BV_TRY(bv_scratch_take(context, tables, sizeof *unwanted, &unwanted));
    BV_TRY(bv_scratch_take_zeroed(context, tables, sizeof *job.destinations, &job.destinations));
    for (int64_t i = 0; i < tables; i++)
        if (!(unwanted[i] = !gradients[i].rows && !gradients[i].values))
            BV_TRY(open_destination(context, &gradients[i], b.plan.tables[i].format.dim,
                                    &job.destinations[i]));
    BV_TRY(bv_prepare_backward(context, grad_out, unwanted, grad_weights, &b));
    for (int64_t i = 0; i < tables; i++) {
        gradients[i].count = b.first_distinct[i + 1] - b.first_distinct[i];
        if (gradients[i].count > job.destinations[i].room)
            return BV_FAIL(context, BEVEL_ERROR_VALUE,
                           "table %" PRId64 " has %" PRId64 " distinct rows, but room for %" PRId64,
                           i, gradients[i].count, job.destinations[i].room);
    }
    bv_sum_gradients(context, &b, copy_group, &job);
    return bv_call_end(context);
}

#include "embedding/backward.h"

#include "dispatch/row_kernels.h"

/* How many rows are distinct depends on the ids, so the lists are planned for all to be. */
bevel_status bv_plan_gradients(bevel_context *context, const bv_embedding_operands *operands,
                               const bool *frozen, bv_gradient_plan *plan) {
    const bv_embedding_collection *c = &operands->collection;
    BV_TRY(bv_plan_embedding(context, c, &operands->batch, &plan->lookup));
    BV_TRY(bv_scratch_take_zeroed(context, c->table_count + 1, sizeof(int64_t), &plan->first_row));
    BV_TRY(bv_scratch_take(context, c->feature_count, sizeof *plan->starts, &plan->starts));
    plan->widest = 1;
    for (int64_t i = 0; i < c->table_count; i++) {
        plan->widest = bv_max(plan->widest, c->tables[i].format.dim);
        if ((plan->first_row[i + 1] = plan->first_row[i] + c->tables[i].count) > BV_MAX_BYTES)
            return BV_FAIL(context, BEVEL_ERROR_OVERFLOW, "the tables have over 2^60 rows in all");
    }
    int64_t count = 0, winnings = 0;
    for (const bv_embedding_feature *f = c->features; f < c->end; f++) {
        const bool is_frozen = frozen && frozen[f->given.table];
        const int64_t ids = is_frozen ? 0 : bv_ids_of(&operands->batch, f->given.key);
        plan->starts[f->number] = (struct bv_feature_start){is_frozen ? -1 : count, winnings};
        count += ids;
        if (f->given.pooling == BEVEL_POOL_MAX)
            winnings = bv_min(winnings + ids * f->dim, BV_MAX_BYTES);
    }
    /* A worker's buffer holds two rows while listing, and later a group's sums. */
    plan->buffer_floats = bv_round_up(bv_max(2 * plan->widest, BV_GROUP_VALUES), BV_CACHE_LINE);
    const bv_partition most = {.scale = 1, .last = count, .block = plan->lookup.partition.block};
    int64_t slots = bv_piece_slots(&most), *scratch = &plan->scratch;
    *scratch = plan->lookup.scratch;
    plan->count = count;
    plan->items = bv_reserve(scratch, count, sizeof(bv_contribution));
    plan->winnings = bv_reserve(scratch, winnings, sizeof(float));
    plan->buffers = bv_reserve(scratch, context->threads * plan->buffer_floats, sizeof(float));
    plan->spare = bv_reserve(scratch, count, sizeof(bv_contribution));
    plan->counts = bv_reserve(scratch, context->threads, sizeof(int64_t) << BV_MOST_DIGIT_BITS);
    plan->first_distinct = bv_reserve(scratch, c->table_count + 1, sizeof(int64_t));
    plan->rows = bv_reserve(scratch, count + 1, sizeof(int64_t));
    plan->gradients = bv_reserve(scratch, count + BV_PREFETCH_ROWS, sizeof(char *));
    plan->weights = bv_reserve(scratch, count, sizeof(float));
    plan->bounds = bv_reserve_indices(context, scratch, "bounds", count + 1, true);
    plan->pieces = bv_reserve(scratch, slots, plan->widest * (int64_t)sizeof(float));
    plan->first_of = bv_reserve(scratch, slots, sizeof(int64_t));
    return BEVEL_OK;
}

bevel_status bv_stage_gradient_operands(bevel_context *context, const bv_embedding_plan *lookup,
                                        const bevel_tensor *grad_out,
                                        const bevel_tensor *grad_weights, const float **staged_out,
                                        float **staged_weights) {
    const bv_view *ids = &lookup->batch->id_view;
    bv_view view;
    BV_TRY(bv_view_of(context, grad_out, "grad_out", BV_FLOATS, &view));
    BV_TRY(bv_expect_shape(context, &view, lookup->shape.ndim, lookup->shape.sizes,
                           "the lookup's shape"));
    for (int64_t i = 0; i < lookup->collection->table_count; i++)
        BV_TRY(bv_set_apart(context, &view, &lookup->collection->tables[i].view));
    BV_TRY(bv_read(context, &view, BV_F32, staged_out));
    if (grad_weights) {
        BV_TRY(bv_view_of(context, grad_weights, "grad_weights", BV_FLOATS, &view));
        BV_TRY(bv_expect_shape(context, &view, ids->ndim, ids->shape, "that of the ids"));
        BV_TRY(bv_write_later(context, &view, BV_F32, staged_weights));
    }
    return BEVEL_OK;
}

bevel_status bv_stage_gradients(bevel_context *context, const bevel_tensor *grad_out,
                                const bevel_tensor *grad_weights, bv_gradient_job *job) {
    BV_TRY(bv_stage_gradient_operands(context, &job->plan->lookup, grad_out, grad_weights,
                                      &job->grad_out, &job->grad_weights));
    return bv_scratch_take(context, job->plan->scratch, 1, &job->scratch);
}

/* The longest that starts at distinct row `first` and has no more than `most`. */
static bv_row_group group_from(const bv_gradient_job *job, int64_t first, int64_t most,
                               int worker) {
    const bv_embedding_collection *c = job->plan->lookup.collection;
    const int64_t table = bv_last_at_most(job->first_distinct, c->table_count, first);
    const int64_t rank = first - job->first_distinct[table],
                  left = job->first_distinct[table + 1] - first;
    const int64_t dim = c->tables[table].format.dim;
    const int64_t count =
        bv_clamp(BV_GROUP_VALUES / dim, 1, bv_min(bv_min(most, left), BV_MOST_GROUP_ROWS));
    float *sums = job->buffers + worker * job->plan->buffer_floats;
    return (bv_row_group){table, dim, count, rank, job->rows + first, left - count, sums, worker};
}

static void sum_span(void *argument, const bv_span *span) {
    const bv_gradient_job *job = argument;
    for (int64_t done = 0; done < span->count;) {
        const bv_row_group group =
            group_from(job, span->segment + done, span->count - done, span->worker);
        const bv_row_format format = bv_float_row_format(BV_F32, group.dim);
        float *out = span->is_piece ? job->pieces + span->slot * job->plan->widest : group.sums;
        job->kernels->sum(&format, &(bv_row_bags){bv_rows_at(job->gradients), job->weights,
                                                  span->bounds + done, group.count, out, group.dim,
                                                  0, BV_PREFETCH_ROWS, false, NULL, NULL});
        if (!span->is_piece)
            job->consume(job->argument, &group);
        else if (span->skipped == 0)
            job->first_of[span->slot] = span->segment + 1;
        done += group.count;
    }
}

void bv_sum_gradients(bevel_context *context, bv_gradient_job *job) {
    const bv_gradient_plan *plan = job->plan;
    job->kernels = bv_row_kernels_for(context->tiers);
    job->pieces = bv_slot_at(job->scratch, plan->pieces);
    job->first_of = memset(bv_slot_at(job->scratch, plan->first_of), 0, plan->first_of.bytes);
    bv_partition partition = bv_partition_of(&job->bounds, plan->lookup.partition.value_cost);
    partition.block = plan->lookup.partition.block;
    partition.segment_cost += 2 * partition.value_cost;
    bv_for_each_span(context, &partition, sum_span, job);
    for (int64_t slot = 0, slots = bv_piece_slots(&partition); slot < slots; slot++) {
        const int64_t row = job->first_of[slot] - 1;
        if (row < 0)
            continue;
        const bv_row_group group = group_from(job, row, 1, 0);
        const int64_t pieces = bv_ceil_div(
            bv_index_at(&job->bounds, row + 1) - bv_index_at(&job->bounds, row), partition.block);
        for (int64_t c = 0; c < group.dim; c++) {
            double sum = 0;
            for (int64_t i = 0; i < pieces; i++)
                sum += job->pieces[(slot + i) * plan->widest + c];
            group.sums[c] = (float)sum;
        }
        job->consume(job->argument, &group);
    }
}

/* ---- The gradients themselves ---- */

typedef struct destination {
    int64_t *rows;
    float *values;
    int64_t room;
} destination;

static void copy_group(void *destinations, const bv_row_group *g) {
    const destination *to = (const destination *)destinations + g->table;
    memcpy(to->rows + g->rank, g->rows, g->count * sizeof(int64_t));
    memcpy(to->values + g->rank * g->dim, g->sums, g->count * g->dim * sizeof(float));
}

static bevel_status view_destination(bevel_context *context, const bevel_row_gradients *given,
                                     int64_t dim, destination *to) {
    bv_view rows, values;
    BV_TRY(bv_view_of(context, given->rows, "a gradient's rows", BV_I64, &rows));
    BV_TRY(bv_view_of(context, given->values, "a gradient's values", BV_F32, &values));
    BV_TRY(bv_expect_ndim(context, &rows, 1, "[room]"));
    BV_TRY(bv_expect_shape(context, &values, 2, (int64_t[]){rows.count, dim}, "[room, width]"));
    if (!bv_is_dense(&rows) || !bv_is_dense(&values))
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "a gradient's rows and values must be dense and aligned");
    *to = (destination){(int64_t *)rows.data, (float *)values.data, rows.count};
    return BEVEL_OK;
}

bevel_status bevel_embedding_backward(bevel_context *context, const bevel_collection *collection,
                                      const bevel_batch *batch, const bevel_tensor *grad_out,
                                      bevel_row_gradients *gradients,
                                      const bevel_tensor *grad_weights) {
    bv_embedding_operands operands;
    destination *to;
    bool *unwanted;
    BV_CALL(context);
    BV_TRY(bv_read_embedding_operands(context, collection, batch, false, &operands));
    const int64_t tables = operands.collection.table_count;
    if (tables > 0)
        BV_TRY(bv_require(context, gradients, "gradients"));
    BV_TRY(bv_scratch_take(context, tables, sizeof *unwanted, &unwanted));
    BV_TRY(bv_scratch_take_zeroed(context, tables, sizeof *to, &to));
    for (int64_t i = 0; i < tables; i++)
        if (!(unwanted[i] = !gradients[i].rows && !gradients[i].values))
            BV_TRY(view_destination(context, &gradients[i],
                                    operands.collection.tables[i].format.dim, &to[i]));

    bv_gradient_plan plan;
    bv_gradient_job job = {.plan = &plan, .consume = copy_group, .argument = to};
    BV_TRY(bv_plan_gradients(context, &operands, unwanted, &plan));
    BV_TRY(bv_stage_gradients(context, grad_out, grad_weights, &job));
    BV_TRY(bv_find_distinct_rows(context, &job));
    for (int64_t i = 0; i < tables; i++) {
        gradients[i].count = job.first_distinct[i + 1] - job.first_distinct[i];
        if (gradients[i].count > to[i].room)
            return BV_FAIL(context, BEVEL_ERROR_VALUE,
                           "table %" PRId64 " has %" PRId64 " distinct rows, but room for %" PRId64,
                           i, gradients[i].count, to[i].room);
    }
    bv_sum_gradients(context, &job);
    return bv_call_end(context);
}

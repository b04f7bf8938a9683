#include "jagged/select.h"

#include "dispatch/segment_copy_kernels.h"
#include "jagged/gpu/select.h"
#include "jagged/keys.h"

enum { ITEMS_PER_TASK = 8 << 10, ITEMS_AT_ONCE = 256 };

/* ---- The plan ---- */

static void reserve_lists(const bevel_context *context, bv_select_plan *plan) {
    int64_t *scratch = &plan->scratch;
    *scratch = 0;
    plan->own_indices =
        bv_reserve_indices(context, scratch, "indices",
                           plan->indices.on_gpu ? 0 : plan->indices.count, plan->indices.wide);
    plan->key_starts =
        bv_reserve_indices(context, scratch, "stride_per_key", plan->strides.count + 1, true);
    if (plan->lengths.on_gpu)
        return;
    /* Segments are measured without their offsets. */
    const bool wide = plan->by_key || plan->lengths.wide, locates = plan->by_key || !plan->measures;
    const int64_t items = plan->items,
                  bounds = plan->measures ? 0 : bv_min(items, BV_MAX_BYTES) + 1;
    plan->offsets =
        bv_reserve_indices(context, scratch, "lengths",
                           locates ? (plan->by_key ? plan->choices : plan->lengths.count) + 1 : 0,
                           wide || plan->rows > INT32_MAX);
    plan->of_values.starts = bv_reserve_indices(context, scratch, "", locates ? items : 0, true);
    plan->of_values.sizes = bv_reserve_indices(context, scratch, "the chosen lengths", items, wide);
    plan->of_values.bounds =
        bv_reserve_indices(context, scratch, "", bounds, wide || plan->out_rows > INT32_MAX);
    if (!plan->by_key)
        return;
    plan->of_lengths.starts = bv_reserve_indices(context, scratch, "", items, true);
    plan->of_lengths.sizes =
        bv_reserve_indices(context, scratch, "the chosen strides", items, true);
    plan->of_lengths.bounds = bv_reserve_indices(context, scratch, "", bounds, true);
}

bevel_status bv_plan_select(bevel_context *context, const bv_jagged_views *from,
                            const bv_view *indices, const bv_indices *strides, int axis,
                            const bv_jagged_views *to, bv_select_plan *plan) {
    const bv_view *lengths = &from->lengths;
    if (lengths->ndim != 2 || strides)
        BV_TRY(bv_expect_ndim(context, lengths, 1,
                              "[segments], or without stride_per_key [keys, samples]"));
    if (axis < 0 || axis >= lengths->ndim)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "axis is %d, but lengths has %d dimension(s)",
                       axis, lengths->ndim);
    const bool is_grid = lengths->ndim == 2;
    plan->kernels = bv_segment_copy_kernels_for(context->tiers);
    plan->lengths = bv_indices_like(context, lengths);
    plan->indices = bv_indices_like(context, indices);
    plan->strides = strides ? bv_indices_in(strides, NULL) : (bv_indices){0};
    plan->measures = !to;
    plan->choices = strides ? strides->count : lengths->shape[axis];
    /* An empty grid has nothing to move, however many keys. */
    plan->by_key = strides || (is_grid && axis == 0 && lengths->count > 0);
    plan->items = is_grid && lengths->count == 0
                      ? 0
                      : bv_product(indices->count, axis == 1 ? lengths->shape[0] : 1);
    plan->out_shape =
        (bevel_shape){lengths->ndim, {lengths->shape[0], is_grid ? lengths->shape[1] : 0}};
    plan->out_shape.sizes[axis] = strides && to ? to->lengths.count : indices->count;
    plan->rows = from->values.shape[0];
    plan->out_rows = to ? to->values.shape[0] : 0;
    if (to) {
        plan->value_bytes = bv_jagged_row_bytes(&from->values);
        plan->weight_bytes = bv_jagged_row_bytes(&from->weights);
        BV_TRY(bv_expect_shape(context, &to->lengths, lengths->ndim, plan->out_shape.sizes,
                               "the chosen lengths"));
    }
    reserve_lists(context, plan);
    return BEVEL_OK;
}

/* ---- Finding the chosen items ---- */

static bevel_status check_indices(bevel_context *context, const bv_indices *indices,
                                  int64_t limit) {
    if (indices->kernels->within(indices->data, indices->count, 0, limit - 1))
        return BEVEL_OK;
    int64_t i = 0;
    while (i + 1 < indices->count && bv_index_at(indices, i) >= 0 &&
           bv_index_at(indices, i) < limit)
        i++;
    return BV_FAIL(context, BEVEL_ERROR_INDEX,
                   "indices[%" PRId64 "] is %" PRId64 ", but there are %" PRId64 " to choose from",
                   i, bv_index_at(indices, i), limit);
}

bevel_status bv_read_select_lists(bevel_context *context, const bv_select_plan *plan,
                                  const bv_select_operands *operands, void *scratch,
                                  bv_select_lists *lists) {
    lists->lengths = bv_indices_in(&plan->lengths, operands->from.lengths);
    lists->indices = bv_indices_in(&plan->indices, operands->indices);
    if (!plan->indices.on_gpu) {
        lists->indices = bv_indices_at(scratch, &plan->own_indices);
        bv_copy_indices(context, operands->indices, &lists->indices);
        BV_TRY(check_indices(context, &lists->indices, plan->choices));
    }
    if (!plan->by_key)
        return BEVEL_OK;
    const bv_indices strides = bv_indices_in(&plan->strides, operands->strides);
    lists->key_starts = bv_indices_at(scratch, &plan->key_starts);
    return bv_partition_keys(context, &lists->lengths, strides.name ? &strides : NULL,
                             plan->choices, &lists->key_starts, &lists->keys);
}

typedef struct moves {
    bv_indices starts, sizes, bounds;
} moves;

static moves moves_at(void *scratch, const struct bv_select_moves *planned) {
    return (moves){bv_indices_at(scratch, &planned->starts),
                   bv_indices_at(scratch, &planned->sizes),
                   bv_indices_at(scratch, &planned->bounds)};
}

typedef struct find_job {
    const bv_select_plan *plan;
    bv_select_lists lists;
    bv_indices offsets;
    moves of_values, of_lengths;
} find_job;

static void find_range(int64_t begin, int64_t end, void *argument) {
    const find_job *job = argument;
    const bv_indices *indices = &job->lists.indices, *lengths = &job->lists.lengths,
                     *sizes = &job->of_values.sizes;
    for (int64_t i = begin, count; i < end; i += count) {
        int64_t items[ITEMS_AT_ONCE];
        const int64_t base = i / indices->count * job->plan->choices, at = i % indices->count;
        count = bv_min(bv_min(ITEMS_AT_ONCE, end - i), indices->count - at);
        indices->kernels->widen(bv_index_address(indices, at), count, 1, items);
        if (job->offsets.count > 0)
            job->offsets.kernels->find_segments(bv_index_address(&job->offsets, base), items, count,
                                                (int64_t *)job->of_values.starts.data + i,
                                                sizes->wide, bv_index_address(sizes, i));
        else
            lengths->kernels->look_up(bv_index_address(lengths, base), items, count,
                                      bv_index_address(sizes, i));
        for (int64_t j = 0; j < count && job->plan->by_key; j++) {
            const int64_t start = bv_segment_start(&job->lists.keys, items[j]);
            bv_set_index(&job->of_lengths.starts, i + j, start);
            bv_set_index(&job->of_lengths.sizes, i + j,
                         bv_segment_start(&job->lists.keys, items[j] + 1) - start);
        }
    }
}

/* Measuring checks the lengths too, or bad ones would reach the caller's allocator first. */
static bevel_status find_items(bevel_context *context, const bv_select_plan *plan,
                               const bv_select_operands *operands, void *scratch, find_job *job) {
    const bv_indices *lengths = &job->lists.lengths;
    BV_TRY(bv_read_select_lists(context, plan, operands, scratch, &job->lists));
    job->plan = plan;
    job->offsets = bv_indices_at(scratch, &plan->offsets);
    job->of_values = moves_at(scratch, &plan->of_values);
    int64_t total = plan->rows;
    if (plan->by_key) {
        job->of_lengths = moves_at(scratch, &plan->of_lengths);
        BV_TRY(bv_offset_per_key(context, lengths, &job->lists.keys, &job->offsets));
        total = bv_index_at(&job->offsets, plan->choices);
    } else {
        BV_TRY(plan->measures ? bv_total_length(context, lengths, &total)
                              : bv_offsets_of_rows(context, lengths, plan->rows, &job->offsets));
    }
    BV_TRY(bv_expect_total(context, total, plan->rows));
    bv_parallel_ranges(context, plan->items, ITEMS_PER_TASK, find_range, job);
    return BEVEL_OK;
}

bevel_status bv_measure_select(bevel_context *context, const bv_select_plan *plan,
                               const bv_select_operands *operands, void *scratch,
                               bevel_shape *lengths_shape, int64_t *total) {
    find_job found;
    BV_TRY(find_items(context, plan, operands, scratch, &found));
    *lengths_shape = plan->out_shape;
    if (plan->strides.name)
        BV_TRY(bv_total_length(context, &found.of_lengths.sizes, &lengths_shape->sizes[0]));
    return bv_total_length(context, &found.of_values.sizes, total);
}

/* ---- Moving them ---- */

static bevel_status place_items(bevel_context *context, const moves *m, const char *name,
                                int64_t rows) {
    bv_length_sums sums;
    BV_TRY(bv_sum_lengths(context, &m->sizes, INT64_MAX, &sums));
    if (sums.total != rows)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "%s has shape [%" PRId64 "], expected [%" PRId64 "], in its first dimension",
                       name, rows, sums.total);
    return bv_write_offsets(context, &m->sizes, &sums, &m->bounds);
}

typedef struct gather_job {
    const bv_segment_copy_kernels *kernels;
    const moves *moves;
    int64_t from_rows;
    struct payload {
        const char *from;
        char *to;
        int64_t row_bytes; /* 0 where it is absent */
    } payloads[2];
} gather_job;

static void gather_span(void *argument, const bv_span *span) {
    const gather_job *job = argument;
    const int64_t *starts = (const int64_t *)job->moves->starts.data + span->segment;
    const int64_t piece_start = *starts + span->skipped;
    for (const struct payload *p = job->payloads; p < job->payloads + 2; p++)
        if (p->row_bytes > 0)
            job->kernels->gather(p->from, job->from_rows, p->row_bytes,
                                 span->is_piece ? &piece_start : starts, span->bounds, span->count,
                                 p->to);
}

static void gather(bevel_context *context, gather_job job) {
    const int64_t row_bytes = job.payloads[0].row_bytes + job.payloads[1].row_bytes;
    const bv_partition partition = bv_partition_of(&job.moves->bounds, row_bytes);
    if (row_bytes > 0)
        bv_for_each_span(context, &partition, gather_span, &job);
}

bevel_status bv_run_select(bevel_context *context, const bv_select_plan *plan,
                           const bv_select_operands *operands, void *scratch) {
    const bv_jagged_data *from = &operands->from, *to = &operands->to;
    const int64_t *shape = plan->out_shape.sizes, length_bytes = bv_index_size(&plan->lengths);
    find_job found;
    BV_TRY(find_items(context, plan, operands, scratch, &found));
    BV_TRY(place_items(context, &found.of_values, "out.values", plan->out_rows));
    if (plan->by_key)
        BV_TRY(place_items(context, &found.of_lengths, "out.lengths",
                           plan->strides.name ? shape[0] : shape[0] * shape[1]));
    gather(context, (gather_job){plan->kernels,
                                 &found.of_values,
                                 plan->rows,
                                 {{from->values, to->values, plan->value_bytes},
                                  {from->weights, to->weights, plan->weight_bytes}}});
    if (plan->by_key)
        gather(context, (gather_job){plan->kernels,
                                     &found.of_lengths,
                                     plan->lengths.count,
                                     {{from->lengths, to->lengths, length_bytes}}});
    else
        memcpy(to->lengths, found.of_values.sizes.data, plan->items * length_bytes);
    return BEVEL_OK;
}

/* ---- The calls ---- */

/* Checks, plans and stages. `out` is NULL for a measurement. */
static bevel_status prepare(bevel_context *context, const bevel_jagged *input,
                            const bevel_selection *given, const bevel_jagged *out,
                            bv_select_plan *plan, bv_select_operands *operands, void **scratch) {
    bevel_selection selection = bevel_selection_of(NULL);
    bv_jagged_views from, to;
    bv_view indices;
    bv_indices strides = {0};
    BV_TRY(bv_require(context, input, "input"));
    BV_TRY(bv_call_on(context, input->lengths, "lengths"));
    BV_TRY(bv_require(context, given, "selection"));
    BV_TRY(bv_read_options(context, given, "selection", &selection));
    BV_TRY(bv_view_of(context, input->lengths, "lengths", BV_INDICES, &from.lengths));
    BV_TRY(bv_view_here_or_on_host(context, selection.indices, "indices", BV_INDICES, &indices));
    BV_TRY(bv_expect_ndim(context, &indices, 1, "a list of integers"));
    if (selection.stride_per_key)
        BV_TRY(bv_read_host_indices(context, selection.stride_per_key, "stride_per_key", &strides));
    BV_TRY(bv_view_jagged(context, input->values, "values", BV_ANY, &from.values));
    if (out) {
        BV_TRY(bv_view_jagged(context, out->values, "out.values", from.values.type, &to.values));
        BV_TRY(bv_view_payloads(context, input, out, to.values.shape[0], &from, &to));
        BV_TRY(bv_view_of(context, out->lengths, "out.lengths", from.lengths.type, &to.lengths));
    }
    BV_TRY(bv_plan_select(context, &from, &indices, strides.name ? &strides : NULL, selection.axis,
                          out ? &to : NULL, plan));
    operands->strides = strides.data;
    BV_TRY(bv_read(context, &indices, indices.type, &operands->indices));
    if (out) {
        BV_TRY(bv_stage_jagged(context, &from, bv_read, &operands->from));
        BV_TRY(bv_stage_jagged(context, &to, bv_write, &operands->to));
    } else {
        BV_TRY(bv_read(context, &from.lengths, from.lengths.type, &operands->from.lengths));
    }
    return bv_scratch_take(context, plan->scratch, 1, scratch);
}

bevel_status bevel_jagged_select_output_shape(bevel_context *context, const bevel_jagged *input,
                                              const bevel_selection *selection,
                                              bevel_shape *lengths_shape, int64_t *total) {
    bv_select_plan plan;
    bv_select_operands operands;
    void *scratch;
    BV_CALL(context);
    BV_TRY(bv_require(context, lengths_shape, "lengths_shape"));
    BV_TRY(bv_require(context, total, "total"));
    BV_TRY(prepare(context, input, selection, NULL, &plan, &operands, &scratch));
    return (bv_on_gpu(context) ? bv_gpu_measure_select : bv_measure_select)(
        context, &plan, &operands, scratch, lengths_shape, total);
}

bevel_status bevel_jagged_select(bevel_context *context, const bevel_jagged *input,
                                 const bevel_selection *selection, const bevel_jagged *out) {
    bv_select_plan plan;
    bv_select_operands operands;
    void *scratch;
    BV_CALL(context);
    BV_TRY(bv_require(context, out, "out"));
    BV_TRY(prepare(context, input, selection, out, &plan, &operands, &scratch));
    BV_TRY(
        (bv_on_gpu(context) ? bv_gpu_select : bv_run_select)(context, &plan, &operands, scratch));
    return bv_call_end(context);
}

/* Selecting and permuting segments, keys or samples. Each is a gather of items: runs of values that
 * stay together. An item is a key if keys are chosen, and otherwise a segment. */
#include "dispatch/move_kernels.h"
#include "jagged/keys.h"
#include "jagged/operands.h"

enum { ITEMS_PER_TASK = 8 << 10, ITEMS_AT_ONCE = 256 };

typedef struct plan {
    bv_indices lengths, indices;
    bool by_key;
    bv_partition keys;
    bv_indices key_bounds, value_counts; /* of every key */
    int64_t
        samples;   /* what an index counts up to, and the distance between repeats of the indices */
    int64_t items; /* chosen */
    bevel_shape out_shape;
    bv_indices offsets; /* of the values of every item there is */
    /* For each chosen item: where its values start and how many there are, and likewise its
     * lengths. */
    bv_indices starts, sizes, length_starts, length_sizes;
} plan;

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

static bevel_status read_selection(bevel_context *context, const bevel_tensor *lengths,
                                   const bevel_selection *given, plan *p) {
    bevel_selection selection = bevel_selection_of(NULL);
    bv_view view;
    bv_indices strides;
    BV_TRY(bv_require(context, given, "selection"));
    BV_TRY(bv_read_options(context, given, "selection", &selection));
    BV_TRY(bv_view_of(context, lengths, "lengths", BV_INDICES, &view));
    if (view.ndim != 2 || selection.stride_per_key)
        BV_TRY(bv_expect_ndim(context, &view, 1,
                              "[segments], or without stride_per_key [keys, samples]"));
    if (selection.axis < 0 || selection.axis >= view.ndim)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "axis is %" PRId64 ", but lengths has %d dimension(s)", selection.axis,
                       view.ndim);
    BV_TRY(bv_indices_to_read(context, &view, &p->lengths));
    BV_TRY(bv_read_indices(context, selection.indices, "indices", &p->indices));
    if (selection.stride_per_key)
        BV_TRY(bv_read_indices(context, selection.stride_per_key, "stride_per_key", &strides));

    p->by_key = selection.stride_per_key || (view.ndim == 2 && selection.axis == 0);
    p->samples = selection.stride_per_key ? strides.count : view.shape[selection.axis];
    p->items = bv_product(p->indices.count, selection.axis == 1 ? view.shape[0] : 1);
    p->out_shape = (bevel_shape){view.ndim, {view.shape[0], view.ndim == 2 ? view.shape[1] : 0}};
    p->out_shape.sizes[selection.axis] = p->indices.count;
    BV_TRY(check_indices(context, &p->indices, p->samples));
    if (view.ndim == 2 && view.count == 0) { /* nothing to move, however many keys */
        p->by_key = false;
        p->items = 0;
    }
    if (!p->by_key)
        return BEVEL_OK;
    return bv_partition_keys(context, &p->lengths, selection.stride_per_key ? &strides : NULL,
                             p->samples, &p->key_bounds, &p->keys);
}

/* Fills those of the plan's lists that are there. */
static void choose_items(int64_t begin, int64_t end, void *argument) {
    const plan *p = argument;
    const bv_indices *indices = &p->indices;
    for (int64_t i = begin, count; i < end; i += count) {
        int64_t items[ITEMS_AT_ONCE];
        const int64_t base = i / indices->count * p->samples, at = i % indices->count;
        count = bv_min(bv_min(ITEMS_AT_ONCE, end - i), indices->count - at);
        indices->kernels->widen(bv_index_address(indices, at), count, 1, items);
        if (p->offsets.data)
            p->offsets.kernels->look_up(bv_index_address(&p->offsets, base), items, count,
                                        (int64_t *)p->starts.data + i, true);
        const bv_indices *sizes = p->by_key ? &p->value_counts : &p->lengths;
        sizes->kernels->look_up(bv_index_address(sizes, base), items, count,
                                bv_index_address(&p->sizes, i), sizes->wide);
        for (int64_t j = 0; j < count && p->by_key; j++) {
            const int64_t start = bv_segment_start(&p->keys, items[j]);
            bv_set_index(&p->length_starts, i + j, start);
            bv_set_index(&p->length_sizes, i + j, bv_segment_start(&p->keys, items[j] + 1) - start);
        }
    }
}

/* A shape query for segments needs no offsets. */
static bevel_status make_plan(bevel_context *context, const bevel_tensor *lengths,
                              const bevel_selection *selection, bool for_shape, plan *p) {
    BV_TRY(bv_call_begin(context));
    BV_TRY(read_selection(context, lengths, selection, p));
    p->offsets.data = NULL;
    if (p->by_key) {
        BV_TRY(bv_offset_per_key(context, &p->lengths, &p->keys, &p->offsets));
        BV_TRY(bv_take_indices(context, "", p->samples, true, &p->value_counts));
        p->offsets.kernels->differences(p->offsets.data, p->samples, p->value_counts.data);
        BV_TRY(bv_take_indices(context, "", p->items, true, &p->length_starts));
        BV_TRY(bv_take_indices(context, "the chosen strides", p->items, true, &p->length_sizes));
    } else if (!for_shape) {
        BV_TRY(bv_offsets_of(context, &p->lengths, &p->offsets));
    }
    if (p->offsets.data)
        BV_TRY(bv_take_indices(context, "", p->items, true, &p->starts));
    BV_TRY(bv_take_indices(context, "the chosen lengths", p->items, p->by_key || p->lengths.wide,
                           &p->sizes));
    bv_parallel_ranges(context, p->items, ITEMS_PER_TASK, choose_items, p);
    if (p->by_key && p->out_shape.ndim == 1)
        BV_TRY(bv_total_length(context, &p->length_sizes, &p->out_shape.sizes[0]));
    return BEVEL_OK;
}

bevel_status bevel_jagged_select_shape(bevel_context *context, const bevel_jagged *input,
                                       const bevel_selection *selection, bevel_shape *lengths_shape,
                                       int64_t *total) {
    plan p;
    bv_view values;
    int64_t rows, width;
    BV_TRY(bv_require(context, input, "input"));
    BV_TRY(make_plan(context, input->lengths, selection, true, &p));
    BV_TRY(bv_require(context, lengths_shape, "lengths_shape"));
    BV_TRY(bv_require(context, total, "total"));
    /* Checked here too, or bad lengths would reach the caller's allocator first. */
    if (p.by_key)
        rows = bv_index_at(&p.offsets, p.offsets.count - 1);
    else
        BV_TRY(bv_total_length(context, &p.lengths, &rows));
    BV_TRY(bv_view_payload(context, input->values, "values", BV_ANY, rows, &values, &width));
    BV_TRY(bv_total_length(context, &p.sizes, total));
    *lengths_shape = p.out_shape;
    return bv_call_end(context);
}

typedef struct gather_job {
    const bv_move_kernels *kernels;
    const int64_t *starts;
    int64_t from_rows;
    const bv_payload *payloads;
    int payload_count;
} gather_job;

static void gather_run(void *argument, const bv_run *run) {
    const gather_job *job = argument;
    const int64_t piece_start = job->starts[run->segment] + run->skipped;
    for (const bv_payload *p = job->payloads; p < job->payloads + job->payload_count; p++)
        if (p->row_bytes > 0)
            job->kernels->gather(p->from, job->from_rows, p->row_bytes,
                                 run->is_piece ? &piece_start : job->starts + run->segment,
                                 run->bounds, run->count, p->to);
}

static void gather(bevel_context *context, const bv_indices *starts, const bv_indices *bounds,
                   int64_t from_rows, const bv_payload *payloads, int count) {
    const int64_t row_bytes = payloads[0].row_bytes + (count > 1 ? payloads[1].row_bytes : 0);
    const bv_partition partition = bv_partition_of(bounds, row_bytes);
    gather_job job = {bv_move_kernels_for(context->tiers), (const int64_t *)starts->data, from_rows,
                      payloads, count};
    if (row_bytes > 0)
        bv_for_each_run(context, &partition, gather_run, &job);
}

bevel_status bevel_jagged_select(bevel_context *context, const bevel_jagged *input,
                                 const bevel_selection *selection, const bevel_jagged *out) {
    plan p;
    bv_indices bounds, length_bounds;
    bv_payload payloads[2], lengths;
    BV_TRY(bv_require(context, input, "input"));
    BV_TRY(bv_require(context, out, "out"));
    BV_TRY(bv_require(context, input->values, "values"));
    BV_TRY(make_plan(context, input->lengths, selection, false, &p));
    BV_TRY(bv_offsets_of(context, &p.sizes, &bounds));
    if (p.by_key)
        BV_TRY(bv_offsets_of(context, &p.length_sizes, &length_bounds));
    const int64_t rows = bv_index_at(&p.offsets, p.offsets.count - 1),
                  out_rows = bv_index_at(&bounds, p.items);
    BV_TRY(bv_read_payload(context, input->values, "values", BV_ANY, rows, out->values,
                           "out.values", out_rows, &payloads[0]));
    BV_TRY(bv_read_payload(context, input->weights, "weights", BV_ANY, rows, out->weights,
                           "out.weights", out_rows, &payloads[1]));
    BV_TRY(bv_view_of(context, out->lengths, "out.lengths", bv_index_type(&p.lengths),
                      &lengths.output));
    BV_TRY(bv_expect_shape(context, &lengths.output, p.out_shape.ndim, p.out_shape.sizes,
                           "the chosen lengths"));
    lengths.row_bytes = bv_type_size(lengths.output.type);
    lengths.from = p.lengths.data;
    BV_TRY(bv_write_payload(context, &payloads[0]));
    BV_TRY(bv_write_payload(context, &payloads[1]));
    BV_TRY(bv_write_payload(context, &lengths));

    gather(context, &p.starts, &bounds, rows, payloads, 2);
    if (p.by_key)
        gather(context, &p.length_starts, &length_bounds, p.lengths.count, &lengths, 1);
    else
        memcpy(lengths.to, p.sizes.data, p.items * lengths.row_bytes);
    return bv_call_end(context);
}

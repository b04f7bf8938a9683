/* Selecting and permuting segments, keys or samples. */
#include "jagged/select.h"

#include "core/partition.h"
#include "dispatch/segment_copy_kernels.h"
#include "jagged/gpu/segments.h"
#include "jagged/kernels/segment_copy.h"
#include "jagged/operands.h"

enum { ITEMS_PER_TASK = 8 << 10, ITEMS_AT_ONCE = 256 };

typedef struct plan {
    bv_choice choice;
    bv_indices offsets; /* of the values of every item there is */
    /* For each chosen item: where its values start and how many there are, and likewise its
     * lengths. */
    bv_indices starts, sizes, length_starts, length_sizes;
} plan;

static bevel_status check_indices(bevel_context *context, const bv_indices *indices,
                                  int64_t limit) {
    if (indices->on_gpu || indices->kernels->within(indices->data, indices->count, 0, limit - 1))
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
                                   const bevel_selection *given, bv_choice *c) {
    bevel_selection selection = bevel_selection_of(NULL);
    bv_view view, indices;
    bv_indices strides;
    BV_TRY(bv_call_on(context, lengths, "lengths"));
    BV_TRY(bv_require(context, given, "selection"));
    BV_TRY(bv_read_options(context, given, "selection", &selection));
    BV_TRY(bv_view_of(context, lengths, "lengths", BV_INDICES, &view));
    if (view.ndim != 2 || selection.stride_per_key)
        BV_TRY(bv_expect_ndim(context, &view, 1,
                              "[segments], or without stride_per_key [keys, samples]"));
    if (selection.axis < 0 || selection.axis >= view.ndim)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "axis is %d, but lengths has %d dimension(s)",
                       selection.axis, view.ndim);
    BV_TRY(bv_indices_to_read(context, &view, &c->lengths));
    BV_TRY(bv_view_here_or_on_host(context, selection.indices, "indices", BV_INDICES, &indices));
    BV_TRY(bv_expect_ndim(context, &indices, 1, "a list of integers"));
    BV_TRY(bv_indices_to_read(context, &indices, &c->indices));
    BV_TRY(bv_make_private(context, &c->indices));
    if (selection.stride_per_key)
        BV_TRY(bv_read_host_indices(context, selection.stride_per_key, "stride_per_key", &strides));

    c->by_key = selection.stride_per_key || (view.ndim == 2 && selection.axis == 0);
    c->samples = selection.stride_per_key ? strides.count : view.shape[selection.axis];
    c->items = bv_product(c->indices.count, selection.axis == 1 ? view.shape[0] : 1);
    c->out_shape = (bevel_shape){view.ndim, {view.shape[0], view.ndim == 2 ? view.shape[1] : 0}};
    c->out_shape.sizes[selection.axis] = c->indices.count;
    BV_TRY(check_indices(context, &c->indices, c->samples));
    if (view.ndim == 2 && view.count == 0) { /* nothing to move, however many keys */
        c->by_key = false;
        c->items = 0;
    }
    if (!c->by_key)
        return BEVEL_OK;
    BV_TRY(bv_take_indices(context, "", c->samples + 1, true, &c->key_bounds));
    return bv_partition_keys(context, &c->lengths, selection.stride_per_key ? &strides : NULL,
                             c->samples, &c->key_bounds, &c->keys);
}

/* Fills those of the plan's lists that are there. */
static void choose_items(int64_t begin, int64_t end, void *argument) {
    const plan *p = argument;
    const bv_choice *c = &p->choice;
    const bv_indices *indices = &c->indices;
    for (int64_t i = begin, count; i < end; i += count) {
        int64_t items[ITEMS_AT_ONCE];
        const int64_t base = i / indices->count * c->samples, at = i % indices->count;
        count = bv_min(bv_min(ITEMS_AT_ONCE, end - i), indices->count - at);
        indices->kernels->widen(bv_index_address(indices, at), count, 1, items);
        if (p->offsets.data)
            p->offsets.kernels->find_segments(bv_index_address(&p->offsets, base), items, count,
                                              (int64_t *)p->starts.data + i, p->sizes.wide,
                                              bv_index_address(&p->sizes, i));
        else
            c->lengths.kernels->look_up(bv_index_address(&c->lengths, base), items, count,
                                        bv_index_address(&p->sizes, i));
        for (int64_t j = 0; j < count && c->by_key; j++) {
            const int64_t start = bv_segment_start(&c->keys, items[j]);
            bv_set_index(&p->length_starts, i + j, start);
            bv_set_index(&p->length_sizes, i + j, bv_segment_start(&c->keys, items[j] + 1) - start);
        }
    }
}

/* A shape query for segments needs no offsets. */
static bevel_status make_plan(bevel_context *context, bool for_shape, plan *p) {
    bv_choice *c = &p->choice;
    p->offsets.data = NULL;
    if (c->by_key) {
        BV_TRY(bv_offset_per_key(context, &c->lengths, &c->keys, &p->offsets));
        BV_TRY(bv_take_indices(context, "", c->items, true, &p->length_starts));
        BV_TRY(bv_take_indices(context, "the chosen strides", c->items, true, &p->length_sizes));
    } else if (!for_shape) {
        BV_TRY(bv_offsets_of(context, &c->lengths, &p->offsets));
    }
    if (p->offsets.data)
        BV_TRY(bv_take_indices(context, "", c->items, true, &p->starts));
    BV_TRY(bv_take_indices(context, "the chosen lengths", c->items, c->by_key || c->lengths.wide,
                           &p->sizes));
    bv_parallel_ranges(context, c->items, ITEMS_PER_TASK, choose_items, p);
    if (c->by_key && c->out_shape.ndim == 1)
        BV_TRY(bv_total_length(context, &p->length_sizes, &c->out_shape.sizes[0]));
    return BEVEL_OK;
}

bevel_status bevel_jagged_select_output_shape(bevel_context *context, const bevel_jagged *input,
                                              const bevel_selection *selection,
                                              bevel_shape *lengths_shape, int64_t *total) {
    plan p;
    bv_choice *c = &p.choice;
    bv_view values;
    int64_t rows, width;
    BV_TRY(bv_require(context, input, "input"));
    BV_CALL(context);
    BV_TRY(read_selection(context, input->lengths, selection, c));
    BV_TRY(bv_require(context, lengths_shape, "lengths_shape"));
    BV_TRY(bv_require(context, total, "total"));
    if (bv_on_gpu(context)) {
        BV_TRY(bv_gpu_select_shape(context, c, input, lengths_shape, total));
        return bv_call_end(context);
    }
    BV_TRY(make_plan(context, true, &p));
    /* Checked here too, or bad lengths would reach the caller's allocator first. */
    if (c->by_key)
        rows = bv_index_at(&p.offsets, p.offsets.count - 1);
    else
        BV_TRY(bv_total_length(context, &c->lengths, &rows));
    BV_TRY(bv_view_payload(context, input->values, "values", BV_ANY, rows, &values, &width));
    BV_TRY(bv_total_length(context, &p.sizes, total));
    *lengths_shape = c->out_shape;
    return bv_call_end(context);
}

typedef struct gather_job {
    const bv_segment_copy_kernels *kernels;
    const int64_t *starts;
    int64_t from_rows;
    const bv_payload *payloads;
    int payload_count;
} gather_job;

static void gather_span(void *argument, const bv_span *span) {
    const gather_job *job = argument;
    const int64_t piece_start = job->starts[span->segment] + span->skipped;
    for (const bv_payload *p = job->payloads; p < job->payloads + job->payload_count; p++)
        if (p->row_bytes > 0)
            job->kernels->gather(p->from, job->from_rows, p->row_bytes,
                                 span->is_piece ? &piece_start : job->starts + span->segment,
                                 span->bounds, span->count, p->to);
}

static void gather(bevel_context *context, const bv_indices *starts, const bv_indices *bounds,
                   int64_t from_rows, const bv_payload *payloads, int count) {
    const int64_t row_bytes = payloads[0].row_bytes + (count > 1 ? payloads[1].row_bytes : 0);
    const bv_partition partition = bv_partition_of(bounds, row_bytes);
    gather_job job = {bv_segment_copy_kernels_for(context->tiers), (const int64_t *)starts->data,
                      from_rows, payloads, count};
    if (row_bytes > 0)
        bv_for_each_span(context, &partition, gather_span, &job);
}

bevel_status bevel_jagged_select(bevel_context *context, const bevel_jagged *input,
                                 const bevel_selection *selection, const bevel_jagged *out) {
    plan p;
    bv_choice *c = &p.choice;
    bv_indices bounds, length_bounds;
    bv_payload payloads[2], lengths;
    BV_TRY(bv_require(context, input, "input"));
    BV_TRY(bv_require(context, out, "out"));
    BV_TRY(bv_require(context, input->values, "values"));
    BV_CALL(context);
    BV_TRY(read_selection(context, input->lengths, selection, c));
    if (bv_on_gpu(context)) {
        BV_TRY(bv_gpu_select(context, c, input, out));
        return bv_call_end(context);
    }
    BV_TRY(make_plan(context, false, &p));
    BV_TRY(bv_offsets_of(context, &p.sizes, &bounds));
    if (c->by_key)
        BV_TRY(bv_offsets_of(context, &p.length_sizes, &length_bounds));
    const int64_t rows = bv_index_at(&p.offsets, p.offsets.count - 1),
                  out_rows = bv_index_at(&bounds, c->items);
    BV_TRY(bv_read_payloads(context, input, rows, out, out_rows, payloads));
    BV_TRY(bv_view_of(context, out->lengths, "out.lengths", bv_index_type(&c->lengths),
                      &lengths.output));
    BV_TRY(bv_expect_shape(context, &lengths.output, c->out_shape.ndim, c->out_shape.sizes,
                           "the chosen lengths"));
    lengths.row_bytes = bv_type_size(lengths.output.type);
    lengths.from = c->lengths.data;
    BV_TRY(bv_write_payload(context, &payloads[0]));
    BV_TRY(bv_write_payload(context, &payloads[1]));
    BV_TRY(bv_write_payload(context, &lengths));

    gather(context, &p.starts, &bounds, rows, payloads, 2);
    if (c->by_key)
        gather(context, &p.length_starts, &length_bounds, c->lengths.count, &lengths, 1);
    else
        memcpy(lengths.to, p.sizes.data, c->items * lengths.row_bytes);
    return bv_call_end(context);
}

#include "jagged/offsets.h"

#include "jagged/gpu/segments.h"

static bevel_status open_list(bevel_context *context, const bevel_tensor *out, const char *name,
                              unsigned types, int64_t count, const char *meaning,
                              bv_indices *indices) {
    bv_view view;
    BV_TRY(bv_view_of(context, out, name, types, &view));
    BV_TRY(bv_expect_shape(context, &view, 1, &count, meaning));
    return bv_indices_to_write(context, &view, indices);
}

bevel_status bevel_lengths_to_offsets(bevel_context *context, const bevel_tensor *lengths,
                                      const bevel_tensor *out) {
    bv_indices from, to;
    BV_CALL(context);
    BV_TRY(bv_call_on(context, lengths, "lengths"));
    BV_TRY(bv_read_indices(context, lengths, "lengths", &from));
    BV_TRY(
        open_list(context, out, "out", BV_INDICES, from.count + 1, "one more than lengths", &to));
    BV_TRY((bv_on_gpu(context) ? bv_gpu_accumulate : bv_accumulate)(context, &from, &to));
    return bv_call_end(context);
}

typedef struct list_job {
    bv_indices from, to;
} list_job;

static void subtract_span(void *argument, const bv_span *span) {
    const list_job *job = argument;
    job->from.kernels->differences(bv_index_address(&job->from, span->bounds[0]),
                                   span->bounds[span->count] - span->bounds[0],
                                   bv_index_address(&job->to, span->bounds[0]));
}

void bv_run_lengths(bevel_context *context, const bv_partition *plan, const bv_indices *offsets,
                    const bv_indices *lengths) {
    bv_for_each_span(context, plan, subtract_span, &(list_job){*offsets, *lengths});
}

bevel_status bevel_offsets_to_lengths(bevel_context *context, const bevel_tensor *offsets,
                                      const bevel_tensor *out) {
    bv_indices from, to;
    BV_CALL(context);
    BV_TRY(bv_call_on(context, offsets, "offsets"));
    BV_TRY(bv_read_offsets(context, offsets, INT64_MAX, &from));
    BV_TRY(open_list(context, out, "out", bv_index_type(&from), from.count - 1,
                     "one fewer than offsets", &to));
    if (bv_on_gpu(context)) {
        const bv_gpu_offsets listed = bv_gpu_listed(context, &from, INT64_MAX, false);
        BV_TRY(bv_gpu_differences(context, &listed, to.data));
        return bv_call_end(context);
    }
    const bv_partition plan = bv_plan_lengths(to.count);
    bv_run_lengths(context, &plan, &from, &to);
    return bv_call_end(context);
}

bevel_status bevel_offsets_total(bevel_context *context, const bevel_tensor *offsets,
                                 int64_t *total) {
    bv_indices list;
    BV_CALL(context);
    BV_TRY(bv_call_on(context, offsets, "offsets"));
    BV_TRY(bv_require(context, total, "total"));
    BV_TRY(bv_read_offsets(context, offsets, INT64_MAX, &list));
    if (bv_on_gpu(context)) {
        const bv_gpu_offsets listed = bv_gpu_listed(context, &list, INT64_MAX, false);
        BV_TRY(bv_gpu_differences(context, &listed, NULL));
        BV_TRY(bv_gpu_fetch_total(context, &listed, total));
    } else {
        *total = bv_max(bv_index_at(&list, list.count - 1), 0);
    }
    return bv_call_end(context);
}

static void number_span(void *argument, const bv_span *span) {
    const bv_indices *to = argument;
    to->kernels->number(span->bounds, span->count, span->skipped, to->data);
}

void bv_run_positions(bevel_context *context, const bv_partition *plan, const bv_indices *offsets,
                      const bv_indices *positions) {
    const bv_partition partition = bv_partition_over(plan, offsets);
    bv_for_each_span(context, &partition, number_span, (void *)positions);
}

bevel_status bevel_segment_positions(bevel_context *context, const bevel_tensor *offsets,
                                     const bevel_tensor *out) {
    bv_indices from, to;
    BV_CALL(context);
    BV_TRY(bv_read_offsets(context, offsets, INT64_MAX, &from));
    const int64_t total = bv_index_at(&from, from.count - 1);
    BV_TRY(bv_expect_cover(context, &from, total, "the result"));
    BV_TRY(open_list(context, out, "out", total > INT32_MAX ? BV_I64 : BV_INDICES, total,
                     "the last offset", &to));
    const bv_partition plan = bv_plan_positions(from.count - 1, &to);
    bv_run_positions(context, &plan, &from, &to);
    return bv_call_end(context);
}

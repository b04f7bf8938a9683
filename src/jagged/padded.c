#include "jagged/padded.h"

#include "dispatch/segment_copy_kernels.h"
#include "jagged/gpu/segments.h"
#include "jagged/operands.h"

typedef struct pad_job {
    const bv_segment_copy_kernels *kernels;
    const char *from;
    char *to;
    int64_t row_bytes, from_rows;
    uint64_t pattern;
    const bv_partition *source; /* where each segment lies in `from` */
} pad_job;

static void pad_span(void *argument, const bv_span *span) {
    const pad_job *job = argument;
    int64_t starts[BV_MOST_BOUNDS], held[BV_MOST_SPAN_SEGMENTS];
    bool all_held = true;
    bv_read_bounds(job->source, span->segment, span->count, starts);
    starts[0] = bv_min(starts[0] + span->skipped, starts[1]);
    for (int64_t i = 0; i < span->count; i++) {
        const int64_t wanted = span->bounds[i + 1] - span->bounds[i];
        held[i] = bv_min(starts[i + 1] - starts[i], wanted);
        all_held &= held[i] == wanted;
    }
    if (all_held)
        job->kernels->gather(job->from, job->from_rows, job->row_bytes, starts, span->bounds,
                             span->count, job->to);
    else
        job->kernels->copy_padded(job->from, job->row_bytes, starts, held, span->bounds,
                                  span->count, job->pattern, job->to);
}

bevel_status bv_plan_padded(bevel_context *context, const bv_view *jagged, const bv_view *offsets,
                            const bv_view *dense, bool to_dense, uint64_t pattern,
                            bv_padded_plan *plan) {
    int64_t shape[BEVEL_MAX_DIMS + 1] = {offsets->count - 1, dense->ndim > 1 ? dense->shape[1] : 0};
    memcpy(shape + 2, jagged->shape + 1, (jagged->ndim - 1) * sizeof *shape);
    BV_TRY(bv_expect_shape(context, dense, jagged->ndim + 1, shape, "[segments, max_length, ...]"));
    const int64_t row_bytes = bv_jagged_row_bytes(jagged);
    *plan = (bv_padded_plan){bv_segment_copy_kernels_for(context->tiers),
                             to_dense,
                             (to_dense ? dense : jagged)->count == 0,
                             row_bytes,
                             pattern,
                             bv_indices_like(context, offsets),
                             bv_plan_partition(shape[0], jagged->shape[0], row_bytes),
                             bv_even_partition(shape[0], shape[1], row_bytes)};
    return BEVEL_OK;
}

bevel_status bv_run_padded(bevel_context *context, const bv_padded_plan *plan, const void *from,
                           const void *offsets, void *to) {
    const bv_indices list = bv_indices_in(&plan->offsets, offsets);
    const int64_t rows = plan->jagged.last;
    BV_TRY(bv_check_offsets(context, &list, plan->to_dense ? rows : INT64_MAX));
    if (!plan->to_dense)
        BV_TRY(bv_expect_cover(context, &list, rows, "the result"));
    if (plan->is_empty)
        return BEVEL_OK;
    const bv_partition jagged = bv_partition_over(&plan->jagged, &list), *dense = &plan->dense;
    pad_job job = {plan->kernels,
                   from,
                   to,
                   plan->row_bytes,
                   plan->to_dense ? rows : dense->segments * dense->scale,
                   plan->pattern,
                   plan->to_dense ? &jagged : dense};
    bv_for_each_span(context, plan->to_dense ? dense : &jagged, pad_span, &job);
    return BEVEL_OK;
}

static bevel_status run_on_gpu(bevel_context *context, const bv_padded_plan *plan, const void *from,
                               const void *offsets, void *to) {
    const bv_indices list = bv_indices_in(&plan->offsets, offsets);
    const bv_gpu_offsets jagged = bv_gpu_listed(context, &list, plan->jagged.last, !plan->to_dense),
                         dense = bv_gpu_even(plan->dense.segments, plan->dense.scale);
    if (plan->is_empty || plan->dense.segments == 0)
        return bv_gpu_differences(context, &jagged, NULL);
    return bv_gpu_gather(context,
                         (bv_gpu_move){from, to, plan->row_bytes, plan->to_dense ? jagged : dense,
                                       plan->to_dense ? dense : jagged, .pattern = plan->pattern});
}

static bevel_status convert(bevel_context *context, const bv_view *jagged, const bv_view *offsets,
                            const bv_view *dense, bool to_dense, uint64_t pattern) {
    bv_padded_plan plan;
    void *from = NULL, *bounds, *to = NULL;
    BV_TRY(bv_plan_padded(context, jagged, offsets, dense, to_dense, pattern, &plan));
    BV_TRY(bv_read(context, offsets, offsets->type, &bounds));
    if (!plan.is_empty) {
        BV_TRY(bv_read(context, to_dense ? jagged : dense, dense->type, &from));
        BV_TRY(bv_write(context, to_dense ? dense : jagged, dense->type, &to));
    }
    BV_TRY((bv_on_gpu(context) ? run_on_gpu : bv_run_padded)(context, &plan, from, bounds, to));
    return bv_call_end(context);
}

static bevel_status read_pattern(bevel_context *context, const bevel_tensor *padding, bv_type type,
                                 uint64_t *pattern) {
    bv_view view;
    BV_TRY(bv_view_here_or_on_host(context, padding, "padding", type, &view));
    if (view.count != 1)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "padding has %" PRId64 " elements, expected 1",
                       view.count);
    const int64_t size = bv_type_size(type);
    if (view.on_gpu)
        BV_TRY(bv_gpu_fetch(context, view.data, size, pattern));
    else
        memcpy(pattern, view.data, size);
    for (int64_t at = size; at < 8; at += size)
        memcpy((char *)pattern + at, pattern, size);
    return BEVEL_OK;
}

bevel_status bevel_to_padded_dense(bevel_context *context, const bevel_tensor *values,
                                   const bevel_tensor *offsets, const bevel_tensor *padding,
                                   const bevel_tensor *out) {
    bv_view jagged, bounds, dense;
    uint64_t pattern = 0;
    BV_CALL(context);
    BV_TRY(bv_call_on(context, values, "values"));
    BV_TRY(bv_view_jagged(context, values, "values", BV_ANY, &jagged));
    BV_TRY(bv_view_offsets(context, offsets, "offsets", &bounds));
    if (padding)
        BV_TRY(read_pattern(context, padding, jagged.type, &pattern));
    BV_TRY(bv_view_of(context, out, "out", jagged.type, &dense));
    return convert(context, &jagged, &bounds, &dense, true, pattern);
}

bevel_status bevel_from_padded_dense(bevel_context *context, const bevel_tensor *dense,
                                     const bevel_tensor *offsets, const bevel_tensor *out) {
    bv_view jagged, bounds, padded;
    BV_CALL(context);
    BV_TRY(bv_call_on(context, dense, "dense"));
    BV_TRY(bv_view_of(context, dense, "dense", BV_ANY, &padded));
    BV_TRY(bv_view_offsets(context, offsets, "offsets", &bounds));
    BV_TRY(bv_view_jagged(context, out, "out", padded.type, &jagged));
    return convert(context, &jagged, &bounds, &padded, false, 0);
}

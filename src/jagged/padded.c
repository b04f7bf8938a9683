/* Between jagged and padded dense tensors. Both directions share out the rows that they write. */
#include "dispatch/segment_copy_kernels.h"
#include "jagged/gpu/segments.h"
#include "jagged/kernels/segment_copy.h"
#include "jagged/operands.h"

typedef struct pad_job {
    const bv_segment_copy_kernels *kernels;
    const char *from;
    char *to;
    int64_t row_bytes, from_rows;
    uint64_t pattern;
    bv_partition source; /* where each segment lies in `from` */
} pad_job;

static void pad_span(void *argument, const bv_span *span) {
    const pad_job *job = argument;
    int64_t starts[BV_MOST_SPAN_SEGMENTS], held[BV_MOST_SPAN_SEGMENTS];
    bool all_held = true;
    for (int64_t i = 0; i < span->count; i++) {
        const int64_t end = bv_segment_start(&job->source, span->segment + i + 1),
                      wanted = span->bounds[i + 1] - span->bounds[i];
        starts[i] = bv_min(bv_segment_start(&job->source, span->segment + i) + span->skipped, end);
        held[i] = bv_min(end - starts[i], wanted);
        all_held &= held[i] == wanted;
    }
    if (all_held) {
        job->kernels->gather(job->from, job->from_rows, job->row_bytes, starts, span->bounds,
                             span->count, job->to);
        return;
    }
    for (int64_t i = 0; i < span->count; i++)
        job->kernels->copy_padded(job->from + starts[i] * job->row_bytes, held[i] * job->row_bytes,
                                  job->pattern,
                                  (span->bounds[i + 1] - span->bounds[i]) * job->row_bytes,
                                  job->to + span->bounds[i] * job->row_bytes);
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

static bevel_status convert_on_gpu(bevel_context *context, const pad_job *job,
                                   const bv_indices *offsets, const bv_view *jagged,
                                   int64_t max_length, bool to_dense) {
    const bv_gpu_offsets uneven = bv_gpu_listed(context, offsets, jagged->shape[0], !to_dense),
                         even = bv_gpu_even(offsets->count - 1, max_length);
    if (!job->to || even.bounds.segments == 0)
        return bv_gpu_differences(context, &uneven, NULL);
    return bv_gpu_gather(context,
                         (bv_gpu_move){job->from, job->to, job->row_bytes, to_dense ? uneven : even,
                                       to_dense ? even : uneven, .pattern = job->pattern});
}

/* Checks `dense` [segments, max_length, ...] against `jagged` [rows, ...], and ends the call. */
static bevel_status convert(bevel_context *context, const bv_view *jagged, int64_t width,
                            const bv_indices *offsets, const bv_view *dense, bool to_dense,
                            uint64_t pattern) {
    int64_t shape[BEVEL_MAX_DIMS + 1] = {offsets->count - 1, dense->ndim > 1 ? dense->shape[1] : 0};
    memcpy(shape + 2, jagged->shape + 1, (jagged->ndim - 1) * sizeof *shape);
    BV_TRY(bv_expect_shape(context, dense, jagged->ndim + 1, shape, "[segments, max_length, ...]"));
    pad_job job = {.kernels = bv_segment_copy_kernels_for(context->tiers),
                   .row_bytes = width * bv_type_size(dense->type),
                   .pattern = pattern};
    if ((to_dense ? dense : jagged)->count > 0) {
        job.from_rows = to_dense ? jagged->shape[0] : shape[0] * shape[1];
        BV_TRY(bv_read(context, to_dense ? jagged : dense, dense->type, &job.from));
        BV_TRY(bv_write(context, to_dense ? dense : jagged, dense->type, &job.to));
    }
    if (bv_on_gpu(context)) {
        BV_TRY(convert_on_gpu(context, &job, offsets, jagged, shape[1], to_dense));
    } else if (job.to) {
        const bv_partition uneven = bv_partition_within(offsets, jagged->shape[0], job.row_bytes),
                           even = bv_even_partition(shape[0], shape[1], job.row_bytes);
        job.source = to_dense ? uneven : even;
        bv_for_each_span(context, to_dense ? &even : &uneven, pad_span, &job);
    }
    return bv_call_end(context);
}

bevel_status bevel_to_padded_dense(bevel_context *context, const bevel_tensor *values,
                                   const bevel_tensor *offsets, const bevel_tensor *padding,
                                   const bevel_tensor *out) {
    bv_view jagged, dense;
    bv_indices bounds;
    int64_t width;
    uint64_t pattern = 0;
    BV_CALL(context);
    BV_TRY(bv_call_on(context, values, "values"));
    BV_TRY(bv_view_jagged(context, values, "values", BV_ANY, &jagged, &width));
    BV_TRY(bv_read_offsets(context, offsets, jagged.shape[0], &bounds));
    if (padding)
        BV_TRY(read_pattern(context, padding, jagged.type, &pattern));
    BV_TRY(bv_view_of(context, out, "out", jagged.type, &dense));
    return convert(context, &jagged, width, &bounds, &dense, true, pattern);
}

bevel_status bevel_from_padded_dense(bevel_context *context, const bevel_tensor *dense,
                                     const bevel_tensor *offsets, const bevel_tensor *out) {
    bv_view jagged, padded;
    bv_indices bounds;
    int64_t width;
    BV_CALL(context);
    BV_TRY(bv_call_on(context, dense, "dense"));
    BV_TRY(bv_view_of(context, dense, "dense", BV_ANY, &padded));
    BV_TRY(bv_read_offsets(context, offsets, INT64_MAX, &bounds));
    BV_TRY(bv_view_jagged(context, out, "out", padded.type, &jagged, &width));
    BV_TRY(bv_expect_cover(context, &bounds, jagged.shape[0], "the result"));
    return convert(context, &jagged, width, &bounds, &padded, false, 0);
}

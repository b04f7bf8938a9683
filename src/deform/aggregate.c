#include "deform/aggregate.h"

#include "core/context.h"
#include "deform/gpu/sampler.h"

enum { SAMPLED_PER_WORKER = 16 << 10 };

typedef struct aggregate_job {
    const bv_sampler *sampler;
    bv_deform_field out; /* or its gradient; without groups */
    char *workspaces;
    int64_t workspace_bytes, sums_stride;
    const bv_backward_wave *wave;
} aggregate_job;

static bevel_status read_fields(bevel_context *context, bv_aggregation *a) {
    bv_sampler *s = &a->sampler;
    BV_TRY(bv_field_to_read(context, &a->input, a->input_layout, &s->input));
    BV_TRY(bv_field_to_read(context, &a->offset, a->offset_layout, &s->offset));
    BV_TRY(bv_field_to_read(context, &a->mask, a->mask_layout, &s->mask));
    return BEVEL_OK;
}

/* Tasks go group by group, so that a worker stays within one plane. */
static void aggregate_tile(void *argument, int64_t task, int worker) {
    const aggregate_job *job = argument;
    const bv_sampler *s = job->sampler;
    const int64_t tiles = bv_ceil_div(s->rows, BV_SAMPLER_ROWS), group = task / tiles;
    char *samples = job->workspaces + worker * job->workspace_bytes;
    const bv_real_rows sums = {samples + BV_SAMPLE_BATCH_BYTES, job->sums_stride};
    bv_sampler_tile tile;
    bv_sampler_tile_at(s, task % tiles * BV_SAMPLER_ROWS, s->rows, &tile);
    memset(sums.data, 0, tile.rows * sums.stride);
    for (int64_t tap = 0; tap < s->tap_count; tap += BV_TAP_BATCH) {
        const int64_t taps = bv_min(BV_TAP_BATCH, s->tap_count - tap);
        bv_locate_taps(s, &tile, group, tap, taps, false, samples);
        s->kernels->gather(bv_whole_plane(s, group), bv_samples_at(s, samples, 0), taps, tile.rows,
                           sums);
    }
    const bv_field_tile part = {tile.row, tile.rows, 0, group * s->plane_channels,
                                s->plane_channels};
    bv_field_store(s->context, &job->out, part, bv_row_major(sums.data, s->type, sums.stride));
}

bevel_status bv_aggregate(bevel_context *context, bv_aggregation *a) {
    bv_sampler *s = &a->sampler;
    aggregate_job job = {.sampler = s};
    if (a->out.count == 0)
        return bv_call_end(context);
    BV_TRY(read_fields(context, a));
    BV_TRY(bv_field_to_write(context, &a->out, a->out_layout, &job.out));
    if (bv_on_gpu(context)) {
        BV_TRY(bv_gpu_aggregate(context, s, &job.out));
        return bv_call_end(context);
    }
    BV_TRY(bv_sampler_open(context, s));
    job.sums_stride = bv_sampler_stride(s, s->plane_channels);
    job.workspace_bytes = BV_SAMPLE_BATCH_BYTES + BV_SAMPLER_ROWS * job.sums_stride;
    const int workers =
        bv_workers(context, bv_product(a->out.count, s->tap_count), SAMPLED_PER_WORKER);
    BV_TRY(bv_scratch_take(context, workers, job.workspace_bytes, &job.workspaces));
    bv_parallel(context, workers, s->groups * bv_ceil_div(s->rows, BV_SAMPLER_ROWS), aggregate_tile,
                &job);
    return bv_call_end(context);
}

static void load_gradient_rows(int64_t begin, int64_t end, void *argument) {
    const aggregate_job *job = argument;
    const bv_sampler *s = job->sampler;
    const bv_backward_wave *wave = job->wave;
    const bv_field_tile tile = {
        .row = wave->row + begin, .rows = end - begin, .channels = s->groups * s->plane_channels};
    bv_field_load(
        s->context, &job->out, tile,
        bv_row_major(wave->gradient + begin * wave->row_stride, s->type, wave->row_stride));
}

/* The gradient of each sample is that of the sum. */
static bevel_status load_gradient(bevel_context *context, void *argument,
                                  const bv_backward_wave *wave) {
    aggregate_job *job = argument;
    job->wave = wave;
    if (wave->gradient)
        bv_parallel_ranges(context, wave->rows, BV_SAMPLER_ROWS, load_gradient_rows, job);
    return BEVEL_OK;
}

bevel_status bv_aggregate_backward(bevel_context *context, bv_aggregation *a,
                                   const bevel_deform_gradients *given) {
    bevel_deform_gradients gradients = bevel_deform_no_gradients();
    bv_view input, offset, mask;
    BV_TRY(bv_require(context, given, "gradients"));
    BV_TRY(bv_read_options(context, given, "gradients", &gradients));
    if (gradients.weight || gradients.bias)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "gradients.weight and .bias are for convolution only");
    BV_TRY(bv_view_gradient(context, gradients.input, "gradients.input", &a->input, &input));
    BV_TRY(bv_view_gradient(context, gradients.offset, "gradients.offset", &a->offset, &offset));
    BV_TRY(bv_view_gradient(context, gradients.mask, "gradients.mask", &a->mask, &mask));
    if (a->input.count == 0 && a->mask.count == 0) /* however vast their other sizes */
        return bv_call_end(context);

    aggregate_job job = {.sampler = &a->sampler};
    bv_backward backward = {.taps_share_gradient = true, .on_wave = load_gradient, .job = &job};
    BV_TRY(read_fields(context, a));
    BV_TRY(bv_field_to_read(context, &a->out, a->out_layout, &job.out));
    BV_TRY(bv_gradient_field(context, &input, a->input_layout, &backward.input));
    BV_TRY(bv_gradient_field(context, &offset, a->offset_layout, &backward.offset));
    BV_TRY(bv_gradient_field(context, &mask, a->mask_layout, &backward.mask));
    if (bv_on_gpu(context)) {
        BV_TRY(bv_gpu_aggregate_backward(context, &a->sampler, &job.out, &backward));
        return bv_call_end(context);
    }
    BV_TRY(bv_sampler_open(context, &a->sampler));
    BV_TRY(bv_sampler_backward(context, &a->sampler, &backward));
    return bv_call_end(context);
}

#include "deform/aggregate.h"

#include "core/context.h"
#include "deform/gpu/sampler.h"

enum { SAMPLED_PER_WORKER = 16 << 10 };

typedef struct aggregate_job {
    const bv_aggregate_plan *plan;
    bv_sampler sampler;
    const bv_deform_field *out;
    char *workspaces;
} aggregate_job;

void bv_plan_aggregate(const bevel_context *context, bv_aggregate_plan *plan) {
    bv_sampler_plan *s = &plan->sampler;
    const int64_t outputs =
        bv_product(bv_product(s->images, s->positions), s->groups * s->plane_channels);
    if (outputs == 0)
        return;
    bv_plan_sampler(context, s, &plan->scratch);
    plan->workers = bv_workers(context, bv_product(outputs, s->tap_count), SAMPLED_PER_WORKER);
    plan->sums_stride = bv_sampler_stride(s, s->plane_channels);
    plan->workspace_bytes = BV_SAMPLE_BATCH_BYTES +
                            bv_min(bv_product(BV_SAMPLER_ROWS, plan->sums_stride), BV_MAX_BYTES);
    plan->workspaces = bv_reserve(&plan->scratch, plan->workers, plan->workspace_bytes);
}

/* Tasks go group by group, so that a worker stays within one plane. */
static void aggregate_tile(void *argument, int64_t task, int worker) {
    const aggregate_job *job = argument;
    const bv_sampler_plan *s = &job->plan->sampler;
    const int64_t tiles = bv_ceil_div(s->rows, BV_SAMPLER_ROWS), group = task / tiles;
    char *samples = job->workspaces + worker * job->plan->workspace_bytes;
    const bv_real_rows sums = {samples + BV_SAMPLE_BATCH_BYTES, job->plan->sums_stride};
    bv_sampler_tile tile;
    bv_sampler_tile_at(s, task % tiles * BV_SAMPLER_ROWS, s->rows, &tile);
    memset(sums.data, 0, tile.rows * sums.stride);
    for (int64_t tap = 0; tap < s->tap_count; tap += BV_TAP_BATCH) {
        const int64_t taps = bv_min(BV_TAP_BATCH, s->tap_count - tap);
        bv_locate_taps(&job->sampler, &tile, group, tap, taps, false, samples);
        s->kernels->gather(bv_whole_plane(&job->sampler, group), bv_samples_at(s, samples, 0), taps,
                           tile.rows, sums);
    }
    const bv_field_tile part = {tile.row, tile.rows, 0, group * s->plane_channels,
                                s->plane_channels};
    bv_field_store(job->sampler.context, job->out, part,
                   bv_row_major(sums.data, s->type, sums.stride));
}

void bv_run_aggregate(bevel_context *context, const bv_aggregate_plan *plan,
                      const bv_deform_fields *inputs, const bv_deform_field *out, void *scratch) {
    const bv_sampler_plan *s = &plan->sampler;
    if (plan->workers == 0)
        return;
    aggregate_job job = {plan, bv_open_sampler(context, s, inputs, scratch), out,
                         bv_slot_at(scratch, plan->workspaces)};
    bv_parallel(context, plan->workers, s->groups * bv_ceil_div(s->rows, BV_SAMPLER_ROWS),
                aggregate_tile, &job);
}

static bevel_status view_out(bevel_context *context, const bv_aggregate_plan *plan,
                             const bevel_tensor *out, const char *name, bv_view *view) {
    BV_TRY(bv_view_of(context, out, name, bv_types_beside(plan->sampler.type), view));
    return bv_expect_shape(context, view, plan->out_shape.ndim, plan->out_shape.sizes,
                           plan->out_meaning);
}

bevel_status bv_finish_aggregate(bevel_context *context, const bv_aggregate_plan *plan,
                                 const bv_deform_views *inputs, const bevel_tensor *out) {
    bv_view view;
    bv_deform_fields from;
    bv_deform_field to;
    void *scratch;
    BV_TRY(view_out(context, plan, out, "out", &view));
    if (view.count == 0)
        return bv_call_end(context);
    BV_TRY(bv_read_deform_fields(context, &plan->sampler, inputs, &from));
    BV_TRY(bv_field_to_write(context, &view, plan->out_layout, &to));
    if (bv_on_gpu(context)) {
        BV_TRY(bv_gpu_aggregate(context, &plan->sampler, &from, &to));
        return bv_call_end(context);
    }
    BV_TRY(bv_scratch_take(context, plan->scratch, 1, &scratch));
    bv_run_aggregate(context, plan, &from, &to, scratch);
    return bv_call_end(context);
}

/* ---- Backward. The gradient of each sample is that of the sum. ---- */

void bv_plan_aggregate_backward(const bevel_context *context, const bv_aggregate_plan *forward,
                                bv_wanted_gradients wanted, bv_aggregate_backward_plan *plan) {
    plan->sampler = forward->sampler;
    plan->scratch = 0;
    bv_plan_waves(context, &plan->sampler, wanted, true, &plan->waves, &plan->scratch);
}

typedef struct backward_job {
    const bv_deform_field *grad_out;
    const bv_backward_wave *wave;
} backward_job;

static void load_gradient_rows(int64_t begin, int64_t end, void *argument) {
    const backward_job *job = argument;
    const bv_backward_wave *wave = job->wave;
    const bv_sampler_plan *s = wave->sampler->plan;
    const int64_t stride = wave->plan->row_stride;
    const bv_field_tile tile = {
        .row = wave->row + begin, .rows = end - begin, .channels = s->groups * s->plane_channels};
    bv_field_load(wave->sampler->context, job->grad_out, tile,
                  bv_row_major(wave->gradient + begin * stride, s->type, stride));
}

static void load_gradient(bevel_context *context, void *argument, const bv_backward_wave *wave) {
    backward_job *job = argument;
    job->wave = wave;
    if (wave->gradient)
        bv_parallel_ranges(context, wave->rows, BV_SAMPLER_ROWS, load_gradient_rows, job);
}

void bv_run_aggregate_backward(bevel_context *context, const bv_aggregate_backward_plan *plan,
                               const bv_deform_fields *inputs, const bv_deform_field *grad_out,
                               const bv_deform_fields *gradients, void *scratch) {
    const bv_sampler sampler = bv_open_sampler(context, &plan->sampler, inputs, scratch);
    backward_job job = {.grad_out = grad_out};
    bv_run_waves(context, &plan->waves, &sampler, gradients, load_gradient, &job, scratch);
}

bevel_status bv_finish_aggregate_backward(bevel_context *context, const bv_aggregate_plan *forward,
                                          const bv_deform_views *inputs,
                                          const bevel_tensor *grad_out,
                                          const bevel_deform_gradients *given) {
    bevel_deform_gradients gradients;
    bv_view view;
    bv_deform_views gradient_views;
    BV_TRY(view_out(context, forward, grad_out, "grad_out", &view));
    BV_TRY(bv_view_deform_gradients(context, given, inputs, &gradients, &gradient_views));
    if (gradients.weight || gradients.bias)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "gradients.weight and .bias are for convolution only");
    if (inputs->input.count == 0 && inputs->mask.count == 0) /* however vast their other sizes */
        return bv_call_end(context);

    bv_aggregate_backward_plan plan;
    bv_deform_fields from, to;
    bv_deform_field gradient;
    void *scratch;
    bv_plan_aggregate_backward(context, forward, bv_wanted_of(&gradients), &plan);
    BV_TRY(bv_read_deform_fields(context, &plan.sampler, inputs, &from));
    BV_TRY(bv_field_to_read(context, &view, forward->out_layout, &gradient));
    BV_TRY(bv_write_deform_fields(context, &plan.sampler, &gradient_views, &to));
    if (bv_on_gpu(context)) {
        BV_TRY(bv_gpu_aggregate_backward(context, &plan.sampler, &from, &gradient, &to));
        return bv_call_end(context);
    }
    BV_TRY(bv_scratch_take(context, plan.scratch, 1, &scratch));
    bv_run_aggregate_backward(context, &plan, &from, &gradient, &to, scratch);
    return bv_call_end(context);
}

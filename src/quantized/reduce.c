#include "quantized/reduce.h"

#include <float.h>

#include "dispatch/quantize_kernels.h"
#include "quantized/operands.h"

enum { RESULTS_PER_TASK = 4 << 10 };

void bv_plan_mean(bevel_context *context, bv_split_shape shape, bv_qparams x, float weight,
                  bv_qparams out, bv_qreduce_plan *plan) {
    *plan = (bv_qreduce_plan){bv_quantize_kernels_for(context->tiers), .x = x, .out = out,
                              .factor = weight * fminf(x.scale / out.scale, FLT_MAX)};
    plan->out.scale = 1; /* the factor gives steps of out */
    bv_plan_moments(context, shape, x.flip, false, &plan->scratch, &plan->moments);
}

void bv_plan_std(bevel_context *context, bv_split_shape shape, bv_qparams x, double correction,
                 bv_qparams out, bv_qreduce_plan *plan) {
    *plan = (bv_qreduce_plan){bv_quantize_kernels_for(context->tiers), .x = x, .out = out,
                              .degrees = fmax((double)shape.count - correction, 0)};
    bv_plan_moments(context, shape, x.flip, true, &plan->scratch, &plan->moments);
}

typedef struct reduce_job {
    const bv_qreduce_plan *plan;
    bv_moments moments;
    uint8_t *out;
} reduce_job;

static void finish_range(int64_t begin, int64_t end, void *argument) {
    const reduce_job *job = argument;
    const bv_qreduce_plan *plan = job->plan;
    const int64_t count = plan->moments.shape.count, *sums = job->moments.sums;
    float values[RESULTS_PER_TASK];
    if (job->moments.squares)
        for (int64_t i = begin; i < end; i++)
            values[i - begin] =
                (float)(plan->x.scale * sqrt(bv_spread(count, sums[i], job->moments.squares[i]) /
                                             ((double)count * plan->degrees)));
    else
        for (int64_t i = begin; i < end; i++)
            values[i - begin] = (float)(sums[i] - count * plan->x.zero_point) * plan->factor;
    const bv_qparams_run out = {&plan->out.scale, &plan->out.zero_point, .flip = plan->out.flip};
    plan->kernels->quantize(values, end - begin, &out, job->out + begin);
}

void bv_run_qreduce(bevel_context *context, const bv_qreduce_plan *plan, const uint8_t *x,
                    uint8_t *out, void *scratch) {
    reduce_job job = {plan, bv_run_moments(context, &plan->moments, x, scratch), out};
    bv_parallel_ranges(context, plan->moments.shape.outer * plan->moments.shape.inner,
                       RESULTS_PER_TASK, finish_range, &job);
}

/* `correction` is NULL for a mean. */
static bevel_status reduce(bevel_context *context, const bevel_tensor *x,
                           const bevel_quantization *x_quantization, const double *correction,
                           const bevel_quantization *out_quantization, const bevel_tensor *out) {
    bv_qview from, to;
    BV_CALL(context);
    BV_TRY(bv_qview_of(context, x, x_quantization, "x", &from));
    BV_TRY(bv_qview_of(context, out, out_quantization, "out", &to));
    bevel_shape expected = bv_shape_of(&from.view);
    for (int d = 0; d < expected.ndim && d < to.view.ndim; d++)
        expected.sizes[d] = to.view.shape[d] == 1 ? 1 : expected.sizes[d];
    BV_TRY(bv_expect_shape(context, &to.view, expected.ndim, expected.sizes,
                           "that of x, with 1 for each reduced dimension"));
    if (correction && !isfinite(*correction))
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "correction is %g, expected a finite number",
                       *correction);
    if (to.view.count == 0)
        return bv_call_end(context);
    if (from.view.count == 0)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "x is empty in a dimension that is reduced");

    const bv_split_shape shape = bv_order_reduced(&from.view, &to.view);
    bv_qreduce_plan plan;
    bv_staged_codes staged;
    if (correction)
        bv_plan_std(context, shape, from.qparams, *correction, to.qparams, &plan);
    else
        bv_plan_mean(context, shape, from.qparams, 1 / (float)shape.count, to.qparams, &plan);
    BV_TRY(bv_stage_codes(context, &from.view, &to.view, plan.scratch, &staged));
    bv_run_qreduce(context, &plan, staged.x, staged.out, staged.scratch);
    return bv_call_end(context);
}

bevel_status bevel_quantized_mean(bevel_context *context, const bevel_tensor *x,
                                  const bevel_quantization *x_quantization,
                                  const bevel_quantization *out_quantization,
                                  const bevel_tensor *out) {
    return reduce(context, x, x_quantization, NULL, out_quantization, out);
}

bevel_status bevel_quantized_std(bevel_context *context, const bevel_tensor *x,
                                 const bevel_quantization *x_quantization, double correction,
                                 const bevel_quantization *out_quantization,
                                 const bevel_tensor *out) {
    return reduce(context, x, x_quantization, &correction, out_quantization, out);
}

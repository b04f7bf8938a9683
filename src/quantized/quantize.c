#include "quantized/quantize.h"

#include "dispatch/quantize_kernels.h"

enum { ELEMENTS_PER_TASK = 32 << 10, LONGEST_EXPANSION = 1024 };

bevel_status bv_plan_quantize(bevel_context *context, const bv_channel_qparams *qparams,
                              bv_type codes, bv_quantize_plan *plan) {
    plan->kernels = bv_quantize_kernels_for(context->tiers);
    plan->runs = bv_channel_runs_of(qparams->channels, LONGEST_EXPANSION);
    plan->qparams = (bv_qparams_run){qparams->scales, qparams->zero_points, plan->runs.repeats > 0,
                                     qparams->divide, bv_flip_of(codes)};
    BV_TRY(bv_expand_channels(context, &plan->runs, qparams->channels, &plan->qparams.scales));
    return bv_expand_channels(context, &plan->runs, qparams->channels, &plan->qparams.zero_points);
}

typedef struct quantize_job {
    const bv_quantize_plan *plan;
    bool quantizes;
    const void *x;
    void *out;
} quantize_job;

static void convert_range(int64_t begin, int64_t end, void *argument) {
    const quantize_job *job = argument;
    const bv_quantize_plan *plan = job->plan;
    for (bv_channel_run run = bv_first_run(&plan->runs, begin, end); run.count > 0;
         run = bv_next_run(&plan->runs, run, end)) {
        bv_qparams_run qparams = plan->qparams;
        qparams.scales += run.index;
        qparams.zero_points += run.index;
        if (job->quantizes)
            plan->kernels->quantize((const float *)job->x + run.at, run.count, &qparams,
                                    (uint8_t *)job->out + run.at);
        else
            plan->kernels->dequantize((const uint8_t *)job->x + run.at, run.count, &qparams,
                                      (float *)job->out + run.at);
    }
}

void bv_run_quantize(bevel_context *context, const bv_quantize_plan *plan, const float *x,
                     uint8_t *out) {
    bv_parallel_ranges(context, plan->runs.elements, ELEMENTS_PER_TASK, convert_range,
                       &(quantize_job){plan, true, x, out});
}

void bv_run_dequantize(bevel_context *context, const bv_quantize_plan *plan, const uint8_t *x,
                       float *out) {
    bv_parallel_ranges(context, plan->runs.elements, ELEMENTS_PER_TASK, convert_range,
                       &(quantize_job){plan, false, x, out});
}

static bevel_status convert(bevel_context *context, const bevel_tensor *x,
                            const bevel_quantization *quantization, const bevel_tensor *out,
                            bool quantizes) {
    bv_view from, to;
    bv_channel_qparams qparams;
    BV_CALL(context);
    BV_TRY(bv_call_on(context, x, "x"));
    BV_TRY(bv_view_of(context, x, "x", quantizes ? BV_FLOATS : BV_BYTES, &from));
    BV_TRY(bv_view_of(context, out, "out", quantizes ? BV_BYTES : BV_FLOATS, &to));
    BV_TRY(bv_expect_shape(context, &to, from.ndim, from.shape, "the shape of x"));
    const bv_view *codes = quantizes ? &to : &from;
    BV_TRY(bv_read_channel_qparams(context, quantization, "quantization", codes, &qparams));
    if (from.count == 0)
        return bv_call_end(context);
    if (bv_on_gpu(context))
        return bv_gpu_quantize(context, &from, &qparams, &to);

    bv_quantize_plan plan;
    void *input, *output;
    BV_TRY(bv_plan_quantize(context, &qparams, codes->type, &plan));
    BV_TRY(bv_read(context, &from, quantizes ? BV_F32 : from.type, &input));
    BV_TRY(bv_write(context, &to, quantizes ? to.type : BV_F32, &output));
    if (quantizes)
        bv_run_quantize(context, &plan, input, output);
    else
        bv_run_dequantize(context, &plan, input, output);
    return bv_call_end(context);
}

bevel_status bevel_quantize(bevel_context *context, const bevel_tensor *x,
                            const bevel_quantization *quantization, const bevel_tensor *out) {
    return convert(context, x, quantization, out, true);
}

bevel_status bevel_dequantize(bevel_context *context, const bevel_tensor *x,
                              const bevel_quantization *quantization, const bevel_tensor *out) {
    return convert(context, x, quantization, out, false);
}

/* bevel_quantize and bevel_dequantize. */
#include "dispatch/quantized_kernels.h"
#include "quantized/gpu.h"

enum { ELEMENTS_PER_TASK = 32 << 10, SHORTEST_RUN = 64, PATTERN_ELEMENTS = 1024 };

/* The tensor is a series of runs. Either each has one channel's parameters, or all have the same
 * pattern of parameters, element by element. */
typedef struct affine_job {
    const bv_quantized_kernels *kernels;
    bool quantizing;
    float *floats;
    uint8_t *codes;
    bv_affine affine;
    int64_t run_length, channels;
} affine_job;

static void convert_range(int64_t begin, int64_t end, void *argument) {
    const affine_job *job = argument;
    int64_t channel = begin / job->run_length % job->channels, within = begin % job->run_length;
    while (begin < end) {
        const int64_t count = bv_min(job->run_length - within, end - begin);
        bv_affine affine = job->affine;
        affine.scales += affine.per_element ? within : channel;
        affine.zero_points += affine.per_element ? within : channel;
        if (job->quantizing)
            job->kernels->quantize(job->floats + begin, count, &affine, job->codes + begin);
        else
            job->kernels->dequantize(job->codes + begin, count, &affine, job->floats + begin);
        begin += count;
        within = 0;
        channel = channel + 1 < job->channels ? channel + 1 : 0;
    }
}

/* Where the channel changes every few elements, writes the parameters out over a longer run. */
static bevel_status use_pattern(bevel_context *context, const bv_parameters *parameters,
                                affine_job *job) {
    const bv_channels channels = parameters->channels;
    const int64_t period = channels.count * channels.inner;
    const int64_t repeats = bv_clamp(PATTERN_ELEMENTS / period, 1, channels.outer);
    float *scales;
    int32_t *zero_points;
    BV_TRY(bv_scratch_take(context, repeats * period, sizeof *scales, &scales));
    BV_TRY(bv_scratch_take(context, repeats * period, sizeof *zero_points, &zero_points));
    job->affine.scales = scales;
    job->affine.zero_points = zero_points;
    job->affine.per_element = true;
    job->run_length = repeats * period;
    for (int64_t repeat = 0; repeat < repeats; repeat++)
        for (int64_t c = 0; c < channels.count; c++)
            for (int64_t i = 0; i < channels.inner; i++) {
                *scales++ = parameters->scales[c];
                *zero_points++ = parameters->zero_points[c];
            }
    return BEVEL_OK;
}

static bevel_status convert(bevel_context *context, const bevel_tensor *x,
                            const bevel_quantization *quantization, const bevel_tensor *out,
                            bool quantizing) {
    bv_view from, to;
    bv_parameters parameters;
    BV_TRY(bv_call_on(context, x, "x"));
    BV_TRY(bv_view_of(context, x, "x", quantizing ? BV_FLOATS : BV_BYTES, &from));
    BV_TRY(bv_view_of(context, out, "out", quantizing ? BV_BYTES : BV_FLOATS, &to));
    BV_TRY(bv_expect_shape(context, &to, from.ndim, from.shape, "the shape of x"));
    const bv_view *codes = quantizing ? &to : &from;
    BV_TRY(bv_read_parameters(context, quantization, "quantization", codes, &parameters));
    if (from.count == 0)
        return bv_call_end(context);
    if (bv_on_gpu(context))
        return bv_gpu_convert(context, &from, &parameters, &to);

    affine_job job = {.kernels = bv_quantized_kernels_for(context->tiers),
                      .quantizing = quantizing,
                      .affine = {parameters.scales, parameters.zero_points, false,
                                 parameters.divide, bv_flip_of(codes->type)},
                      .run_length = parameters.channels.inner,
                      .channels = parameters.channels.count};
    if (job.run_length < SHORTEST_RUN && parameters.channels.outer > 1)
        BV_TRY(use_pattern(context, &parameters, &job));
    if (quantizing) {
        BV_TRY(bv_read(context, &from, BV_F32, &job.floats));
        BV_TRY(bv_write(context, &to, to.type, &job.codes));
    } else {
        BV_TRY(bv_read(context, &from, from.type, &job.codes));
        BV_TRY(bv_write(context, &to, BV_F32, &job.floats));
    }
    bv_parallel_ranges(context, from.count, ELEMENTS_PER_TASK, convert_range, &job);
    return bv_call_end(context);
}

bevel_status bevel_quantize(bevel_context *context, const bevel_tensor *x,
                            const bevel_quantization *quantization, const bevel_tensor *out) {
    BV_CALL(context);
    return convert(context, x, quantization, out, true);
}

bevel_status bevel_dequantize(bevel_context *context, const bevel_tensor *x,
                              const bevel_quantization *quantization, const bevel_tensor *out) {
    BV_CALL(context);
    return convert(context, x, quantization, out, false);
}

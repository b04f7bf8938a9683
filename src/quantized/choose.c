/* bevel_choose_quantization. */
#include "quantized/choose.h"

#include <float.h>
#include <math.h>

#include "core/context.h"
#include "dispatch/quantized_kernels.h"
#include "quantized/parameters.h"

enum { ELEMENTS_PER_TASK = 64 << 10, SHORTEST_RUN = 64, PATTERN_ELEMENTS = 256 };

static float at_least(float scale, float floor) { return scale < floor ? floor : scale; }

bv_choice bv_choose_as_onnx(float low, float high) {
    if (low == high)
        return (bv_choice){1, 0};
    const float span = high - low;
    const float scale = at_least(isinf(span) ? high / 255 - low / 255 : span / 255, FLT_MIN);
    return (bv_choice){scale, (int32_t)bv_min(lrintf(-low / scale), 255)};
}

/* torch._choose_qparams_per_tensor works in float64, and keeps the scale normal in float16. */
static bv_choice choose_as_torch(float low, float high) {
    const double scale = ((double)high - low) / 255;
    if (scale < FLT_MIN)
        return (bv_choice){0.1F, 0};
    return (bv_choice){at_least((float)scale, 6.1e-5F), (int32_t)bv_min(lrint(-low / scale), 255)};
}

static bv_choice choose_symmetric(float low, float high) {
    const float largest = at_least(high, -low);
    return (bv_choice){largest == 0 ? 1 : at_least(largest / 127, FLT_MIN), 128};
}

/* Each worker gathers bounds of its own, in `slots` lows and then as many highs. Long runs have a
 * slot per channel. Short ones have a slot per element of a pattern that repeats through x. */
typedef struct range_job {
    const bv_quantized_kernels *kernels;
    const float *x;
    int64_t count, run_length, slots, worker_stride;
    bool per_element;
    float *bounds;
    atomic_bool found_non_finite;
} range_job;

static void scan_task(void *argument, int64_t task, int worker) {
    range_job *job = argument;
    float *lows = job->bounds + worker * job->worker_stride, *highs = lows + job->slots;
    int64_t at = task * ELEMENTS_PER_TASK;
    const int64_t end = bv_min(at + ELEMENTS_PER_TASK, job->count);
    bool finite = true;
    while (at < end) {
        const int64_t within = at % job->run_length;
        const int64_t count = bv_min(job->run_length - within, end - at);
        if (job->per_element) {
            finite &= job->kernels->cover(job->x + at, count, lows + within, highs + within);
        } else {
            const bv_range range = job->kernels->range(job->x + at, count);
            const int64_t slot = at / job->run_length % job->slots;
            lows[slot] = range.low < lows[slot] ? range.low : lows[slot];
            highs[slot] = at_least(highs[slot], range.high);
            finite &= range.finite;
        }
        at += count;
    }
    if (!finite)
        atomic_store(&job->found_non_finite, true);
}

static bevel_status refuse_non_finite(bevel_context *context, const float *x) {
    int64_t at = 0;
    while (isfinite(x[at]))
        at++;
    return BV_FAIL(context, BEVEL_ERROR_VALUE,
                   "x holds %g at flat position %" PRId64 ", so no scale covers it", (double)x[at],
                   at);
}

/* Widens each channel's bounds to cover x, which is not empty. */
static bevel_status scan(bevel_context *context, const float *x, bv_channels channels, float *lows,
                         float *highs) {
    const int64_t period = channels.count * channels.inner;
    range_job job = {.kernels = bv_quantized_kernels_for(context->tiers),
                     .x = x,
                     .count = channels.outer * period,
                     .run_length = channels.inner,
                     .slots = channels.count,
                     .per_element = channels.inner < SHORTEST_RUN && channels.outer > 1};
    if (job.per_element)
        job.slots = job.run_length =
            period * bv_clamp(PATTERN_ELEMENTS / period, 1, channels.outer);
    job.worker_stride = bv_round_up(2 * job.slots, BV_CACHE_LINE / sizeof(float));
    const int workers =
        bv_workers(context, job.count, bv_max(ELEMENTS_PER_TASK, job.worker_stride));
    BV_TRY(bv_scratch_take(context, workers * job.worker_stride, sizeof(float), &job.bounds));
    memset(job.bounds, 0, workers * job.worker_stride * sizeof(float));

    bv_parallel(context, workers, bv_ceil_div(job.count, ELEMENTS_PER_TASK), scan_task, &job);
    if (job.found_non_finite)
        return refuse_non_finite(context, x);

    for (int worker = 0; worker < workers; worker++) {
        const float *found = job.bounds + worker * job.worker_stride;
        for (int64_t slot = 0; slot < job.slots; slot++) {
            const int64_t c = job.per_element ? slot / channels.inner % channels.count : slot;
            lows[c] = found[slot] < lows[c] ? found[slot] : lows[c];
            highs[c] = at_least(highs[c], found[job.slots + slot]);
        }
    }
    return BEVEL_OK;
}

static bevel_status view_result(bevel_context *context, const bevel_tensor *tensor,
                                const char *name, bv_type type, int64_t count, bv_view *view) {
    BV_TRY(bv_view_of(context, tensor, name, type, view));
    return view->count == 1 && count == 1
               ? BEVEL_OK
               : bv_expect_shape(context, view, 1, &count, "one for each channel");
}

bevel_status bevel_choose_quantization(bevel_context *context, const bevel_tensor *x,
                                       const bevel_choice_options *given,
                                       const bevel_tensor *scales,
                                       const bevel_tensor *zero_points) {
    bevel_choice_options options = bevel_choice_defaults();
    bv_view x_view, scales_view, zero_points_view;
    bv_type codes;
    int axis = BV_NO_AXIS;
    BV_CALL(context);
    BV_TRY(bv_read_options(context, given, "options", &options));
    BV_TRY(bv_type_of(context, options.dtype, "dtype", BV_BYTES, &codes));
    BV_TRY(bv_check_convention(context, options.convention));
    BV_TRY(bv_view_of(context, x, "x", BV_FLOATS, &x_view));
    if (options.per_channel)
        BV_TRY(bv_resolve_axis(context, &x_view, options.axis, &axis));
    const bv_channels channels = bv_channels_of(&x_view, axis);
    BV_TRY(view_result(context, scales, "scales", BV_F32, channels.count, &scales_view));
    BV_TRY(view_result(context, zero_points, "zero_points", BV_I32, channels.count,
                       &zero_points_view));

    const float *values;
    float *lows, *chosen_scales;
    int32_t *chosen_zero_points;
    BV_TRY(bv_read(context, &x_view, BV_F32, &values));
    BV_TRY(bv_write(context, &scales_view, BV_F32, &chosen_scales));
    BV_TRY(bv_write(context, &zero_points_view, BV_I32, &chosen_zero_points));
    BV_TRY(bv_scratch_take(context, channels.count, 2 * sizeof(float), &lows));
    float *highs = lows + channels.count;
    memset(lows, 0, channels.count * 2 * sizeof(float));
    if (x_view.count > 0)
        BV_TRY(scan(context, values, channels, lows, highs));

    bv_choice (*const rule)(float, float) = options.symmetric ? choose_symmetric
                                            : options.convention == BEVEL_CONVENTION_ONNX
                                                ? bv_choose_as_onnx
                                                : choose_as_torch;
    for (int64_t c = 0; c < channels.count; c++) {
        const bv_choice choice = rule(lows[c], highs[c]);
        chosen_scales[c] = choice.scale;
        chosen_zero_points[c] = choice.zero_point - bv_flip_of(codes);
    }
    return bv_call_end(context);
}

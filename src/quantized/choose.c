#include "quantized/choose.h"

#include <float.h>

#include "dispatch/quantize_kernels.h"

enum { ELEMENTS_PER_TASK = 64 << 10, LONGEST_EXPANSION = 256 };

static float at_least(float x, float floor) { return x < floor ? floor : x; }
static float at_most(float x, float ceiling) { return x > ceiling ? ceiling : x; }

/* torch._choose_qparams_per_tensor works in float64, and keeps the scale normal in float16. */
static bv_qparams choose_as_torch(float low, float high) {
    const double scale = ((double)high - low) / 255;
    if (scale < FLT_MIN)
        return bv_qparams_of(0.1F, 0, 0);
    return bv_qparams_of(at_least((float)scale, 6.1e-5F), (int32_t)bv_min(lrint(-low / scale), 255),
                         0);
}

static bv_qparams choose_symmetric(float low, float high) {
    const float largest = at_least(high, -low);
    return bv_qparams_of(largest == 0 ? 1 : at_least(largest / 127, FLT_MIN), 128, 0);
}

void bv_plan_choose(bevel_context *context, bv_split_shape shape,
                    const bevel_choice_options *options, bv_type codes, bv_choose_plan *plan) {
    *plan =
        (bv_choose_plan){.kernels = bv_quantize_kernels_for(context->tiers),
                         .rule = options->symmetric                             ? choose_symmetric
                                 : options->convention == BEVEL_CONVENTION_ONNX ? bv_choose_as_onnx
                                                                                : choose_as_torch,
                         .flip = bv_flip_of(codes),
                         .shape = shape,
                         .runs = bv_channel_runs_of(shape, LONGEST_EXPANSION)};
    plan->width = plan->runs.repeats ? plan->runs.length : shape.count;
    plan->worker_stride = bv_round_up(2 * plan->width, BV_CACHE_LINE / sizeof(float));
    const int workers =
        bv_workers(context, plan->runs.elements, bv_max(ELEMENTS_PER_TASK, plan->worker_stride));
    plan->schedule = (bv_schedule){workers, plan->runs.elements, ELEMENTS_PER_TASK};
    plan->bounds = bv_reserve(&plan->scratch, workers * plan->worker_stride, sizeof(float));
}

typedef struct choose_job {
    const bv_choose_plan *plan;
    const float *x;
    float *bounds;
    atomic_bool found_non_finite;
} choose_job;

static void scan_block(void *argument, int64_t begin, int64_t end, int worker) {
    choose_job *job = argument;
    const bv_choose_plan *plan = job->plan;
    bool finite = true;
    for (bv_channel_run run = bv_first_run(&plan->runs, begin, end); run.count > 0;
         run = bv_next_run(&plan->runs, run, end)) {
        float *low = job->bounds + worker * plan->worker_stride + run.index;
        float *high = low + plan->width;
        if (plan->runs.repeats) {
            finite &= plan->kernels->cover(job->x + run.at, run.count, low, high);
        } else {
            const bv_value_range range = plan->kernels->range(job->x + run.at, run.count);
            *low = at_most(*low, range.low);
            *high = at_least(*high, range.high);
            finite &= range.finite;
        }
    }
    if (!finite)
        atomic_store(&job->found_non_finite, true);
}

/* The search has a bound, since another thread may have overwritten what the scan saw. */
static bevel_status refuse_non_finite(bevel_context *context, const float *x, int64_t count) {
    int64_t at = 0;
    while (at < count - 1 && isfinite(x[at]))
        at++;
    return BV_FAIL(context, BEVEL_ERROR_VALUE,
                   "x holds %g at flat position %" PRId64 ", so no scale covers it", (double)x[at],
                   at);
}

bevel_status bv_run_choose(bevel_context *context, const bv_choose_plan *plan, const float *x,
                           float *scales, int32_t *zero_points, void *scratch) {
    choose_job job = {plan, x, bv_slot_at(scratch, plan->bounds), false};
    memset(job.bounds, 0, plan->bounds.bytes);
    bv_parallel_blocks(context, plan->schedule, scan_block, &job);
    if (job.found_non_finite)
        return refuse_non_finite(context, x, plan->runs.elements);

    const int64_t each = plan->runs.repeats ? plan->shape.inner : 1; /* bounds of a channel */
    for (int64_t c = 0; c < plan->shape.count; c++) {
        float low = 0, high = 0;
        for (int worker = 0; worker < plan->schedule.workers; worker++) {
            const float *lows = job.bounds + worker * plan->worker_stride;
            for (int64_t first = c * each; first < plan->width; first += plan->shape.count * each)
                for (int64_t i = first; i < first + each; i++) {
                    low = at_most(low, lows[i]);
                    high = at_least(high, lows[plan->width + i]);
                }
        }
        const bv_qparams chosen = plan->rule(low, high);
        scales[c] = chosen.scale;
        zero_points[c] = chosen.zero_point - plan->flip;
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
    const bv_split_shape shape = bv_split_at(&x_view, axis);
    BV_TRY(view_result(context, scales, "scales", BV_F32, shape.count, &scales_view));
    BV_TRY(
        view_result(context, zero_points, "zero_points", BV_I32, shape.count, &zero_points_view));

    bv_choose_plan plan;
    void *values, *chosen_scales, *chosen_zero_points, *scratch;
    bv_plan_choose(context, shape, &options, codes, &plan);
    BV_TRY(bv_read(context, &x_view, BV_F32, &values));
    BV_TRY(bv_write(context, &scales_view, BV_F32, &chosen_scales));
    BV_TRY(bv_write(context, &zero_points_view, BV_I32, &chosen_zero_points));
    BV_TRY(bv_scratch_take(context, plan.scratch, 1, &scratch));
    BV_TRY(bv_run_choose(context, &plan, values, chosen_scales, chosen_zero_points, scratch));
    return bv_call_end(context);
}

/* Min-max calibration: from a range of values to qparams. */
#pragma once

#include <float.h>
#include <math.h>

#include "quantized/channel_runs.h"
#include "quantized/kernels/quantize.h"
#include "quantized/operands.h"

/* The rule of ONNX's DynamicQuantizeLinear, except that the scale stays normal and finite. It is
 * inline because compilers return this struct through the stack, which stalls each short row. */
static inline bv_qparams bv_choose_as_onnx(float low, float high) {
    if (low == high)
        return bv_qparams_of(1, 0, 0);
    const float span = high - low, step = isinf(span) ? high / 255 - low / 255 : span / 255;
    const float scale = step < FLT_MIN ? FLT_MIN : step;
    return bv_qparams_of(scale, (int32_t)bv_min(lrintf(-low / scale), 255), 0);
}

/* A dynamic layer's rule. A range that is not finite gets a scale that makes every output NaN. */
static inline bv_qparams bv_choose_dynamically(bv_value_range range) {
    return range.finite ? bv_choose_as_onnx(range.low, range.high) : bv_qparams_of(NAN, 0, 0);
}

typedef struct bv_choose_plan {
    const bv_quantize_kernels *kernels;
    bv_qparams (*rule)(float low, float high);
    uint8_t flip;
    bv_split_shape shape;
    bv_channel_runs runs;
    bv_schedule schedule;
    /* Each worker keeps `width` lows and as many highs: one for each channel, or for each element
     * of an expanded run. */
    int64_t width, worker_stride;
    bv_slot bounds;
    int64_t scratch;
} bv_choose_plan;

void bv_plan_choose(bevel_context *context, bv_split_shape shape,
                    const bevel_choice_options *options, bv_type codes, bv_choose_plan *plan);

/* Refuses an `x` that is not finite. */
bevel_status bv_run_choose(bevel_context *context, const bv_choose_plan *plan, const float *x,
                           float *scales, int32_t *zero_points, void *scratch);

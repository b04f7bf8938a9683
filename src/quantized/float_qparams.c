#include "quantized/float_qparams.h"

#include <stdio.h>

enum { LARGEST_CODE = 1 << 23, LONGEST_EXPANSION = 1024 };

static const char per_index[] = "one for each index of the axis";

static bevel_status read_zero_points(bevel_context *context, const bevel_tensor *tensor,
                                     int64_t count, float *zero_points) {
    bv_view view;
    const void *given;
    BV_TRY(bv_view_of(context, tensor, "zero_point", BV_FLOATS | BV_INTEGERS, &view));
    BV_TRY(bv_expect_shape(context, &view, 1, &count, per_index));
    BV_TRY(bv_read(context, &view, view.type & BV_FLOATS ? BV_F32 : BV_I64, &given));
    for (int64_t c = 0; c < count; c++)
        zero_points[c] =
            view.type & BV_FLOATS ? ((const float *)given)[c] : (float)((const int64_t *)given)[c];
    return BEVEL_OK;
}

/* Also rounds a learned zero point. */
static bevel_status check_channel(bevel_context *context, const bevel_grid *g, int64_t channel,
                                  float scale, float *zero_point) {
    const bool must_fit = g->rounding == BEVEL_ROUNDING_TORCH || g->rounding == BEVEL_ROUNDING_ONNX;
    const bool scale_is_good = bv_is_usable_scale(scale);
    const float z = *zero_point, low = (float)g->lowest, high = (float)g->highest;
    if (scale_is_good &&
        (must_fit ? z >= low && z <= high && z == (float)(int32_t)z : isfinite(z))) {
        if (g->rounding == BEVEL_ROUNDING_LEARNED)
            *zero_point = nearbyintf(z < low ? low : z > high ? high : z);
        return BEVEL_OK;
    }
    char where[32] = "";
    if (g->scales)
        snprintf(where, sizeof where, "[%" PRId64 "]", channel);
    if (!scale_is_good)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "scale%s is %g, expected a positive, finite, normal float32", where,
                       (double)scale);
    if (!must_fit)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "zero_point%s is %g, expected a finite number",
                       where, (double)z);
    return BV_FAIL(context, BEVEL_ERROR_VALUE,
                   "zero_point%s is %g, expected an integer from %d to %d", where, (double)z,
                   g->lowest, g->highest);
}

bevel_status bv_read_float_qparams(bevel_context *context, const bevel_grid *given,
                                   const bv_view *floats, bv_float_qparams_run *qparams,
                                   int *axis) {
    bevel_grid g = bevel_grid_of(1, 0, 0, 255);
    BV_TRY(bv_require(context, given, "grid"));
    BV_TRY(bv_read_options(context, given, "grid", &g));
    if (g.rounding < 0 || g.rounding > BEVEL_ROUNDING_LEARNED)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "rounding is %d, expected a bevel_rounding",
                       g.rounding);
    if (g.lowest > g.highest || g.lowest < -LARGEST_CODE || g.highest > LARGEST_CODE)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "the codes run from %d to %d, expected a rising range within 2^23 of 0",
                       g.lowest, g.highest);
    if (g.zero_points && !g.scales)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "grid has zero_points but no scales");

    *axis = BV_NO_AXIS;
    int64_t channels = 1;
    const float *given_scales = &g.scale;
    if (g.scales) {
        BV_TRY(bv_resolve_axis(context, floats, g.axis, axis));
        channels = floats->shape[*axis];
        BV_TRY(bv_read_floats(context, g.scales, "scale", 1, &channels, per_index, &given_scales));
    }
    float *scales, *zero_points;
    BV_TRY(bv_scratch_take(context, channels, sizeof(float), &scales));
    BV_TRY(bv_scratch_take(context, channels, sizeof(float), &zero_points));
    if (g.zero_points)
        BV_TRY(read_zero_points(context, g.zero_points, channels, zero_points));
    for (int64_t c = 0; c < channels; c++) {
        scales[c] = given_scales[c];
        zero_points[c] = g.zero_points ? zero_points[c] : g.zero_point;
        BV_TRY(check_channel(context, &g, c, scales[c], &zero_points[c]));
    }
    *qparams = (bv_float_qparams_run){.scales = scales,
                                      .zero_points = zero_points,
                                      .divides = g.rounding == BEVEL_ROUNDING_ONNX,
                                      .shifts_first = g.rounding == BEVEL_ROUNDING_FRACTIONAL,
                                      .lowest = (float)g.lowest,
                                      .highest = (float)g.highest};
    return BEVEL_OK;
}

bevel_status bv_plan_float_runs(bevel_context *context, bv_split_shape shape,
                                bv_float_qparams_run *qparams, bv_channel_runs *runs) {
    *runs = bv_channel_runs_of(shape, LONGEST_EXPANSION);
    qparams->per_element = runs->repeats > 0;
    BV_TRY(bv_expand_channels(context, runs, shape, &qparams->scales));
    return bv_expand_channels(context, runs, shape, &qparams->zero_points);
}

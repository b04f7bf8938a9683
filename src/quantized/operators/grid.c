#include "quantized/operators/grid.h"

#include <float.h>
#include <math.h>
#include <stdio.h>

#include "dispatch/grid_kernels.h"

enum { LARGEST_CODE = 1 << 23, SHORTEST_RUN = 64, PATTERN_ELEMENTS = 1024 };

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
    const bool scale_is_good = scale >= FLT_MIN && scale <= FLT_MAX;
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

bevel_status bv_read_grid(bevel_context *context, const bevel_grid *given, const bv_view *floats,
                          bv_grid *grid) {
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

    *grid = (bv_grid){
        .kernels = bv_grid_kernels_for(context->tiers), .axis = BV_NO_AXIS, .channels = 1};
    const float *given_scales = &g.scale;
    if (g.scales) {
        BV_TRY(bv_resolve_axis(context, floats, g.axis, &grid->axis));
        grid->channels = floats->shape[grid->axis];
        BV_TRY(bv_read_floats(context, g.scales, "scale", 1, &grid->channels, per_index,
                              &given_scales));
    }
    float *scales, *zero_points;
    BV_TRY(bv_scratch_take(context, grid->channels, sizeof(float), &scales));
    BV_TRY(bv_scratch_take(context, grid->channels, sizeof(float), &zero_points));
    if (g.zero_points)
        BV_TRY(read_zero_points(context, g.zero_points, grid->channels, zero_points));
    for (int64_t c = 0; c < grid->channels; c++) {
        scales[c] = given_scales[c];
        zero_points[c] = g.zero_points ? zero_points[c] : g.zero_point;
        BV_TRY(check_channel(context, &g, c, scales[c], &zero_points[c]));
    }
    grid->first = (bv_grid_run){.scales = scales,
                                .zero_points = zero_points,
                                .divides = g.rounding == BEVEL_ROUNDING_ONNX,
                                .shifts_first = g.rounding == BEVEL_ROUNDING_FRACTIONAL,
                                .lowest = (float)g.lowest,
                                .highest = (float)g.highest};
    return BEVEL_OK;
}

static bevel_status write_pattern(bevel_context *context, bv_channels shape, int64_t length,
                                  const float **values) {
    const float *of_channels = *values;
    float *pattern;
    BV_TRY(bv_scratch_take(context, length + BV_PADDING, sizeof(float), &pattern));
    *values = pattern;
    for (int64_t at = 0; at < length;)
        for (int64_t c = 0; c < shape.count; c++)
            for (int64_t i = 0; i < shape.inner; i++)
                pattern[at++] = of_channels[c];
    for (int i = 0; i < BV_PADDING; i++)
        pattern[length + i] = 1;
    return BEVEL_OK;
}

bevel_status bv_plan_runs(bevel_context *context, bv_channels shape, bv_grid *grid) {
    grid->run_length = shape.inner;
    if (shape.inner >= SHORTEST_RUN || shape.outer == 1)
        return BEVEL_OK;
    const int64_t period = shape.count * shape.inner;
    grid->run_length = bv_clamp(PATTERN_ELEMENTS / period, 1, shape.outer) * period;
    grid->first.per_element = true;
    BV_TRY(write_pattern(context, shape, grid->run_length, &grid->first.scales));
    return write_pattern(context, shape, grid->run_length, &grid->first.zero_points);
}

int64_t bv_run_at(const bv_grid *grid, int64_t at, int64_t end, bv_grid_run *run) {
    const int64_t within = at % grid->run_length;
    const int64_t index = grid->first.per_element ? within : at / grid->run_length % grid->channels;
    *run = grid->first;
    run->scales += index;
    run->zero_points += index;
    return bv_min(grid->run_length - within, end - at);
}

/* DCNv3 and DCNv4 aggregation. */
#include <math.h>

#include "core/context.h"
#include "deform/aggregate.h"
#include "gpu/gpu.h"
#include "image/window.h"

static const char offset_meaning[] = "[N, Ho, Wo, groups, taps, 2]";

typedef struct geometry {
    bevel_window window;
    bevel_dcn_options options;
    bevel_shape out;
} geometry;

static bevel_status read_geometry(bevel_context *context, const bv_view *view,
                                  const bevel_window *window, const bevel_dcn_options *options,
                                  geometry *g) {
    BV_TRY(bv_expect_ndim(context, view, 4, "[N, H, W, C]"));
    g->options = bevel_dcn_defaults();
    BV_TRY(bv_read_options(context, options, "options", &g->options));
    if (!isfinite(g->options.offset_scale))
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "offset_scale is %g, expected a finite number",
                       g->options.offset_scale);
    const int64_t kernel[] = {g->options.kernel[0], g->options.kernel[1]};
    BV_TRY(bv_read_window(context, window, kernel, &g->window));
    if (g->options.remove_center && kernel[0] * kernel[1] % 2 == 0)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "remove_center needs a kernel of odd sizes");
    g->out = (bevel_shape){4, {view->shape[0], 0, 0, view->shape[3]}};
    return bv_window_output(context, &g->window, kernel, view->shape + 1, g->out.sizes + 1);
}

static double tap_position(const geometry *g, int axis, int64_t index) {
    const int64_t dilation = g->window.dilation[axis],
                  centre = dilation * (g->options.kernel[axis] - 1) / 2;
    return (double)(centre - g->window.padding_before[axis]) +
           (double)(index * dilation - centre) * g->options.offset_scale;
}

static void place_taps(const geometry *g, bv_sampler_plan *s) {
    const int32_t *kernel = g->options.kernel;
    const double scale = g->options.offset_scale;
    bv_deform_tap *tap = s->taps;
    for (int32_t x = 0; x < kernel[1]; x++)
        for (int32_t y = 0; y < kernel[0]; y++)
            if (!g->options.remove_center || y != kernel[0] / 2 || x != kernel[1] / 2)
                *tap++ = (bv_deform_tap){tap_position(g, 0, y), tap_position(g, 1, x), scale, scale,
                                         s->levels[0]};
}

/* Apart from the other sizes, which callers in Python give as one. */
static bevel_status expect_positions(bevel_context *context, const bv_view *view, const char *what,
                                     const int64_t *sizes) {
    if (view->ndim < 3 || memcmp(view->shape, sizes, 3 * sizeof *sizes) == 0)
        return BEVEL_OK;
    return BV_FAIL(context, BEVEL_ERROR_VALUE,
                   "%s [N, Ho, Wo] = [%" PRId64 ", %" PRId64 ", %" PRId64
                   "], but input and the window give [%" PRId64 ", %" PRId64 ", %" PRId64 "]",
                   what, view->shape[0], view->shape[1], view->shape[2], sizes[0], sizes[1],
                   sizes[2]);
}

bevel_status bv_plan_dcn(bevel_context *context, const bv_deform_views *inputs,
                         const bevel_window *window, const bevel_dcn_options *options,
                         bv_aggregate_plan *plan) {
    geometry g;
    BV_TRY(read_geometry(context, &inputs->input, window, options, &g));
    BV_TRY(bv_expect_ndim(context, &inputs->offset, 6, offset_meaning));
    const int64_t *sizes = g.out.sizes, groups = inputs->offset.shape[3];
    const int64_t taps =
        (int64_t)g.options.kernel[0] * g.options.kernel[1] - g.options.remove_center;
    if (groups == 0 || sizes[3] % groups != 0)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "offset has %" PRId64
                       " groups in dimension 3, which do not divide the %" PRId64
                       " channels of input",
                       groups, sizes[3]);
    const int64_t offset_shape[] = {sizes[0], sizes[1], sizes[2], groups, taps, 2};
    BV_TRY(expect_positions(context, &inputs->offset, "the offsets have", sizes));
    BV_TRY(bv_expect_shape(context, &inputs->offset, 6, offset_shape, offset_meaning));
    BV_TRY(expect_positions(context, &inputs->mask, "mask has", sizes));
    BV_TRY(bv_expect_shape(context, &inputs->mask, 5, offset_shape, "[N, Ho, Wo, groups, taps]"));
    *plan = (bv_aggregate_plan){.out_shape = g.out,
                                .out_meaning = "[N, Ho, Wo, C]",
                                .out_layout = bv_channels_last_layout(2, false, 1)};
    bv_sampler_plan *s = &plan->sampler;
    *s = (bv_sampler_plan){.type = bv_arithmetic_for(inputs->input.type),
                           .images = sizes[0],
                           .positions = sizes[1] * sizes[2],
                           .out_width = sizes[2],
                           .stride = {g.window.stride[0], g.window.stride[1]},
                           .groups = groups,
                           .planes_per_group = 1,
                           .plane_channels = sizes[3] / groups,
                           .level_count = 1,
                           .tap_count = taps,
                           .x_first = true,
                           .input_layout = plan->out_layout,
                           .offset_layout = bv_channels_last_layout(2, true, 2),
                           .mask_layout = bv_channels_last_layout(2, true, 1)};
    BV_TRY(bv_place_levels(context, s, inputs->input.shape + 1));
    place_taps(&g, s);
    bv_plan_aggregate(context, plan);
    return BEVEL_OK;
}

static bevel_status check_and_plan(bevel_context *context, const bevel_tensor *input,
                                   const bevel_tensor *offset, const bevel_tensor *mask,
                                   const bevel_window *window, const bevel_dcn_options *options,
                                   bv_deform_views *inputs, bv_aggregate_plan *plan) {
    BV_TRY(bv_call_on(context, input, "input"));
    BV_TRY(bv_view_of(context, input, "input", BV_FLOATS, &inputs->input));
    const unsigned types = bv_types_beside(inputs->input.type);
    BV_TRY(bv_view_of(context, offset, "offset", types, &inputs->offset));
    BV_TRY(bv_view_of(context, mask, "mask", types, &inputs->mask));
    return bv_plan_dcn(context, inputs, window, options, plan);
}

bevel_status bevel_dcn_output_shape(bevel_context *context, const bevel_tensor *input,
                                    const bevel_window *window, const bevel_dcn_options *options,
                                    bevel_shape *shape) {
    bv_view view;
    geometry g;
    BV_CALL(context);
    BV_TRY(bv_call_on(context, input, "input"));
    BV_TRY(bv_view_of(context, input, "input", BV_FLOATS, &view));
    BV_TRY(read_geometry(context, &view, window, options, &g));
    BV_TRY(bv_require(context, shape, "shape"));
    *shape = g.out;
    return BEVEL_OK;
}

bevel_status bevel_dcn(bevel_context *context, const bevel_tensor *input,
                       const bevel_tensor *offset, const bevel_tensor *mask,
                       const bevel_window *window, const bevel_dcn_options *options,
                       const bevel_tensor *out) {
    bv_deform_views inputs;
    bv_aggregate_plan plan;
    BV_CALL(context);
    BV_TRY(check_and_plan(context, input, offset, mask, window, options, &inputs, &plan));
    return bv_finish_aggregate(context, &plan, &inputs, out);
}

bevel_status bevel_dcn_backward(bevel_context *context, const bevel_tensor *grad_out,
                                const bevel_tensor *input, const bevel_tensor *offset,
                                const bevel_tensor *mask, const bevel_window *window,
                                const bevel_dcn_options *options,
                                const bevel_deform_gradients *gradients) {
    bv_deform_views inputs;
    bv_aggregate_plan plan;
    BV_CALL(context);
    BV_TRY(check_and_plan(context, input, offset, mask, window, options, &inputs, &plan));
    return bv_finish_aggregate_backward(context, &plan, &inputs, grad_out, gradients);
}

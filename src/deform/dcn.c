/* The entry points of DCNv3 and DCNv4 aggregation. */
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

static bevel_status read_geometry(bevel_context *context, const bevel_tensor *input,
                                  const bevel_window *window, const bevel_dcn_options *options,
                                  bv_view *view, geometry *g) {
    BV_TRY(bv_call_on(context, input, "input"));
    BV_TRY(bv_view_of(context, input, "input", BV_FLOATS, view));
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

static void place_taps(const geometry *g, bv_sampler *s) {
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

static bevel_status prepare(bevel_context *context, const bevel_tensor *input,
                            const bevel_tensor *offset, const bevel_tensor *mask,
                            const bevel_window *window, const bevel_dcn_options *options,
                            const bevel_tensor *out, const char *out_name, bv_aggregation *a) {
    geometry g;
    BV_TRY(read_geometry(context, input, window, options, &a->input, &g));
    const unsigned types = bv_types_beside(a->input.type);
    BV_TRY(bv_view_of(context, offset, "offset", types, &a->offset));
    BV_TRY(bv_expect_ndim(context, &a->offset, 6, offset_meaning));
    const int64_t *sizes = g.out.sizes, groups = a->offset.shape[3];
    const int64_t taps =
        (int64_t)g.options.kernel[0] * g.options.kernel[1] - g.options.remove_center;
    if (groups == 0 || sizes[3] % groups != 0)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "offset has %" PRId64
                       " groups in dimension 3, which do not divide the %" PRId64
                       " channels of input",
                       groups, sizes[3]);
    const int64_t offset_shape[] = {sizes[0], sizes[1], sizes[2], groups, taps, 2};
    BV_TRY(expect_positions(context, &a->offset, "the offsets have", sizes));
    BV_TRY(bv_expect_shape(context, &a->offset, 6, offset_shape, offset_meaning));
    BV_TRY(bv_view_of(context, mask, "mask", types, &a->mask));
    BV_TRY(expect_positions(context, &a->mask, "mask has", sizes));
    BV_TRY(bv_expect_shape(context, &a->mask, 5, offset_shape, "[N, Ho, Wo, groups, taps]"));
    BV_TRY(bv_view_of(context, out, out_name, types, &a->out));
    BV_TRY(bv_expect_shape(context, &a->out, 4, sizes, "[N, Ho, Wo, C]"));
    a->input_layout = a->out_layout =
        (bv_field_layout){.position = 1, .position_count = 2, .channel = 3, .channel_count = 1};
    a->offset_layout = (bv_field_layout){
        .position = 1, .position_count = 2, .channel = 4, .channel_count = 2, .group = 3};
    a->mask_layout = (bv_field_layout){
        .position = 1, .position_count = 2, .channel = 4, .channel_count = 1, .group = 3};

    bv_sampler *s = &a->sampler;
    *s = (bv_sampler){.type = bv_arithmetic_for(a->input.type),
                      .images = sizes[0],
                      .positions = sizes[1] * sizes[2],
                      .out_width = sizes[2],
                      .stride = {g.window.stride[0], g.window.stride[1]},
                      .groups = groups,
                      .planes_per_group = 1,
                      .plane_channels = sizes[3] / groups,
                      .level_count = 1,
                      .tap_count = taps,
                      .x_first = true};
    BV_TRY(bv_place_levels(context, s, a->input.shape + 1));
    BV_TRY(bv_scratch_take(context, taps, sizeof(bv_deform_tap), &s->taps));
    place_taps(&g, s);
    return BEVEL_OK;
}

bevel_status bevel_dcn_output_shape(bevel_context *context, const bevel_tensor *input,
                                    const bevel_window *window, const bevel_dcn_options *options,
                                    bevel_shape *shape) {
    bv_view view;
    geometry g;
    BV_CALL(context);
    BV_TRY(read_geometry(context, input, window, options, &view, &g));
    BV_TRY(bv_require(context, shape, "shape"));
    *shape = g.out;
    return BEVEL_OK;
}

bevel_status bevel_dcn(bevel_context *context, const bevel_tensor *input,
                       const bevel_tensor *offset, const bevel_tensor *mask,
                       const bevel_window *window, const bevel_dcn_options *options,
                       const bevel_tensor *out) {
    bv_aggregation a;
    BV_CALL(context);
    BV_TRY(prepare(context, input, offset, mask, window, options, out, "out", &a));
    return bv_aggregate(context, &a);
}

bevel_status bevel_dcn_backward(bevel_context *context, const bevel_tensor *grad_out,
                                const bevel_tensor *input, const bevel_tensor *offset,
                                const bevel_tensor *mask, const bevel_window *window,
                                const bevel_dcn_options *options,
                                const bevel_deform_gradients *gradients) {
    bv_aggregation a;
    BV_CALL(context);
    BV_TRY(prepare(context, input, offset, mask, window, options, grad_out, "grad_out", &a));
    return bv_aggregate_backward(context, &a, gradients);
}

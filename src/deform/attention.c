/* Multi-scale deformable attention. */
#include "core/context.h"
#include "deform/aggregate.h"
#include "gpu/gpu.h"
#include "image/window.h"

static const char locations_meaning[] = "[N, queries, heads, levels, points, 2]";

static bevel_status find_out_shape(bevel_context *context, const bv_deform_views *inputs,
                                   bevel_shape *shape) {
    BV_TRY(bv_expect_ndim(context, &inputs->input, 4, "[N, pixels, heads, dim]"));
    BV_TRY(bv_expect_ndim(context, &inputs->offset, 6, locations_meaning));
    const int64_t *v = inputs->input.shape, *l = inputs->offset.shape;
    *shape = (bevel_shape){3, {v[0], l[1], v[2] * v[3]}};
    return bv_expect_shape(context, &inputs->offset, 6,
                           (int64_t[]){v[0], l[1], v[2], l[3], l[4], 2}, locations_meaning);
}

static bevel_status read_levels(bevel_context *context, const bv_view *view, const bv_view *value,
                                bv_sampler_plan *s) {
    const int64_t *given;
    int64_t *sizes; /* a copy, since another thread may write them after the check */
    BV_TRY(bv_expect_shape(context, view, 2, (int64_t[]){s->level_count, 2},
                           "a height and a width for each level of locations"));
    BV_TRY(bv_read(context, view, BV_I64, &given));
    BV_TRY(bv_scratch_take(context, view->count, sizeof *sizes, &sizes));
    if (view->on_gpu)
        BV_TRY(bv_gpu_fetch(context, given, view->count * (int64_t)sizeof *sizes, sizes));
    else
        for (int64_t i = 0; i < view->count; i++)
            sizes[i] = ((const volatile int64_t *)given)[i];
    int64_t pixels = 0;
    for (int64_t i = 0; i < view->count; i++) {
        if (sizes[i] < 0 || sizes[i] > BV_LONGEST_SIDE)
            return BV_FAIL(context, BEVEL_ERROR_VALUE,
                           "spatial_shapes[%" PRId64 "][%d] is %" PRId64 ", expected 0 to 2^24",
                           i / 2, (int)(i % 2), sizes[i]);
        if (i % 2)
            pixels = bv_min(pixels + sizes[i - 1] * sizes[i], BV_MAX_BYTES);
    }
    if (pixels != value->shape[1])
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "spatial_shapes add up to %" PRId64 " pixels, but value has %" PRId64
                       " in dimension 1",
                       pixels, value->shape[1]);
    return bv_place_levels(context, s, sizes);
}

bevel_status bv_plan_deform_attention(bevel_context *context, const bv_deform_views *inputs,
                                      const bv_view *spatial_shapes, bv_aggregate_plan *plan) {
    *plan = (bv_aggregate_plan){.out_meaning = "[N, queries, heads * dim]",
                                .out_layout = bv_channels_last_layout(1, false, 1)};
    BV_TRY(find_out_shape(context, inputs, &plan->out_shape));
    const int64_t *l = inputs->offset.shape, points = inputs->offset.count > 0 ? l[4] : 0;
    BV_TRY(bv_expect_shape(context, &inputs->mask, 5, l, "[N, queries, heads, levels, points]"));
    bv_sampler_plan *s = &plan->sampler;
    *s = (bv_sampler_plan){.type = bv_arithmetic_for(inputs->input.type),
                           .images = l[0],
                           .positions = l[1],
                           .out_width = l[1], /* with strides of 0, every origin is 0 */
                           .groups = l[2],
                           .planes_per_group = 1,
                           .plane_channels = inputs->input.shape[3],
                           .level_count = l[3],
                           .tap_count = l[3] * points,
                           .x_first = true,
                           .input_layout = bv_channels_last_layout(1, false, 2),
                           .offset_layout = bv_channels_last_layout(1, true, 3),
                           .mask_layout = bv_channels_last_layout(1, true, 2)};
    BV_TRY(read_levels(context, spatial_shapes, &inputs->input, s));
    for (int64_t i = 0; i < s->level_count; i++) {
        const bv_image_level level = s->levels[i];
        for (int64_t point = 0; point < points; point++)
            s->taps[i * points + point] =
                (bv_deform_tap){-0.5, -0.5, level.height, level.width, level};
    }
    bv_plan_aggregate(context, plan);
    return BEVEL_OK;
}

static bevel_status view_inputs(bevel_context *context, const bevel_tensor *value,
                                const bevel_tensor *locations, bv_deform_views *inputs) {
    BV_TRY(bv_call_on(context, value, "value"));
    BV_TRY(bv_view_of(context, value, "value", BV_FLOATS, &inputs->input));
    return bv_view_of(context, locations, "locations", bv_types_beside(inputs->input.type),
                      &inputs->offset);
}

static bevel_status check_and_plan(bevel_context *context, const bevel_tensor *value,
                                   const bevel_tensor *spatial_shapes,
                                   const bevel_tensor *locations, const bevel_tensor *weights,
                                   bv_deform_views *inputs, bv_aggregate_plan *plan) {
    bv_view shapes;
    BV_TRY(view_inputs(context, value, locations, inputs));
    BV_TRY(bv_view_of(context, weights, "weights", bv_types_beside(inputs->input.type),
                      &inputs->mask));
    BV_TRY(
        bv_view_here_or_on_host(context, spatial_shapes, "spatial_shapes", BV_INTEGERS, &shapes));
    return bv_plan_deform_attention(context, inputs, &shapes, plan);
}

bevel_status bevel_deform_attention_output_shape(bevel_context *context, const bevel_tensor *value,
                                                 const bevel_tensor *locations,
                                                 bevel_shape *shape) {
    bv_deform_views inputs;
    BV_CALL(context);
    BV_TRY(view_inputs(context, value, locations, &inputs));
    BV_TRY(bv_require(context, shape, "shape"));
    return find_out_shape(context, &inputs, shape);
}

bevel_status bevel_deform_attention(bevel_context *context, const bevel_tensor *value,
                                    const bevel_tensor *spatial_shapes,
                                    const bevel_tensor *locations, const bevel_tensor *weights,
                                    const bevel_tensor *out) {
    bv_deform_views inputs;
    bv_aggregate_plan plan;
    BV_CALL(context);
    BV_TRY(check_and_plan(context, value, spatial_shapes, locations, weights, &inputs, &plan));
    return bv_finish_aggregate(context, &plan, &inputs, out);
}

bevel_status bevel_deform_attention_backward(bevel_context *context, const bevel_tensor *grad_out,
                                             const bevel_tensor *value,
                                             const bevel_tensor *spatial_shapes,
                                             const bevel_tensor *locations,
                                             const bevel_tensor *weights,
                                             const bevel_deform_gradients *gradients) {
    bv_deform_views inputs;
    bv_aggregate_plan plan;
    BV_CALL(context);
    BV_TRY(check_and_plan(context, value, spatial_shapes, locations, weights, &inputs, &plan));
    return bv_finish_aggregate_backward(context, &plan, &inputs, grad_out, gradients);
}

/* The entry points of multi-scale deformable attention. */
#include "core/context.h"
#include "deform/aggregate.h"
#include "gpu/gpu.h"
#include "image/window.h"

static const char locations_meaning[] = "[N, queries, heads, levels, points, 2]";

static bevel_status view_inputs(bevel_context *context, const bevel_tensor *value,
                                const bevel_tensor *locations, bv_aggregation *a,
                                bevel_shape *out_shape) {
    BV_TRY(bv_view_of(context, value, "value", BV_FLOATS, &a->input));
    BV_TRY(bv_expect_ndim(context, &a->input, 4, "[N, pixels, heads, dim]"));
    BV_TRY(bv_view_of(context, locations, "locations", bv_types_beside(a->input.type), &a->offset));
    BV_TRY(bv_expect_ndim(context, &a->offset, 6, locations_meaning));
    const int64_t *v = a->input.shape, *l = a->offset.shape;
    *out_shape = (bevel_shape){3, {v[0], l[1], v[2] * v[3]}};
    return bv_expect_shape(context, &a->offset, 6, (int64_t[]){v[0], l[1], v[2], l[3], l[4], 2},
                           locations_meaning);
}

static bevel_status read_levels(bevel_context *context, const bevel_tensor *spatial_shapes,
                                bv_aggregation *a) {
    bv_view view;
    const int64_t *given;
    int64_t *sizes; /* a copy, since another thread may write them after the check */
    BV_TRY(bv_view_here_or_on_host(context, spatial_shapes, "spatial_shapes", BV_INTEGERS, &view));
    BV_TRY(bv_expect_shape(context, &view, 2, (int64_t[]){a->sampler.level_count, 2},
                           "a height and a width for each level of locations"));
    BV_TRY(bv_read(context, &view, BV_I64, &given));
    BV_TRY(bv_scratch_take(context, view.count, sizeof *sizes, &sizes));
    if (view.on_gpu)
        BV_TRY(bv_gpu_fetch(context, given, view.count * (int64_t)sizeof *sizes, sizes));
    else
        for (int64_t i = 0; i < view.count; i++)
            sizes[i] = ((const volatile int64_t *)given)[i];
    int64_t pixels = 0;
    for (int64_t i = 0; i < view.count; i++) {
        if (sizes[i] < 0 || sizes[i] > BV_LONGEST_SIDE)
            return BV_FAIL(context, BEVEL_ERROR_VALUE,
                           "spatial_shapes[%" PRId64 "][%d] is %" PRId64 ", expected 0 to 2^24",
                           i / 2, (int)(i % 2), sizes[i]);
        if (i % 2)
            pixels = bv_min(pixels + sizes[i - 1] * sizes[i], BV_MAX_BYTES);
    }
    if (pixels != a->input.shape[1])
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "spatial_shapes add up to %" PRId64 " pixels, but value has %" PRId64
                       " in dimension 1",
                       pixels, a->input.shape[1]);
    return bv_place_levels(context, &a->sampler, sizes);
}

static bevel_status prepare(bevel_context *context, const bevel_tensor *value,
                            const bevel_tensor *spatial_shapes, const bevel_tensor *locations,
                            const bevel_tensor *weights, const bevel_tensor *out,
                            const char *out_name, bv_aggregation *a) {
    bevel_shape shape;
    BV_TRY(bv_call_on(context, value, "value"));
    BV_TRY(view_inputs(context, value, locations, a, &shape));
    const unsigned types = bv_types_beside(a->input.type);
    BV_TRY(bv_view_of(context, weights, "weights", types, &a->mask));
    BV_TRY(bv_expect_shape(context, &a->mask, 5, a->offset.shape,
                           "[N, queries, heads, levels, points]"));
    BV_TRY(bv_view_of(context, out, out_name, types, &a->out));
    BV_TRY(bv_expect_shape(context, &a->out, 3, shape.sizes, "[N, queries, heads * dim]"));
    a->input_layout =
        (bv_field_layout){.position = 1, .position_count = 1, .channel = 2, .channel_count = 2};
    a->offset_layout = (bv_field_layout){
        .position = 1, .position_count = 1, .channel = 3, .channel_count = 3, .group = 2};
    a->mask_layout = (bv_field_layout){
        .position = 1, .position_count = 1, .channel = 3, .channel_count = 2, .group = 2};
    a->out_layout =
        (bv_field_layout){.position = 1, .position_count = 1, .channel = 2, .channel_count = 1};

    const int64_t *l = a->offset.shape, points = a->offset.count > 0 ? l[4] : 0;
    bv_sampler *s = &a->sampler;
    *s = (bv_sampler){.type = bv_arithmetic_for(a->input.type),
                      .images = l[0],
                      .positions = l[1],
                      .out_width = l[1], /* with strides of 0, every origin is 0 */
                      .groups = l[2],
                      .planes_per_group = 1,
                      .plane_channels = a->input.shape[3],
                      .level_count = l[3],
                      .tap_count = l[3] * points,
                      .x_first = true};
    BV_TRY(read_levels(context, spatial_shapes, a));
    BV_TRY(bv_scratch_take(context, s->tap_count, sizeof(bv_deform_tap), &s->taps));
    for (int64_t i = 0; i < s->level_count; i++) {
        const bv_image_level level = s->levels[i];
        for (int64_t point = 0; point < points; point++)
            s->taps[i * points + point] =
                (bv_deform_tap){-0.5, -0.5, level.height, level.width, level};
    }
    return BEVEL_OK;
}

bevel_status bevel_deform_attention_output_shape(bevel_context *context, const bevel_tensor *value,
                                                 const bevel_tensor *locations,
                                                 bevel_shape *shape) {
    bv_aggregation a;
    BV_CALL(context);
    BV_TRY(bv_call_on(context, value, "value"));
    BV_TRY(bv_require(context, shape, "shape"));
    return view_inputs(context, value, locations, &a, shape);
}

bevel_status bevel_deform_attention(bevel_context *context, const bevel_tensor *value,
                                    const bevel_tensor *spatial_shapes,
                                    const bevel_tensor *locations, const bevel_tensor *weights,
                                    const bevel_tensor *out) {
    bv_aggregation a;
    BV_CALL(context);
    BV_TRY(prepare(context, value, spatial_shapes, locations, weights, out, "out", &a));
    return bv_aggregate(context, &a);
}

bevel_status bevel_deform_attention_backward(bevel_context *context, const bevel_tensor *grad_out,
                                             const bevel_tensor *value,
                                             const bevel_tensor *spatial_shapes,
                                             const bevel_tensor *locations,
                                             const bevel_tensor *weights,
                                             const bevel_deform_gradients *gradients) {
    bv_aggregation a;
    BV_CALL(context);
    BV_TRY(prepare(context, value, spatial_shapes, locations, weights, grad_out, "grad_out", &a));
    return bv_aggregate_backward(context, &a, gradients);
}

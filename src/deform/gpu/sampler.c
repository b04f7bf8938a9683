#include <stdlib.h>

#include "deform/gpu/sampler.h"
#include "gpu_sources/deform_backward.h"
#include "gpu_sources/deform_locate.h"
#include "gpu_sources/deform_sums.h"

enum { SAMPLE_BYTES = 16, VECTOR_BYTES = 16 };

bevel_status bv_gpu_check_deform_type(bevel_context *context, bv_type type) {
    if (type != BV_F64)
        return BEVEL_OK;
    return BV_FAIL(context, BEVEL_ERROR_DEVICE,
                   "the deformable operators have no GPU kernels for float64: use float32");
}

static bevel_status list_taps(bevel_context *context, bv_gpu_sampler *sampler) {
    const bv_sampler_plan *s = sampler->plan;
    const bv_image_level *level = s->levels;
    bv_gpu_tap *taps;
    int32_t first_pixel = 0;
    BV_TRY(bv_scratch_take(context, s->tap_count, sizeof *taps, &taps));
    for (int64_t t = 0; t < s->tap_count; t++) {
        const bv_deform_tap *tap = &s->taps[t];
        for (; level->first_pixel < tap->level.first_pixel; level++) /* taps go level by level */
            first_pixel += level->height * level->width;
        taps[t] =
            (bv_gpu_tap){(float)tap->y, (float)tap->x, (float)tap->scale_y, (float)tap->scale_x,
                         level->height, level->width,  first_pixel};
    }
    sampler->taps = taps;
    return BEVEL_OK;
}

static bv_argument taps_of(const bv_gpu_sampler *sampler) {
    return bv_table(sampler->taps, sampler->plan->tap_count * (int64_t)sizeof *sampler->taps);
}

static bevel_status locate(bevel_context *context, bv_gpu_sampler *sampler, bool for_gradients) {
    const bv_deform_fields *inputs = sampler->inputs;
    const bv_sampler_plan *s = sampler->plan;
    const bv_field_strides offset_at = bv_field_strides_of(&inputs->offset),
                           mask_at = bv_field_strides_of(&inputs->mask);
    const bv_origin_grid grid = {(int32_t)s->out_width, s->stride[0], s->stride[1],
                                 (int32_t)inputs->input.positions, s->x_first};
    const int64_t count = (int64_t)sampler->sampling.rows * sampler->sampling.slots;
    BV_TRY(bv_gpu_take(context, count, SAMPLE_BYTES, &sampler->samples));
    return bv_gpu_launch(
        context,
        &(bv_launch){bv_deform_locate_source, "deform_locate", .items = count,
                     .arguments = {bv_pointer(inputs->offset.matrix.data),
                                   bv_record(bv_field_strides, &offset_at),
                                   bv_pointer(inputs->mask.matrix.data),
                                   bv_record(bv_field_strides, &mask_at), taps_of(sampler),
                                   bv_record(bv_sample_layout, &sampler->sampling),
                                   bv_record(bv_origin_grid, &grid), bv_integer(for_gradients),
                                   bv_pointer(sampler->samples)}});
}

bevel_status bv_gpu_sampler_open(bevel_context *context, const bv_sampler_plan *s,
                                 const bv_deform_fields *inputs, bv_type type, bool for_gradients,
                                 bv_gpu_sampler *sampler) {
    const int64_t rows = bv_product(s->images, s->positions);
    const int64_t slots = bv_product(s->groups, s->tap_count);
    *sampler = (bv_gpu_sampler){.plan = s, .inputs = inputs};
    BV_TRY(bv_gpu_check_deform_type(context, s->type));
    BV_TRY(bv_gpu_check_count(context, rows, "output positions in the batch"));
    BV_TRY(bv_gpu_check_count(context, slots, "samples for each position"));
    BV_TRY(bv_quads_shape_of(context, type, s->images * inputs->input.positions, 1,
                             s->groups * s->planes_per_group, s->plane_channels, &sampler->image));
    const bool rows_inner =
        llabs(inputs->offset.matrix.row_stride) < llabs(inputs->offset.matrix.column_stride);
    sampler->sampling = (bv_sample_layout){
        .rows = (int32_t)rows,
        .positions = (int32_t)s->positions,
        .slots = (int32_t)slots,
        .taps = (int32_t)s->tap_count,
        .rows_inner = rows_inner,
        .row_step = rows_inner ? 1 : (int32_t)slots,
        .slot_step = rows_inner ? (int32_t)rows : 1,
        .pixel_quads = (int32_t)bv_row_quads(sampler->image.shape),
        .group_quads = (int32_t)(s->planes_per_group * sampler->image.shape.plane_quads)};
    BV_TRY(list_taps(context, sampler));
    BV_TRY(bv_quads_read(context, &inputs->input, &sampler->image));
    return locate(context, sampler, for_gradients);
}

bevel_status bv_gpu_sum_taps(bevel_context *context, const bv_gpu_sampler *sampler,
                             const float *weights, const float *bias, int64_t copies,
                             const bv_deform_field *out) {
    const bv_quad_shape image = sampler->image.shape;
    bv_quad_table sums;
    BV_TRY(bv_quads_shape_of(context, BV_F32, sampler->sampling.rows, copies, image.planes,
                             image.plane_channels, &sums));
    if (bias || !bv_quads_borrow(out, &sums))
        BV_TRY(bv_quads_take(context, &sums));
    BV_TRY(bv_gpu_launch(
        context,
        &(bv_launch){
            bv_deform_sums_source, "deform_sum_taps", .items = bv_table_quads(sums.shape),
            .arguments = {bv_pointer(sampler->image.data), bv_pointer(sampler->samples),
                          taps_of(sampler), bv_record(bv_sample_layout, &sampler->sampling),
                          bv_pointer(weights), bv_integer(copies), bv_pointer(sums.data)}}));
    return bv_quads_deliver(context, &sums, bias, NULL, out);
}

static bevel_status find_largest(bevel_context *context, const void *vectors, bv_type type,
                                 bv_image_lines at, int factor, uint32_t *largest) {
    return bv_gpu_launch(
        context,
        &(bv_launch){bv_deform_backward_source, "deform_largest", .fewest_threads = BV_SAMPLE_TEAM,
                     .local_bytes_per_thread = sizeof(uint32_t),
                     .groups = at.images * bv_ceil_div(at.lines * at.length, BV_LARGEST_CHUNK),
                     .arguments = {bv_pointer(vectors), bv_integer(type),
                                   bv_record(bv_image_lines, &at), bv_integer(factor),
                                   bv_pointer(largest)}});
}

static bv_image_lines dense_lines(int64_t images, int64_t length) {
    return (bv_image_lines){images, length, 1, 0, length};
}

/* Every sample of an image may fall on one pixel, so the bound counts them all. Each image has its
 * own, so that its gradient does not depend on its batch. */
static bevel_status find_scales(bevel_context *context, const bv_gpu_sampler *sampler,
                                const bv_quad_table *grad_out, const bv_quad_table *weights,
                                int64_t terms, bv_fixed_scales *scales) {
    const bv_sampler_plan *s = sampler->plan;
    const bv_sample_layout *layout = &sampler->sampling;
    const int64_t count = bv_product(s->positions * s->tap_count, terms);
    scales->term_bits = count > 1 ? 64 - __builtin_clzll((uint64_t)count - 1) : 0;
    BV_TRY(bv_gpu_take(context, s->images, sizeof(uint32_t[BV_LARGEST_FACTORS]), &scales->largest));
    BV_TRY(bv_gpu_zero(context, scales->largest,
                       s->images * (int64_t)sizeof(uint32_t[BV_LARGEST_FACTORS])));
    if (weights)
        BV_TRY(find_largest(context, weights->data, weights->shape.type,
                            dense_lines(1, bv_quad_table_bytes(weights->shape) / VECTOR_BYTES),
                            BV_LARGEST_WEIGHT, scales->largest));
    if (sampler->inputs->mask.matrix.data)
        BV_TRY(find_largest(context, sampler->samples, BV_F32,
                            layout->rows_inner
                                ? (bv_image_lines){s->images, s->positions, layout->slots,
                                                   layout->rows, s->positions}
                                : dense_lines(s->images, s->positions * layout->slots),
                            BV_LARGEST_MASK, scales->largest));
    return find_largest(
        context, grad_out->data, grad_out->shape.type,
        dense_lines(s->images, bv_quad_table_bytes(grad_out->shape) / s->images / VECTOR_BYTES),
        BV_LARGEST_GRADIENT, scales->largest);
}

bevel_status bv_gpu_backward_open(bevel_context *context, const bv_quad_table *grad_out,
                                  const bv_quad_table *weights, int64_t terms,
                                  bv_gpu_sampler_backward *b) {
    const int64_t quads = bv_table_quads(b->sampler->image.shape);
    if (!b->to->input.matrix.data || quads == 0)
        return BEVEL_OK;
    b->sums = bv_sums_like(&b->sampler->image);
    BV_TRY(bv_gpu_take(context, quads, sizeof(int64_t[4]), &b->sums.data));
    BV_TRY(bv_gpu_zero(context, b->sums.data, quads * (int64_t)sizeof(int64_t[4])));
    return find_scales(context, b->sampler, grad_out, weights, terms, &b->scales);
}

bevel_status bv_gpu_pass_on(bevel_context *context, const bv_gpu_sampler_backward *b,
                            const float *gradient, bv_gradient_rows wave, const float *weights) {
    const bv_gpu_sampler *s = b->sampler;
    const bv_deform_field *offset = &b->to->offset, *mask = &b->to->mask;
    const bv_field_strides offset_at = bv_field_strides_of(offset),
                           mask_at = bv_field_strides_of(mask);
    return bv_gpu_launch(
        context,
        &(bv_launch){
            bv_deform_backward_source, "deform_backward", .threads = 128,
            .fewest_threads = BV_SAMPLE_TEAM, .local_bytes_per_thread = sizeof(float[4]),
            .items = (int64_t)wave.rows * s->sampling.slots * BV_SAMPLE_TEAM,
            .arguments = {bv_pointer(s->image.data), bv_record(bv_quad_shape, &s->image.shape),
                          bv_pointer(s->samples), taps_of(s),
                          bv_record(bv_sample_layout, &s->sampling), bv_pointer(gradient),
                          bv_record(bv_gradient_rows, &wave), bv_pointer(weights),
                          bv_pointer(b->sums.data), bv_pointer(b->scales.largest),
                          bv_integer(b->scales.term_bits), bv_pointer(offset->matrix.data),
                          bv_record(bv_field_strides, &offset_at), bv_integer(s->plan->x_first),
                          bv_pointer(mask->matrix.data), bv_record(bv_field_strides, &mask_at)}});
}

bevel_status bv_gpu_backward_close(bevel_context *context, const bv_gpu_sampler_backward *b) {
    return b->sums.data ? bv_quads_deliver(context, &b->sums, NULL, &b->scales, &b->to->input)
                        : BEVEL_OK;
}

bevel_status bv_gpu_aggregate(bevel_context *context, const bv_sampler_plan *plan,
                              const bv_deform_fields *inputs, const bv_deform_field *out) {
    bv_gpu_sampler sampler;
    BV_TRY(bv_gpu_sampler_open(context, plan, inputs, BV_F32, false, &sampler));
    return bv_gpu_sum_taps(context, &sampler, NULL, NULL, 1, out);
}

bevel_status bv_gpu_aggregate_backward(bevel_context *context, const bv_sampler_plan *plan,
                                       const bv_deform_fields *inputs,
                                       const bv_deform_field *grad_out,
                                       const bv_deform_fields *to) {
    bv_gpu_sampler sampler;
    bv_gpu_sampler_backward backward = {.sampler = &sampler, .to = to};
    BV_TRY(bv_gpu_sampler_open(context, plan, inputs, BV_F32, true, &sampler));
    bv_quad_table gradient = sampler.image;
    gradient.shape.rows = sampler.sampling.rows;
    BV_TRY(bv_quads_read(context, grad_out, &gradient));
    BV_TRY(bv_gpu_backward_open(context, &gradient, NULL, 1, &backward));
    const bv_gradient_rows all = {4 * bv_row_quads(gradient.shape), .rows = gradient.shape.rows};
    BV_TRY(bv_gpu_pass_on(context, &backward, gradient.data, all, NULL));
    return bv_gpu_backward_close(context, &backward);
}

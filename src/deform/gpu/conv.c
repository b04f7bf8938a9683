/* The weights are a table with a row for each tap of each output,
 * or in a depthwise layer for each tap of each copy. */
#include "deform/gpu/conv.h"
#include "gpu/queue.h"
#include "gpu_sources/deform_product.h"
#include "gpu_sources/deform_sums.h"

/* The order of every sum follows from these and the shapes, and never from the device. */
enum {
    PRODUCT_THREADS = 128,
    TILE_HEIGHT = PRODUCT_THREADS / 2,
    WANTED_TILES = 512,   /* about what a large GPU runs at once */
    SHORTEST_SPLIT = 256, /* below which writing a part costs too much beside summing it */
    MOST_PARTS = 16,      /* for one thread to add up as it delivers them */
    SLICE_ROWS = 32,
};

/* Of the gradient of the samples, for each multiprocessor. It changes no result. */
enum { WAVE_BYTES = 512 << 10 };

static bevel_status shape_weights(bevel_context *context, const bv_deform_layer *l,
                                  bv_quad_table *table) {
    const int64_t channels = l->depthwise ? l->in_channels : l->in_channels / l->groups;
    BV_TRY(bv_quads_shape_of(context, (l->depthwise ? l->columns : l->out_channels) * l->taps, 1,
                             channels / l->plane_channels, l->plane_channels, table));
    return bv_gpu_check_count(context, bv_product(l->taps, 4 * bv_row_quads(table->shape)),
                              "weights in a filter");
}

/* From a field over [O, C / G, kh, kw]. */
static bv_deform_field as_weights(const bv_deform_layer *layer, bv_deform_field field) {
    if (layer->depthwise)
        field.matrix.column_stride = layer->columns * field.image_stride;
    return field;
}

static bevel_status shape_out(bevel_context *context, const bv_deform_layer *l, int64_t rows,
                              bv_quad_table *table) {
    return l->depthwise ? bv_quads_shape_of(context, rows, l->columns, l->offset_groups,
                                            l->plane_channels, table)
                        : bv_quads_shape_of(context, rows, 1, l->groups, l->columns, table);
}

bevel_status bv_gpu_deform_conv_pack(bevel_context *context, bevel_deform_conv *conv,
                                     const bv_view *weight, const bv_view *bias, bool keep) {
    bv_quad_table table;
    bv_deform_field field;
    BV_TRY(bv_gpu_check_deform_type(context, conv->layer.type));
    BV_TRY(shape_weights(context, &conv->layer, &table));
    BV_TRY(bv_field_to_read(context, weight, BV_NCHW_FIELD, &field));
    field = as_weights(&conv->layer, field);
    if (!keep) {
        BV_TRY(bv_quads_read(context, &field, &table));
        conv->weights = table.data;
        return bias ? bv_read(context, bias, BV_F32, &conv->bias) : BEVEL_OK;
    }
    const int64_t floats = 4 * bv_table_quads(table.shape);
    BV_TRY(bv_buffer_create(context, bv_queue_of(context)->gpu, BEVEL_MEMORY_DEVICE,
                            (floats + conv->layer.out_channels) * (int64_t)sizeof(float), NULL,
                            &conv->buffer));
    conv->weights = table.data = bevel_buffer_data(conv->buffer);
    BV_TRY(bv_quads_fill(context, &field, &table));
    if (bias) {
        conv->bias = table.data + floats;
        BV_TRY(bv_gpu_copy(context, bias, (bv_view[]){bv_dense_view(bias, BV_F32, conv->bias)}));
    }
    return bv_gpu_wait(context); /* any stream may use the layer next */
}

static bv_deform_product product_shape(const bv_deform_layer *layer,
                                       const bv_gpu_sampler *sampler) {
    const int32_t input_quads = sampler->sampling.pixel_quads / (int32_t)layer->groups;
    return (bv_deform_product){.rows = sampler->sampling.rows,
                               .groups = (int32_t)layer->groups,
                               .columns = (int32_t)layer->columns,
                               .column_quads = (int32_t)bv_ceil_div(layer->columns, 4),
                               .input_quads = input_quads,
                               .depth_quads = input_quads * sampler->sampling.taps,
                               .image_width = sampler->plan->levels[0].width,
                               .splits = 1,
                               .split_length = (int32_t)layer->columns,
                               .by_input_quads = bv_divider_of(input_quads),
                               .by_group_quads = bv_divider_of(sampler->sampling.group_quads)};
}

static int spans_for(const bv_deform_product *p) { return p->columns > BV_PRODUCT_SPAN ? 2 : 1; }

/* Cuts a sum of `length` until the tiles over `x_size` and the columns can fill a GPU. */
static void split_sum(bv_deform_product *p, int64_t x_size, int64_t length, int64_t most) {
    const int64_t tiles = bv_ceil_div(x_size, TILE_HEIGHT) * p->groups *
                          bv_ceil_div(p->columns, (int64_t)spans_for(p) * BV_PRODUCT_SPAN);
    const int64_t splits =
        bv_clamp(bv_min(WANTED_TILES / bv_max(tiles, 1), length / SHORTEST_SPLIT), 1, most);
    p->split_length = (int32_t)bv_round_up(bv_max(bv_ceil_div(length, splits), 1), BV_PRODUCT_STEP);
    p->splits = (int32_t)bv_ceil_div(length, p->split_length);
}

static bevel_status multiply(bevel_context *context, int product, const bv_gpu_sampler *sampler,
                             const bv_deform_product *p, const float *first, const float *second,
                             float *result) {
    const int spans = product == BV_SAMPLE_GRADIENT ? 2 : spans_for(p);
    const int64_t depth = 4 * (int64_t)p->depth_quads, tile = (int64_t)spans * BV_PRODUCT_SPAN;
    const int64_t x_size = product == BV_WEIGHT_GRADIENT ? depth : p->rows;
    const int64_t y_size = product == BV_SAMPLE_GRADIENT ? depth : p->columns;
    const int64_t tiles = bv_ceil_div(x_size, TILE_HEIGHT) * p->groups * bv_ceil_div(y_size, tile);
    return bv_gpu_launch(
        context,
        &(bv_launch){
            bv_deform_product_source,
            "deform_product",
            {{"PRODUCT", product}, {"SPANS", spans}},
            .threads = PRODUCT_THREADS,
            .fewest_threads = 32,
            .local_bytes = (int)(tile + 2L * BV_TILE_PADDING) * (int)sizeof(float[BV_PRODUCT_STEP]),
            .local_bytes_per_thread = sizeof(float[BV_PRODUCT_STEP]) / 2,
            .items = bv_product(tiles, (int64_t)p->splits * PRODUCT_THREADS),
            .arguments = {bv_pointer(first), bv_pointer(second), bv_pointer(sampler->samples),
                          bv_record(bv_sample_layout, &sampler->sampling),
                          bv_record(bv_deform_product, p), bv_pointer(result)}});
}

bevel_status bv_gpu_deform_conv_forward(bevel_context *context, const bv_deform_conv_plan *plan,
                                        const bv_deform_fields *inputs,
                                        const bv_deform_field *out) {
    const bevel_deform_conv *conv = plan->conv;
    const bv_deform_layer *layer = &conv->layer;
    bv_gpu_sampler sampler;
    BV_TRY(bv_gpu_sampler_open(context, &plan->sampler, inputs, false, &sampler));
    if (layer->depthwise)
        return bv_gpu_sum_taps(context, &sampler, conv->weights, conv->bias, layer->columns, out);
    bv_quad_table sums;
    BV_TRY(shape_out(context, layer, sampler.sampling.rows, &sums));
    bv_deform_product p = product_shape(layer, &sampler);
    /* By the rows of one image, so that its output does not depend on its batch. */
    split_sum(&p, plan->sampler.positions, 4 * (int64_t)p.depth_quads, MOST_PARTS / 2);
    sums.parts = p.splits;
    if (conv->bias || !bv_quads_borrow(out, &sums))
        BV_TRY(bv_quads_take(context, &sums));
    BV_TRY(multiply(context, BV_CONV_OUTPUT, &sampler, &p, sampler.image.data, conv->weights,
                    sums.data));
    return bv_quads_deliver(context, &sums, conv->bias, NULL, out);
}

/* Each slice of the rows of `from` gives a part of `sums`: see deform_sum_rows. */
static bevel_status sum_rows(bevel_context *context, const bv_gpu_sampler *sampler,
                             const float *from, int64_t rows, bool times_samples,
                             bv_quad_table *sums) {
    const int64_t taps = times_samples ? sampler->sampling.taps : 1;
    const int64_t slice = bv_max(SLICE_ROWS, taps), quads = bv_table_quads(sums->shape);
    sums->parts = bv_ceil_div(rows, slice);
    BV_TRY(bv_quads_take(context, sums));
    return bv_gpu_launch(
        context,
        &(bv_launch){bv_deform_sums_source, "deform_sum_rows", .items = sums->parts * quads,
                     .arguments = {bv_pointer(from), bv_integer(rows), bv_integer(quads / taps),
                                   bv_integer(slice), bv_pointer(sampler->image.data),
                                   bv_pointer(times_samples ? sampler->samples : NULL),
                                   bv_record(bv_sample_layout, &sampler->sampling),
                                   bv_integer(sampler->plan->levels[0].width),
                                   bv_pointer(sums->data)}});
}

static bevel_status deliver_parts(bevel_context *context, const bv_gpu_sampler *sampler,
                                  bv_quad_table sums, const bv_deform_field *to) {
    while (sums.parts > MOST_PARTS)
        BV_TRY(sum_rows(context, sampler, sums.data, sums.parts, false, &sums));
    return bv_quads_deliver(context, &sums, NULL, NULL, to);
}

static bevel_status weight_gradient(bevel_context *context, const bv_deform_layer *layer,
                                    const bv_gpu_sampler *sampler, const bv_quad_table *grad_out,
                                    bv_quad_table sums, const bv_deform_field *to) {
    if (layer->depthwise) {
        BV_TRY(sum_rows(context, sampler, grad_out->data, grad_out->shape.rows, true, &sums));
        return deliver_parts(context, sampler, sums, to);
    }
    bv_deform_product p = product_shape(layer, sampler);
    split_sum(&p, 4 * (int64_t)p.depth_quads, p.rows, WANTED_TILES);
    sums.parts = p.splits;
    BV_TRY(bv_quads_take(context, &sums));
    BV_TRY(multiply(context, BV_WEIGHT_GRADIENT, sampler, &p, sampler->image.data, grad_out->data,
                    sums.data));
    return deliver_parts(context, sampler, sums, to);
}

static bevel_status bias_gradient(bevel_context *context, const bv_gpu_sampler *sampler,
                                  const bv_quad_table *grad_out, const bv_deform_field *to) {
    bv_quad_table sums = *grad_out;
    sums.shape.rows = 1;
    BV_TRY(sum_rows(context, sampler, grad_out->data, grad_out->shape.rows, false, &sums));
    return deliver_parts(context, sampler, sums, to);
}

/* The gradient of the samples is as large as a column matrix, so it is made a wave at a time. */
static bevel_status pass_on_in_waves(bevel_context *context, const bv_deform_layer *layer,
                                     const bv_gpu_sampler_backward *backward,
                                     const bv_quad_table *grad_out, const float *weights) {
    const bv_gpu_sampler *sampler = backward->sampler;
    const int64_t rows = sampler->sampling.rows, width = 4 * (int64_t)sampler->sampling.pixel_quads;
    const int64_t row_bytes = layer->taps * width * (int64_t)sizeof(float);
    const int64_t fitting = (int64_t)WAVE_BYTES * bv_gpu_info(context)->multiprocessors / row_bytes;
    const int64_t wave_rows =
        bv_even_block(rows, bv_max(fitting / TILE_HEIGHT, 1) * TILE_HEIGHT, TILE_HEIGHT);
    bv_deform_product p = product_shape(layer, sampler);
    float *gradient;
    BV_TRY(bv_gpu_take(context, bv_min(wave_rows, rows), row_bytes, &gradient));
    for (int64_t row = 0; row < rows; row += wave_rows) {
        p.rows = (int32_t)bv_min(wave_rows, rows - row);
        BV_TRY(multiply(context, BV_SAMPLE_GRADIENT, sampler, &p,
                        grad_out->data + 4 * row * bv_row_quads(grad_out->shape), weights,
                        gradient));
        BV_TRY(bv_gpu_pass_on(
            context, backward, gradient,
            (bv_gradient_rows){layer->taps * width, width, (int32_t)row, p.rows, 1}, NULL));
    }
    return BEVEL_OK;
}

static bevel_status sample_gradients(bevel_context *context, const bv_deform_layer *layer,
                                     bv_gpu_sampler_backward backward,
                                     const bv_quad_table *grad_out, const bv_quad_table *weights) {
    BV_TRY(bv_gpu_backward_open(context, grad_out, weights, layer->columns, &backward));
    const bv_gradient_rows all = {4 * bv_row_quads(grad_out->shape), .rows = grad_out->shape.rows,
                                  .copies = grad_out->shape.copies};
    BV_TRY(layer->depthwise ? bv_gpu_pass_on(context, &backward, grad_out->data, all, weights->data)
                            : pass_on_in_waves(context, layer, &backward, grad_out, weights->data));
    return bv_gpu_backward_close(context, &backward);
}

bevel_status bv_gpu_deform_conv_backward(bevel_context *context, const bevel_deform_conv *conv,
                                         const bv_sampler_plan *sampler_plan,
                                         const bv_deform_conv_backward_operands *operands,
                                         const bv_view *grad_weight, const bv_view *grad_bias) {
    const bv_deform_fields *to = &operands->gradients;
    const bv_deform_layer *layer = &conv->layer;
    bv_deform_field to_weight, to_bias;
    bv_gpu_sampler sampler;
    bv_quad_table weights, gradient;
    BV_TRY(bv_field_to_write(context, grad_weight, BV_NCHW_FIELD, &to_weight));
    BV_TRY(bv_field_to_write(context, grad_bias, (bv_field_layout){.channel_count = 1}, &to_bias));
    to_weight = as_weights(layer, to_weight);
    BV_TRY(shape_weights(context, layer, &weights));
    weights.data = conv->weights;
    BV_TRY(bv_gpu_sampler_open(context, sampler_plan, &operands->inputs, true, &sampler));
    BV_TRY(shape_out(context, layer, sampler.sampling.rows, &gradient));
    BV_TRY(bv_quads_read(context, &operands->grad_out, &gradient));
    if (to->input.matrix.data || to->offset.matrix.data || to->mask.matrix.data)
        BV_TRY(sample_gradients(context, layer,
                                (bv_gpu_sampler_backward){.sampler = &sampler, .to = to}, &gradient,
                                &weights));
    if (to_weight.matrix.data)
        BV_TRY(weight_gradient(context, layer, &sampler, &gradient, weights, &to_weight));
    return to_bias.matrix.data ? bias_gradient(context, &sampler, &gradient, &to_bias) : BEVEL_OK;
}

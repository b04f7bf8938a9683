/* The weights are a table with a row for each tap of each output,
 * or in a depthwise layer for each tap of each copy. */
#include <stdlib.h>

#include "deform/gpu/conv.h"
#include "deform/gpu/tensor_cores.h"
#include "gpu/queue.h"
#include "gpu_sources/deform_product.h"
#include "gpu_sources/deform_sums.h"

/* The order of every sum follows from these and the shapes, and never from the device. */
enum {
    PRODUCT_THREADS = 128,
    TILE_HEIGHT = PRODUCT_THREADS / 2,
    WANTED_TILES = 512,   /* about what a large GPU runs at once */
    FUSED_TILES = 128,    /* on tensor cores, where a split costs the output its fused epilogue */
    SHORTEST_SPLIT = 256, /* below which writing a part costs too much beside summing it */
    MOST_PARTS = 16,      /* for one thread to add up as it delivers them */
    SLICE_ROWS = 32,
};

/* Of the gradient of the samples, for each multiprocessor. It changes no result. */
enum { WAVE_BYTES = 512 << 10 };

bv_deform_factors bv_gpu_deform_factors(const bevel_context *context, const bv_deform_layer *layer,
                                        unsigned types) {
    const bool is_half = types == BV_F16 || types == BV_BF16;
    if (layer->depthwise || !(is_half || bv_queue_of(context)->allows_tf32) ||
        !bv_gpu_has_tensor_cores(context))
        return (bv_deform_factors){BV_F32, false};
    return (bv_deform_factors){is_half ? types : BV_F32, true};
}

static bevel_status shape_weights(bevel_context *context, const bv_deform_layer *l, bv_type type,
                                  bv_quad_table *table) {
    const int64_t channels = l->depthwise ? l->in_channels : l->in_channels / l->groups;
    BV_TRY(bv_quads_shape_of(context, type, (l->depthwise ? l->columns : l->out_channels) * l->taps,
                             1, channels / l->plane_channels, l->plane_channels, table));
    return bv_gpu_check_count(context, bv_product(l->taps, 4 * bv_row_quads(table->shape)),
                              "weights in a filter");
}

/* From a field over [O, C / G, kh, kw]. */
static bv_deform_field as_weights(const bv_deform_layer *layer, bv_deform_field field) {
    if (layer->depthwise)
        field.matrix.column_stride = layer->columns * field.image_stride;
    return field;
}

static bevel_status shape_out(bevel_context *context, const bv_deform_layer *l, bv_type type,
                              int64_t rows, bv_quad_table *table) {
    return l->depthwise ? bv_quads_shape_of(context, type, rows, l->columns, l->offset_groups,
                                            l->plane_channels, table)
                        : bv_quads_shape_of(context, type, rows, 1, l->groups, l->columns, table);
}

static bevel_status open_weights(bevel_context *context, const bv_deform_layer *layer,
                                 const bv_view *weight, bv_deform_field *field) {
    BV_TRY(bv_gpu_check_deform_type(context, layer->type));
    BV_TRY(bv_field_to_read(context, weight, BV_NCHW_FIELD, field));
    *field = as_weights(layer, *field);
    return BEVEL_OK;
}

bevel_status bv_gpu_deform_conv_borrow(bevel_context *context, bevel_deform_conv *conv,
                                       bv_deform_factors factors, const bv_view *weight,
                                       const bv_view *bias) {
    bv_quad_table table;
    bv_deform_field field;
    BV_TRY(open_weights(context, &conv->layer, weight, &field));
    BV_TRY(shape_weights(context, &conv->layer, factors.type, &table));
    BV_TRY(bv_quads_read(context, &field, &table));
    *(factors.type == BV_F32 ? &conv->weights : &conv->half_weights) = table.data;
    return bias ? bv_read(context, bias, BV_F32, &conv->bias) : BEVEL_OK;
}

bevel_status bv_gpu_deform_conv_pack(bevel_context *context, bevel_deform_conv *conv,
                                     const bv_view *weight, const bv_view *bias) {
    const bv_type type = bv_gpu_deform_factors(context, &conv->layer, weight->type).type;
    bv_quad_table floats, halves;
    bv_deform_field field;
    BV_TRY(open_weights(context, &conv->layer, weight, &field));
    BV_TRY(shape_weights(context, &conv->layer, BV_F32, &floats));
    BV_TRY(shape_weights(context, &conv->layer, type, &halves));
    const int64_t float_bytes = bv_quad_table_bytes(floats.shape),
                  half_bytes = type == BV_F32 ? 0 : bv_quad_table_bytes(halves.shape);
    BV_TRY(bv_buffer_create(context, bv_queue_of(context)->gpu, BEVEL_MEMORY_DEVICE,
                            float_bytes + half_bytes +
                                conv->layer.out_channels * (int64_t)sizeof(float),
                            NULL, &conv->buffer));
    char *memory = bevel_buffer_data(conv->buffer);
    conv->weights = floats.data = memory;
    BV_TRY(bv_quads_fill(context, &field, &floats));
    if (type != BV_F32) {
        conv->half_weights = halves.data = memory + float_bytes;
        BV_TRY(bv_quads_fill(context, &field, &halves));
    }
    if (bias) {
        conv->bias = memory + float_bytes + half_bytes;
        BV_TRY(bv_gpu_copy(context, bias, (bv_view[]){bv_dense_view(bias, BV_F32, conv->bias)}));
    }
    return bv_gpu_wait(context); /* any stream may use the layer next */
}

/* A layer and its samples, for one call. */
typedef struct pass {
    const bv_deform_layer *layer;
    bv_deform_factors factors;
    bv_gpu_sampler sampler;
    void *weights;
} pass;

static bevel_status open_pass(bevel_context *context, const bevel_deform_conv *conv,
                              bv_deform_factors factors, const bv_sampler_plan *plan,
                              const bv_deform_fields *inputs, bool is_backward, pass *opened) {
    *opened = (pass){&conv->layer, factors,
                     .weights = factors.type == BV_F32 ? conv->weights : conv->half_weights};
    return bv_gpu_sampler_open(context, plan, inputs, factors.type, is_backward, &opened->sampler);
}

static bv_deform_product product_shape(const pass *w) {
    const bv_deform_layer *layer = w->layer;
    const bv_gpu_sampler *sampler = &w->sampler;
    const int32_t input_quads = sampler->sampling.pixel_quads / (int32_t)layer->groups;
    return (bv_deform_product){.rows = sampler->sampling.rows,
                               .groups = (int32_t)layer->groups,
                               .columns = (int32_t)layer->columns,
                               .column_quads =
                                   (int32_t)bv_padded_quads(w->factors.type, layer->columns),
                               .input_quads = input_quads,
                               .depth_quads = input_quads * sampler->sampling.taps,
                               .image_width = sampler->plan->levels[0].width,
                               .splits = 1,
                               .split_length = (int32_t)layer->columns,
                               .by_input_quads = bv_divider_of(input_quads),
                               .by_group_quads = bv_divider_of(sampler->sampling.group_quads)};
}

static int tile_width(const pass *w, int product) {
    if (w->factors.on_tensor_cores)
        return BV_TENSOR_Y_TILE;
    const bool is_wide = product == BV_SAMPLE_GRADIENT || w->layer->columns > BV_PRODUCT_SPAN;
    return (is_wide ? 2 : 1) * BV_PRODUCT_SPAN;
}

/* Of one split. */
static int64_t count_tiles(const pass *w, int product, const bv_deform_product *p, int64_t rows) {
    _Static_assert((int)TILE_HEIGHT == BV_TENSOR_X_TILE, "both kernels' tiles are as high");
    const int64_t depth = 4 * (int64_t)p->depth_quads;
    return bv_ceil_div(product == BV_WEIGHT_GRADIENT ? depth : rows, TILE_HEIGHT) * p->groups *
           bv_ceil_div(product == BV_SAMPLE_GRADIENT ? depth : p->columns, tile_width(w, product));
}

/* Cuts a sum of `length` into `splits`, or fewer. */
static void split_sum(const pass *w, bv_deform_product *p, int64_t length, int64_t splits) {
    const int64_t step = w->factors.on_tensor_cores
                             ? BV_TENSOR_STEP_BYTES / bv_type_size(w->factors.type)
                             : BV_PRODUCT_STEP;
    splits = bv_max(bv_min(splits, length / SHORTEST_SPLIT), 1);
    p->split_length = (int32_t)bv_round_up(bv_max(bv_ceil_div(length, splits), 1), step);
    p->splits = (int32_t)bv_ceil_div(length, p->split_length);
}

/* The tables that the portable kernel fills. */
static bv_product_result result_in_table(const pass *w, int product, const bv_deform_product *p) {
    const int64_t depth = 4 * (int64_t)p->depth_quads, outputs = bv_round_up(p->columns, 4);
    bv_product_result to = {{.position = 1, .channel = 1, .type = BV_F32, .positions = INT32_MAX}};
    if (product == BV_CONV_OUTPUT) {
        to.at.group = outputs;
        to.at.position = p->groups * outputs;
        to.split_step = p->rows * to.at.position;
    } else if (product == BV_SAMPLE_GRADIENT) {
        to.at.group = 4 * (int64_t)p->input_quads;
        to.at.position = w->layer->taps * p->groups * to.at.group;
    } else {
        to.at.channel = depth;
        to.at.group = p->columns * depth;
        to.split_step = p->groups * to.at.group;
    }
    return to;
}

static bevel_status multiply(bevel_context *context, const pass *w, int product,
                             const bv_deform_product *p, const void *first, const void *second,
                             float *result) {
    const bv_gpu_sampler *sampler = &w->sampler;
    const int64_t tiles = count_tiles(w, product, p, p->rows);
    if (w->factors.on_tensor_cores)
        return bv_multiply_on_tensor_cores(context, product, sampler, p, first, second, NULL,
                                           result, result_in_table(w, product, p),
                                           tiles * p->splits);
    const int tile = tile_width(w, product), spans = tile / BV_PRODUCT_SPAN;
    return bv_gpu_launch(
        context,
        &(bv_launch){
            bv_deform_product_source,
            "deform_product",
            {{"PRODUCT", product}, {"SPANS", spans}},
            .threads = PRODUCT_THREADS,
            .fewest_threads = 32,
            .local_bytes = (tile + 2 * BV_TILE_PADDING) * (int)sizeof(float[BV_PRODUCT_STEP]),
            .local_bytes_per_thread = sizeof(float[BV_PRODUCT_STEP]) / 2,
            .items = bv_product(tiles, (int64_t)p->splits * PRODUCT_THREADS),
            .arguments = {bv_pointer(first), bv_pointer(second), bv_pointer(sampler->samples),
                          bv_record(bv_sample_layout, &sampler->sampling),
                          bv_record(bv_deform_product, p), bv_pointer(result)}});
}

/* With the bias, and in the type and the layout of `out`. */
static bevel_status multiply_into(bevel_context *context, const pass *w, const bv_deform_product *p,
                                  const float *bias, const bv_deform_field *out) {
    bv_product_result to = {bv_field_strides_of(out)};
    to.at.group = p->columns * to.at.channel;
    to.along_x = to.at.positions > 1 && llabs(to.at.position) < llabs(to.at.channel);
    return bv_multiply_on_tensor_cores(context, BV_CONV_OUTPUT, &w->sampler, p,
                                       w->sampler.image.data, w->weights, bias, out->matrix.data,
                                       to, count_tiles(w, BV_CONV_OUTPUT, p, p->rows));
}

bevel_status bv_gpu_deform_conv_forward(bevel_context *context, const bv_deform_conv_plan *plan,
                                        bv_deform_factors factors, const bv_deform_fields *inputs,
                                        const bv_deform_field *out) {
    const bevel_deform_conv *conv = plan->conv;
    pass w;
    if (factors.type != BV_F32 && !conv->half_weights) /* it was made before they were emulated */
        factors = (bv_deform_factors){BV_F32, false};
    BV_TRY(open_pass(context, conv, factors, &plan->sampler, inputs, false, &w));
    if (w.layer->depthwise)
        return bv_gpu_sum_taps(context, &w.sampler, w.weights, conv->bias, w.layer->columns, out);
    bv_quad_table sums;
    BV_TRY(shape_out(context, w.layer, BV_F32, w.sampler.sampling.rows, &sums));
    bv_deform_product p = product_shape(&w);
    /* By the rows of one image, so that its output does not depend on its batch. */
    const int64_t tiles = count_tiles(&w, BV_CONV_OUTPUT, &p, plan->sampler.positions);
    split_sum(
        &w, &p, 4 * (int64_t)p.depth_quads,
        bv_min((factors.on_tensor_cores ? FUSED_TILES : WANTED_TILES) / tiles, MOST_PARTS / 2));
    if (factors.on_tensor_cores && p.splits == 1 && out->matrix.type & (BV_F32 | factors.type))
        return multiply_into(context, &w, &p, conv->bias, out);
    sums.parts = p.splits;
    if (conv->bias || !bv_quads_borrow(out, &sums))
        BV_TRY(bv_quads_take(context, &sums));
    BV_TRY(multiply(context, &w, BV_CONV_OUTPUT, &p, w.sampler.image.data, w.weights, sums.data));
    return bv_quads_deliver(context, &sums, conv->bias, NULL, out);
}

/* Each slice of the rows of `from` gives a part of `sums`: see deform_sum_rows. */
static bevel_status sum_rows(bevel_context *context, const bv_gpu_sampler *sampler,
                             const void *from, bv_type type, int64_t rows, bool times_samples,
                             bv_quad_table *sums) {
    const int64_t taps = times_samples ? sampler->sampling.taps : 1;
    const int64_t slice = bv_max(SLICE_ROWS, taps), quads = bv_table_quads(sums->shape);
    sums->parts = bv_ceil_div(rows, slice);
    BV_TRY(bv_quads_take(context, sums));
    return bv_gpu_launch(
        context, &(bv_launch){bv_deform_sums_source, "deform_sum_rows", .resident_groups = 4,
                              .items = sums->parts * quads,
                              .arguments = {bv_pointer(from), bv_integer(type), bv_integer(rows),
                                            bv_integer(quads / taps), bv_integer(slice),
                                            bv_pointer(sampler->image.data),
                                            bv_pointer(times_samples ? sampler->samples : NULL),
                                            bv_record(bv_sample_layout, &sampler->sampling),
                                            bv_integer(sampler->plan->levels[0].width),
                                            bv_pointer(sums->data)}});
}

static bevel_status deliver_parts(bevel_context *context, const bv_gpu_sampler *sampler,
                                  bv_quad_table sums, const bv_deform_field *to) {
    while (sums.parts > MOST_PARTS)
        BV_TRY(sum_rows(context, sampler, sums.data, BV_F32, sums.parts, false, &sums));
    return bv_quads_deliver(context, &sums, NULL, NULL, to);
}

static bevel_status weight_gradient(bevel_context *context, const pass *w,
                                    const bv_quad_table *grad_out, bv_quad_table sums,
                                    const bv_deform_field *to) {
    const bv_gpu_sampler *sampler = &w->sampler;
    if (w->layer->depthwise) {
        BV_TRY(
            sum_rows(context, sampler, grad_out->data, BV_F32, grad_out->shape.rows, true, &sums));
        return deliver_parts(context, sampler, sums, to);
    }
    bv_deform_product p = product_shape(w);
    split_sum(w, &p, p.rows,
              WANTED_TILES / bv_max(count_tiles(w, BV_WEIGHT_GRADIENT, &p, p.rows), 1));
    sums.parts = p.splits;
    BV_TRY(bv_quads_take(context, &sums));
    BV_TRY(multiply(context, w, BV_WEIGHT_GRADIENT, &p, sampler->image.data, grad_out->data,
                    sums.data));
    return deliver_parts(context, sampler, sums, to);
}

static bevel_status bias_gradient(bevel_context *context, const bv_gpu_sampler *sampler,
                                  const bv_quad_table *grad_out, const bv_deform_field *to) {
    bv_quad_table sums = bv_sums_like(grad_out);
    sums.shape.rows = 1;
    BV_TRY(sum_rows(context, sampler, grad_out->data, grad_out->shape.type, grad_out->shape.rows,
                    false, &sums));
    return deliver_parts(context, sampler, sums, to);
}

/* The gradient of the samples is as large as a column matrix, so it is made a wave at a time. */
static bevel_status pass_on_in_waves(bevel_context *context, const pass *w,
                                     const bv_gpu_sampler_backward *backward,
                                     const bv_quad_table *grad_out) {
    const int64_t rows = w->sampler.sampling.rows,
                  width = 4 * (int64_t)w->sampler.sampling.pixel_quads;
    const int64_t row_bytes = w->layer->taps * width * (int64_t)sizeof(float);
    const int64_t grad_out_bytes = bv_row_quads(grad_out->shape) * bv_quad_bytes(grad_out->shape);
    const int64_t fitting = (int64_t)WAVE_BYTES * bv_gpu_info(context)->multiprocessors / row_bytes;
    const int64_t wave_rows =
        bv_even_block(rows, bv_max(fitting / TILE_HEIGHT, 1) * TILE_HEIGHT, TILE_HEIGHT);
    bv_deform_product p = product_shape(w);
    float *gradient;
    BV_TRY(bv_gpu_take(context, bv_min(wave_rows, rows), row_bytes, &gradient));
    for (int64_t row = 0; row < rows; row += wave_rows) {
        p.rows = (int32_t)bv_min(wave_rows, rows - row);
        BV_TRY(multiply(context, w, BV_SAMPLE_GRADIENT, &p,
                        (char *)grad_out->data + row * grad_out_bytes, w->weights, gradient));
        BV_TRY(bv_gpu_pass_on(
            context, backward, gradient,
            (bv_gradient_rows){w->layer->taps * width, width, (int32_t)row, p.rows, 1}, NULL));
    }
    return BEVEL_OK;
}

static bevel_status sample_gradients(bevel_context *context, const pass *w,
                                     const bv_deform_fields *to, const bv_quad_table *grad_out,
                                     const bv_quad_table *weights) {
    bv_gpu_sampler_backward backward = {.sampler = &w->sampler, .to = to};
    BV_TRY(bv_gpu_backward_open(context, grad_out, weights, w->layer->columns, &backward));
    const bv_gradient_rows all = {4 * bv_row_quads(grad_out->shape), .rows = grad_out->shape.rows,
                                  .copies = grad_out->shape.copies};
    BV_TRY(w->layer->depthwise ? bv_gpu_pass_on(context, &backward, grad_out->data, all, w->weights)
                               : pass_on_in_waves(context, w, &backward, grad_out));
    return bv_gpu_backward_close(context, &backward);
}

bevel_status bv_gpu_deform_conv_backward(bevel_context *context, const bevel_deform_conv *conv,
                                         bv_deform_factors factors,
                                         const bv_sampler_plan *sampler_plan,
                                         const bv_deform_conv_backward_operands *operands,
                                         const bv_view *grad_weight, const bv_view *grad_bias) {
    const bv_deform_fields *to = &operands->gradients;
    bv_deform_field to_weight, to_bias;
    bv_quad_table weights, gradient;
    pass w;
    BV_TRY(bv_field_to_write(context, grad_weight, BV_NCHW_FIELD, &to_weight));
    BV_TRY(bv_field_to_write(context, grad_bias, (bv_field_layout){.channel_count = 1}, &to_bias));
    to_weight = as_weights(&conv->layer, to_weight);
    BV_TRY(open_pass(context, conv, factors, sampler_plan, &operands->inputs, true, &w));
    BV_TRY(shape_weights(context, w.layer, factors.type, &weights));
    weights.data = w.weights;
    BV_TRY(shape_out(context, w.layer, factors.type, w.sampler.sampling.rows, &gradient));
    BV_TRY(bv_quads_read(context, &operands->grad_out, &gradient));
    if (to->input.matrix.data || to->offset.matrix.data || to->mask.matrix.data)
        BV_TRY(sample_gradients(context, &w, to, &gradient, &weights));
    if (to_weight.matrix.data)
        BV_TRY(weight_gradient(context, &w, &gradient, bv_sums_like(&weights), &to_weight));
    return to_bias.matrix.data ? bias_gradient(context, &w.sampler, &gradient, &to_bias) : BEVEL_OK;
}

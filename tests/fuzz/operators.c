/* Trials of quantized_operators.h. */
#include "trial.h"

typedef struct quantized {
    bevel_dtype type;
    const bevel_tensor *codes;
    const bevel_quantization *quantization;
} quantized;

static quantized quantized_input(trial *t, bevel_shape shape) {
    const bevel_dtype type = code_type(t);
    return (quantized){type, codes(t, type, shape), per_tensor(t, type)};
}

static quantized quantized_output(trial *t, bevel_shape shape) {
    const bevel_dtype type = code_type(t);
    return (quantized){type, output(t, type, shape), per_tensor(t, type)};
}

static const bevel_output_options *output_options(trial *t) {
    bevel_output_options options = bevel_output_defaults();
    options.relu = one_in(t, 2);
    return sized(t, &options);
}

static bevel_shape with_some_ones(trial *t, bevel_shape shape) {
    for (int d = 0; d < shape.ndim; d++)
        shape.sizes[d] = one_in(t, 2) ? 1 : shape.sizes[d];
    return shape;
}

static bevel_shape last_dims(bevel_shape shape, int64_t count) {
    return shape_of(shape.sizes + shape.ndim - count, count);
}

static bevel_shape broadcast_from(trial *t, bevel_shape shape) {
    return one_in(t, 2) ? with_some_ones(t, last_dims(shape, between(t, 0, shape.ndim))) : shape;
}

static void arithmetic(trial *t) {
    bevel_shape shape = any_shape(t, 0, 5);
    const quantized a = quantized_input(t, broadcast_from(t, shape));
    const quantized b = quantized_input(t, broadcast_from(t, shape));
    accepted(t, bevel_broadcast_shape(t->context, a.codes, b.codes, pointer(t, &shape)));
    const quantized out = quantized_output(t, shape);
    accepted(t, (one_in(t, 2) ? bevel_quantized_mul : bevel_quantized_add)(
                    t->context, a.codes, a.quantization, b.codes, b.quantization, output_options(t),
                    out.quantization, out.codes));
}

static void activation(trial *t) {
    const bevel_shape shape = any_shape(t, 0, 5);
    const quantized x = quantized_input(t, shape);
    const bevel_dtype type = code_type(t);
    bevel_activation a =
        bevel_activation_of(integer32(t, between(t, 0, BEVEL_FUNCTION_GELU_TANH)),
                            (float)real(t, (double)between(t, -4, 4) / 4), (float)real(t, 6));
    a.relu = one_in(t, 4);
    uint8_t *table = keep(t, NULL, BEVEL_LOOKUP_SIZE);
    accepted(t, bevel_activation_table(t->context, sized(t, &a), x.type, x.quantization,
                                       spoils(t) ? any_type(t) : type, per_tensor(t, type),
                                       pointer(t, table)));
    accepted(
        t, bevel_quantized_lookup(t->context, x.codes, pointer(t, table), output(t, type, shape)));
}

static void concat(trial *t) {
    bevel_shape shape = any_shape(t, 1, 4);
    const int64_t count = one_in(t, 16) ? 70 : between(t, 1, 4);
    const int64_t along = between(t, 0, shape.ndim - 1), most = bv_min(shape.sizes[along], 200);
    bevel_tensor *inputs = keep(t, NULL, count * sizeof *inputs);
    const bevel_quantization **quantizations = keep(t, NULL, count * sizeof(void *));
    for (int64_t i = 0; i < count; i++) {
        shape.sizes[along] = extent(t, count > 4 ? 1 : most);
        const quantized x = quantized_input(t, shape);
        inputs[i] = by_value(x.codes);
        quantizations[i] = x.quantization;
    }
    const int32_t axis = axis_of(t, shape, along);
    const int64_t given = bv_min(integer(t, count), count);
    accepted(t, bevel_concat_output_shape(t->context, pointer(t, inputs), given, axis,
                                          pointer(t, &shape)));
    const quantized out = quantized_output(t, shape);
    accepted(t,
             bevel_quantized_concat(t->context, pointer(t, inputs), pointer(t, quantizations),
                                    given, axis, output_options(t), out.quantization, out.codes));
}

static bevel_shape image_shape(trial *t, int dims) {
    bevel_shape shape = SHAPE(extent(t, 2), extent(t, one_in(t, 3) ? 80 : 5));
    for (int d = 0; d < dims; d++)
        shape.sizes[shape.ndim++] = dims == 3 ? extent(t, 5) : long_extent(t, 12, 100);
    return one_in(t, 6) ? last_dims(shape, dims + 1) : shape;
}

static void pooling(trial *t) {
    const int dims = (int)ONE_OF(t, 2, 2, 1, 3);
    const bool takes_maximum = one_in(t, 2);
    bevel_shape shape = image_shape(t, dims);
    bevel_pool_windows p = bevel_pool_windows_of(integer32(t, dims), 1);
    p.adaptive = one_in(t, 3);
    p.ceil_mode = one_in(t, 2);
    p.count_include_pad = one_in(t, 2);
    p.divisor = integer(t, one_in(t, 4) ? between(t, 1, 9) : 0);
    for (int d = 0; d < dims; d++) {
        const int64_t size = shape.sizes[shape.ndim - dims + d];
        const int64_t kernel = between(t, 1, bv_min(size, one_in(t, 4) ? 20 : 3));
        const bool dilates = takes_maximum && 2 * kernel <= size && one_in(t, 2);
        p.output_size[d] = integer(t, between(t, 1, 7));
        p.kernel_size[d] = integer(t, kernel);
        p.stride[d] = integer(t, between(t, 1, 3));
        p.padding[d] = integer(t, between(t, 0, kernel / 2));
        p.dilation[d] = integer(t, 1 + dilates);
    }
    const quantized x = quantized_input(t, shape);
    const bevel_pool_windows *windows = sized(t, &p);
    accepted(t, bevel_pool_output_shape(t->context, x.codes, windows, pointer(t, &shape)));
    const bevel_tensor *out = output(t, x.type, shape);
    accepted(t, takes_maximum ? bevel_quantized_max_pool(t->context, x.codes, windows, out)
                              : bevel_quantized_average_pool(t->context, x.codes, x.quantization,
                                                             windows, out));
}

static void resize(trial *t) {
    const int dims = (int)ONE_OF(t, 2, 2, 1, 3);
    const int64_t mode = between(t, 0, dims == 3 ? 1 : 2);
    bevel_shape shape = image_shape(t, dims);
    const quantized x = quantized_input(t, shape);
    bevel_resizing r = bevel_resizing_of(integer32(t, dims), integer32(t, mode));
    r.align_corners = mode == BEVEL_RESIZE_LINEAR ? one_in(t, 2) : spoils(t);
    const bool scales = one_in(t, 2);
    for (int d = 0; d < dims; d++) {
        r.scale_factor[d] = real(t, scales ? (double)between(t, 4, 10) / 4 : 0);
        shape.sizes[shape.ndim - dims + d] = dims == 3 ? extent(t, 6) : long_extent(t, 20, 100);
    }
    const bevel_resizing *resizing = sized(t, &r);
    if (scales && !one_in(t, 4))
        accepted(t, bevel_resize_output_shape(t->context, x.codes, resizing, pointer(t, &shape)));
    accepted(t, bevel_quantized_resize(t->context, x.codes, x.quantization, resizing,
                                       output(t, x.type, shape)));
}

static const bevel_norm_options *norm_options(trial *t, bevel_shape shape) {
    bevel_norm_options options = bevel_norm_defaults();
    options.weight = one_in(t, 2) ? floats(t, shape) : NULL;
    options.bias = one_in(t, 2) ? floats(t, shape) : NULL;
    options.epsilon = (float)real(t, 1e-5);
    options.relu = one_in(t, 2);
    return sized(t, &options);
}

static void channel_norms(trial *t) {
    const bevel_shape shape = any_shape(t, 2, 5), channels = SHAPE(shape.sizes[1]);
    const quantized x = quantized_input(t, shape);
    const bevel_norm_options *options = norm_options(t, channels);
    const bevel_tensor *mean = floats(t, channels);
    const bevel_tensor *variance = input(t, float_type(t), channels, 0, 4);
    const quantized out = quantized_output(t, shape);
    const int64_t groups = ONE_OF(t, 1, shape.sizes[1], 2 - shape.sizes[1] % 2);
    accepted(t, one_in(t, 2)
                    ? bevel_quantized_batch_norm(t->context, x.codes, x.quantization, mean,
                                                 variance, options, out.quantization, out.codes)
                    : bevel_quantized_group_norm(t->context, x.codes, x.quantization,
                                                 integer(t, groups), options, out.quantization,
                                                 out.codes));
}

static void layer_norm(trial *t) {
    const bevel_shape shape = any_shape(t, 1, 4);
    const int64_t dims = between(t, 1, shape.ndim);
    const quantized x = quantized_input(t, shape);
    const bevel_norm_options *options = norm_options(t, last_dims(shape, dims));
    const quantized out = quantized_output(t, shape);
    accepted(t, bevel_quantized_layer_norm(t->context, x.codes, x.quantization, integer32(t, dims),
                                           options, out.quantization, out.codes));
}

static void prelu(trial *t) {
    const bevel_shape shape = any_shape(t, 0, 4);
    const quantized x = quantized_input(t, shape);
    const bevel_tensor *slopes =
        floats(t, SHAPE(shape.ndim < 2 || one_in(t, 4) ? 1 : shape.sizes[1]));
    const quantized out = quantized_output(t, shape);
    accepted(t, bevel_quantized_prelu(t->context, x.codes, x.quantization, slopes, out.quantization,
                                      out.codes));
}

static void moments(trial *t) {
    const bevel_shape shape = any_shape(t, 0, 5);
    const quantized x = quantized_input(t, shape);
    const quantized out = quantized_output(t, with_some_ones(t, shape));
    accepted(t, one_in(t, 2) ? bevel_quantized_mean(t->context, x.codes, x.quantization,
                                                    out.quantization, out.codes)
                             : bevel_quantized_std(t->context, x.codes, x.quantization,
                                                   real(t, 0.5), out.quantization, out.codes));
}

static void softmax(trial *t) {
    const bevel_shape shape = any_shape(t, 1, 4);
    const quantized x = quantized_input(t, shape), out = quantized_output(t, shape);
    accepted(t, bevel_quantized_softmax(t->context, x.codes, x.quantization,
                                        axis_of(t, shape, between(t, 0, shape.ndim - 1)),
                                        out.quantization, out.codes));
}

static void top_k(trial *t) {
    bevel_shape shape = any_shape(t, 1, 4);
    const quantized x = quantized_input(t, shape);
    const int64_t axis = between(t, 0, shape.ndim - 1);
    const int64_t k = shape.sizes[axis] = between(t, 0, bv_min(shape.sizes[axis], 1000));
    accepted(t, bevel_quantized_top_k(t->context, x.codes, integer(t, k), axis_of(t, shape, axis),
                                      one_in(t, 2), output(t, x.type, shape),
                                      output(t, BEVEL_INT64, shape)));
}

/* Gives the number of its scales too. */
static const bevel_grid *any_grid(trial *t, bevel_shape shape, int64_t bits, int64_t *channels) {
    const int64_t lowest = one_in(t, 2) ? -(1 << (bits - 1)) : 0;
    bevel_grid g = bevel_grid_of((float)real(t, 0.3), (float)real(t, 1), integer32(t, lowest),
                                 integer32(t, lowest + (1 << bits) - 1));
    const int64_t rounding = between(t, 0, BEVEL_ROUNDING_LEARNED);
    g.rounding = integer32(t, rounding);
    *channels = 1;
    if (shape.ndim > 0 && one_in(t, 2)) {
        const int64_t axis = between(t, 0, shape.ndim - 1);
        *channels = shape.sizes[axis];
        g.axis = axis_of(t, shape, axis);
        g.scales = input(t, float_type(t), SHAPE(*channels), 0.01, 1);
        if (one_in(t, 2))
            g.zero_points =
                input(t, rounding < BEVEL_ROUNDING_FRACTIONAL ? index_type(t) : float_type(t),
                      SHAPE(*channels), 0, 1);
    }
    return sized(t, &g);
}

static void packed(trial *t) {
    const bevel_shape shape = any_shape(t, 0, 4);
    int64_t bits = ONE_OF(t, 4, 2, 8), channels;
    const bevel_grid *grid = any_grid(t, shape, bits, &channels);
    const bevel_shape bytes = SHAPE(bv_ceil_div(bv_min(elements_of(shape), INT32_MAX) * bits, 8));
    const bool packs = one_in(t, 2);
    const bevel_tensor *x = packs ? floats(t, shape) : codes(t, BEVEL_UINT8, bytes);
    const bevel_tensor *out =
        packs ? output(t, BEVEL_UINT8, bytes) : output(t, float_type(t), shape);
    accepted(t, (packs ? bevel_quantize_packed : bevel_dequantize_packed)(t->context, x, grid,
                                                                          integer32(t, bits), out));
}

static void fake_quantize(trial *t) {
    const bevel_shape shape = any_shape(t, 0, 4);
    int64_t channels;
    const bevel_grid *grid = any_grid(t, shape, between(t, 2, 16), &channels);
    const bevel_tensor *x = floats(t, shape), *grad_out = one_in(t, 2) ? floats(t, shape) : NULL;
    const bevel_tensor *out = output(t, float_type(t), shape);
    const bool more = one_in(t, 2);
    if (!grad_out)
        accepted(t, bevel_fake_quantize(t->context, x, grid, out,
                                        more ? output(t, BEVEL_BOOL, shape) : NULL));
    else
        accepted(t, bevel_fake_quantize_backward(
                        t->context, pointer(t, grad_out), x, grid, real(t, 0.5), out,
                        more ? output(t, float_type(t), SHAPE(channels)) : NULL,
                        more ? output(t, float_type(t), SHAPE(channels)) : NULL));
}

const subject operator_subjects[] = {{"arithmetic", arithmetic, false},
                                     {"activation", activation, false},
                                     {"concat", concat, false},
                                     {"pooling", pooling, false},
                                     {"resize", resize, false},
                                     {"channel_norms", channel_norms, false},
                                     {"layer_norm", layer_norm, false},
                                     {"prelu", prelu, false},
                                     {"moments", moments, false},
                                     {"softmax", softmax, false},
                                     {"top_k", top_k, false},
                                     {"packed", packed, false},
                                     {"fake_quantize", fake_quantize, false},
                                     {0}};

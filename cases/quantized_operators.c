/* Operators from quantized tensors to quantized tensors. */
#include "quantized.h"

static bevel_shape last_dims(bevel_shape shape, int64_t count) {
    return shape_of(shape.sizes + shape.ndim - count, (int)count);
}

static bevel_shape with_some_ones(trial *t, bevel_shape shape) {
    for (int d = 0; d < shape.ndim; d++)
        shape.sizes[d] = one_in(t, 2) ? 1 : shape.sizes[d];
    return shape;
}

/* The sizes fall on both sides of every vector width. */
static bevel_shape image_shape(trial *t, int dims) {
    t->channels_last = named(t, "channels_last", one_in(t, 2));
    const int64_t channels = ONE_OF(t, 1, 3, 8, 16, 20, 32, 47, 64, 70, extent(t, 80));
    bevel_shape shape = SHAPE(extent(t, channels > 20 ? 1 : 2), channels);
    for (int d = 1; d < dims; d++)
        shape.sizes[shape.ndim++] = dims == 3 ? extent(t, 3) : long_extent(t, 5, 100);
    shape.sizes[shape.ndim++] = long_extent(t, channels < 16 ? 80 : 12, 100);
    return named_shape(t, "shape", shape);
}

static bevel_shape operand_shape(trial *t, int fewest_dims) {
    const bevel_shape image = image_shape(t, 2), other = any_shape(t, fewest_dims, 5);
    return one_in(t, t->recipe.purpose == FUZZING ? 2 : 4) ? other : image;
}

static quantized quantized_output(trial *t, bevel_shape shape) {
    const bevel_dtype type = code_type(t, "out");
    return (quantized){type, output(t, type, shape), per_tensor(t, type, any_scale(t))};
}

static const bevel_output_options *output_options(trial *t) {
    bevel_output_options options = bevel_output_defaults();
    options.relu = one_in(t, 4);
    return sized(t, &options);
}

static bevel_shape broadcast_from(trial *t, bevel_shape shape) {
    return with_some_ones(t, one_in(t, 4) ? last_dims(shape, between(t, 0, shape.ndim)) : shape);
}

static void arithmetic(trial *t) {
    const bool multiplies = named(t, "multiplies", 0);
    bevel_shape shape = operand_shape(t, 0);
    const bool a_shrinks = one_in(t, 4), b_shrinks = one_in(t, 2);
    const quantized a = quantized_input(t, a_shrinks ? broadcast_from(t, shape) : shape);
    const quantized b = quantized_input(t, b_shrinks ? broadcast_from(t, shape) : shape);
    accepted(t, bevel_broadcast_shape(t->context, a.codes, b.codes, pointer(t, &shape)));
    const bevel_output_options *options = output_options(t);
    const quantized out = quantized_output(t, shape);
    RUN(t, (multiplies ? bevel_quantized_mul : bevel_quantized_add)(
               t->context, a.codes, a.quantization, b.codes, b.quantization, options,
               out.quantization, out.codes));
}

static void lookup(trial *t) {
    const int64_t function =
        BEVEL_FUNCTION_GELU_TANH + 7 - between(t, 0, BEVEL_FUNCTION_GELU_TANH + 7);
    const bevel_shape shape = operand_shape(t, 0);
    const quantized x = quantized_input(t, shape);
    const bevel_dtype type = code_type(t, "out");
    uint8_t *table = random_bytes(t, BEVEL_LOOKUP_SIZE);
    bevel_activation a = bevel_activation_of(
        integer32(t, function), (float)real(t, (double)between(t, -4, 4) / 4), (float)real(t, 6));
    a.relu = one_in(t, 4);
    if (function <= BEVEL_FUNCTION_GELU_TANH) /* and otherwise any table */
        accepted(t, bevel_activation_table(t->context, sized(t, &a), x.type, x.quantization,
                                           spoils(t) ? any_type(t) : type,
                                           per_tensor(t, type, any_scale(t)), pointer(t, table)));
    const bevel_tensor *out = output(t, type, shape);
    RUN(t, bevel_quantized_lookup(t->context, x.codes, pointer(t, table), out));
}

static void concat(trial *t) {
    bevel_shape shape = operand_shape(t, 1);
    const int64_t count = one_in(t, 24) ? 70 : between(t, 1, 4);
    const int64_t along = named(t, "axis", between(t, 0, shape.ndim - 1)),
                  most = smaller(shape.sizes[along], 200);
    bevel_tensor *inputs = keep(t, NULL, count * sizeof *inputs);
    const bevel_quantization **quantizations = keep(t, NULL, count * sizeof(void *));
    quantized x = {0};
    for (int64_t i = 0; i < count; i++) {
        shape.sizes[along] = count > 4 ? 1 : i == 0 ? most : extent(t, most);
        x = quantized_input(t, shape);
        inputs[i] = by_value(x.codes);
        quantizations[i] = x.quantization;
    }
    const int32_t axis = axis_of(t, shape, along);
    const int64_t given = length_of(t, count);
    accepted(t, bevel_concat_output_shape(t->context, pointer(t, inputs), given, axis,
                                          pointer(t, &shape)));
    /* An input that is quantized like the output is only copied. */
    const quantized out = one_in(t, 2)
                              ? quantized_output(t, shape)
                              : (quantized){x.type, output(t, x.type, shape), x.quantization};
    RUN(t, bevel_quantized_concat(t->context, pointer(t, inputs), pointer(t, quantizations), given,
                                  axis, output_options(t), out.quantization, out.codes));
}

/* ---- Pooling and resizing ---- */

/* A preset's images have two dimensions. */
static int spatial_dims(trial *t) {
    return t->recipe.preset[0] ? 2 : (int)ONE_OF(t, 2, 2, 2, 1, 3);
}

static bevel_shape batch_or_image(trial *t, int dims) {
    const bevel_shape shape = image_shape(t, dims);
    return one_in(t, 8) && !t->recipe.preset[0] ? last_dims(shape, dims + 1) : shape;
}

static void pool(trial *t) {
    const bool averages = named(t, "averages", 0);
    const int dims = spatial_dims(t);
    bevel_shape shape = batch_or_image(t, dims);
    const bevel_shape kernel = named_shape(t, "kernel", (bevel_shape){0});
    const bevel_shape adaptive = named_shape(t, "adaptive", (bevel_shape){0});
    bevel_pool_windows p = bevel_pool_windows_of(integer32(t, dims), 1);
    p.adaptive = adaptive.ndim || (one_in(t, 4) && !kernel.ndim);
    p.ceil_mode = one_in(t, 2);
    p.count_include_pad = one_in(t, 2);
    p.divisor = integer(t, one_in(t, 6) ? between(t, 1, 9) : 0);
    for (int d = 0; d < dims; d++) {
        const int64_t size = shape.sizes[shape.ndim - dims + d];
        const int64_t taps =
            kernel.ndim ? kernel.sizes[d] : between(t, 1, smaller(size, one_in(t, 8) ? 20 : 4));
        const bool dilates = one_in(t, 4) && !averages && 2 * taps <= size;
        p.output_size[d] = integer(t, adaptive.ndim ? adaptive.sizes[d] : between(t, 1, 5));
        p.kernel_size[d] = integer(t, taps);
        p.stride[d] = integer(t, named(t, "stride", between(t, 1, 3)));
        p.padding[d] = integer(t, named(t, "padding", between(t, 0, taps / 2)));
        p.dilation[d] = integer(t, 1 + dilates);
    }
    const quantized x = quantized_input(t, shape);
    const bevel_pool_windows *windows = sized(t, &p);
    accepted(t, bevel_pool_output_shape(t->context, x.codes, windows, pointer(t, &shape)));
    const bevel_tensor *out = output(t, x.type, shape);
    RUN(t, averages
               ? bevel_quantized_average_pool(t->context, x.codes, x.quantization, windows, out)
               : bevel_quantized_max_pool(t->context, x.codes, windows, out));
}

static void resize(trial *t) {
    const bool linear = named(t, "linear", 0);
    const int drawn_dims = spatial_dims(t),
              dims = linear ? (int)smaller(drawn_dims, 2) : drawn_dims;
    bevel_shape shape = batch_or_image(t, dims);
    const quantized x = quantized_input(t, shape);
    bevel_resizing r = bevel_resizing_of(
        integer32(t, dims), integer32(t, linear ? BEVEL_RESIZE_LINEAR : between(t, 0, 1)));
    r.align_corners = linear ? one_in(t, 2) : spoils(t);
    const int64_t factor = named(t, "factor", 0);
    const bool scales = one_in(t, 3) || factor;
    for (int d = 0; d < dims; d++) {
        int64_t *size = &shape.sizes[shape.ndim - dims + d];
        r.scale_factor[d] = real(t, factor   ? (double)factor
                                    : scales ? (double)between(t, 4, 10) / 4
                                             : 0);
        *size = long_extent(t, d < dims - 1 ? 7 : 2 * smaller(*size, 100) + 1, 100);
    }
    const bevel_resizing *resizing = sized(t, &r);
    if (scales && !one_in(t, 4))
        accepted(t, bevel_resize_output_shape(t->context, x.codes, resizing, pointer(t, &shape)));
    const bevel_tensor *out = output(t, x.type, shape);
    RUN(t, bevel_quantized_resize(t->context, x.codes, x.quantization, resizing, out));
}

/* ---- Normalisation ---- */

static const bevel_norm_options *norm_options(trial *t, bevel_shape shape) {
    bevel_norm_options options = bevel_norm_defaults();
    const double outliers[] = {0, NAN, INFINITY};
    const contents bias = {0, 4, .outlier = outliers[between(t, 0, 2)]};
    options.weight = one_in(t, 4) ? NULL : input(t, float_type(t), shape, -2, 2);
    options.bias = one_in(t, 4) ? NULL : tensor(t, READ, float_type(t), shape, bias);
    options.epsilon = (float)real(t, 1e-5);
    options.relu = one_in(t, 4);
    return sized(t, &options);
}

static void batch_norm(trial *t) {
    const bevel_shape shape = operand_shape(t, 2), channels = SHAPE(shape.sizes[1]);
    const quantized x = quantized_input(t, shape);
    const bevel_norm_options *options = norm_options(t, channels);
    const bevel_tensor *mean = floats(t, channels);
    const bevel_tensor *variance = input(t, float_type(t), channels, 0, 4);
    const quantized out = quantized_output(t, shape);
    RUN(t, bevel_quantized_batch_norm(t->context, x.codes, x.quantization, mean, variance, options,
                                      out.quantization, out.codes));
}

static void group_norm(trial *t) {
    const bevel_shape shape = operand_shape(t, 2);
    const int64_t channels = shape.sizes[1];
    const int64_t groups = named(t, "groups", ONE_OF(t, 1, channels, 2 - channels % 2));
    const quantized x = quantized_input(t, shape);
    const bevel_norm_options *options = norm_options(t, SHAPE(channels));
    const quantized out = quantized_output(t, shape);
    RUN(t, bevel_quantized_group_norm(t->context, x.codes, x.quantization, integer(t, groups),
                                      options, out.quantization, out.codes));
}

static void layer_norm(trial *t) {
    const bevel_shape shape = operand_shape(t, 1);
    const int64_t dims = one_in(t, 2) ? between(t, 1, shape.ndim) : 1;
    const quantized x = quantized_input(t, shape);
    const bevel_norm_options *options = norm_options(t, last_dims(shape, dims));
    const quantized out = quantized_output(t, shape);
    RUN(t, bevel_quantized_layer_norm(t->context, x.codes, x.quantization, integer32(t, dims),
                                      options, out.quantization, out.codes));
}

static void prelu(trial *t) {
    const bevel_shape shape = operand_shape(t, 0);
    const quantized x = quantized_input(t, shape);
    const bevel_tensor *slopes =
        floats(t, SHAPE(shape.ndim < 2 || one_in(t, 4) ? 1 : shape.sizes[1]));
    const quantized out = quantized_output(t, shape);
    RUN(t, bevel_quantized_prelu(t->context, x.codes, x.quantization, slopes, out.quantization,
                                 out.codes));
}

/* ---- Reductions ---- */

static void moment(trial *t) {
    const bevel_shape shape = operand_shape(t, 0);
    const quantized x = quantized_input(t, shape);
    const quantized out = quantized_output(t, with_some_ones(t, shape));
    RUN(t, named(t, "deviation", 0) ? bevel_quantized_std(t->context, x.codes, x.quantization,
                                                          real(t, (double)between(t, 0, 2) / 2),
                                                          out.quantization, out.codes)
                                    : bevel_quantized_mean(t->context, x.codes, x.quantization,
                                                           out.quantization, out.codes));
}

/* Mostly the channels or the last. */
static int64_t any_axis(trial *t, bevel_shape shape) {
    const int64_t any = between(t, 0, shape.ndim - 1);
    return named(t, "axis", ONE_OF(t, shape.ndim - 1, shape.ndim > 1, any));
}

static void softmax(trial *t) {
    const bevel_shape shape = operand_shape(t, 1);
    const int32_t axis = axis_of(t, shape, any_axis(t, shape));
    const quantized x = quantized_input(t, shape);
    const bevel_dtype type = code_type(t, "out");
    const bevel_quantization *q = per_tensor(t, type, one_in(t, 4) ? any_scale(t) : 0x1p-9);
    const bevel_tensor *out = output(t, type, shape);
    RUN(t, bevel_quantized_softmax(t->context, x.codes, x.quantization, axis, q, out));
}

static void top_k(trial *t) {
    bevel_shape shape = operand_shape(t, 1);
    const quantized x = quantized_input(t, shape);
    const int64_t axis = any_axis(t, shape), size = smaller(shape.sizes[axis], 1000);
    const int64_t k = shape.sizes[axis] =
        one_in(t, 4) ? between(t, 0, size) : between(t, smaller(size, 1), (size + 3) / 4);
    RUN(t, bevel_quantized_top_k(t->context, x.codes, integer(t, k), axis_of(t, shape, axis),
                                 one_in(t, 2), output(t, x.type, shape),
                                 output(t, BEVEL_INT64, shape)));
}

#define THREADED "shape=1x70x26x24 channels_last=0,1"
#define PAST_CACHES "shape=40x64x112x112 channels_last=0,1"

const operator_case quantized_operator_cases[] = {
    {"quantized_add", arithmetic, 46, 36, .large = THREADED, .timed = PAST_CACHES},
    {"quantized_mul", arithmetic, 46, 36, "multiplies=1", .large = THREADED},
    {"quantized_lookup", lookup, 42, 21, .large = THREADED, .timed = PAST_CACHES},
    {"quantized_concat", concat, 24,
     .large = THREADED "; shape=3x2x9x40 channels_last=0 axis=1,1,2,3"},
    {"quantized_max_pool", pool, 78, .edges = "shape=0x3x4x4", .large = THREADED " adaptive=1x2",
     .timed = PAST_CACHES " kernel=2x2 stride=2"},
    /* The sums of the large windows overflow 16 bits, and in the tall ones those of a column. */
    {"quantized_avg_pool", pool, 78, 0, "averages=1",
     "shape=2x20x12x12 channels_last=0,1 adaptive=1x1",
     .large = THREADED " adaptive=1x2; shape=1x2x600x5 channels_last=0,1 kernel=599x3 padding=1",
     .timed = PAST_CACHES " kernel=2x2 stride=2"},
    {"quantized_nearest", resize, 46, .large = THREADED},
    {"quantized_bilinear", resize, 46, 0, "linear=1", .large = THREADED,
     .timed = "shape=40x64x56x56 channels_last=0,1 factor=2"},
    {"quantized_batch_norm", batch_norm, 24},
    {"quantized_group_norm", group_norm, 24, .large = THREADED, .timed = PAST_CACHES " groups=8"},
    {"quantized_layer_norm", layer_norm, 24},
    {"quantized_prelu", prelu, 24},
    {"quantized_mean", moment, 46, .large = THREADED},
    {"quantized_std", moment, 46, 0, "deviation=1", .large = THREADED},
    {"quantized_softmax", softmax, 46, .large = THREADED " axis=1",
     .timed = "shape=40x64x112x112 axis=3; shape=40x64x112x112 channels_last=1 axis=1"},
    {"quantized_top_k", top_k, 46, .large = THREADED " axis=1"},
    {0},
};

/* Trials of quantized.h. */
#include "trial.h"

static const bevel_quantization *along(trial *t, bevel_dtype type, bevel_shape shape,
                                       int64_t axis) {
    if (shape.ndim == 0 || one_in(t, 2))
        return per_tensor(t, type);
    const bevel_shape channels = SHAPE(shape.sizes[axis]);
    bevel_quantization q = bevel_per_channel(input(t, float_type(t), channels, 0.001, 0.2), NULL,
                                             axis_of(t, shape, axis));
    if (one_in(t, 2))
        q.zero_points = input(t, one_in(t, 2) ? type : index_type(t), channels, 0, 127);
    q.convention = integer32(t, between(t, 0, 1));
    return sized(t, &q);
}

static void convert(trial *t) {
    const bevel_shape shape = any_shape(t, 0, 5);
    const bevel_dtype type = code_type(t);
    const bevel_quantization *q = along(t, type, shape, between(t, 0, shape.ndim - 1));
    if (one_in(t, 2)) {
        const bevel_tensor *x = floats(t, shape);
        accepted(t, bevel_quantize(t->context, x, q, output(t, type, shape)));
        return;
    }
    const bevel_tensor *x = codes(t, type, shape);
    accepted(t, bevel_check_quantization(t->context, x, q));
    accepted(t, bevel_dequantize(t->context, x, q, output(t, float_type(t), shape)));
}

static void choose(trial *t) {
    const bevel_shape shape = any_shape(t, 1, 4);
    const int64_t axis = between(t, 0, shape.ndim - 1);
    bevel_choice_options options = bevel_choice_defaults();
    options.dtype = spoils(t) ? any_type(t) : code_type(t);
    options.symmetric = one_in(t, 2);
    options.per_channel = one_in(t, 2);
    options.axis = axis_of(t, shape, axis);
    options.convention = integer32(t, between(t, 0, 1));
    const bevel_shape channels = SHAPE(options.per_channel ? shape.sizes[axis] : 1);
    const bevel_tensor *x = floats(t, shape);
    accepted(t, bevel_choose_quantization(t->context, x, sized(t, &options),
                                          output(t, BEVEL_FLOAT32, channels),
                                          output(t, BEVEL_INT32, channels)));
}

/* The output of a product: codes, sums or floats. */
typedef struct result {
    bevel_dtype type;
    const bevel_quantization *quantization;
} result;

static result any_result(trial *t) {
    if (one_in(t, 2))
        return (result){one_in(t, 2) ? BEVEL_INT32 : float_type(t), NULL};
    const bevel_dtype type = code_type(t);
    return (result){type, per_tensor(t, type)};
}

static const bevel_linear_options *linear_options(trial *t) {
    bevel_linear_options options = bevel_linear_defaults();
    options.relu = one_in(t, 2);
    return sized(t, &options);
}

static void run_linear(trial *t, const bevel_linear *layer, int64_t depth) {
    bevel_shape shape = one_in(t, 4)   ? SHAPE(extent(t, 3), extent(t, 5), depth)
                        : one_in(t, 8) ? SHAPE(depth)
                                       : SHAPE(long_extent(t, 14, 200), depth);
    const bool dynamic = one_in(t, 2);
    const bevel_dtype type = code_type(t);
    const bevel_tensor *x = dynamic ? floats(t, shape) : codes(t, type, shape);
    accepted(t, bevel_linear_output_shape(t->context, layer, x, pointer(t, &shape)));
    const result out = any_result(t);
    accepted(t, dynamic ? bevel_linear_dynamic(t->context, layer, x, linear_options(t),
                                               output(t, float_type(t), shape))
                        : bevel_linear_static(t->context, layer, x, per_tensor(t, type),
                                              linear_options(t), out.quantization,
                                              output(t, out.type, shape)));
}

static void linear(trial *t) {
    const bevel_shape shape = SHAPE(long_extent(t, 40, 150), long_extent(t, 70, 1200));
    const bevel_shape channels = SHAPE(shape.sizes[0]);
    const bevel_dtype type = code_type(t);
    bevel_linear *layer = NULL;
    accepted(t, bevel_linear_create(t->context, codes(t, type, shape), along(t, type, shape, 0),
                                    one_in(t, 2) ? floats(t, channels) : NULL, pointer(t, &layer)));
    if (one_in(t, 6))
        accepted(t, bevel_linear_unpack(t->context, layer, output(t, type, shape),
                                        output(t, BEVEL_FLOAT32, channels),
                                        output(t, BEVEL_INT32, channels),
                                        output(t, BEVEL_FLOAT32, channels)));
    else
        run_linear(t, layer, shape.sizes[1]);
    bevel_linear_destroy(layer);
}

/* A vector, a matrix, or a stack of matrices that broadcasts to `stack`. */
static bevel_shape factor_shape(trial *t, const int64_t stack[2], int64_t rows, int64_t columns,
                                int64_t depth) {
    const int64_t sizes[] = {one_in(t, 2) ? 1 : stack[0], one_in(t, 2) ? 1 : stack[1], rows,
                             columns};
    const int64_t ndim = ONE_OF(t, 2, 2, 3, 4, 1);
    return ndim == 1 ? SHAPE(depth) : shape_of(sizes + 4 - ndim, ndim);
}

static void matmul(trial *t) {
    const int64_t stack[] = {extent(t, 2), extent(t, 3)}, depth = long_extent(t, 40, 700);
    const bevel_shape left = factor_shape(t, stack, long_extent(t, 14, 100), depth, depth);
    const bevel_shape right = factor_shape(t, stack, depth, long_extent(t, 36, 100), depth);
    const bevel_dtype a_type = code_type(t), b_type = code_type(t);
    const bevel_tensor *a = codes(t, a_type, left), *b = codes(t, b_type, right);
    const bevel_quantization *b_quantization =
        right.ndim > 1 ? along(t, b_type, right, right.ndim - 1) : per_tensor(t, b_type);
    bevel_shape shape = left;
    accepted(t, bevel_matmul_output_shape(t->context, a, b, pointer(t, &shape)));
    const result out = any_result(t);
    accepted(t, bevel_quantized_matmul(t->context, a, per_tensor(t, a_type), b, b_quantization,
                                       linear_options(t), out.quantization,
                                       output(t, out.type, shape)));
}

static void run_conv(trial *t, const bevel_conv *layer, bevel_shape shape) {
    const bool dynamic = one_in(t, 3);
    const bevel_dtype type = code_type(t);
    const bevel_tensor *x = dynamic ? floats(t, shape) : codes(t, type, shape);
    accepted(t, bevel_conv_output_shape(t->context, layer, x, pointer(t, &shape)));
    const result out = dynamic ? (result){float_type(t), NULL} : any_result(t);
    const bool gives_sums = out.type.code == BEVEL_CODE_INT && out.type.bits == 32;
    bevel_conv_options options = bevel_conv_defaults();
    options.relu = one_in(t, 2);
    if (one_in(t, 3) && (!gives_sums || spoils(t))) {
        options.low = (float)real(t, -1);
        options.high = (float)real(t, 6);
    }
    if (one_in(t, 3) && (!gives_sums || spoils(t))) {
        const bevel_dtype residual_type = code_type(t);
        options.residual = codes(t, residual_type, shape);
        options.residual_quantization = per_tensor(t, residual_type);
    }
    const bevel_tensor *y = output(t, out.type, shape);
    accepted(t, dynamic ? bevel_conv_dynamic(t->context, layer, x, sized(t, &options), y)
                        : bevel_conv_static(t->context, layer, x, per_tensor(t, type),
                                            sized(t, &options), out.quantization, y));
}

typedef struct geometry {
    int dims;
    int64_t groups, ins, outs; /* the channels of each group */
    int64_t kernel[2], image[2];
    const bevel_window *window;
} geometry;

static geometry any_geometry(trial *t) {
    geometry g = {.dims = one_in(t, 6) ? 1 : 2};
    g.groups = one_in(t, 2) ? 1 : extent(t, one_in(t, 2) ? 3 : 36);
    g.ins = g.groups > 3 ? ONE_OF(t, 1, 1, 1, 2, 4, 8, 16, 3) : long_extent(t, 20, 70);
    g.outs = g.groups > 3 ? ONE_OF(t, g.ins, g.ins, 2) : long_extent(t, 20, 70);
    const bool common = one_in(t, 2);
    g.kernel[0] = common ? 3 : extent(t, 4);
    g.kernel[1] = common ? 3 : extent(t, 7);
    g.window = any_window(t, g.dims, g.kernel, g.image);
    return g;
}

/* Wide enough for Winograd's tiles to pay. */
static geometry wide_geometry(trial *t) {
    bevel_window w = bevel_window_defaults();
    for (int d = 0; d < 2; d++)
        w.padding_before[d] = w.padding_after[d] = integer32(t, between(t, 0, 1));
    return (geometry){2,
                      1,
                      between(t, 60, 66),
                      between(t, 48, 70),
                      {3, 3},
                      {between(t, 3, 9), between(t, 3, 9)},
                      sized(t, &w)};
}

static void conv(trial *t) {
    const geometry g = one_in(t, 8) ? wide_geometry(t) : any_geometry(t);
    const bevel_shape channels = SHAPE(bv_product(g.groups, g.outs));
    const bevel_shape shape = g.dims == 1
                                  ? SHAPE(channels.sizes[0], g.ins, g.kernel[1])
                                  : SHAPE(channels.sizes[0], g.ins, g.kernel[0], g.kernel[1]);
    const bevel_dtype type = code_type(t);
    bevel_conv *layer = NULL;
    accepted(t, bevel_conv_create(t->context, codes(t, type, shape), along(t, type, shape, 0),
                                  one_in(t, 2) ? floats(t, channels) : NULL, g.window,
                                  integer(t, g.groups), pointer(t, &layer)));
    const int64_t images = extent(t, 2), inputs = bv_product(g.groups, g.ins);
    if (one_in(t, 8))
        accepted(t, bevel_conv_unpack(t->context, layer, output(t, type, shape),
                                      output(t, BEVEL_FLOAT32, channels),
                                      output(t, BEVEL_INT32, channels),
                                      output(t, BEVEL_FLOAT32, channels)));
    else
        run_conv(t, layer,
                 g.dims == 1 ? SHAPE(images, inputs, g.image[1])
                             : SHAPE(images, inputs, g.image[0], g.image[1]));
    bevel_conv_destroy(layer);
}

const subject quantized_subjects[] = {{"convert", convert, false}, {"choose", choose, false},
                                      {"linear", linear, false},   {"matmul", matmul, false},
                                      {"conv", conv, false},       {0}};

/* Conversions between floats and codes. */
#include "quantized.h"

const bevel_tensor *codes(trial *t, bevel_dtype type, bevel_shape shape) {
    const int64_t spread = ONE_OF(t, 0, 0, 0, 0, 0, 0, 20, 1), middle = lowest_code(type) + 128;
    return tensor(t, READ, type, shape,
                  (contents){middle - spread, middle + spread, .any_bits = spread == 0});
}

/* Round scales make ties, and a tiny one takes results far out of range. */
double any_scale(trial *t) {
    const double any = (double)between(t, 10, 300) / 1024;
    const double scales[] = {0.05, 0.1, 0.1, 0.2, any, any, 7 * any, one_in(t, 2) ? 4 : 1e-12};
    return scales[between(t, 0, COUNT(scales) - 1)];
}

static bevel_quantization any_quantization(trial *t, bevel_dtype type, double scale) {
    const int64_t any = between(t, 0, 255);
    bevel_quantization q = bevel_per_tensor((float)real(t, scale), 0);
    q.zero_point = integer32(t, lowest_code(type) + ONE_OF(t, 120, any, any, any, 0, 128, 255));
    q.convention = integer32(t, between(t, 0, 1));
    return q;
}

const bevel_quantization *per_tensor(trial *t, bevel_dtype type, double scale) {
    const bevel_quantization q = any_quantization(t, type, scale);
    return sized(t, &q);
}

const bevel_quantization *per_axis(trial *t, bevel_dtype type, bevel_shape shape, int64_t axis,
                                   bool symmetric) {
    bevel_quantization q = any_quantization(t, type, any_scale(t));
    const int lowest = lowest_code(type);
    q.zero_point = symmetric ? lowest + 128 : q.zero_point;
    if (axis >= 0) {
        const bevel_shape channels = SHAPE(shape.sizes[axis]);
        q.axis = axis_of(t, shape, axis);
        q.scales = tensor(t, ON_EITHER, float_type(t), channels, (contents){0.001, 0.2});
        if (!symmetric && !one_in(t, 4))
            q.zero_points =
                tensor(t, ON_EITHER, ONE_TYPE(t, NULL, BEVEL_INT32, BEVEL_INT64, type), channels,
                       (contents){lowest, lowest + 255, (double)ONE_OF(t, 1, 1, 255)});
    }
    return sized(t, &q);
}

quantized quantized_input(trial *t, bevel_shape shape) {
    const bevel_dtype type = code_type(t, "x");
    return (quantized){type, codes(t, type, shape), per_tensor(t, type, any_scale(t))};
}

/* ---- Cases ---- */

/* On the CPU, half are single runs of every length up to 130, for the kernels' tails. */
static bevel_shape conversion_shape(trial *t, int fewest_dims, int64_t *axis) {
    const int64_t length = between(t, 0, 259);
    const bevel_shape shape = any_shape(t, fewest_dims, 5);
    const bool one_run = length <= 130 && !t->recipe.for_gpu && !t->recipe.preset[0];
    t->channels_last = one_in(t, 4);
    *axis = named(t, "axis", one_run ? -1 : between(t, -1, shape.ndim - 1));
    return one_run ? SHAPE(length) : shape;
}

static const bevel_quantization *bad_channel(trial *t, int64_t channels) {
    static const double bad[] = {NAN, 0x1p32, 1e-40, 256, INFINITY, -129};
    const int64_t which = between(t, 0, COUNT(bad) - 1), at = between(t, 0, channels - 1);
    contents scales = {1, 2, .outlier_at = at}, zero_points = {0, 127, 127, .outlier_at = at};
    (which % 2 ? &zero_points : &scales)->outlier = bad[which];
    expect_refusal(t, BEVEL_ERROR_VALUE, which % 2 ? "zero_point[%d]" : "scale[%d]", (int)at);
    const bevel_quantization q = bevel_per_channel(
        tensor(t, READ, BEVEL_FLOAT32, SHAPE(channels), scales),
        tensor(t, READ, which == 1 ? BEVEL_INT64 : BEVEL_INT32, SHAPE(channels), zero_points), 1);
    return sized(t, &q);
}

static void quantize(trial *t) {
    int64_t axis;
    bevel_shape shape = conversion_shape(t, 0, &axis);
    const bevel_dtype from = float_type(t), to = code_type(t, "out");
    const bool is_bad = named(t, "bad_channel", 0);
    shape = is_bad ? SHAPE(3, 70) : shape;
    const bevel_quantization *q = is_bad ? bad_channel(t, 70) : per_axis(t, to, shape, axis, false);
    /* Ties at the round scales, among the values that break conversions. */
    const contents awkward = {-30, 30, 0.05, .any_bits = one_in(t, from.bits == 32 ? 8 : 2),
                              .extremes = t->recipe.purpose == TIMING ? 0 : 7};
    const bevel_tensor *x = tensor(t, READ, from, shape, awkward), *out = output(t, to, shape);
    RUN(t, bevel_quantize(t->context, x, q, out));
}

static void dequantize(trial *t) {
    int64_t axis;
    const bevel_shape shape = conversion_shape(t, 0, &axis);
    const bevel_dtype to = float_type(t), from = code_type(t, "x");
    const int exponent = (int)(between(t, 0, 40) + 28) % 41 - 28; /* past both ends of float16 */
    const bevel_quantization *q = axis < 0 ? per_tensor(t, from, ldexp(any_scale(t), exponent))
                                           : per_axis(t, from, shape, axis, false);
    const bevel_tensor *x = codes(t, from, shape);
    accepted(t, bevel_check_quantization(t->context, x, q));
    const bevel_tensor *out = output(t, to, shape);
    RUN(t, bevel_dequantize(t->context, x, q, out));
}

static void choose(trial *t) {
    int64_t axis;
    const bevel_shape shape = conversion_shape(t, 1, &axis);
    bevel_choice_options options = bevel_choice_defaults();
    options.dtype = spoils(t) ? any_type(t) : code_type(t, "out");
    options.symmetric = one_in(t, 3);
    options.per_channel = axis >= 0;
    options.axis = axis_of(t, shape, larger(axis, 0));
    options.convention = integer32(t, between(t, 0, 1));
    const double low = (double)between(t, -12, 4) / 4;
    contents c = {low, low + 2};
    if (one_in(t, 4) && elements_of(shape) > 0) {
        c.outlier = copysign(one_in(t, 2) ? NAN : INFINITY, (double)between(t, -1, 0));
        c.outlier_at = between(t, 0, smaller(elements_of(shape), INT32_MAX) - 1);
        expect_refusal(t, BEVEL_ERROR_VALUE, "x");
    }
    const bevel_shape channels = SHAPE(axis >= 0 ? shape.sizes[axis] : 1);
    const bevel_tensor *x = tensor(t, READ, float_type(t), shape, c);
    RUN(t, bevel_choose_quantization(t->context, x, sized(t, &options),
                                     output(t, BEVEL_FLOAT32, channels),
                                     output(t, BEVEL_INT32, channels)));
}

typedef struct grid {
    const bevel_grid *grid;
    bevel_shape shape, channels;
    contents values; /* ties, some outside the grid, and extremes */
} grid;

static grid any_grid(trial *t, int64_t bits) {
    const bevel_shape shape = any_shape(t, 0, 4);
    const int64_t lowest = one_in(t, 2) ? -(1 << (bits - 1)) : 0;
    const int64_t rounding = between(t, 0, BEVEL_ROUNDING_LEARNED);
    const int64_t axis = named(t, "axis", between(t, -1, shape.ndim - 1));
    const bevel_shape channels = SHAPE(axis < 0 ? 1 : shape.sizes[axis]);
    bevel_grid g = bevel_grid_of((float)real(t, 0.1), (float)real(t, 1), integer32(t, lowest),
                                 integer32(t, lowest + (1 << bits) - 1));
    g.rounding = integer32(t, rounding);
    if (axis >= 0) {
        g.axis = axis_of(t, shape, axis);
        g.scales = input(t, float_type(t), channels, 0.05, 0.2);
        if (!one_in(t, 3))
            g.zero_points = rounding < BEVEL_ROUNDING_FRACTIONAL
                                ? input(t, index_type(t), channels, 0, 1)
                                : input(t, float_type(t), channels, -2, 3);
    }
    const double reach = 0.1 * (1 << bits);
    return (grid){
        sized(t, &g), shape, channels, {-reach, reach, 0.05, .extremes = ONE_OF(t, 0, 16, 100)}};
}

static void packed(trial *t) {
    const int64_t bits = ONE_OF(t, 4, 2, 8);
    const grid g = any_grid(t, bits);
    const bevel_shape bytes = SHAPE((smaller(elements_of(g.shape), INT32_MAX) * bits + 7) / 8);
    const bool packs = named(t, "packs", 1);
    const bevel_tensor *x =
        packs ? tensor(t, READ, float_type(t), g.shape, g.values) : codes(t, BEVEL_UINT8, bytes);
    const bevel_tensor *out =
        packs ? output(t, BEVEL_UINT8, bytes) : output(t, float_type(t), g.shape);
    RUN(t, (packs ? bevel_quantize_packed : bevel_dequantize_packed)(t->context, x, g.grid,
                                                                     integer32(t, bits), out));
}

static void fake_quantize(trial *t) {
    const grid g = any_grid(t, between(t, 2, 16));
    const bevel_tensor *x = tensor(t, READ, float_type(t), g.shape, g.values);
    const bevel_tensor *out = output(t, float_type(t), g.shape);
    RUN(t, bevel_fake_quantize(t->context, x, g.grid, out,
                               one_in(t, 2) ? output(t, BEVEL_BOOL, g.shape) : NULL));
}

static void fake_quantize_backward(trial *t) {
    const bool learns = !one_in(t, 3);
    const grid g = any_grid(t, between(t, 2, 16));
    const bevel_tensor *x = tensor(t, READ, float_type(t), g.shape, g.values);
    const bevel_tensor *grad_out = floats(t, g.shape), *out = output(t, float_type(t), g.shape);
    RUN(t, bevel_fake_quantize_backward(t->context, grad_out, x, g.grid, real(t, 0.5), out,
                                        learns ? output(t, float_type(t), g.channels) : NULL,
                                        learns ? output(t, float_type(t), g.channels) : NULL));
}

static const char threaded[] = "shape=40x37x67 axis=-1,1", long_runs[] = "shape=2x3x3000 axis=-1,1";
static const char past_caches[] = "shape=33554432";

const operator_case quantized_cases[] = {
    {"quantize", quantize, 260, 60, .large = threaded, .timed = past_caches},
    {"quantize_bad_channel", quantize, 6, 6, "bad_channel=1", .check_only = true},
    {"dequantize", dequantize, 260, 60, .large = threaded, .timed = past_caches},
    {"choose_quantization", choose, 260, .edges = "shape=0 axis=-1", .large = threaded},
    {"quantize_packed", packed, 48, .large = long_runs},
    {"dequantize_packed", packed, 48, 0, "packs=0", .large = long_runs},
    {"fake_quantize", fake_quantize, 48, .large = long_runs},
    {"fake_quantize_backward", fake_quantize_backward, 48, .large = long_runs},
    {0},
};

#include <inttypes.h>

#include "quantized.h"

typedef struct conv_case {
    int64_t batch, groups, channels, columns; /* the last two of a group */
    int64_t kernel[2], image[2], out[2];
    bevel_window window;
    const bevel_tensor *x, *weight, *bias;
    bevel_quantization x_q, weight_q;
} conv_case;

typedef enum conv_kind {
    ANY,
    POINTWISE,
    STEM,
    GROUPED,
    NARROW,
    DEPTHWISE,
    DEPTHWISE_3X3,
    WIDE_3X3
} conv_kind;

static void draw_channels(fixture *f, conv_kind kind, conv_case *c) {
    c->groups = kind == GROUPED || kind == NARROW ? draw(f, 2, 6) : 1;
    c->channels = kind == STEM ? 3 : draw(f, 1, kind == POINTWISE ? 300 : 40 / c->groups);
    c->columns = draw(f, 1, 70 / c->groups);
    if (kind == NARROW) {
        c->channels = c->columns = INT64_C(2) << draw(f, 0, 3);
        c->groups = draw(f, 2, 72 / c->channels);
    } else if (kind == DEPTHWISE || kind == DEPTHWISE_3X3) {
        c->groups = draw(f, 0, 2) ? draw(f, 2, 140) : 64;
        c->channels = c->columns = 1;
    } else if (kind == WIDE_3X3) {
        c->channels = draw(f, 0, 1) ? 32 : draw(f, 33, 64);
        c->columns = draw(f, 32, 70);
    }
}

static void draw_geometry(fixture *f, conv_kind kind, conv_case *c) {
    const bool plain = kind == POINTWISE || kind == WIDE_3X3;
    c->window = bevel_window_defaults();
    c->batch = kind == WIDE_3X3 ? 1 : draw(f, 1, 2);
    for (int axis = 0; axis < 2; axis++) {
        bevel_window *w = &c->window;
        c->kernel[axis] = kind == POINTWISE ? 1 : kind >= DEPTHWISE_3X3 ? 3 : draw(f, 1, 4);
        w->stride[axis] = plain ? 1 : (int32_t)draw(f, 1, 2);
        w->dilation[axis] = plain || draw(f, 0, 2) ? 1 : 2;
        w->padding_before[axis] = kind == POINTWISE ? 0 : (int32_t)draw(f, 0, 2);
        w->padding_after[axis] = kind == POINTWISE ? 0 : (int32_t)draw(f, 0, 2);
        const int64_t spare = w->padding_before[axis] + w->padding_after[axis] -
                              (c->kernel[axis] - 1) * w->dilation[axis] - 1;
        /* Winograd's tiles need this many pixels to be chosen on every tier that has them. */
        c->image[axis] = (spare < 0 ? -spare : 1) +
                         (kind == WIDE_3X3 ? draw(f, 14, 15) : draw(f, 0, 3 + 3 * axis));
        c->out[axis] = (c->image[axis] + spare) / w->stride[axis] + 1;
    }
}

static conv_kind kind_of(const trial *t) {
    return t->index < 4 ? WIDE_3X3 : (conv_kind)(t->index % WIDE_3X3);
}

static conv_case draw_conv(trial *t, conv_kind kind) {
    fixture *f = &t->data;
    conv_case c;
    draw_channels(f, kind, &c);
    draw_geometry(f, kind, &c);
    describe(t,
             "%" PRId64 " groups of %" PRId64 " > %" PRId64 ", image %" PRId64 " x %" PRId64
             ", kernel %" PRId64 " x %" PRId64,
             c.groups, c.channels, c.columns, c.image[0], c.image[1], c.kernel[0], c.kernel[1]);
    const int64_t shape[] = {c.groups * c.columns, c.channels, c.kernel[0], c.kernel[1]};
    c.weight =
        t->index % 2 ? draw_codes(f, 4, shape) : random_weights(f, draw_code_type(f), 4, shape);
    c.weight_q = draw_weight_quantization(f, c.weight, 0);
    c.bias = draw(f, 0, 3) ? random_floats(f, -50, 50, SHAPE(shape[0])) : NULL;
    c.x = draw_codes(f, SHAPE(c.batch, c.image[0], c.image[1], c.groups * c.channels));
    c.x_q = draw_quantization(f, c.x, -1);
    return c;
}

/* A dense [N, H, W, C] as the [N, C, H, W] that a layer takes. */
typedef struct image {
    bevel_tensor tensor;
    int64_t shape[4], strides[4];
} image;

static const bevel_tensor *channels_first(const bevel_tensor *dense, image *view) {
    const int64_t *s = dense->shape;
    *view = (image){*dense, {s[0], s[3], s[1], s[2]}, {s[1] * s[2] * s[3], 1, s[2] * s[3], s[3]}};
    view->tensor.shape = view->shape;
    view->tensor.strides = view->strides;
    return &view->tensor;
}

static const bevel_tensor *blank_output(fixture *f, const conv_case *c, bevel_dtype type) {
    return blank(f, type, SHAPE(c->batch, c->out[0], c->out[1], c->groups * c->columns));
}

static bevel_conv *create(bevel_context *context, const conv_case *c) {
    bevel_conv *conv;
    must(context, bevel_conv_create(context, c->weight, &c->weight_q, c->bias, &c->window,
                                    c->groups, &conv));
    return conv;
}

static int32_t defined_sum(const conv_case *c, int64_t pixel, int64_t column) {
    const bevel_window *w = &c->window;
    const int64_t n = pixel / c->out[1] / c->out[0], taps = c->kernel[0] * c->kernel[1];
    const int32_t zero_point = zero_point_at(&c->weight_q, column);
    int32_t sum = 0;
    for (int64_t tap = 0; tap < taps; tap++) {
        const int64_t y = pixel / c->out[1] % c->out[0] * w->stride[0] +
                          tap / c->kernel[1] * w->dilation[0] - w->padding_before[0];
        const int64_t x = pixel % c->out[1] * w->stride[1] + tap % c->kernel[1] * w->dilation[1] -
                          w->padding_before[1];
        if (y < 0 || y >= c->image[0] || x < 0 || x >= c->image[1])
            continue;
        const int64_t at =
            (((n * c->image[0] + y) * c->image[1] + x) * c->groups + column / c->columns) *
            c->channels;
        for (int64_t i = 0; i < c->channels; i++)
            sum += (code_at(c->x, at + i) - c->x_q.zero_point) *
                   (code_at(c->weight, (column * c->channels + i) * taps + tap) - zero_point);
    }
    return sum;
}

/* Against the definition, since the reference shares the driver and the packing with the tiers. */
static void check_conv_sums(trial *t) {
    fixture *f = &t->data;
    const conv_case c = draw_conv(t, kind_of(t));
    const int64_t columns = c.groups * c.columns;
    const bevel_tensor *actual = blank_output(f, &c, BEVEL_INT32),
                       *expected = blank_like(f, actual);
    bevel_conv *conv = create(t->tier, &c);
    image x, out;
    must(t->tier, bevel_conv_static(t->tier, conv, channels_first(c.x, &x), &c.x_q, NULL, NULL,
                                    channels_first(actual, &out)));
    for (int64_t i = 0, count = element_count(expected); i < count; i++)
        ((int32_t *)expected->data)[i] = defined_sum(&c, i / columns, i % columns);
    expect_same(t, actual, expected);

    const bevel_tensor *unpacked = blank_like(f, c.weight);
    must(t->tier,
         bevel_conv_unpack(t->tier, conv, unpacked, blank(f, BEVEL_FLOAT32, SHAPE(columns)),
                           blank(f, BEVEL_INT32, SHAPE(columns)),
                           blank(f, BEVEL_FLOAT32, SHAPE(columns))));
    expect_same(t, unpacked, c.weight);
    bevel_conv_destroy(conv);
}

static void compare_outputs(trial *t, conv_case c, bool only_codes) {
    fixture *f = &t->data;
    const bool to_codes = only_codes || draw(f, 0, 3) > 0, dynamic = !to_codes && draw(f, 0, 1);
    const bevel_tensor *input = dynamic ? random_floats(f, -1, 3, 4, c.x->shape) : c.x;
    const bevel_tensor *actual = blank_output(f, &c, to_codes ? draw_code_type(f) : BEVEL_FLOAT32);
    const bevel_tensor *outputs[] = {actual, blank_like(f, actual)};
    const bevel_tensor *addend = random_bytes(f, draw_code_type(f), 4, actual->shape);
    const bevel_quantization addend_q = draw_quantization(f, addend, -1);
    bevel_quantization q = draw_quantization(f, actual, -1);
    q.scale *= draw(f, 0, 7) ? (float)draw(f, 1, 300) : 1e-20F; /* steps that pass int32 */

    image x, residual, out;
    bevel_conv_options options = bevel_conv_defaults();
    options.residual = !only_codes && draw(f, 0, 2) == 0 ? channels_first(addend, &residual) : NULL;
    options.residual_quantization = &addend_q;
    options.relu = draw(f, 0, 2) == 0;
    options.low = draw(f, 0, 3) ? options.low : draw_float(f, -100, 20);
    options.high = draw(f, 0, 3) ? options.high : draw_float(f, 20, 300);
    for (int i = 0; i < 2; i++) {
        bevel_context *context = i ? t->reference : t->tier;
        bevel_conv *conv = create(context, &c);
        channels_first(input, &x);
        channels_first(outputs[i], &out);
        must(context, dynamic ? bevel_conv_dynamic(context, conv, &x.tensor, &options, &out.tensor)
                              : bevel_conv_static(context, conv, &x.tensor, &c.x_q, &options,
                                                  to_codes ? &q : NULL, &out.tensor));
        bevel_conv_destroy(conv);
    }
    expect_same(t, outputs[0], outputs[1]);
}

static void check_conv_outputs(trial *t) { compare_outputs(t, draw_conv(t, kind_of(t)), false); }

/* The depthwise kernel has a loop for each kind of window, of weights and of input. */
static void check_depthwise_codes(trial *t) {
    conv_case c = draw_conv(t, t->index % 2 ? DEPTHWISE_3X3 : DEPTHWISE);
    bevel_tensor x = *c.x;
    x.dtype = t->index / 4 % 3 ? BEVEL_UINT8 : BEVEL_INT8;
    c.x = &x;
    c.x_q.zero_point = draw_zero_point(&t->data, x.dtype);
    c.weight_q.zero_points = NULL;
    c.weight_q.zero_point = lowest_code(c.weight->dtype) + (t->index / 2 % 2 ? 128 : 0);
    compare_outputs(t, c, true);
}

static void check_matmul(trial *t) {
    fixture *f = &t->data;
    const int64_t m = draw(f, 1, 15), n = draw(f, 1, t->index % 3 ? 35 : 135), k = draw(f, 0, 70);
    const int64_t of_a = draw(f, 1, 2), of_b = draw(f, 1, 2), batch = of_a > of_b ? of_a : of_b;
    const bool transposed = draw(f, 0, 1);
    describe(t, "M %" PRId64 ", N %" PRId64 ", K %" PRId64 ", transposed %d", m, n, k, transposed);
    const bevel_tensor *a = draw_codes(f, SHAPE(of_a, m, k));
    const int64_t strides[] = {k * n, transposed ? 1 : n, transposed ? k : 1};
    bevel_tensor b = *draw_codes(f, SHAPE(of_b, k, n));
    b.strides = strides;
    const bevel_quantization a_q = draw_quantization(f, a, -1),
                             b_q = draw_weight_quantization(f, &b, 2);
    const bevel_tensor *actual = blank(f, BEVEL_INT32, SHAPE(batch, m, n)),
                       *expected = blank_like(f, actual);
    must(t->tier, bevel_quantized_matmul(t->tier, a, &a_q, &b, &b_q, NULL, NULL, actual));
    for (int64_t i = 0; i < batch * m * n; i++) {
        const int64_t row = i / n % (of_a * m),
                      first = i / n / m % of_b * strides[0] + i % n * strides[2];
        int32_t sum = 0;
        for (int64_t j = 0; j < k; j++)
            sum += (code_at(a, row * k + j) - a_q.zero_point) *
                   (code_at(&b, first + j * strides[1]) - zero_point_at(&b_q, i % n));
        ((int32_t *)expected->data)[i] = sum;
    }
    expect_same(t, actual, expected);
}

const check quantized_conv_checks[] = {
    {"quantized_conv_sums", 74, check_conv_sums},
    {"quantized_conv_outputs", 74, check_conv_outputs},
    {"quantized_depthwise_codes", 24, check_depthwise_codes},
    {"quantized_matmul", 40, check_matmul},
    {0},
};

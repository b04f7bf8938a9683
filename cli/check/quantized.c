#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "quantized.h"

static bevel_dtype draw_float_type(fixture *f) {
    const bevel_dtype types[] = {BEVEL_FLOAT32, BEVEL_FLOAT32, BEVEL_FLOAT16, BEVEL_BFLOAT16};
    return types[draw(f, 0, COUNT(types) - 1)];
}

/* On the CPU the first trials take every length in turn, for the tails, and one is large enough for
 * threads. */
static int32_t draw_layout(trial *t, int64_t shape[3]) {
    fixture *f = &t->data;
    const bool one_run = !on_gpu(t) && t->index <= 130;
    shape[0] = one_run ? 1 : t->index == 131 ? 40 : draw(f, 1, 4);
    shape[1] = one_run ? 1 : t->index == 131 ? 37 : draw(f, 1, 20);
    shape[2] = one_run ? t->index : t->index == 131 ? 67 : draw(f, 1, t->small ? 20 : 80);
    const int32_t axis = one_run ? -1 : (int32_t)draw(f, -1, 2);
    describe(t, "%" PRId64 " x %" PRId64 " x %" PRId64 ", axis %d", shape[0], shape[1], shape[2],
             axis);
    return axis;
}

/* Mostly ties at a scale of 0.1, among the values that break conversions. */
static bevel_tensor *awkward_floats(fixture *f, const int64_t shape[3]) {
    const float extremes[] = {NAN,   -NAN,    INFINITY, -INFINITY, 3e9F,
                              -3e9F, FLT_MAX, -0.0F,    1e-42F,    __builtin_nansf("")};
    bevel_tensor *x = blank(f, BEVEL_FLOAT32, 3, shape);
    for (int64_t i = 0, count = element_count(x); i < count; i++)
        ((float *)x->data)[i] = draw(f, 0, 7) ? (float)draw(f, -600, 600) * 0.05F
                                              : extremes[draw(f, 0, COUNT(extremes) - 1)];
    return x;
}

/* Walks the same memory with its axes reversed, which takes the transposing copies. */
static void reverse_strides(bevel_tensor *x, int64_t strides[3]) {
    strides[0] = 1;
    strides[1] = x->shape[0];
    strides[2] = x->shape[0] * x->shape[1];
    x->strides = strides;
}

/* The scales and the zero points each stay on the host now and then. */
static bevel_quantization placed_quantization(trial *t, bevel_quantization q) {
    q.scales = draw(&t->data, 0, 2) ? placed(t, q.scales) : q.scales;
    q.zero_points = draw(&t->data, 0, 2) ? placed(t, q.zero_points) : q.zero_points;
    return q;
}

static void check_quantize(trial *t) {
    fixture *f = &t->data;
    int64_t shape[3], strides[3];
    const int32_t axis = draw_layout(t, shape);
    const bevel_dtype type = on_gpu(t) && t->index % 5 == 4 ? BEVEL_FLOAT64 : draw_float_type(f);
    bevel_tensor *x = type.bits == 32 ? awkward_floats(f, shape) : random_bytes(f, type, 3, shape);
    if (draw(f, 0, 2) == 0)
        reverse_strides(x, strides);
    bevel_tensor *actual = blank(f, draw_code_type(f), 3, shape), *expected = blank_like(f, actual);
    if (draw(f, 0, 1))
        actual->strides = expected->strides = x->strides;
    bevel_quantization q = draw_quantization(f, actual, axis);
    if (draw(f, 0, 3) == 0)
        q.zero_points = NULL;
    q.convention = (int32_t)draw(f, 0, 1);
    const bevel_quantization there = placed_quantization(t, q);
    finish(t, bevel_quantize(t->tier, placed(t, x), &there, placed(t, actual)));
    must(t->reference, bevel_quantize(t->reference, x, &q, expected));
    expect_same(t, actual, expected);
}

static void check_dequantize_to(trial *t, bevel_dtype type) {
    fixture *f = &t->data;
    int64_t shape[3], strides[3];
    const int32_t axis = draw_layout(t, shape);
    const bevel_tensor *x = random_bytes(f, draw_code_type(f), 3, shape);
    bevel_tensor *actual = blank(f, type, 3, shape), *expected = blank_like(f, actual);
    if (draw(f, 0, 2) == 0) {
        reverse_strides(actual, strides);
        expected->strides = strides;
    }
    bevel_quantization q = draw_quantization(f, x, axis);
    q.scale = ldexpf(q.scale, (int)draw(f, -28, 12)); /* past both ends of float16 */
    const bevel_quantization there = placed_quantization(t, q);
    finish(t, bevel_dequantize(t->tier, placed(t, x), &there, placed(t, actual)));
    must(t->reference, bevel_dequantize(t->reference, x, &q, expected));
    expect_same(t, actual, expected);
}

static void check_dequantize(trial *t) {
    check_dequantize_to(t, on_gpu(t) && t->index % 5 == 4 ? BEVEL_FLOAT64
                           : t->index % 3                 ? BEVEL_FLOAT32
                                                          : BEVEL_BFLOAT16);
}
static void check_to_float16(trial *t) { check_dequantize_to(t, BEVEL_FLOAT16); }

/* A GPU finds those in its own memory only while it works. */
static void check_bad_parameters(trial *t) {
    fixture *f = &t->data;
    const bevel_tensor *x = random_floats(f, -1, 1, SHAPE(3, 70)),
                       *out = blank(f, BEVEL_INT8, 2, x->shape);
    const bevel_tensor *scales = random_floats(f, 1, 2, SHAPE(70));
    const bevel_tensor *zero_points =
        blank(f, t->index % 4 == 1 ? BEVEL_INT64 : BEVEL_INT32, SHAPE(70));
    for (int64_t c = 0; c < 70; c++)
        set_value(zero_points, c, c % 2 ? 127 : -128);
    const double bad[] = {NAN, 0x1p32, 1e-40, 128, INFINITY, -129};
    set_value(t->index % 2 ? zero_points : scales, 66, bad[t->index]);
    const bevel_quantization q = bevel_per_channel(placed(t, scales), placed(t, zero_points), 1);
    const bevel_status status =
        outcome(t, bevel_quantize(t->tier, placed(t, x), &q, placed(t, out)));
    t->failed |= status != BEVEL_ERROR_VALUE ||
                 !strstr(t->message, t->index % 2 ? "zero_point[66]" : "scale[66]");
}

static void check_choose(trial *t) {
    fixture *f = &t->data;
    int64_t shape[3];
    bevel_choice_options options = bevel_choice_defaults();
    options.axis = draw_layout(t, shape);
    options.per_channel = options.axis >= 0;
    options.dtype = draw_code_type(f);
    options.symmetric = draw(f, 0, 2) == 0;
    options.convention = (int32_t)draw(f, 0, 1);
    const float low = draw_float(f, -3, 1);
    const bevel_tensor *x = random_floats(f, low, low + 2, 3, shape);
    const bool poisoned = element_count(x) > 0 && draw(f, 0, 3) == 0;
    if (poisoned)
        ((float *)x->data)[draw(f, 0, element_count(x) - 1)] =
            copysignf(draw(f, 0, 1) ? NAN : INFINITY, draw_float(f, -1, 1));

    const int64_t channels = options.per_channel ? shape[options.axis] : 1;
    const bevel_tensor *scales[2], *zero_points[2];
    bevel_context *contexts[] = {t->tier, t->reference};
    for (int i = 0; i < 2; i++) {
        scales[i] = blank(f, BEVEL_FLOAT32, SHAPE(channels));
        zero_points[i] = blank(f, BEVEL_INT32, SHAPE(channels));
        t->failed |=
            bevel_choose_quantization(contexts[i], x, &options, scales[i], zero_points[i]) !=
            (poisoned ? BEVEL_ERROR_VALUE : BEVEL_OK);
    }
    expect_same(t, scales[0], scales[1]);
    expect_same(t, zero_points[0], zero_points[1]);
}

typedef struct linear_case {
    int64_t m, n, k;
    const bevel_tensor *weight;
    bevel_quantization weight_q;
    bevel_linear_options options;
    bevel_linear *on_tier, *on_reference;
} linear_case;

static linear_case draw_linear(trial *t) {
    /* Several blocks of depth, several of rows, and enough for threads with few rows and many. */
    static const int64_t large[][3] = {
        {13, 70, 1100}, {2, 130, 1100}, {7, 19, 2100}, {203, 67, 35}};
    fixture *f = &t->data;
    linear_case c = {
        .m = t->index / 2 % 20, .n = draw(f, 1, t->index % 3 ? 35 : 135), .k = draw(f, 0, 70)};
    if (t->index / 2 < COUNT(large))
        c = (linear_case){
            .m = large[t->index / 2][0], .n = large[t->index / 2][1], .k = large[t->index / 2][2]};
    describe(t, "M %" PRId64 ", N %" PRId64 ", K %" PRId64, c.m, c.n, c.k);
    c.weight = t->index % 2 ? draw_codes(f, SHAPE(c.n, c.k))
                            : random_weights(f, draw_code_type(f), SHAPE(c.n, c.k));
    c.weight_q = draw_weight_quantization(f, c.weight, 0);
    c.options = bevel_linear_defaults();
    c.options.relu = draw(f, 0, 2) == 0;
    const bevel_tensor *bias = draw(f, 0, 3) ? random_floats(f, -50, 50, SHAPE(c.n)) : NULL;
    must(t->tier, bevel_linear_create(t->tier, c.weight, &c.weight_q, bias, &c.on_tier));
    must(t->reference,
         bevel_linear_create(t->reference, c.weight, &c.weight_q, bias, &c.on_reference));
    return c;
}

static void free_linear(const linear_case *c) {
    bevel_linear_destroy(c->on_tier);
    bevel_linear_destroy(c->on_reference);
}

/* Against the definition, since the reference shares the driver and the packing with the tiers. */
static void check_linear_sums(trial *t) {
    fixture *f = &t->data;
    const linear_case c = draw_linear(t);
    const bevel_tensor *x = draw_codes(f, SHAPE(c.m, c.k));
    const bevel_quantization x_q = draw_quantization(f, x, -1);
    const bevel_tensor *actual = blank(f, BEVEL_INT32, SHAPE(c.m, c.n)),
                       *expected = blank_like(f, actual);
    must(t->tier, bevel_linear_static(t->tier, c.on_tier, x, &x_q, &c.options, NULL, actual));
    for (int64_t n = 0; n < c.n; n++) {
        const int32_t zero_point = zero_point_at(&c.weight_q, n);
        for (int64_t m = 0; m < c.m; m++) {
            int32_t sum = 0;
            for (int64_t k = 0; k < c.k; k++)
                sum += (code_at(x, m * c.k + k) - x_q.zero_point) *
                       (code_at(c.weight, n * c.k + k) - zero_point);
            ((int32_t *)expected->data)[m * c.n + n] = c.options.relu && sum < 0 ? 0 : sum;
        }
    }
    expect_same(t, actual, expected);

    const bevel_tensor *unpacked = blank_like(f, c.weight);
    must(t->tier, bevel_linear_unpack(
                      t->tier, c.on_tier, unpacked, blank(f, BEVEL_FLOAT32, SHAPE(c.n)),
                      blank(f, BEVEL_INT32, SHAPE(c.n)), blank(f, BEVEL_FLOAT32, SHAPE(c.n))));
    expect_same(t, unpacked, c.weight);
    free_linear(&c);
}

static void check_linear_static(trial *t) {
    fixture *f = &t->data;
    const linear_case c = draw_linear(t);
    const bevel_tensor *x = draw_codes(f, SHAPE(c.m, c.k));
    const bevel_quantization x_q = draw_quantization(f, x, -1);
    const bool to_codes = draw(f, 0, 3) > 0;
    const bevel_tensor *actual =
        blank(f, to_codes ? draw_code_type(f) : BEVEL_FLOAT32, SHAPE(c.m, c.n));
    const bevel_tensor *expected = blank_like(f, actual);
    bevel_quantization q = draw_quantization(f, actual, -1);
    q.scale *= (float)draw(f, 1, 300);
    const bevel_quantization *out_q = to_codes ? &q : NULL;
    must(t->tier, bevel_linear_static(t->tier, c.on_tier, x, &x_q, &c.options, out_q, actual));
    must(t->reference,
         bevel_linear_static(t->reference, c.on_reference, x, &x_q, &c.options, out_q, expected));
    expect_same(t, actual, expected);
    free_linear(&c);
}

static void check_linear_dynamic(trial *t) {
    fixture *f = &t->data;
    const linear_case c = draw_linear(t);
    const float low = draw_float(f, -3, 1), extremes[] = {NAN, -INFINITY, 1e30F, -0.0F};
    const bevel_tensor *x = random_floats(f, low, low + 2, SHAPE(c.m, c.k));
    if (c.m * c.k > 0)
        ((float *)x->data)[draw(f, 0, c.m * c.k - 1)] = extremes[draw(f, 0, COUNT(extremes) - 1)];
    const bevel_tensor *actual = blank(f, BEVEL_FLOAT32, SHAPE(c.m, c.n)),
                       *expected = blank_like(f, actual);
    must(t->tier, bevel_linear_dynamic(t->tier, c.on_tier, x, &c.options, actual));
    must(t->reference, bevel_linear_dynamic(t->reference, c.on_reference, x, &c.options, expected));
    expect_same(t, actual, expected);
    free_linear(&c);
}

const check quantized_checks[] = {
    {"quantize", 200, check_quantize, .gpu_trials = 80},
    {"dequantize", 200, check_dequantize, .gpu_trials = 48},
    {"dequantize_float16", 200, check_to_float16, .gpu_trials = 24},
    {"quantize_bad_channel", 6, check_bad_parameters, .gpu_trials = 6},
    {"choose_quantization", 200, check_choose},
    {"linear_sums", 160, check_linear_sums},
    {"linear_static", 80, check_linear_static},
    {"linear_dynamic", 80, check_linear_dynamic},
    {0},
};

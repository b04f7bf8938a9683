#include <inttypes.h>
#include <math.h>

#include "check.h"

/* The parts of a case that the tier and the reference share. Images are [N, C, H, W]. */
typedef struct operands {
    int64_t shape[4], x_strides[4], out_strides[4];
    bool channels_last;
    bevel_tensor *x, *actual, *expected;
    bevel_quantization of_x, of_out;
} operands;

/* Runs `call`, which names `context` and `out`, on the tier and on the reference. Where it may run
 * on a GPU, it names its inputs with INPUT. */
#define COMPARE(t, o, call)                                                                        \
    for (int side = 0; side < 2; side++) {                                                         \
        bevel_context *context = side ? (t)->reference : (t)->tier;                                \
        const bevel_tensor *out = side ? (o).expected : placed(t, (o).actual);                     \
        conclude(t, side, call, (o).actual, (o).expected);                                         \
    }
#define INPUT(t, tensor) (side ? (tensor) : placed(t, tensor))

static void conclude(trial *t, bool is_reference, bevel_status status, const bevel_tensor *actual,
                     const bevel_tensor *expected) {
    if (is_reference) {
        must(t->reference, status);
        expect_same(t, actual, expected);
    } else {
        finish(t, status);
    }
}

/* Round scales make ties, and a tiny one takes results far out of range. */
static bevel_quantization draw_quantization(fixture *f, bevel_dtype type) {
    const float scales[] = {0.1F, 0.2F, 0.05F, draw_float(f, 0.01F, 0.3F),
                            draw(f, 0, 1) ? 1e-12F : 4};
    return bevel_per_tensor(scales[draw(f, 0, COUNT(scales) - 1)],
                            (int32_t)draw(f, 0, 255) - (type.code == BEVEL_CODE_INT ? 128 : 0));
}

static bevel_tensor *lay_out(bevel_tensor *images, bool channels_last, int64_t strides[4]) {
    const int64_t *shape = images->shape;
    strides[1] = 1;
    strides[3] = shape[1];
    strides[2] = shape[1] * shape[3];
    strides[0] = shape[1] * shape[3] * shape[2];
    images->strides = channels_last ? strides : NULL;
    return images;
}

/* The sizes fall on both sides of every vector width. The first two cases are enough for threads.
 */
static void draw_input(trial *t, operands *o) {
    static const int64_t channels[] = {1, 3, 8, 16, 20, 32, 47, 64, 70};
    fixture *f = &t->data;
    const bool large = t->index < 2 && !t->small;
    o->channels_last = t->index % 2;
    o->shape[1] = large ? 70 : channels[draw(f, 0, COUNT(channels) - 1)];
    o->shape[0] = o->shape[1] > 20 ? 1 : draw(f, 1, 2);
    o->shape[2] = large ? 26 : draw(f, 1, 5);
    o->shape[3] = large ? 24 : draw(f, 1, o->shape[1] < 16 ? 80 : 12);
    describe(t, "%" PRId64 " x %" PRId64 " x %" PRId64 " x %" PRId64 "%s", o->shape[0], o->shape[1],
             o->shape[2], o->shape[3], o->channels_last ? ", channels-last" : "");
    o->x = lay_out(random_bytes(f, draw_code_type(f), 4, o->shape), o->channels_last, o->x_strides);
    o->of_x = draw_quantization(f, o->x->dtype);
}

static void add_outputs(trial *t, operands *o, bevel_dtype type, const int64_t shape[4]) {
    o->actual = lay_out(blank(&t->data, type, 4, shape), o->channels_last, o->out_strides);
    o->expected = lay_out(blank(&t->data, type, 4, shape), o->channels_last, o->out_strides);
    o->of_out = draw_quantization(&t->data, type);
}

static void draw_elementwise(trial *t, operands *o) {
    draw_input(t, o);
    add_outputs(t, o, draw_code_type(&t->data), o->shape);
}

static void check_arithmetic(trial *t) {
    fixture *f = &t->data;
    operands o;
    draw_elementwise(t, &o);
    int64_t shape[4], strides[4];
    for (int d = 0; d < 4; d++)
        shape[d] = t->index % 3 < 2 && draw(f, 0, 1) ? 1 : o.shape[d];
    const bevel_tensor *b = lay_out(random_bytes(f, draw_code_type(f), 4, shape),
                                    o.channels_last != (t->index % 5 == 4), strides);
    const bevel_quantization of_b = draw_quantization(f, b->dtype);
    bevel_output_options options = bevel_output_defaults();
    options.relu = draw(f, 0, 3) == 0;
    COMPARE(t, o,
            bevel_quantized_add(context, INPUT(t, o.x), &o.of_x, INPUT(t, b), &of_b, &options,
                                &o.of_out, out));
    COMPARE(t, o,
            bevel_quantized_mul(context, INPUT(t, o.x), &o.of_x, INPUT(t, b), &of_b, &options,
                                &o.of_out, out));
}

static void check_lookup(trial *t) {
    operands o;
    draw_elementwise(t, &o);
    const bevel_tensor *table = random_bytes(&t->data, BEVEL_UINT8, SHAPE(BEVEL_LOOKUP_SIZE));
    COMPARE(t, o, bevel_quantized_lookup(context, INPUT(t, o.x), table->data, out));
    const bevel_activation clamp = bevel_activation_of(BEVEL_FUNCTION_CLAMP, -1, 3);
    must(t->tier, bevel_activation_table(t->tier, &clamp, o.x->dtype, &o.of_x, o.x->dtype, &o.of_x,
                                         table->data));
    COMPARE(t, o, bevel_quantized_lookup(context, INPUT(t, o.x), table->data, out));
}

static void check_concat(trial *t) {
    operands o;
    draw_input(t, &o);
    const int32_t axis = (int32_t)draw(&t->data, 1, 3);
    const bevel_tensor inputs[] = {*o.x, *o.x};
    bevel_shape shape;
    must(t->tier, bevel_concat_output_shape(t->tier, inputs, 2, axis, &shape));
    add_outputs(t, &o, o.x->dtype, shape.sizes);
    const bevel_quantization *quantizations[] = {&o.of_x, &o.of_out};
    COMPARE(t, o,
            bevel_quantized_concat(context, inputs, quantizations, 2, axis, NULL, &o.of_out, out));
}

static void check_pooling(trial *t) {
    fixture *f = &t->data;
    operands o;
    draw_input(t, &o);
    bevel_pool_windows pooling = bevel_pool_windows_of(2, 1);
    pooling.adaptive = t->index % 8 < 2;
    pooling.ceil_mode = draw(f, 0, 1);
    pooling.count_include_pad = draw(f, 0, 1);
    for (int d = 0; d < 2; d++) { /* the large cases have windows that overflow 16 bits */
        pooling.output_size[d] = t->index < 2 ? 1 + d : draw(f, 1, 3);
        pooling.kernel_size[d] = draw(f, 1, o.shape[2 + d] < 4 ? o.shape[2 + d] : 4);
        pooling.stride[d] = draw(f, 1, 3);
        pooling.padding[d] = draw(f, 0, pooling.kernel_size[d] / 2);
    }
    bevel_shape shape;
    must(t->tier, bevel_pool_output_shape(t->tier, o.x, &pooling, &shape));
    add_outputs(t, &o, o.x->dtype, shape.sizes);
    COMPARE(t, o, bevel_quantized_max_pool(context, o.x, &pooling, out));
    COMPARE(t, o, bevel_quantized_average_pool(context, o.x, &o.of_x, &pooling, out));
}

/* A column of such a window overflows 16 bits. */
static void check_tall_windows(trial *t) {
    operands o = {.channels_last = t->index % 2};
    o.x = lay_out(random_bytes(&t->data, draw_code_type(&t->data), SHAPE(1, 2, 600, 5)),
                  o.channels_last, o.x_strides);
    o.of_x = draw_quantization(&t->data, o.x->dtype);
    describe(t, "a window of 599 x 3");
    bevel_pool_windows pooling = bevel_pool_windows_of(2, 3);
    pooling.kernel_size[0] = 599;
    pooling.padding[1] = 1;
    add_outputs(t, &o, o.x->dtype, (int64_t[]){1, 2, 1, 2});
    COMPARE(t, o, bevel_quantized_average_pool(context, o.x, &o.of_x, &pooling, out));
}

static void check_resize(trial *t) {
    fixture *f = &t->data;
    operands o;
    draw_input(t, &o);
    const int64_t shape[] = {o.shape[0], o.shape[1], draw(f, 1, 7), draw(f, 1, 2 * o.shape[3] + 1)};
    add_outputs(t, &o, o.x->dtype, shape);
    bevel_resizing resizing = bevel_resizing_of(2, (int32_t)draw(f, 0, 1));
    COMPARE(t, o, bevel_quantized_resize(context, o.x, &o.of_x, &resizing, out));
    resizing.mode = BEVEL_RESIZE_LINEAR;
    resizing.align_corners = draw(f, 0, 1);
    COMPARE(t, o, bevel_quantized_resize(context, o.x, &o.of_x, &resizing, out));
}

static void check_norms(trial *t) {
    fixture *f = &t->data;
    operands o;
    draw_elementwise(t, &o);
    const int64_t channels = o.shape[1];
    const bool is_layer = t->index % 3 == 2;
    bevel_norm_options options = bevel_norm_defaults();
    options.weight = random_floats(f, -2, 2, SHAPE(is_layer ? o.shape[3] : channels));
    options.bias = random_floats(f, 0, 4, 1, options.weight->shape);
    options.relu = draw(f, 0, 3) == 0;
    ((float *)options.bias->data)[0] = draw(f, 0, 1) ? NAN : INFINITY;
    if (is_layer) {
        COMPARE(t, o,
                bevel_quantized_layer_norm(context, o.x, &o.of_x, 1, &options, &o.of_out, out));
    } else if (t->index < 2 || t->index % 3 == 0) {
        const int64_t groups = channels % 2 ? channels : 2;
        COMPARE(
            t, o,
            bevel_quantized_group_norm(context, o.x, &o.of_x, groups, &options, &o.of_out, out));
    } else {
        const bevel_tensor *variance = random_floats(f, 0, 4, SHAPE(channels));
        COMPARE(t, o,
                bevel_quantized_batch_norm(context, o.x, &o.of_x, options.weight, variance,
                                           &options, &o.of_out, out));
        COMPARE(t, o, bevel_quantized_prelu(context, o.x, &o.of_x, options.weight, &o.of_out, out));
    }
}

static void check_reductions(trial *t) {
    operands o;
    draw_input(t, &o);
    int64_t shape[4];
    for (int d = 0; d < 4; d++)
        shape[d] = draw(&t->data, 0, 1) ? 1 : o.shape[d];
    add_outputs(t, &o, draw_code_type(&t->data), shape);
    COMPARE(t, o, bevel_quantized_mean(context, o.x, &o.of_x, &o.of_out, out));
    COMPARE(t, o, bevel_quantized_std(context, o.x, &o.of_x, 1, &o.of_out, out));
}

static void check_ranks(trial *t) {
    fixture *f = &t->data;
    operands o;
    draw_elementwise(t, &o);
    const int32_t axis = t->index < 2 || draw(f, 0, 1) ? 1 : 3;
    o.of_out.scale = 0x1p-9F;
    COMPARE(t, o, bevel_quantized_softmax(context, o.x, &o.of_x, axis, &o.of_out, out));
    const int64_t k = o.shape[axis] = draw(f, 1, (o.shape[axis] + 3) / 4);
    const bool largest = draw(f, 0, 1);
    const bevel_tensor *top = blank(f, o.x->dtype, 4, o.shape);
    o.actual = blank(f, BEVEL_INT64, 4, o.shape);
    o.expected = blank_like(f, o.actual);
    COMPARE(t, o, bevel_quantized_top_k(context, o.x, k, axis, largest, top, out));
}

static void draw_results(fixture *f, operands *o, bevel_dtype type, int ndim,
                         const int64_t *shape) {
    o->actual = blank(f, type, ndim, shape);
    o->expected = blank_like(f, o->actual);
}

static void check_grids(trial *t) {
    fixture *f = &t->data;
    const float extremes[] = {NAN, INFINITY, -INFINITY, 3e9F, -3e9F, -0.0F};
    const int64_t shape[] = {draw(f, 1, 3), draw(f, 1, 5), t->index == 0 ? 3000 : draw(f, 1, 90)};
    const int32_t bits = 2 << t->index % 3, lowest = draw(f, 0, 1) ? 0 : -(1 << (bits - 1));
    const bevel_tensor *x = blank(f, BEVEL_FLOAT32, 3, shape),
                       *grad = random_floats(f, -1, 1, 3, shape);
    const int64_t count = element_count(x);
    for (int64_t i = 0; i < count; i++)
        ((float *)x->data)[i] = draw(f, 0, 15) ? (float)draw(f, -(2 << bits), 2 << bits) * 0.05F
                                               : extremes[draw(f, 0, COUNT(extremes) - 1)];
    bevel_grid grid = bevel_grid_of(0.1F, 1, lowest, lowest + (1 << bits) - 1);
    grid.rounding = (int32_t)draw(f, BEVEL_ROUNDING_TORCH, BEVEL_ROUNDING_LEARNED);
    grid.axis = (int32_t)draw(f, -1, 2);
    const int64_t channels = grid.axis < 0 ? 1 : shape[grid.axis];
    if (grid.axis >= 0)
        grid.scales = random_floats(f, 0.05F, 0.2F, SHAPE(channels));
    if (grid.axis >= 0 && grid.rounding >= BEVEL_ROUNDING_FRACTIONAL)
        grid.zero_points = random_floats(f, -2, 3, SHAPE(channels));
    describe(t, "%" PRId64 " floats, %d bits, axis %d, rounding %d", count, bits, grid.axis,
             grid.rounding);

    operands o;
    draw_results(f, &o, BEVEL_UINT8, SHAPE((count * bits + 7) / 8));
    COMPARE(t, o, bevel_quantize_packed(context, x, &grid, bits, out));
    const bevel_tensor *packed = o.actual;
    draw_results(f, &o, BEVEL_FLOAT32, 3, shape);
    const bevel_tensor *floats = o.actual;
    COMPARE(t, o, bevel_dequantize_packed(context, packed, &grid, bits, out));
    COMPARE(t, o, bevel_fake_quantize(context, x, &grid, out, NULL));
    COMPARE(t, o, bevel_fake_quantize_backward(context, grad, x, &grid, 1, out, NULL, NULL));
    draw_results(f, &o, bevel_dtype_of(BEVEL_CODE_BOOL, 8), 3, shape);
    COMPARE(t, o, bevel_fake_quantize(context, x, &grid, floats, out));
    draw_results(f, &o, BEVEL_FLOAT32, SHAPE(channels));
    const bevel_tensor *other = blank_like(f, o.actual);
    COMPARE(t, o, bevel_fake_quantize_backward(context, grad, x, &grid, 0.5, floats, out, other));
    COMPARE(t, o, bevel_fake_quantize_backward(context, grad, x, &grid, 0.5, floats, other, out));
}

const check quantized_operators_checks[] = {
    {"quantized_arithmetic", 48, check_arithmetic, .gpu_trials = 48},
    {"quantized_lookup", 32, check_lookup, .gpu_trials = 16},
    {"quantized_concat", 24, check_concat},
    {"quantized_pooling", 80, check_pooling},
    {"quantized_tall_windows", 2, check_tall_windows},
    {"quantized_resize", 48, check_resize},
    {"quantized_norms", 72, check_norms},
    {"quantized_reductions", 48, check_reductions},
    {"quantized_ranks", 48, check_ranks},
    {"quantized_grids", 48, check_grids},
    {0},
};

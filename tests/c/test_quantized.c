/* What only C callers can get wrong, and the internals. `bevel check` covers the kernels. */
#include "quantized/layers/linear.h"
#include "support.h"

static void misused_arguments_are_named(void **state) {
    bevel_context *context = *state;
    const int8_t weight[6] = {0};
    const int32_t zero_points[2] = {0};
    uint8_t x[3] = {0}, codes[2];
    float y[2];
    bevel_linear *linear;
    const bevel_tensor *w = TENSOR(weight, BEVEL_INT8, 2, 3), *in = TENSOR(x, BEVEL_UINT8, 3);
    bevel_quantization q = bevel_per_channel(NULL, TENSOR(zero_points, BEVEL_INT32, 2), 0);
    assert_refused(context, bevel_linear_create(context, w, &q, NULL, &linear), BEVEL_ERROR_VALUE,
                   "zero_points but no scales");
    assert_null(linear);
    q = (bevel_quantization){.scale = 1};
    assert_refused(context, bevel_linear_create(context, w, &q, NULL, &linear), BEVEL_ERROR_VALUE,
                   "quantization.size is 0");
    q = bevel_per_tensor(1, 0);
    q.convention = 2;
    assert_refused(context, bevel_check_quantization(context, w, &q), BEVEL_ERROR_VALUE,
                   "convention is 2");

    q = bevel_per_tensor(1, 0);
    assert_ok(bevel_linear_create(context, w, &q, NULL, &linear));
    assert_refused(
        context,
        bevel_linear_static(context, linear, in, &q, NULL, NULL, TENSOR(codes, BEVEL_UINT8, 2)),
        BEVEL_ERROR_VALUE, "needs its scale and zero point");
    assert_refused(
        context,
        bevel_linear_static(context, linear, in, &q, NULL, &q, TENSOR(y, BEVEL_FLOAT32, 2)),
        BEVEL_ERROR_TYPE, "out has type float32, expected uint8 or int8");
    assert_refused(context, bevel_linear_dynamic(context, NULL, in, NULL, in), BEVEL_ERROR_VALUE,
                   "linear is NULL");
    bevel_shape shape;
    assert_ok(
        bevel_linear_output_shape(context, linear, TENSOR(NULL, BEVEL_FLOAT32, 7, 0, 3), &shape));
    assert_int_equal(shape.ndim, 3);
    assert_memory_equal(shape.sizes, ((int64_t[]){7, 0, 2}), 3 * sizeof(int64_t));
    bevel_linear_destroy(linear);
}

/* The steps that the paired kernel takes for weights that alternate between two values, or 0 for
 * another kernel. Either way the sum must be exact for the largest activations. */
static int64_t paired_steps(bevel_context *context, int8_t even, int8_t odd) {
    enum { K = 64 };
    int8_t weight[K];
    uint8_t x[K];
    for (int k = 0; k < K; k++) {
        weight[k] = (int8_t)(k % 2 ? odd : even);
        x[k] = 255;
    }
    bevel_linear *linear;
    int32_t sum = 0;
    assert_ok(bevel_linear_create(context, TENSOR(weight, BEVEL_INT8, 1, K), PER_TENSOR(1, 0), NULL,
                                  &linear));
    assert_ok(bevel_linear_static(context, linear, TENSOR(x, BEVEL_UINT8, K), PER_TENSOR(1, 0),
                                  NULL, NULL, TENSOR(&sum, BEVEL_INT32, 1)));
    assert_int_equal(sum, 255 * (even + odd) * K / 2);
    const int64_t steps = linear->weights.paired_steps;
    bevel_linear_destroy(linear);
    return steps;
}

static void weights_pair_up_to_the_edge_of_saturation(void **state) {
    bevel_context *context = new_context("avx2", 1);
    const int64_t fewest = bevel_context_has_isa(context, "avx2") ? 16 : 0;
    assert_int_equal(paired_steps(context, 127, 1), fewest);
    assert_int_equal(paired_steps(context, -128, 0), fewest);
    assert_int_equal(paired_steps(context, 127, -128), fewest);
    assert_int_not_equal(paired_steps(context, 127, 2), 16);
    assert_int_not_equal(paired_steps(context, -128, -1), 16);
    assert_int_equal(paired_steps(context, 127, 127), 0);
    bevel_context_destroy(context);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(misused_arguments_are_named),
        cmocka_unit_test(weights_pair_up_to_the_edge_of_saturation),
    };
    return RUN_TESTS(tests, open_group, close_group);
}

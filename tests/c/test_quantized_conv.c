/* What only C callers can get wrong. `bevel check` covers the kernels. */
#include <stdlib.h>

#include "budget.h"

static void misused_arguments_are_named(void **state) {
    bevel_context *context = *state;
    const int8_t weight[6] = {1, 2, 3, 4, 5, 6};
    const uint8_t x[4] = {1, 0, 0, 1};
    int32_t sums[4];
    const bevel_tensor *w = TENSOR(weight, BEVEL_INT8, 2, 1, 3),
                       *in = TENSOR(x, BEVEL_UINT8, 1, 1, 4);
    const bevel_quantization q = bevel_per_tensor(1, 0);
    bevel_window window = bevel_window_defaults();
    window.padding_after[0] = 1;
    bevel_conv *conv;
    assert_refused(context, bevel_conv_create(context, w, &q, NULL, &window, 1, &conv),
                   BEVEL_ERROR_VALUE, "weight has no height");
    assert_null(conv);
    assert_refused(
        context,
        bevel_conv_create(context, TENSOR(weight, BEVEL_INT8, 2, 3), &q, NULL, NULL, 1, &conv),
        BEVEL_ERROR_VALUE, "expected 4 dimensions");

    assert_ok(bevel_conv_create(context, w, &q, NULL, NULL, 1, &conv));
    const bevel_tensor *out = TENSOR(sums, BEVEL_INT32, 1, 2, 2);
    assert_ok(bevel_conv_static(context, conv, in, &q, NULL, NULL, out));
    assert_memory_equal(sums, ((int32_t[]){1, 3, 4, 6}), sizeof sums);
    assert_refused(context, bevel_conv_static(context, NULL, in, &q, NULL, NULL, out),
                   BEVEL_ERROR_VALUE, "conv is NULL");
    bevel_conv_options options = bevel_conv_defaults();
    options.residual = TENSOR(x, BEVEL_UINT8, 1, 2, 2);
    assert_refused(context,
                   bevel_conv_static(context, conv, in, &q, &options, NULL,
                                     TENSOR(sums, BEVEL_FLOAT32, 1, 2, 2)),
                   BEVEL_ERROR_VALUE, "residual_quantization is NULL");
    assert_refused(context,
                   bevel_quantized_matmul(context, in, &q, TENSOR(x, BEVEL_UINT8, 4), NULL, NULL,
                                          NULL, TENSOR(sums, BEVEL_INT32, 1, 1)),
                   BEVEL_ERROR_VALUE, "b_quantization is NULL");
    bevel_conv_destroy(conv);
    bevel_conv_destroy(NULL);
}

/* A layer of 32 channels has Winograd's weights on x86, and one of 32 groups depthwise ones. */
static void a_failed_allocation_leaks_nothing(void **state) {
    static const int8_t weight[32 * 32 * 9];
    for (int64_t groups = 1; groups <= 32; groups *= 32)
        for (int allowed = 0, done = false; !done; allowed++) {
            budget b;
            bevel_context *context = counting_context(&b);
            bevel_conv *conv;
            b.left = allowed;
            const bevel_status status =
                bevel_conv_create(context, TENSOR(weight, BEVEL_INT8, 32, 32 / groups, 3, 3),
                                  PER_TENSOR(1, 0), NULL, NULL, groups, &conv);
            done = conv != NULL;
            assert_int_equal(status, done ? BEVEL_OK : BEVEL_ERROR_MEMORY);
            bevel_conv_destroy(conv);
            bevel_context_destroy(context);
            assert_int_equal(b.live, 0);
        }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(misused_arguments_are_named),
        cmocka_unit_test(a_failed_allocation_leaks_nothing),
    };
    return RUN_TESTS(tests, open_group, close_group);
}

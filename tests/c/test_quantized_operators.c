/* What only C callers can get wrong. `bevel check` covers the kernels. */
#include "support.h"

static const bevel_quantization *unit(void) {
    static bevel_quantization q;
    q = bevel_per_tensor(1, 0);
    return &q;
}

static void misused_arguments_are_named(void **state) {
    bevel_context *context = *state;
    uint8_t in[8] = {0}, result[8], table[BEVEL_LOOKUP_SIZE];
    const float floats[2] = {1, 1};
    const bevel_tensor *x = TENSOR(in, BEVEL_UINT8, 1, 2, 2, 2),
                       *out = TENSOR(result, BEVEL_UINT8, 1, 2, 2, 2);
    const bevel_quantization along = bevel_per_channel(TENSOR(floats, BEVEL_FLOAT32, 2), NULL, 1);
    memset(result, 0xa5, sizeof result);
    assert_refused(context, bevel_quantized_add(context, x, unit(), x, NULL, NULL, unit(), out),
                   BEVEL_ERROR_VALUE, "the quantization of b is NULL");
    assert_refused(context, bevel_quantized_mul(context, x, &along, x, unit(), NULL, unit(), out),
                   BEVEL_ERROR_VALUE, "a is quantized along an axis");
    assert_refused(context, bevel_quantized_lookup(context, x, NULL, out), BEVEL_ERROR_VALUE,
                   "table is NULL");
    const bevel_activation unknown = bevel_activation_of(99, 0, 0);
    assert_refused(
        context,
        bevel_activation_table(context, &unknown, BEVEL_UINT8, unit(), BEVEL_INT8, unit(), table),
        BEVEL_ERROR_VALUE, "function is 99");
    bevel_quantization older = along; /* which ends before its scales */
    older.size = offsetof(bevel_quantization, scales);
    const bevel_activation identity = bevel_activation_of(BEVEL_FUNCTION_IDENTITY, 0, 0);
    assert_ok(
        bevel_activation_table(context, &identity, BEVEL_UINT8, &older, BEVEL_INT8, unit(), table));
    assert_refused(context, bevel_quantized_concat(context, x, NULL, 1, 0, NULL, unit(), out),
                   BEVEL_ERROR_VALUE, "quantizations is NULL");
    const bevel_pool_windows four = bevel_pool_windows_of(4, 1);
    assert_refused(context, bevel_quantized_max_pool(context, x, &four, out), BEVEL_ERROR_VALUE,
                   "dims is 4");
    assert_refused(context, bevel_quantized_max_pool(context, x, NULL, out), BEVEL_ERROR_VALUE,
                   "pooling is NULL");
    const bevel_resizing trilinear = bevel_resizing_of(3, BEVEL_RESIZE_LINEAR);
    assert_refused(context, bevel_quantized_resize(context, x, unit(), &trilinear, out),
                   BEVEL_ERROR_VALUE, "one or two dimensions");
    assert_refused(context, bevel_quantized_layer_norm(context, x, unit(), 5, NULL, unit(), out),
                   BEVEL_ERROR_VALUE, "dims is 5");
    assert_refused(context,
                   bevel_quantized_mean(context, x, unit(), unit(), TENSOR(result, BEVEL_UINT8, 2)),
                   BEVEL_ERROR_VALUE, "1 for each reduced dimension");
    for (size_t i = 0; i < sizeof result; i++)
        assert_int_equal(result[i], 0xa5);
}

static void grids_are_checked(void **state) {
    bevel_context *context = *state;
    float values[3] = {-9, 1, 9}, grad[3], one;
    uint8_t packed[2];
    const bevel_tensor *x = TENSOR(values, BEVEL_FLOAT32, 3), *out = TENSOR(packed, BEVEL_UINT8, 2);
    bevel_grid grid = bevel_grid_of(1, 0, -7, 7);
    assert_ok(bevel_quantize_packed(context, x, &grid, 4, out));
    assert_memory_equal(packed, ((uint8_t[]){0x19, 0x07}), sizeof packed);
    assert_refused(context, bevel_quantize_packed(context, x, &grid, 3, out), BEVEL_ERROR_VALUE,
                   "bits is 3");
    assert_refused(context, bevel_quantize_packed(context, x, &grid, 2, out), BEVEL_ERROR_VALUE,
                   "do not fit 2 bits");
    assert_refused(context,
                   bevel_fake_quantize_backward(context, x, x, &grid, 1,
                                                TENSOR(grad, BEVEL_FLOAT32, 3),
                                                TENSOR(&one, BEVEL_FLOAT32, 1), NULL),
                   BEVEL_ERROR_VALUE, "grad_zero_points is NULL");
    grid.rounding = 4;
    assert_refused(context, bevel_fake_quantize(context, x, &grid, x, NULL), BEVEL_ERROR_VALUE,
                   "rounding is 4");
}

static void any_table_may_be_looked_up(void **state) {
    uint8_t table[BEVEL_LOOKUP_SIZE], in[300], result[300];
    for (int i = 0; i < BEVEL_LOOKUP_SIZE; i++) /* a clamp, but for one entry */
        table[i] = (uint8_t)(i == 200 ? 7 : i < 10 ? 10 : i);
    for (size_t i = 0; i < sizeof in; i++)
        in[i] = (uint8_t)i;
    assert_ok(bevel_quantized_lookup(*state, TENSOR(in, BEVEL_UINT8, 300), table,
                                     TENSOR(result, BEVEL_UINT8, 300)));
    for (size_t i = 0; i < sizeof in; i++)
        assert_int_equal(result[i], table[in[i]]);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(misused_arguments_are_named),
        cmocka_unit_test(grids_are_checked),
        cmocka_unit_test(any_table_may_be_looked_up),
    };
    return RUN_TESTS(tests, open_group, close_group);
}

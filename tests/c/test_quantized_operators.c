/* What only C callers can get wrong. `bevel check` covers the kernels. */
#include "support.h"

#include <fenv.h>
#include <pthread.h>

#include "quantized/pooling.h"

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

/* Each bit of `n` changes one of the things that a table depends on. */
static bool table_is_right(bevel_context *context, int n) {
    const int multiplies = n & 1, relu = n >> 1 & 1, x_flip = n & 4 ? 128 : 0,
              flip = n & 8 ? 128 : 0;
    const int x_scale = n & 16 ? 2 : 1, per_unit = n & 32 ? 2 : 1, alpha = (n >> 6 & 3) - 1;
    const int x_zero = 100 + (n >> 8 & 3), zero = 110 + (n >> 10 & 1);
    bevel_activation activation =
        bevel_activation_of(multiplies ? BEVEL_FUNCTION_MUL : BEVEL_FUNCTION_ADD, (float)alpha, 0);
    activation.relu = relu;
    uint8_t table[BEVEL_LOOKUP_SIZE];
    bool right = bevel_activation_table(
                     context, &activation, x_flip ? BEVEL_INT8 : BEVEL_UINT8,
                     PER_TENSOR((float)x_scale, x_zero - x_flip), flip ? BEVEL_INT8 : BEVEL_UINT8,
                     PER_TENSOR(1 / (float)per_unit, zero - flip), table) == BEVEL_OK;
    for (int b = 0; b < BEVEL_LOOKUP_SIZE && right; b++) {
        const int x = ((b ^ x_flip) - x_zero) * x_scale, y = multiplies ? x * alpha : x + alpha;
        right = table[b] == (bv_clamp(y * per_unit + zero, relu ? zero : 0, 255) ^ flip);
    }
    return right;
}

static void *count_wrong_tables(void *wrong) {
    bevel_context *context = new_context(NULL, 1);
    for (int n = 0; n < 2 * 2048; n++) /* each twice, and more of them than the cache holds */
        *(int *)wrong += !table_is_right(context, n / 2);
    bevel_context_destroy(context);
    return NULL;
}

static void threads_share_the_cache_of_tables(void **state) {
    int wrong[2] = {0};
    pthread_t other;
    assert_int_equal(pthread_create(&other, NULL, count_wrong_tables, &wrong[0]), 0);
    count_wrong_tables(&wrong[1]);
    pthread_join(other, NULL);
    assert_int_equal(wrong[0] + wrong[1], 0);
}

static void a_table_does_not_outlive_its_rounding_mode(void **state) {
    const bevel_activation add = bevel_activation_of(BEVEL_FUNCTION_ADD, 0.25F, 0);
    uint8_t table[BEVEL_LOOKUP_SIZE];
    static const int modes[] = {FE_UPWARD, FE_TONEAREST};
    for (int i = 0; i < BV_COUNT(modes); i++) {
        fesetround(modes[i]);
        assert_ok(
            bevel_activation_table(*state, &add, BEVEL_UINT8, unit(), BEVEL_UINT8, unit(), table));
    }
    assert_int_equal(table[7], 7);
}

static void a_plan_runs_again_on_other_data(void **state) {
    enum { PLANES = 20 };
    bevel_context *context = *state;
    const bevel_pool_windows windows = bevel_pool_windows_of(2, 2);
    const bv_images x = {PLANES, {1, 2, 2}, 1}, out = {PLANES, {1, 1, 1}, 1};
    const int64_t mark = bv_scratch_mark(context);
    bv_pooling_plan plan;
    void *scratch;
    assert_ok(bv_plan_pooling(context, &windows, true, &x, bv_qparams_of(1, 0, 0), &out, &plan));
    assert_ok(bv_scratch_take(context, plan.scratch, 1, &scratch));
    for (int round = 0; round < 2; round++) {
        uint8_t codes[4 * PLANES], means[PLANES];
        for (int i = 0; i < 4 * PLANES; i++)
            codes[i] = (uint8_t)(2 * i + round);
        bv_run_pooling(context, &plan, codes, means, scratch);
        for (int plane = 0; plane < PLANES; plane++)
            assert_int_equal(means[plane], 8 * plane + 3 + round);
    }
    bv_scratch_rewind(context, mark);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(misused_arguments_are_named),
        cmocka_unit_test(grids_are_checked),
        cmocka_unit_test(any_table_may_be_looked_up),
        cmocka_unit_test(threads_share_the_cache_of_tables),
        cmocka_unit_test(a_table_does_not_outlive_its_rounding_mode),
        cmocka_unit_test(a_plan_runs_again_on_other_data),
    };
    return RUN_TESTS(tests, open_group, close_group);
}

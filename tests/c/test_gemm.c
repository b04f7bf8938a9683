/* The matrix driver without a source or an epilogue: strided batches in, strided batches out. */
#include "core/context.h"
#include "dispatch/float_gemm_f32.h"
#include "dispatch/int8_gemm.h"
#include "gemm/gemm.h"
#include "gemm/pack.h"
#include "support.h"

enum { PRODUCTS = 3, GAP = 5, UNTOUCHED = -7 };

/* Small whole numbers, whose sums are exact in either type. */
static int a_at(int64_t product, int64_t row, int64_t k) {
    return (int)((product + row * 3 + k) % 7);
}
static int b_at(int64_t matrix, int64_t column, int64_t k) {
    return (int)((matrix * 2 + column + k * 5) % 9) - 4;
}

static void store(void *array, int64_t index, int size, int value) {
    if (size == 1)
        ((int8_t *)array)[index] = (int8_t)value;
    else if (size == 2)
        ((int16_t *)array)[index] = (int16_t)value;
    else
        ((float *)array)[index] = (float)value;
}

/* Products lie side by side in each row, as attention's heads do. A ends with its last element. */
static void check_product(bevel_context *context, const bv_microkernel *kernel, int64_t rows,
                          int64_t columns, int64_t depth) {
    static const int64_t matrix_of_product[PRODUCTS] = {1, 0, 1};
    const bool is_float = kernel->b_size == 4;
    const int64_t a_stride = PRODUCTS * depth + GAP, c_stride = PRODUCTS * columns + GAP;
    const int64_t strip_bytes = bv_gemm_strip_bytes(kernel, depth);
    const int64_t matrix_bytes = bv_ceil_div(columns, kernel->tile_columns) * strip_bytes;
    char *a = malloc((rows * a_stride - GAP) * kernel->a_size), *packed = malloc(2 * matrix_bytes),
         *b = malloc(columns * depth * kernel->b_size);
    int32_t *c = malloc(rows * c_stride * sizeof *c);
    memset(a, 0xff, (rows * a_stride - GAP) * kernel->a_size); /* NaN, as floats */
    for (int64_t i = 0; i < rows * PRODUCTS * depth; i++)
        store(a, i / (PRODUCTS * depth) * GAP + i, kernel->a_size,
              a_at(i / depth % PRODUCTS, i / depth / PRODUCTS, i % depth));
    for (int64_t matrix = 0; matrix < 2; matrix++) {
        for (int64_t i = 0; i < columns * depth; i++)
            store(b, i, kernel->b_size, b_at(matrix, i / depth, i % depth));
        bv_gemm_pack(context, kernel, columns, depth, b, packed + matrix * matrix_bytes);
    }
    for (int64_t i = 0; i < rows * c_stride; i++)
        c[i] = UNTOUCHED;

    const bv_gemm gemm = {
        .kernel = kernel,
        .products = PRODUCTS,
        .rows = rows,
        .columns = columns,
        .depth = depth,
        .a = {.row_stride = a_stride * kernel->a_size, .product_stride = depth * kernel->a_size},
        .b = {strip_bytes, matrix_of_product},
        .c = {.row_stride = c_stride * 4, .product_stride = columns * 4}};
    bv_gemm_plan plan;
    void *scratch;
    bv_plan_gemm(context, &gemm, &plan);
    assert_ok(bv_scratch_take(context, plan.scratch, 1, &scratch));
    bv_run_gemm(context, &plan, (bv_gemm_operands){a, packed, .c = c}, scratch);
    bv_scratch_rewind(context, 0);

    for (int64_t i = 0; i < rows * c_stride; i++) {
        const int64_t product = i % c_stride / columns, column = i % c_stride % columns;
        int32_t expected = product < PRODUCTS ? 0 : UNTOUCHED;
        for (int64_t k = 0; k < depth && product < PRODUCTS; k++)
            expected +=
                a_at(product, i / c_stride, k) * b_at(matrix_of_product[product], column, k);
        if (is_float && product < PRODUCTS)
            memcpy(&expected, &(float){(float)expected}, sizeof expected);
        assert_memory_equal(&c[i], &expected, sizeof expected);
    }
    free(a), free(b), free(packed), free(c);
}

static void strided_batches_equal_the_plain_loop(void **state) {
    static const int64_t shapes[][3] = {{1, 1, 1}, {7, 16, 9}, {50, 70, 1100}, {200, 33, 27}};
    bevel_context_options options = bevel_context_defaults();
    options.threads = 3;
    bevel_context *context;
    assert_ok(bevel_context_create(&options, &context));
    for (int i = 0; i < 2 * BV_COUNT(shapes); i++) {
        const bv_tier_set tiers = i % 2 ? context->tiers : 0;
        const int64_t *shape = shapes[i / 2];
        check_product(context, &bv_float_gemm_f32_for(tiers)->kernel, shape[0], shape[1], shape[2]);
        check_product(context, &bv_int8_gemm_for(tiers)->kernel, shape[0], shape[1], shape[2]);
    }
    bevel_context_destroy(context);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(strided_batches_equal_the_plain_loop)};
    return RUN_TESTS(tests, NULL, NULL);
}

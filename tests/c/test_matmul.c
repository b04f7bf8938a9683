/* The float product of networks has its reference's bits on every tier, in every tile. */
#include "core/context.h"
#include "dense/matmul.h"
#include "support.h"

enum { PRODUCTS = 2, GAP = 3, RUNS = 3 };

typedef struct product {
    bv_matmul matmul;
    bv_matmul_operands operands;
} product;

/* No longer than they must be, so that a sanitizer sees any stray access. */
static float *new_floats(int64_t count) {
    static uint32_t state = 1;
    float *x = malloc(count * sizeof *x);
    for (int64_t i = 0; i < count; i++) {
        state = state * 1664525 + 1013904223;
        x[i] = (float)(state >> 8) * 0x1p-23F - 1;
    }
    return x;
}

static const float *row_of_a(const product *p, int64_t index, int64_t row) {
    return p->operands.a + index * p->matmul.a.product + row * p->matmul.a.row;
}

static void locate(const void *job, int64_t index, int64_t row, int64_t rows, const float **runs) {
    const product *p = job;
    for (int64_t i = 0; i < rows * RUNS; i++)
        runs[i] = row_of_a(p, index, row + i / RUNS) + i % RUNS * (p->matmul.depth / RUNS);
}

static void copy_rows(const void *job, int64_t index, int64_t row, int64_t rows, float *a,
                      int64_t a_stride, void *workspace) {
    const product *p = job;
    for (int64_t r = 0; r < rows; r++)
        memcpy(a + r * a_stride, row_of_a(p, index, row + r), p->matmul.depth * sizeof *a);
}

/* The residual is what `c` holds, if there is one. */
static void multiply(bevel_context *context, product p, bool adds, float *c) {
    bv_matmul_plan plan;
    void *scratch;
    p.operands.c = c;
    p.operands.residual = adds ? c : NULL;
    p.operands.job = &p;
    bv_plan_matmul(context, &p.matmul, &plan);
    assert_ok(bv_scratch_take(context, plan.scratch, 1, &scratch));
    bv_run_matmul(context, &plan, p.operands, scratch);
    bv_scratch_rewind(context, 0);
}

static void check_product(bevel_context *context, bevel_context *plain, int64_t rows,
                          int64_t columns, int64_t depth, int variant) {
    static const bv_activation activations[] = {{BV_ACTIVATION_NONE},
                                                {BV_ACTIVATION_CLAMP, 0, 0.5F},
                                                {BV_ACTIVATION_HARD_SWISH, 1.F / 6, 0.5F},
                                                {BV_ACTIVATION_NONE},
                                                {BV_ACTIVATION_GELU}};
    const bv_matmul_strides a = {depth + GAP, rows * (depth + GAP)};
    const bv_matmul_strides c = {PRODUCTS * columns + GAP, columns};
    const int64_t count = rows * c.row - GAP, packed = bv_panel_floats(depth, columns);
    float *x = new_floats(PRODUCTS * a.product - GAP), *w = new_floats(depth * columns),
          *panels = new_floats(packed), *bias = new_floats(PRODUCTS * columns),
          *expected = new_floats(count), *got = malloc(count * sizeof *got);
    memcpy(got, expected, count * sizeof *got);
    bv_pack_matrix(context, depth, columns, bv_row_major(w, BV_F32, columns * 4), panels,
                   depth * BV_PANEL);
    product p = {{PRODUCTS, rows, columns, depth, a, c, c, .bias_stride = columns,
                  .activation = activations[variant % 5], .after = activations[variant % 7 / 5]},
                 {x, panels, variant % 4 ? bias : NULL}};
    multiply(plain, p, variant % 2, expected);
    p.matmul.runs = RUNS;
    p.matmul.locate = variant % 3 == 1 ? locate : NULL;
    p.matmul.source = variant % 3 == 2 ? copy_rows : NULL;
    multiply(context, p, variant % 2, got);
    assert_memory_equal(got, expected, count * sizeof *got);
    free(x), free(w), free(panels), free(bias), free(expected), free(got);
}

static void every_tile_equals_the_reference(void **state) {
    static const int64_t widths[] = {1, 4, 8, 11, 16, 24, 29, 32, 48, 64, 83};
    bevel_context *plain = new_context("scalar", 1);
    int variant = 0;
    for (int64_t rows = 1; rows <= 13; rows++)
        for (int i = 0; i < BV_COUNT(widths); i++)
            check_product(*state, plain, rows, widths[i], 9, variant++);
    /* Deep enough to be cut inside a run, and tall enough for several blocks. */
    for (int i = 0; i < 6; i++) {
        check_product(*state, plain, 14, 70 + 2 * i, 420, variant++);
        check_product(*state, plain, 203, 32, 6, variant++);
    }
    bevel_context_destroy(plain);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(every_tile_equals_the_reference)};
    return RUN_TESTS(tests, open_group, close_group);
}

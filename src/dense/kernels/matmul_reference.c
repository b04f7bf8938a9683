#include "dense/kernels/matmul.h"

#include <math.h>

static void multiply_row(const bv_matmul_block *block, int64_t row, int64_t column) {
    const int64_t count = bv_min(BV_PANEL, block->columns - column);
    const int64_t runs = block->a_runs ? block->runs : 1, run_depth = block->depth / runs;
    const float *b = block->b + column / BV_PANEL * block->panel_stride;
    float sums[BV_PANEL] = {0};
    if (block->start)
        memcpy(sums, block->start + row * block->start_stride + column, count * sizeof(float));
    else if (block->bias)
        memcpy(sums, block->bias + column, count * sizeof(float));
    for (int64_t run = 0; run < runs; run++) {
        const float *a =
            block->a_runs ? block->a_runs[row * runs + run] : block->a + row * block->a_stride;
        for (int64_t k = 0; k < run_depth; k++, b += BV_PANEL)
            for (int64_t n = 0; n < count; n++)
                sums[n] = fmaf(a[k], b[n], sums[n]);
    }
    for (int64_t n = 0; n < count; n++) {
        float y = bv_activate(block->activation, block->blank ? sums[n] + 0 : sums[n]);
        if (block->residual)
            y += block->residual[row * block->residual_stride + column + n];
        block->c[row * block->c_stride + column + n] = bv_activate(block->after, y);
    }
}

static void multiply(const bv_matmul_block *block) {
    for (int64_t column = 0; column < block->columns; column += BV_PANEL)
        for (int64_t row = 0; row < block->rows; row++)
            multiply_row(block, row, column);
}

const bv_matmul_kernel BV_TIERED(bv_matmul_kernel) = {multiply, 1, BV_PANEL};

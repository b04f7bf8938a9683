#include "core/element.h"
#include "gemm/kernel.h"

enum { COLUMNS = 16 };

static void multiply(const bv_gemm_strip *strip) {
    for (int64_t row = 0; row < strip->rows; row++) {
        const real *a = (const real *)(strip->a + row * strip->a_stride),
                   *b = (const real *)strip->b;
        real *c = (real *)((char *)strip->c + row * strip->c_stride), sums[COLUMNS] = {0};
        if (strip->accumulate)
            memcpy(sums, c, sizeof sums);
        if (strip->carried)
            memcpy(sums, strip->carried + row * strip->carried_stride, sizeof sums);
        for (int n = 0; n < COLUMNS && strip->biases; n++)
            sums[n] = ((const real *)strip->biases)[row];
        for (int64_t k = 0; k < strip->depth; k++)
            for (int n = 0; n < COLUMNS; n++)
                sums[n] += a[k] * b[k * COLUMNS + n];
        memcpy(c, sums, sizeof sums);
    }
}

const bv_float_gemm BV_TIERED(BV_TYPED(bv_float_gemm)) = {{
    .multiply = multiply,
    .tile_rows = 1,
    .tile_columns = COLUMNS,
    .k_group = 1,
    .k_step = 1,
    .block_depth = 256,
    .a_size = sizeof(real),
    .b_size = sizeof(real),
    .c_size = sizeof(real),
}};

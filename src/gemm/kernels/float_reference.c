#include "core/element.h"
#include "gemm/microkernel.h"

enum { COLUMNS = 16 };

static void multiply(const bv_gemm_strip *strip) {
    BV_ASSERT(bv_strip_fits(strip, COLUMNS, 1));
    for (int64_t row = 0; row < strip->rows; row++) {
        const real *a = (const real *)(strip->a + row * strip->a_stride),
                   *b = (const real *)strip->b;
        char *c = (char *)strip->c + row * strip->c_stride;
        real sums[COLUMNS] = {0};
        if (strip->accumulate)
            memcpy(sums, c, sizeof sums);
        for (int64_t k = 0; k < strip->depth; k++)
            for (int n = 0; n < COLUMNS; n++)
                sums[n] += a[k] * b[k * COLUMNS + n];
        for (int n = 0; n < COLUMNS; n++)
            if (strip->carried)
                sums[n] += ((const real *)(strip->carried + row * strip->carried_stride))[n];
            else if (strip->biases)
                sums[n] += ((const real *)strip->biases)[row];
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

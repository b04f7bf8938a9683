#include "gemm/microkernel.h"

enum { COLUMNS = 16 };

static void multiply(const bv_gemm_strip *strip) {
    BV_ASSERT(bv_strip_fits(strip, COLUMNS, 1));
    for (int64_t row = 0; row < strip->rows; row++) {
        const uint8_t *a = (const uint8_t *)strip->a + row * strip->a_stride;
        const int8_t *b = (const int8_t *)strip->b;
        uint32_t *c = (uint32_t *)((char *)strip->c + row * strip->c_stride), sums[COLUMNS] = {0};
        for (int64_t k = 0; k < strip->depth; k++)
            for (int n = 0; n < COLUMNS; n++)
                sums[n] += (uint32_t)(int16_t)(a[k] * b[k * COLUMNS + n]);
        for (int n = 0; n < COLUMNS; n++)
            c[n] = sums[n] + (strip->accumulate ? c[n] : 0);
    }
}

const bv_int8_gemm bv_int8_gemm_scalar = {
    .kernel = {.multiply = multiply,
               .tile_rows = 1,
               .tile_columns = COLUMNS,
               .k_group = 1,
               .k_step = 1,
               .block_depth = 1024,
               .a_size = 1,
               .b_size = 1,
               .c_size = 4},
};

/* int8 products with smmla, which multiplies two rows by two columns over eight k. */
#include "gemm/microkernel.h"
#include "simd/simd.h"

/* 24 sums, 3 registers of A and one of B. */
enum { ROW_PAIRS = 3, COLUMN_PAIRS = 8, K_GROUP = 8, TILE_COLUMNS = 2 * COLUMN_PAIRS };

BV_INLINE void store_row(const bv_gemm_strip *strip, int64_t row, int column, uint64x2_t sums) {
    uint32_t *c = (uint32_t *)((char *)strip->c + row * strip->c_stride) + column;
    if (row < strip->rows)
        vu32_store(c, strip->accumulate ? vu32_load(c) + (vu32)sums : (vu32)sums);
}

BV_INLINE void tile(const bv_gemm_strip *strip, int64_t row, int pairs) {
    const int8_t *a[2 * ROW_PAIRS], *b = (const int8_t *)strip->b;
    int32x4_t sums[ROW_PAIRS][COLUMN_PAIRS] = {0};
    BV_UNROLL
    for (int r = 0; r < 2 * pairs; r++) /* an odd last row pairs with itself */
        a[r] = (const int8_t *)strip->a + bv_min(row + r, strip->rows - 1) * strip->a_stride;

    for (int64_t k = 0; k < strip->depth; k += K_GROUP, b += K_GROUP * TILE_COLUMNS) {
        int8x16_t rows[ROW_PAIRS];
        BV_UNROLL
        for (int p = 0; p < pairs; p++)
            rows[p] = vcombine_s8(vld1_s8(a[2 * p] + k), vld1_s8(a[2 * p + 1] + k));
        BV_UNROLL
        for (int n = 0; n < COLUMN_PAIRS; n++) {
            const int8x16_t columns = vld1q_s8(b + n * V_BYTES);
            BV_UNROLL
            for (int p = 0; p < pairs; p++)
                sums[p][n] = vmmlaq_s32(sums[p][n], rows[p], columns);
        }
    }
    BV_UNROLL
    for (int p = 0; p < pairs; p++) {
        BV_UNROLL
        for (int n = 0; n < COLUMN_PAIRS; n += 2) {
            const uint64x2_t left = (uint64x2_t)sums[p][n], right = (uint64x2_t)sums[p][n + 1];
            store_row(strip, row + 2 * p, 2 * n, vzip1q_u64(left, right));
            store_row(strip, row + 2 * p + 1, 2 * n, vzip2q_u64(left, right));
        }
    }
}

static void multiply(const bv_gemm_strip *strip) {
    BV_ASSERT(bv_strip_fits(strip, TILE_COLUMNS, K_GROUP));
    for (int64_t row = 0; row < strip->rows; row += 2 * ROW_PAIRS) {
        if (strip->rows - row <= 2)
            tile(strip, row, 1);
        else if (strip->rows - row <= 4)
            tile(strip, row, 2);
        else
            tile(strip, row, ROW_PAIRS);
    }
}

const bv_int8_gemm BV_TIERED(bv_int8_gemm) = {
    .kernel = {.multiply = multiply,
               .tile_rows = 2 * ROW_PAIRS,
               .tile_columns = TILE_COLUMNS,
               .k_group = K_GROUP,
               .k_step = K_GROUP,
               .block_depth = 1024,
               .a_size = 1,
               .b_size = 1,
               .c_size = 4},
    .signed_a = true,
};

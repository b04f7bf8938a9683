/* Exact int8 products on x86 without VNNI. vpmaddubsw would clip pairs of products to 16 bits, so
 * both sides are widened for vpmaddwd. Weights stay 8 bits wide in memory. */
#include "simd/simd.h"

enum { TILE_ROWS = 4, TILE_VECTORS = 2, K_GROUP = 2, A_SIZE = 2, B_SIZE = 1 };

BV_INLINE vu8 load_a(const char *group) { return (vu8)vi32_broadcast(group); }
BV_INLINE vu8 load_b(const char *groups) { return (vu8)vi16_load_i8(groups); }

/* Assembly, because GCC otherwise regroups the additions of an unrolled loop and spills. */
BV_INLINE vu32 multiply_add(vu32 sums, vu8 a, vu8 b) {
    __asm__("vpaddd %1, %0, %0" : "+v"(sums) : "v"(vi16_dot((vi16)a, (vi16)b)));
    return sums;
}

#include "gemm/outer_product.h"

/* Many rows use Winograd's inner product (1968). For groups of k called 0 and 1,
 *
 *     (a0 + b1) . (a1 + b0) = a0 . b0 + a1 . b1  +  a0 . a1  +  b0 . b1
 *
 * and the last two terms belong to a row alone and to a column alone. This trades half of the
 * multiplications for additions, which every vector pipe can do. The operands need 10 bits. */
enum { K_STEP = 2 * K_GROUP, BLOCK_DEPTH = (16 << 10) / (TILE_COLUMNS * 2) };

typedef struct wide_strip {
    vi16 b[BLOCK_DEPTH / K_STEP][2][TILE_VECTORS];
    vu32 column_excess[TILE_VECTORS];
} wide_strip;

static void widen_strip(const bv_gemm_strip *strip, wide_strip *wide) {
    vu32 excess[TILE_VECTORS] = {0};
    const char *b = strip->b;
    for (int64_t step = 0; step < strip->depth / K_STEP; step++, b += K_STEP * TILE_COLUMNS) {
        BV_UNROLL
        for (int v = 0; v < TILE_VECTORS; v++) {
            const vi16 b0 = vi16_load_i8(b + v * B_VECTOR_BYTES);
            const vi16 b1 = vi16_load_i8(b + (TILE_VECTORS + v) * B_VECTOR_BYTES);
            wide->b[step][0][v] = b0;
            wide->b[step][1][v] = b1;
            excess[v] += vi16_dot(b0, b1);
        }
    }
    memcpy(wide->column_excess, excess, sizeof excess);
}

BV_INLINE void winograd_tile(const bv_gemm_strip *strip, const wide_strip *wide, int64_t row,
                             int rows) {
    uint32_t *c = (uint32_t *)strip->c + row * TILE_COLUMNS;
    vu32 sums[TILE_ROWS][TILE_VECTORS];
    const char *a[TILE_ROWS];
    BV_UNROLL
    for (int r = 0; r < rows; r++) {
        a[r] = strip->a + (row + r) * strip->a_stride;
        BV_UNROLL
        for (int v = 0; v < TILE_VECTORS; v++)
            sums[r][v] =
                (strip->accumulate ? vu32_load(c + r * TILE_COLUMNS + v * V_LANES) : (vu32){0}) -
                wide->column_excess[v];
    }
    const int64_t steps = strip->depth / K_STEP;
#pragma GCC unroll 4
    for (int64_t step = 0; step < steps; step++) {
        BV_UNROLL
        for (int r = 0; r < rows; r++) {
            const char *groups = a[r] + step * K_STEP * A_SIZE;
            const vi16 a0 = (vi16)load_a(groups), a1 = (vi16)load_a(groups + K_GROUP * A_SIZE);
            BV_UNROLL
            for (int v = 0; v < TILE_VECTORS; v++)
                sums[r][v] = multiply_add(sums[r][v], (vu8)(a0 + wide->b[step][1][v]),
                                          (vu8)(a1 + wide->b[step][0][v]));
        }
    }
    BV_UNROLL
    for (int r = 0; r < rows; r++) {
        BV_UNROLL
        for (int v = 0; v < TILE_VECTORS; v++)
            vu32_store(c + r * TILE_COLUMNS + v * V_LANES, sums[r][v]);
    }
}

static void winograd(const bv_gemm_strip *strip) {
    wide_strip wide;
    widen_strip(strip, &wide);
    int64_t row = 0;
    for (; row + TILE_ROWS <= strip->rows; row += TILE_ROWS)
        winograd_tile(strip, &wide, row, TILE_ROWS);
    for (; row < strip->rows; row++)
        winograd_tile(strip, &wide, row, 1);
}

static uint32_t widen_row(const uint8_t *codes, int64_t depth, void *row) {
    enum { STEP = V_BYTES / 2 };
    typedef uint64_t steps_of_k __attribute__((vector_size(sizeof(vi16))));
    vu32 excess = {0};
    for (int64_t k = 0; k < depth; k += STEP) {
        const vu8 bytes = vu8_load_part(codes + k, depth - k);
        const vi16 wide = vi16_load_u8(&bytes);
        vu8_store_part((int16_t *)row + k, (vu8)wide, (depth - k) * A_SIZE);
        excess += vi16_dot(wide, (vi16)((steps_of_k)wide >> 32)); /* a0 . a1, and a1 . 0 */
    }
    return vu32_sum(excess);
}

const bv_int8_gemm BV_TIERED(bv_int8_gemm) = {
    .kernel = {.multiply = winograd,
               .multiply_few = outer_product,
               .few_rows = 2 * TILE_ROWS,
               .tile_rows = TILE_ROWS,
               .tile_columns = TILE_COLUMNS,
               .k_group = K_GROUP,
               .k_step = K_STEP,
               .block_depth = BLOCK_DEPTH,
               .a_size = A_SIZE,
               .b_size = B_SIZE,
               .c_size = 4},
    .widen_row = widen_row,
};

/* int8 products on x86 without VNNI, for weights that pair up as pairing.h describes. It takes
 * three instructions for four k, where int8_madd.c takes four. */
#include "gemm/kernel.h"
#include "gemm/pairing.h"
#include "simd/simd.h"

/* Wide, so that one shuffle serves many columns. Beside the sums, four registers are in use. */
enum {
    TILE_VECTORS = 4,
    TILE_ROWS = V_REGISTERS == 16 ? 3 : 6,
    TILE_COLUMNS = TILE_VECTORS * V_LANES
};

/* Assembly, so that the weights stay a memory operand: no register is left to hold them. */
BV_INLINE vu32 multiply_add(vu32 sums, vu8 a, const vu8 *weights, vi16 ones) {
    vu32 products;
    __asm__("vpmaddubsw %3, %2, %1\n\t"
            "vpmaddwd %4, %1, %1\n\t"
            "vpaddd %1, %0, %0"
            : "+v"(sums), "=&v"(products)
            : "v"(a), "m"(*weights), "v"(ones));
    return sums;
}

BV_INLINE void tile(const bv_gemm_strip *strip, int64_t row, int rows, int vectors) {
    const bv_paired_strip *paired = (const bv_paired_strip *)strip->b;
    const bv_paired_step *step = bv_paired_steps(paired, TILE_COLUMNS), *end = step + paired->steps;
    const vu8 *weights = (const vu8 *)paired->weights;
    const vi16 ones = (vi16){0} + 1;
    vu32 sums[TILE_ROWS][TILE_VECTORS] = {0};
    const char *a[TILE_ROWS];
    BV_UNROLL
    for (int r = 0; r < rows; r++)
        a[r] = strip->a + (row + r) * strip->a_stride;

    for (; step < end; step++, weights += TILE_VECTORS) {
        const vu8 picks = (vu8)vi32_broadcast(step->picks);
        BV_UNROLL
        for (int r = 0; r < rows; r++) {
            const vu8 group = vu8_shuffle_16(vu8_broadcast_16(a[r] + step->window), picks);
            BV_UNROLL
            for (int v = 0; v < vectors; v++)
                sums[r][v] = multiply_add(sums[r][v], group, weights + v, ones);
        }
    }
    BV_UNROLL
    for (int r = 0; r < rows; r++) {
        BV_UNROLL
        for (int v = 0; v < vectors; v++)
            vu32_store((char *)strip->c + (row + r) * strip->c_stride + v * V_BYTES, sums[r][v]);
    }
}

BV_INLINE void multiply_rows(const bv_gemm_strip *given, int vectors) {
    const bv_gemm_strip copy = *given, *strip = &copy; /* which no store to C can change */
    int64_t row = 0;
    for (; row + TILE_ROWS <= strip->rows; row += TILE_ROWS)
        tile(strip, row, TILE_ROWS, vectors);
    for (; row + 2 <= strip->rows; row += 2)
        tile(strip, row, 2, vectors);
    if (row < strip->rows)
        tile(strip, row, 1, vectors);
}

static void multiply(const bv_gemm_strip *strip) {
    if (strip->columns <= V_LANES)
        multiply_rows(strip, 1);
    else if (strip->columns <= 2 * V_LANES)
        multiply_rows(strip, 2);
    else if (strip->columns <= 3 * V_LANES)
        multiply_rows(strip, 3);
    else
        multiply_rows(strip, TILE_VECTORS);
}

const bv_int8_gemm BV_TIERED(bv_int8_paired) = {
    .kernel = {.multiply = multiply,
               .tile_rows = TILE_ROWS,
               .tile_columns = TILE_COLUMNS,
               .k_group = 4,
               .k_step = BV_WINDOW,
               .a_size = 1,
               .b_size = 1,
               .c_size = 4},
};

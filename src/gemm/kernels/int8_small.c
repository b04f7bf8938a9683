/* The kernels of small_codes.h. Eight k take 4.4 instructions. */
#include "gemm/small_codes.h"
#include "simd/bytes.h"

/* ---- The microkernel ---- */

/* The 16-bit sums have the registers, and the others stay in C. */
enum {
    STRIP_VECTORS = 4,
    STRIP_COLUMNS = STRIP_VECTORS * V_LANES,
    TILE_SUMS = V_REGISTERS / 2,
    MOST_ROWS = 4,
    GROUP_BYTES = BV_BOUNDED_GROUP * STRIP_COLUMNS,
};

/* Assembly keeps this order, which needs no spills. */
BV_INLINE void multiply_add(vi16 *sums, bool first, vu8 a, const vu8 *weights, int vectors) {
    vi16 products[STRIP_VECTORS];
    BV_UNROLL
    for (int v = 0; v < vectors; v++)
        __asm__ volatile("vpmaddubsw %2, %1, %0" : "=v"(products[v]) : "v"(a), "v"(weights[v]));
    BV_UNROLL
    for (int v = 0; v < vectors; v++)
        if (first)
            sums[v] = products[v];
        else
            __asm__ volatile("vpaddw %1, %0, %0" : "+v"(sums[v]) : "v"(products[v]));
}

BV_INLINE void multiply_group(const char *a, int64_t a_stride, const vu8 *b, int rows, int vectors,
                              vi16 sums[][STRIP_VECTORS]) {
    BV_UNROLL
    for (int64_t step = 0; step < BV_BOUNDED_GROUP / 4; step++) {
        vu8 weights[STRIP_VECTORS];
        BV_UNROLL
        for (int v = 0; v < vectors; v++) {
            weights[v] = b[step * STRIP_VECTORS + v];
            __asm__ volatile("" : "+v"(weights[v]));
        }
        BV_UNROLL
        for (int r = 0; r < rows; r++) {
            vu8 quad_of_k = (vu8)vi32_broadcast(a + r * a_stride + 4 * step);
            BV_UNROLL
            for (int v = 0; v < vectors; v += 2)
                multiply_add(&sums[r][v], step == 0, quad_of_k, &weights[v],
                             (int)bv_min(vectors - v, 2));
        }
    }
}

BV_INLINE void multiply_tile(const bv_gemm_strip *strip, int64_t row, int rows, int vectors,
                             int64_t prefetches, bv_prefetcher *ahead) {
    const char *a = strip->a + row * strip->a_stride, *end = a + strip->depth;
    vu32 *c = (vu32 *)strip->c + row * STRIP_VECTORS;
    BV_UNROLL
    for (int i = 0; i < rows * vectors; i++)
        if (!strip->accumulate)
            c[i / vectors * STRIP_VECTORS + i % vectors] = (vu32){0};
    for (const char *b = strip->b; a < end; a += BV_BOUNDED_GROUP, b += GROUP_BYTES) {
        vi16 sums[MOST_ROWS][STRIP_VECTORS];
        for (int64_t i = 0; i < prefetches; i++)
            bv_prefetch_step(ahead);
        multiply_group(a, strip->a_stride, (const vu8 *)b, rows, vectors, sums);
        __asm__ volatile("" : "+r"(c) : : "memory"); /* or GCC would keep C in registers too */
        BV_UNROLL
        for (int i = 0; i < rows * vectors; i++)
            c[i / vectors * STRIP_VECTORS + i % vectors] +=
                vi16_dot(sums[i / vectors][i % vectors], (vi16){0} + 1);
    }
}

/* The strip comes by value, so that stores to C cannot be thought to change it. */
BV_INLINE void multiply_rows(bv_gemm_strip strip, int vectors) {
    const int rows = (int)bv_min(TILE_SUMS / vectors, MOST_ROWS);
    bv_prefetcher ahead = bv_prefetcher_for(&strip, rows, GROUP_BYTES);
    const int64_t prefetches = bv_ceil_div(ahead.pace, BV_CACHE_LINE);
    ahead.pace = bv_ceil_div(ahead.pace, bv_max(prefetches, 1));
    int64_t row = 0;
    for (; row + rows <= strip.rows; row += rows)
        multiply_tile(&strip, row, rows, vectors, prefetches, &ahead);
    for (; row < strip.rows; row++)
        multiply_tile(&strip, row, 1, vectors, prefetches, &ahead);
}

static void multiply(const bv_gemm_strip *strip) {
    enum { STRIP_BYTES = STRIP_COLUMNS * sizeof(uint32_t) };
    BV_ASSERT(bv_strip_fits(strip, STRIP_COLUMNS, BV_BOUNDED_GROUP));
    BV_ASSERT(strip->c_stride == STRIP_BYTES);
    if (strip->columns <= V_LANES)
        multiply_rows(*strip, 1);
    else if (strip->columns <= 2 * V_LANES)
        multiply_rows(*strip, 2);
    else if (strip->columns <= 3 * V_LANES)
        multiply_rows(*strip, 3);
    else
        multiply_rows(*strip, STRIP_VECTORS);
}

/* ---- Checking rows. A 16-bit lane holds half of a sum of squares, rounded up, and saturates. ----
 */

enum { ROWS = 8, HALF_LIMIT = INT16_MAX };

/* Halves are at most 127, since the instruction takes them as signed. So a code of 255 comes out
 * 128 short, and a set holds at most one without passing the limit. */
enum { SHORTFALL = 128 };

BV_INLINE vu8 half_squares(vu8 codes) {
    vu8 halves, squares;
    __asm__("vpavgb %2, %1, %0"
            : "=v"(halves)
            : "v"(vu8_min(codes, vu8_splat(254))), "v"((vu8){0}));
    __asm__("vpmaddubsw %2, %1, %0" : "=v"(squares) : "v"(codes), "v"(halves));
    return squares;
}

/* Adds neighbouring pieces of `a`, and then those of `b`. */
BV_INLINE vu8 add_neighbouring(vu8 a, vu8 b, int piece_bytes) {
    vu8 even, odd;
    vu8_deal(a, b, piece_bytes, &even, &odd);
    return (vu8)vi16_add((vi16)even, (vi16)odd);
}

/* Each 32 bits of the result have the two sets of one group of one row. The first half of the
 * vector has rows 0 to 3, again and again, and the second has the others. */
BV_INLINE vi16 sum_sets(const char *const rows[ROWS], int64_t k, int64_t count) {
    vu8 pairs[ROWS / 2];
    BV_UNROLL
    for (int i = 0; i < ROWS; i += 2)
        pairs[i / 2] = add_neighbouring(half_squares(vu8_load_part(rows[i] + k, count)),
                                        half_squares(vu8_load_part(rows[i + 1] + k, count)), 4);
    return (vi16)add_neighbouring(add_neighbouring(pairs[0], pairs[1], 4),
                                  add_neighbouring(pairs[2], pairs[3], 4), QUAD_BYTES);
}

static int64_t find_large_rows(const char *a, int64_t a_stride, int64_t count, int64_t depth,
                               int32_t *large) {
    int64_t found = 0;
    for (int64_t first = 0; first < count; first += ROWS) {
        const char *rows[ROWS];
        BV_UNROLL
        for (int i = 0; i < ROWS; i++)
            rows[i] = a + bv_min(first + i, count - 1) * a_stride;
        vi16 is_large = {0};
        int64_t k = 0;
        for (; k + V_BYTES <= depth; k += V_BYTES)
            is_large |= sum_sets(rows, k, V_BYTES) >= HALF_LIMIT - SHORTFALL;
        if (k < depth)
            is_large |= sum_sets(rows, k, depth - k) >= HALF_LIMIT - SHORTFALL;
        if (!vu8_signs((vu8)is_large))
            continue;
        for (int i = 0; i < bv_min(ROWS, count - first); i++) {
            const int lane = i / 4 * V_LANES / 2 + i % 4;
            if (((vi32)is_large)[lane] | ((vi32)is_large)[lane + V_LANES / 2 - 4])
                large[found++] = (int32_t)(first + i);
        }
    }
    return found;
}

const bv_small_codes_kernels BV_TIERED(bv_small_codes_kernels) = {
    .gemm.kernel = {.multiply = multiply,
                    .tile_rows = MOST_ROWS,
                    .tile_columns = STRIP_COLUMNS,
                    .k_group = 4,
                    .k_step = BV_BOUNDED_GROUP,
                    .block_depth = (16 << 10) / STRIP_COLUMNS,
                    .a_size = 1,
                    .b_size = 1,
                    .c_size = 4},
    .find_large_rows = find_large_rows,
};

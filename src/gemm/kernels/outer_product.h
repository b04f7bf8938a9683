/* The register tile that most kernels share: each step broadcasts one group of k from every row of
 * A against the vectors of one row of B. A kernel's source defines the following, then includes
 * this:
 *
 *   TILE_ROWS (at most 6), TILE_VECTORS (at most 4), K_GROUP, A_SIZE, B_SIZE, C_SIZE
 *   vu8 load_a(const char *group), vu8 load_b(const char *groups)
 *   vu32 multiply_add(vu32 sums, vu8 a, vu8 b)
 *
 * With PREFETCHES_B defined, the tile also prefetches the strip's next_b. With FUSED_EPILOGUE
 * defined, the source goes on to define `struct tile_epilogue`, `first_sums` and `end_tile`, and C
 * is not used. With FLOAT_SUMS defined, it also defines `vu32 add(vu32 sums, vu8 addend)`, for the
 * strip's `biases` and `carried`.
 */
#ifndef BEVEL_GEMM_OUTER_PRODUCT_H
#define BEVEL_GEMM_OUTER_PRODUCT_H

#include "gemm/microkernel.h"
#include "simd/simd.h"

enum {
    C_LANES = V_BYTES / C_SIZE,
    TILE_COLUMNS = TILE_VECTORS * C_LANES,
    B_VECTOR_BYTES = C_LANES * K_GROUP * B_SIZE,
    /* In a step, so that even two tiles skip no line between them. */
    PREFETCHES = TILE_VECTORS * B_VECTOR_BYTES > 2 * BV_CACHE_LINE ? 2 : 1
};

typedef struct tile_epilogue tile_epilogue;

#ifdef FUSED_EPILOGUE
BV_INLINE vu32 first_sums(const bv_gemm_strip *strip, const tile_epilogue *fused, int64_t row,
                          int v);
BV_INLINE void end_tile(const bv_gemm_strip *strip, const tile_epilogue *fused, int64_t row,
                        int rows, int vectors, vu32 sums[][TILE_VECTORS]);
#else
BV_INLINE vu32 first_sums(const bv_gemm_strip *strip, const tile_epilogue *fused, int64_t row,
                          int v) {
    const char *c = (char *)strip->c + row * strip->c_stride;
#ifdef FLOAT_SUMS
    /* C may be a result, far from the cache. A test for that would have GCC copy each tile. */
    __builtin_prefetch(c + v * V_BYTES, 1);
#endif
    return strip->accumulate ? vu32_load(c + v * V_BYTES) : (vu32){0};
}

#ifdef FLOAT_SUMS
/* Adds a matrix, or one value for each row. */
BV_INLINE void add_to_tile(const char *from, int64_t stride, bool broadcasts, int rows, int vectors,
                           vu32 sums[][TILE_VECTORS]) {
    BV_UNROLL
    for (int r = 0; r < rows; r++, from += stride) {
        BV_UNROLL
        for (int v = 0; v < vectors; v++)
            sums[r][v] = add(sums[r][v], broadcasts ? load_a(from) : vu8_load(from + v * V_BYTES));
    }
}
#endif

BV_INLINE void end_tile(const bv_gemm_strip *strip, const tile_epilogue *fused, int64_t row,
                        int rows, int vectors, vu32 sums[][TILE_VECTORS]) {
    char *c = (char *)strip->c + row * strip->c_stride;
#ifdef FLOAT_SUMS
    if (strip->carried)
        add_to_tile(strip->carried + row * strip->carried_stride, strip->carried_stride, false,
                    rows, vectors, sums);
    else if (strip->biases)
        add_to_tile(strip->biases + row * C_SIZE, C_SIZE, true, rows, vectors, sums);
#endif
    BV_UNROLL
    for (int r = 0; r < rows; r++) {
        BV_UNROLL
        for (int v = 0; v < vectors; v++)
            vu32_store(c + r * strip->c_stride + v * V_BYTES, sums[r][v]);
    }
}
#endif

BV_INLINE void outer_product_tile(const bv_gemm_strip *strip, const tile_epilogue *fused,
                                  int64_t row, int rows, int vectors, bv_prefetcher *ahead) {
    vu32 sums[TILE_ROWS][TILE_VECTORS];
    const char *a[TILE_ROWS];
    BV_UNROLL
    for (int r = 0; r < rows; r++) {
        a[r] = strip->a + (row + r) * strip->a_stride;
        BV_UNROLL
        for (int v = 0; v < vectors; v++)
            sums[r][v] = first_sums(strip, fused, row + r, v);
    }
    const char *b = strip->b;
    const int64_t a_bytes = strip->depth * A_SIZE;
    for (int64_t at = 0; at < a_bytes; at += K_GROUP * A_SIZE, b += TILE_VECTORS * B_VECTOR_BYTES) {
#ifdef PREFETCHES_B
        bv_prefetch_step(ahead);
        if (PREFETCHES > 1)
            bv_prefetch_step(ahead);
#endif
        vu8 weights[TILE_VECTORS];
        BV_UNROLL
        for (int v = 0; v < vectors; v++)
            weights[v] = load_b(b + v * B_VECTOR_BYTES);
        BV_UNROLL
        for (int r = 0; r < rows; r++) {
            const vu8 group = load_a(a[r] + at);
            BV_UNROLL
            for (int v = 0; v < vectors; v++)
                sums[r][v] = multiply_add(sums[r][v], group, weights[v]);
        }
    }
    end_tile(strip, fused, row, rows, vectors, sums);
}

/* Edge tiles get code of their own, so that they cost no more than their size. */
BV_INLINE void outer_product_rows(const bv_gemm_strip *given, const tile_epilogue *fused,
                                  int vectors) {
    BV_ASSERT(bv_strip_fits(given, vectors * C_LANES, K_GROUP));
    const bv_gemm_strip copy = *given, *strip = &copy; /* which no store to C can change */
    bv_prefetcher ahead =
        bv_prefetcher_for(strip, TILE_ROWS, TILE_VECTORS * B_VECTOR_BYTES / PREFETCHES);
    int64_t row = 0;
    for (; row + TILE_ROWS <= strip->rows; row += TILE_ROWS)
        outer_product_tile(strip, fused, row, TILE_ROWS, vectors, &ahead);
    const int64_t left = strip->rows - row;
    if (left == 1)
        outer_product_tile(strip, fused, row, 1, vectors, &ahead);
    else if (left == 2)
        outer_product_tile(strip, fused, row, 2, vectors, &ahead);
    else if (left == 3)
        outer_product_tile(strip, fused, row, 3, vectors, &ahead);
    else if (left == 4 && TILE_ROWS > 4)
        outer_product_tile(strip, fused, row, 4, vectors, &ahead);
    else if (left == 5 && TILE_ROWS > 5)
        outer_product_tile(strip, fused, row, 5, vectors, &ahead);
}

#ifndef FUSED_EPILOGUE
static void outer_product(const bv_gemm_strip *strip) {
    const int64_t vectors = bv_ceil_div(strip->columns, C_LANES);
    if (vectors == 1)
        outer_product_rows(strip, NULL, 1);
    else if (vectors == 2 && TILE_VECTORS > 2)
        outer_product_rows(strip, NULL, 2);
    else if (vectors == 3 && TILE_VECTORS > 3)
        outer_product_rows(strip, NULL, 3);
    else
        outer_product_rows(strip, NULL, TILE_VECTORS);
}
#endif

/* The fields of a bv_microkernel that follow from the tile. */
#define OUTER_PRODUCT_KERNEL(depth)                                                                \
    {                                                                                              \
        .multiply = outer_product, .tile_rows = TILE_ROWS, .tile_columns = TILE_COLUMNS,           \
        .k_group = K_GROUP, .k_step = K_GROUP, .block_depth = (depth), .a_size = A_SIZE,           \
        .b_size = B_SIZE, .c_size = C_SIZE                                                         \
    }

#endif

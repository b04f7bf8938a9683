/* What a microkernel is to the driver: C[rows][columns] = A[rows][depth] x B[depth][columns].
 *
 * A is row-major. B is packed in strips of `tile_columns` columns, each laid out as
 * [depth / k_group][tile_columns][k_group] and padded with zeros. */
#ifndef BEVEL_GEMM_MICROKERNEL_H
#define BEVEL_GEMM_MICROKERNEL_H

#include "core/base.h"

/* One call's work: all the rows of a block against one strip of B. */
typedef struct bv_gemm_strip {
    int64_t rows, columns, depth; /* depth is a multiple of k_step */
    const char *a;
    int64_t a_stride; /* in bytes */
    const char *b;
    const char *next_b; /* the next part of B, to prefetch; or NULL */
    void *c;            /* [rows][tile_columns]; what lies past `columns` is unspecified */
    int64_t c_stride;   /* in bytes */
    bool accumulate;    /* add to c instead of replacing it */
    /* A float kernel adds one of these at the end, if given: a value for each row, or earlier sums,
     * which may be c. A long sum that is carried so is more accurate than one that accumulates. */
    const char *biases, *carried;
    int64_t carried_stride;
} bv_gemm_strip;

/* Without prefetching, the first register tile would wait for B and the others leave memory idle.
 * So each step of each tile prefetches its share of the next part of B, into L2. */
typedef struct bv_prefetcher {
    uintptr_t address; /* never read, so it may pass the end */
    int64_t pace;
} bv_prefetcher;

BV_INLINE bv_prefetcher bv_prefetcher_for(const bv_gemm_strip *strip, int tile_rows,
                                          int step_bytes) {
    if (!strip->next_b)
        return (bv_prefetcher){(uintptr_t)strip->a, 0};
    return (bv_prefetcher){(uintptr_t)strip->next_b,
                           bv_ceil_div(step_bytes, bv_ceil_div(strip->rows, tile_rows))};
}

BV_INLINE void bv_prefetch_step(bv_prefetcher *prefetcher) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    __builtin_prefetch((const void *)prefetcher->address, 0, 2);
    prefetcher->address += prefetcher->pace;
}

typedef struct bv_microkernel {
    void (*multiply)(const bv_gemm_strip *strip);
    int tile_rows, tile_columns;
    int k_group, k_step;
    int block_depth;            /* a strip this deep stays in cache; 0 if strips cannot be cut */
    int fewest_block_rows;      /* for rows too long to take the driver's default, or 0 */
    int a_size, b_size, c_size; /* bytes per element */
} bv_microkernel;

/* What every microkernel assumes. */
BV_INLINE bool bv_strip_fits(const bv_gemm_strip *strip, int tile_columns, int k_step) {
    return strip->rows > 0 && strip->columns > 0 && strip->columns <= tile_columns &&
           strip->depth % k_step == 0;
}

/* The tables of the float kernels have nothing else to hold. */
typedef struct bv_float_gemm {
    bv_microkernel kernel;
} bv_float_gemm;

/* 8-bit activations times int8 weights. Sums wrap modulo 2^32 and never saturate. */
typedef struct bv_int8_gemm {
    bv_microkernel kernel;
    bool signed_a; /* A holds int8. Otherwise it holds uint8, as int16 if `a_size` is 2. */
    bool is_vnni;  /* it is the tile of int8_vnni.h */
    const struct bv_int8_gemm *paired; /* a faster kernel for weights that pair up: see pairing.h */
    /* A faster one still: see bounded.h. Its sums are those of A less 128. */
    const struct bv_int8_gemm *bounded;
} bv_int8_gemm;

#endif

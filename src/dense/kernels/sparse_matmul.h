/* The product of matmul.h for an A that is largely zeros, as it is after a ReLU. Leaving out their
 * terms changes no bit if B is finite, so a worker may choose it block by block. */
#pragma once

#include "dense/kernels/matmul.h"

enum { BV_SPARSE_COLUMNS = 64, BV_SPARSE_DEPTH = 64 /* the bits of a mask */ };

/* Each run of A starts a new mask. */
static inline int64_t bv_masks_per_row(int64_t depth, int64_t runs) {
    return runs * bv_ceil_div(depth / runs, BV_SPARSE_DEPTH);
}

/* A block's `runs` is at least 1, and its masks are [masks of a row][rows]. */
typedef struct bv_sparse_matmul_kernel {
    /* Marks what is not zero in A. Gives up if there are too few zeros to gain by. */
    bool (*mark)(const bv_matmul_block *block, uint64_t *masks);
    /* For BV_SPARSE_COLUMNS, with `sums` for as many and no `start`. Returns how many rows it
     * finished: it stops at a sum of -0, which the terms left out could have made +0. */
    int64_t (*multiply)(const bv_matmul_block *block, const uint64_t *masks);
} bv_sparse_matmul_kernel;

/* The float32 microkernel of networks:
 *
 *     C = after(activation(bias + A B) + residual)
 *
 * Each sum starts from its bias, and is one chain of fused multiply-adds in k order. So its bits
 * depend on neither the tier nor the tile that it falls in. */
#pragma once

#include "core/base.h"
#include "dense/activation.h"

enum {
    BV_PANEL = 16, /* the columns in a panel of B: see panels.h */
    BV_MATMUL_TILE_ROWS = 6,
    BV_MATMUL_FEW_ROWS = 2, /* these get wider tiles, to hide the latency of their few chains */
};

/* One thread's work, of any size. Strides count floats. Nothing outside the operands is touched. */
typedef struct bv_matmul_block {
    int64_t rows, columns, depth;
    const float *a;
    int64_t a_stride;
    /* Or an indirection: [rows][runs] pointers, each to depth / runs floats. */
    const float *const *a_runs;
    int64_t runs;
    /* A run of zeros, which a tile leaves out where all its rows have it; or NULL. B must then be
     * finite, and a sum of -0 becomes +0, so that no bit shows what was left out. */
    const float *blank;
    const float *b; /* [ceil(columns / 16)][depth][16] */
    int64_t panel_stride;
    const float *bias;     /* [columns], or NULL */
    const float *residual; /* or NULL. It may be c */
    int64_t residual_stride;
    float *c;
    int64_t c_stride;
    bv_activation activation, after;
    /* Room for [rows][tile_columns], which lets a deep B be cut to fit the cache; or NULL. */
    float *sums;
    /* Sums to continue in place of the bias, in rows of whole panels; or NULL. They may be c. */
    const float *start;
    int64_t start_stride;
    const float *next_b; /* the next call's, to prefetch; or NULL for the panels after these */
} bv_matmul_block;

typedef struct bv_matmul_kernel {
    void (*multiply)(const bv_matmul_block *block);
    int tile_rows, tile_columns;
} bv_matmul_kernel;

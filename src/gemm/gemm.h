/* The blocked matrix driver. It owns the blocking and the threads. An operator supplies A, a block
 * at a time, and takes C, a strip at a time, so neither ever exists as a whole. */
#ifndef BEVEL_GEMM_GEMM_H
#define BEVEL_GEMM_GEMM_H

#include "bevel/core.h"
#include "gemm/kernel.h"

/* The rows that a worker is multiplying. */
typedef struct bv_gemm_block {
    int64_t row, rows;
    void *row_notes; /* `row_note_size` bytes a row, for the source to leave to the sink */
    void *workspace; /* `workspace_size` bytes */
} bv_gemm_block;

typedef struct bv_gemm {
    const bv_gemm_kernel *kernel;
    int64_t rows, columns, depth;
    const void *packed_b;
    int64_t strip_bytes;
    int64_t row_note_size, workspace_size;
    /* Writes the block's rows of A. The driver pads them with zeros to a multiple of k_step. */
    void (*source)(const void *job, const bv_gemm_block *block, char *a, int64_t a_stride);
    /* Takes finished sums, as [block->rows][tile_columns]. */
    void (*sink)(const void *job, const bv_gemm_block *block, int64_t column, int64_t columns,
                 const void *c);
    const void *job;
} bv_gemm;

bevel_status bv_gemm_run(bevel_context *context, const bv_gemm *gemm);

static inline int64_t bv_gemm_strip_bytes(const bv_gemm_kernel *kernel, int64_t depth) {
    return bv_product(bv_round_up(depth, kernel->k_step),
                      (int64_t)kernel->tile_columns * kernel->b_size);
}

/* Between packed B and `weights`, a dense [columns][depth] matrix. */
void bv_gemm_pack(bevel_context *context, const bv_gemm_kernel *kernel, int64_t columns,
                  int64_t depth, const void *weights, void *packed);
void bv_gemm_unpack(const bv_gemm_kernel *kernel, int64_t columns, int64_t depth,
                    const void *packed, void *weights);

#endif

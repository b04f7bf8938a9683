/* The blocked matrix driver. It owns the blocking and the threads. An operator supplies A, a block
 * at a time, and takes C, a strip at a time, so neither ever exists as a whole. */
#ifndef BEVEL_GEMM_GEMM_H
#define BEVEL_GEMM_GEMM_H

#include "bevel/core.h"
#include "core/copy.h"
#include "gemm/kernel.h"

/* The rows that a worker is multiplying. */
typedef struct bv_gemm_block {
    int64_t group, row, rows, depth;
    void *row_notes; /* `row_note_size` bytes a row, for the source to leave to the sink */
    void *workspace; /* `workspace_size` bytes */
} bv_gemm_block;

typedef struct bv_gemm {
    const bv_gemm_kernel *kernel;
    int64_t groups; /* separate products of this size, whose strips follow each other */
    int64_t rows, columns, depth;
    int64_t fewest_rows; /* that a block should have, if its rows are very long; or 0 */
    const void *packed_b;
    int64_t strip_bytes;
    const int64_t *b_of_group; /* whose strips each group takes; NULL for its own */
    bool cheap_source;         /* it only copies */
    bool unpadded_a; /* what lies past the depth needs no clearing, as for integers against zeros */
    /* Where one group's unpadded A lies in memory already, the source is asked only for the blocks
     * that go past `ready_rows`. Those rows must be readable up to a multiple of k_step. */
    const char *ready_a;
    int64_t ready_stride, ready_rows;
    /* Or NULL: the groups' C side by side, where whole strips go without the sink. */
    char *direct_c;
    int64_t direct_stride;
    int64_t row_note_size, workspace_size;
    /* Writes the block's rows of A, and may spill a cache line past the end of each row. */
    void (*source)(const void *job, const bv_gemm_block *block, char *a, int64_t a_stride);
    /* Takes finished sums, as [block->rows][tile_columns], and may change them. */
    void (*sink)(const void *job, const bv_gemm_block *block, int64_t column, int64_t columns,
                 void *c);
    /* Or NULL. It stands for both the kernel and the sink in the last part of a strip's depth, so
     * that sums can go from registers to the output. */
    void (*multiplying_sink)(const void *job, const bv_gemm_block *block, int64_t column,
                             const bv_gemm_strip *strip);
    bool skips_c; /* it does so for a depth of one part, so blocks are planned without C */
    const void *job;
} bv_gemm;

/* Each sum runs along k in order, so its bits depend on neither the blocking nor the threads. */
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

/* Packs one strip on the calling thread: from dense [columns][depth], or from rows of bytes that
 * lie `stride` apart. */
void bv_gemm_pack_strip(const bevel_context *context, const bv_gemm_kernel *kernel, int64_t columns,
                        int64_t depth, const void *weights, char *strip);
void bv_gemm_interleave_strip(const bv_gemm_kernel *kernel, int64_t columns, int64_t depth,
                              const uint8_t *rows, int64_t stride, uint8_t *strip);

/* Packs B[depth][columns] from any matrix, on the calling thread, for a kernel of `type` whose
 * k_group is 1. It fills rows `k` onwards of strips that are `strip_bytes` apart. */
void bv_gemm_pack_rows(const bevel_context *context, const bv_gemm_kernel *kernel, bv_type type,
                       int64_t k, int64_t depth, int64_t columns, bv_matrix b, void *packed,
                       int64_t strip_bytes);

#endif

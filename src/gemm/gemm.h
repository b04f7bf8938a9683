/* The blocked matrix driver: C = A B for a batch of products, with B packed beforehand. It owns
 * cache blocking and threads. A is read from memory or produced a block at a time by a source, and
 * C is stored or consumed a strip at a time by an epilogue, so neither need exist as a whole. */
#ifndef BEVEL_GEMM_GEMM_H
#define BEVEL_GEMM_GEMM_H

#include "core/scratch.h"
#include "gemm/microkernel.h"

/* The rows of one product that a worker is multiplying. */
typedef struct bv_gemm_block {
    int64_t product, row, rows, depth;
    void *row_terms; /* a.row_term_bytes for each row, which the source leaves for the epilogue */
    void *workspace; /* for either */
} bv_gemm_block;

typedef struct bv_gemm_a {
    /* Writes the block's rows, and may spill a cache line past the end of each. Up to the next
     * multiple of k_step it must write zeros, unless B's padding is integer zeros. */
    void (*source)(const void *job, const bv_gemm_block *block, char *a, int64_t a_stride);
    /* Sees each block once it is ready, wherever it came from; or NULL. For an epilogue's sake it
     * may change the rows, A and C that the block's strips will have. */
    void (*inspect)(const void *job, const bv_gemm_block *block, bv_gemm_strip *rows);
    bool computes; /* it does more than copy, so no two workers should produce one block */
    int64_t row_term_bytes;
    int64_t row_stride, product_stride; /* without a source: of A in memory, in bytes */
} bv_gemm_a;

typedef struct bv_gemm_b {
    int64_t strip_bytes;
    const int64_t *matrix_of_product; /* for a broadcast B; NULL if each product has its own */
} bv_gemm_b;

typedef struct bv_gemm_c {
    /* Gets the last part of a strip's depth before it is multiplied, so that it can fuse its work
     * into the microkernel. Otherwise it calls `multiply` itself, and may then change strip->c. */
    void (*epilogue)(const void *job, const bv_gemm_block *block, int64_t column,
                     const bv_gemm_strip *strip);
    bool in_registers;                  /* it is fused, so C needs no room in L1 */
    int64_t row_stride, product_stride; /* without an epilogue: of C in memory, in bytes */
} bv_gemm_c;

typedef struct bv_gemm {
    const bv_microkernel *kernel;
    int64_t products, rows, columns, depth;
    bv_gemm_a a;
    bv_gemm_b b;
    bv_gemm_c c;
    int64_t workspace_bytes, workspace_row_bytes; /* the latter for each row of a block */
    bool is_one_block; /* on the calling thread, and then fewer rows need no more scratch */
} bv_gemm;

/* A task is one block of rows of one product, against one part of the strips. */
typedef struct bv_gemm_plan {
    bv_gemm gemm;
    int workers;
    int64_t block_depth;
    int64_t row_tiles, blocks; /* of a product; the blocks share out the tiles */
    int64_t strips, column_parts;
    int64_t rows_in_place; /* of each product, which are multiplied where they lie */
    int64_t a_stride;      /* of the others, in a worker's copy */
    bv_slot state, a, c, row_terms, workspace;
    int64_t worker_scratch, scratch;
} bv_gemm_plan;

typedef struct bv_gemm_operands {
    const void *a;        /* without a source */
    const void *packed_b; /* as pack.h lays it out, one matrix after another */
    void *c;              /* without an epilogue */
    const void *job;      /* for those two */
} bv_gemm_operands;

void bv_plan_gemm(const bevel_context *context, const bv_gemm *gemm, bv_gemm_plan *plan);

/* Each sum runs along k in order, so its bits depend on neither the blocking nor the threads. */
void bv_run_gemm(bevel_context *context, const bv_gemm_plan *plan, bv_gemm_operands operands,
                 void *scratch);

#endif

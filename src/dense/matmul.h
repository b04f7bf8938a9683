/* A batch of float32 products on threads: C = after(activation(bias + A B) + residual), with B
 * packed as panels.h says. A worker that has a product to itself can call the kernel instead. */
#pragma once

#include "dense/kernels/sparse_matmul.h"
#include "dense/panels.h"
#include "gemm/gemm.h"

/* In floats. Those between products may be 0, for an operand that they share. */
typedef struct bv_matmul_strides {
    int64_t row, product;
} bv_matmul_strides;

typedef struct bv_matmul {
    int64_t products, rows, columns, depth;
    bv_matmul_strides a, c, residual;
    int64_t b_stride, bias_stride; /* between products */
    bv_activation activation, after;
    /* A may come from one of these instead, which workers call for a block of rows at a time.
     * `locate` writes [rows][runs] pointers, each to depth / runs floats that are read in place.
     * `source` writes the rows themselves, and may spill a cache line past the end of each. */
    void (*locate)(const void *job, int64_t product, int64_t row, int64_t rows, const float **runs);
    int64_t runs;
    void (*source)(const void *job, int64_t product, int64_t row, int64_t rows, float *a,
                   int64_t a_stride, void *workspace);
    int64_t workspace_bytes; /* for each worker's source */
    bool source_computes; /* it does more than copy, so no two workers should produce one block */
    bool skips_zeros;     /* A is likely to be largely zeros, and B is finite */
} bv_matmul;

typedef struct bv_matmul_plan {
    bv_matmul matmul;
    const bv_matmul_kernel *kernel;
    const bv_sparse_matmul_kernel *sparse; /* or NULL */
    bv_gemm_plan gemm;
    int64_t scratch;
} bv_matmul_plan;

typedef struct bv_matmul_operands {
    const float *a, *b;
    const float *bias, *residual; /* or NULL. The residual may be c */
    float *c;
    const void *job;    /* for `locate` or `source` */
    const float *blank; /* a run that `locate` may give, as in bv_matmul_block; or NULL */
} bv_matmul_operands;

void bv_plan_matmul(const bevel_context *context, const bv_matmul *matmul, bv_matmul_plan *plan);
void bv_run_matmul(bevel_context *context, const bv_matmul_plan *plan, bv_matmul_operands operands,
                   void *scratch);

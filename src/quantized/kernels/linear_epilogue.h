/* The epilogue of a linear layer whose results are floats:
 *     activation(sum * (row's scale * column's scale) + bias) + residual
 * or for rotated rows, with a fused multiply-add,
 *     activation((sum * column's scale) * row's scale + (bias + row's offset)) + residual */
#pragma once

#include "dense/activation.h"
#include "quantized/kernels/qgemm.h"

typedef struct bv_rotated_row {
    float scale, offset;
} bv_rotated_row;

/* bv_activate_vectors, which VNNI's tiers borrow from the tier of their width. */
typedef void (*bv_vector_activation)(bv_activation activation, const void *from, void *to,
                                     int64_t count);

typedef struct bv_qlinear_epilogue {
    const bv_column_terms *columns;
    bv_activation activation;
    bv_vector_activation activate;
    const float *residual; /* or NULL */
    int64_t residual_stride;
    float *out;
    int64_t out_stride;
} bv_qlinear_epilogue;

/* Both may overwrite the sums. If those are `uniform`, one row's terms serve all. */
typedef struct bv_qlinear_epilogue_kernel {
    void (*finish)(const bv_qlinear_epilogue *epilogue, const bv_raw_sums *raw);
    /* Of the sums' own terms it reads only the one zero point. */
    void (*finish_rotated)(const bv_qlinear_epilogue *epilogue, const bv_raw_sums *raw,
                           const bv_rotated_row *rows);
    bv_vector_activation activate;
} bv_qlinear_epilogue_kernel;

/* The microkernel and `finish_rotated` at once, for a whole strip at that row and column. */
typedef struct bv_qlinear_fused_kernel {
    void (*multiply_rotated)(const bv_gemm_strip *strip, const bv_qlinear_epilogue *epilogue,
                             int64_t row, int64_t column, const bv_rotated_row *rows);
} bv_qlinear_fused_kernel;

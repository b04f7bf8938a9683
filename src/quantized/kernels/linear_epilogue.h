/* The epilogue of a linear layer whose results are floats:
 *     activation(sum * (row's scale * column's scale) + bias) + residual */
#pragma once

#include "dense/activation.h"
#include "quantized/kernels/qgemm.h"

typedef struct bv_qlinear_epilogue {
    const bv_column_terms *columns;
    bv_activation activation;
    const float *residual; /* or NULL */
    int64_t residual_stride;
    float *out;
    int64_t out_stride;
} bv_qlinear_epilogue;

typedef struct bv_qlinear_epilogue_kernel {
    /* It may overwrite the sums. If they are `uniform`, one row's terms serve all. */
    void (*finish)(const bv_qlinear_epilogue *epilogue, const bv_raw_sums *raw);
} bv_qlinear_epilogue_kernel;

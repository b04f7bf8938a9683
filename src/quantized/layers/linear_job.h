/* What the sources and epilogues of a linear layer get from the driver. */
#pragma once

#include "quantized/layers/linear.h"

typedef struct bv_qlinear_job {
    bv_qgemm_job qgemm;
    const bv_qlinear_plan *plan;
    bv_qlinear_epilogue floats;
} bv_qlinear_job;

static inline bv_raw_sums bv_sums_of_strip(const bv_gemm_block *block, int64_t column,
                                           const bv_gemm_strip *strip) {
    return (bv_raw_sums){.sums = strip->c,
                         .stride = strip->c_stride / (int64_t)sizeof(uint32_t),
                         .row = block->row,
                         .rows = block->rows,
                         .column = column,
                         .columns = strip->columns};
}

/* Gives it the source and the epilogue of a rotated layer. */
void bv_rotate_gemm(const bevel_linear *linear, bv_gemm *gemm);

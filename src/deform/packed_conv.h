/* Deformable convolution for networks: channels-last, with the packed weights and the epilogue of
 * dense/conv.h. */
#pragma once

#include "deform/kernels/bilinear_rows.h"
#include "dense/conv.h"

/* A task is one block of pixels of one group, against one part of its output channels. */
typedef struct bv_packed_deform_plan {
    bv_float_conv conv;
    int64_t offset_groups;
    const bv_bilinear_rows_kernel *sampler;
    const bv_matmul_kernel *matmul;
    int workers;
    int64_t blocks, part_columns, parts;
    int64_t pass_taps, sample_stride, sum_stride;
    bv_slot samples, sums; /* each worker's */
    bv_slot zeros, own;
    int64_t worker_scratch, scratch;
} bv_packed_deform_plan;

void bv_plan_packed_deform(const bevel_context *context, const bv_float_conv *conv,
                           int64_t offset_groups, bv_packed_deform_plan *plan);
void bv_run_packed_deform(bevel_context *context, const bv_packed_deform_plan *plan,
                          bv_float_conv_operands operands, bv_strided_field offsets,
                          bv_strided_field mask, void *scratch);

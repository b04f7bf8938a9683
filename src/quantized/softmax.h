/* Softmax along the middle of [outer][count][inner], which is not empty. */
#pragma once

#include "core/transpose.h"
#include "quantized/kernels/softmax.h"
#include "quantized/operands.h"

/* Whether the plan takes a shape. If not, permute the axis to be the last. */
bool bv_softmax_takes(bv_split_shape shape);

typedef struct bv_softmax_plan {
    const bv_softmax_kernels *kernels;
    const bv_transpose_kernels *layout_kernels;
    bv_block_function method;
    bv_split_shape shape;
    uint8_t flip;
    bv_softmax_constants constants; /* without a buffer */
    bv_schedule schedule;
    int64_t worker_floats;
    bv_slot buffers;
    int64_t scratch;
} bv_softmax_plan;

void bv_plan_softmax(bevel_context *context, bv_split_shape shape, bv_qparams x, bv_qparams out,
                     bv_softmax_plan *plan);
void bv_run_softmax(bevel_context *context, const bv_softmax_plan *plan, const uint8_t *x,
                    uint8_t *out, void *scratch);

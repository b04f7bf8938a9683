/* Add and mul, with broadcasting. */
#pragma once

#include "quantized/kernels/binary.h"
#include "quantized/operands.h"

bv_binary_formula bv_binary_formula_of(bool multiplies, bv_qparams a, bv_qparams b, bv_qparams out);

/* The output's dimensions from the fastest, coalesced so that an operand is broadcast along every
 * other one. */
typedef struct bv_binary_operand {
    int ndim;
    bool repeats_first;
    int64_t sizes[BEVEL_MAX_DIMS];
} bv_binary_operand;

typedef struct bv_binary_plan {
    const bv_binary_kernels *kernels;
    bv_binary_formula formula;
    bv_binary_operand a, b;
    bv_schedule schedule;
} bv_binary_plan;

/* The shapes of `a` and `b` broadcast to that of `out`, and have as many dimensions. */
void bv_plan_binary(bevel_context *context, const bv_binary_formula *formula, const bv_view *a,
                    const bv_view *b, const bv_view *out, bv_binary_plan *plan);
void bv_run_binary(bevel_context *context, const bv_binary_plan *plan, const uint8_t *a,
                   const uint8_t *b, uint8_t *out);

/* It permutes the views and ends the call. */
bevel_status bv_gpu_binary(bevel_context *context, const bv_binary_formula *formula, bv_view *a,
                           bv_view *b, bv_view *out);

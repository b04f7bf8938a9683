/* Quantize to codes of 2, 4 or 8 bits, and dequantize. They share a plan. */
#pragma once

#include "quantized/float_qparams.h"
#include "quantized/kernels/packed.h"

typedef struct bv_packed_plan {
    const bv_packed_kernels *kernels;
    bv_float_qparams_run qparams;
    int bits;
    bv_channel_runs runs;
} bv_packed_plan;

bevel_status bv_plan_packed(bevel_context *context, bv_split_shape shape,
                            bv_float_qparams_run qparams, int32_t bits, bv_packed_plan *plan);
void bv_run_quantize_packed(bevel_context *context, const bv_packed_plan *plan, const float *x,
                            uint8_t *out);
void bv_run_dequantize_packed(bevel_context *context, const bv_packed_plan *plan, const uint8_t *x,
                              float *out);

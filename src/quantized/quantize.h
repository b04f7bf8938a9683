/* Quantize and dequantize, per tensor or per channel. They share a plan. */
#pragma once

#include "quantized/channel_runs.h"
#include "quantized/kernels/quantize.h"
#include "quantized/operands.h"

typedef struct bv_quantize_plan {
    const bv_quantize_kernels *kernels;
    bv_channel_runs runs;
    bv_qparams_run qparams;
} bv_quantize_plan;

bevel_status bv_plan_quantize(bevel_context *context, const bv_channel_qparams *qparams,
                              bv_type codes, bv_quantize_plan *plan);
void bv_run_quantize(bevel_context *context, const bv_quantize_plan *plan, const float *x,
                     uint8_t *out);
void bv_run_dequantize(bevel_context *context, const bv_quantize_plan *plan, const uint8_t *x,
                       float *out);

/* From floats to codes or back, which are not empty. It permutes the views and ends the call. */
bevel_status bv_gpu_quantize(bevel_context *context, bv_view *from,
                             const bv_channel_qparams *qparams, bv_view *to);

/* Fake quantization and its gradients. They share a plan. */
#pragma once

#include "quantized/float_qparams.h"
#include "quantized/kernels/fake_quantize.h"

typedef struct bv_fake_quantize_plan {
    const bv_fake_quantize_kernels *kernels;
    bv_float_qparams_run qparams;
    bv_channel_runs runs;
    int64_t blocks; /* of a channel */
    bv_slot sums;
    int64_t scratch;
} bv_fake_quantize_plan;

/* A plan that `learns` has the channels as its slowest dimension. */
bevel_status bv_plan_fake_quantize(bevel_context *context, bv_split_shape shape,
                                   bv_float_qparams_run qparams, bool learns,
                                   bv_fake_quantize_plan *plan);

/* `mask` may be NULL. */
void bv_run_fake_quantize(bevel_context *context, const bv_fake_quantize_plan *plan, const float *x,
                          float *out, uint8_t *mask);

void bv_run_fake_quantize_backward(bevel_context *context, const bv_fake_quantize_plan *plan,
                                   const float *x, const float *grad_out, float *grad_x);

/* Likewise, with the gradients of each channel's qparams, times `factor`. */
void bv_run_fake_quantize_learning(bevel_context *context, const bv_fake_quantize_plan *plan,
                                   const float *x, const float *grad_out, double factor,
                                   float *grad_x, float *grad_scales, float *grad_zero_points,
                                   void *scratch);

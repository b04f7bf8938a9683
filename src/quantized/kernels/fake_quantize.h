/* Fake quantization and its straight-through gradients. */
#pragma once

#include "quantized/kernels/float_qparams.h"

/* Element i of a run adds to sum i % BV_GRADIENT_SUMS, on every tier. */
enum { BV_GRADIENT_SUMS = 16 };

typedef struct bv_gradient_sums {
    float scale[BV_GRADIENT_SUMS];
    float clamped[BV_GRADIENT_SUMS]; /* of the gradients that did not pass */
} bv_gradient_sums;

typedef struct bv_fake_quantize_kernels {
    /* `mask` and `sums` may be NULL. */
    void (*snap)(const bv_float_qparams_run *run, const float *x, int64_t count, float *out,
                 uint8_t *mask);
    void (*gradients)(const bv_float_qparams_run *run, const float *x, const float *grad_out,
                      int64_t count, float *grad_x, bv_gradient_sums *sums);
} bv_fake_quantize_kernels;

/* Arithmetic on single rows of float32, for the optimizers and for means. */
#pragma once

#include "core/types.h"

typedef struct bv_optimizer_kernels {
    void (*divide)(float *values, int64_t count, float divisor);
    void (*multiply)(float *values, int64_t count, float factor);
    float (*dot)(const float *a, const float *b, int64_t count);
    void (*descend)(float *weights, const float *gradient, int64_t count, float rate);
    void (*adagrad)(float *weights, const float *gradient, float *state, int64_t count, float rate,
                    float epsilon);
    /* Moves an exponential moving average by `share` of the way to `values`. */
    void (*follow)(float *average, const float *values, int64_t count, float share);
    /* `mean` has followed the gradient already, and `squares` follows its square here. */
    void (*adam)(float *weights, const float *gradient, const float *mean, float *squares,
                 int64_t count, float share, float rate, float epsilon);
    /* Clamps finite values to the range of type `half`. */
    void (*saturate)(bv_type half, float *values, int64_t count);
    /* Saturates, and rounds stochastically to that type. */
    void (*dither)(bv_type half, float *values, const uint16_t *noise, int64_t count);
} bv_optimizer_kernels;

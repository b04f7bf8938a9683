/* Plain loops, which the compiler vectorises for each tier. */
#include <math.h>

#include "embedding/kernels/optimizer.h"
#include "embedding/rounding.h"

static void divide(float *values, int64_t count, float divisor) {
    for (int64_t i = 0; i < count; i++)
        values[i] /= divisor;
}

static void multiply(float *values, int64_t count, float factor) {
    for (int64_t i = 0; i < count; i++)
        values[i] *= factor;
}

/* The same 16 partial sums on every tier. */
static float dot(const float *a, const float *b, int64_t count) {
    float sums[16] = {0}, rest = 0;
    int64_t i = 0;
    for (; i + 16 <= count; i += 16)
#pragma GCC unroll 1 /* or else GCC would vectorise the outer loop, badly */
        for (int lane = 0; lane < 16; lane++)
            sums[lane] = fmaf(a[i + lane], b[i + lane], sums[lane]);
    for (; i < count; i++)
        rest = fmaf(a[i], b[i], rest);
    BV_UNROLL
    for (int half = 8; half > 0; half /= 2)
        for (int lane = 0; lane < half; lane++)
            sums[lane] += sums[lane + half];
    return sums[0] + rest;
}

static void descend(float *restrict weights, const float *restrict gradient, int64_t count,
                    float rate) {
    for (int64_t i = 0; i < count; i++)
        weights[i] = fmaf(-rate, gradient[i], weights[i]);
}

static void adagrad(float *restrict weights, const float *restrict gradient, float *restrict state,
                    int64_t count, float rate, float epsilon) {
    for (int64_t i = 0; i < count; i++) {
        state[i] = fmaf(gradient[i], gradient[i], state[i]);
        weights[i] = fmaf(-rate, gradient[i] / (sqrtf(state[i]) + epsilon), weights[i]);
    }
}

static void follow(float *restrict average, const float *restrict values, int64_t count,
                   float share) {
    for (int64_t i = 0; i < count; i++)
        average[i] = fmaf(share, values[i] - average[i], average[i]);
}

static void adam(float *restrict weights, const float *restrict gradient,
                 const float *restrict mean, float *restrict squares, int64_t count, float share,
                 float rate, float epsilon) {
    for (int64_t i = 0; i < count; i++) {
        squares[i] = fmaf(share, fmaf(gradient[i], gradient[i], -squares[i]), squares[i]);
        weights[i] = fmaf(-rate, mean[i] / (sqrtf(squares[i]) + epsilon), weights[i]);
    }
}

static void saturate(bv_type half, float *values, int64_t count) {
    BV_ASSERT(half & BV_HALVES);
    const int32_t largest = half == BV_F16 ? BV_LARGEST_F16 : BV_LARGEST_BF16;
    for (int64_t i = 0; i < count; i++)
        values[i] = bv_bits_float(bv_saturated_bits(values[i], largest));
}

static void dither(bv_type half, float *restrict values, const uint16_t *restrict noise,
                   int64_t count) {
    BV_ASSERT(half & BV_HALVES);
    if (half == BV_BF16)
        for (int64_t i = 0; i < count; i++)
            values[i] = bv_dither_bf16(values[i], noise[i]);
    else
        for (int64_t i = 0; i < count; i++)
            values[i] = bv_dither_f16(values[i], noise[i]);
}

const bv_optimizer_kernels BV_TIERED(bv_optimizer_kernels) = {
    divide, multiply, dot, descend, adagrad, follow, adam, saturate, dither};

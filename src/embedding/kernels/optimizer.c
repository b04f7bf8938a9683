/* Plain loops, which the compiler vectorises for each tier. */
#include <math.h>

#include "embedding/kernels/optimizer.h"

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

/* As the bits of a float32. */
enum { LARGEST_F16 = 0x477fe000, LARGEST_BF16 = 0x7f7f0000, INFINITE = 0x7f800000 };

BV_INLINE uint32_t saturated(float x, int32_t largest) {
    const uint32_t bits = bv_float_bits(x);
    const int32_t magnitude = (int32_t)(bits & 0x7fffffff);
    const int32_t clamped = magnitude < largest ? magnitude : largest;
    return magnitude < INFINITE ? (bits ^ (uint32_t)magnitude) | (uint32_t)clamped : bits;
}

static void saturate(bv_type half, float *values, int64_t count) {
    BV_ASSERT(half & BV_HALVES);
    const int32_t largest = half == BV_F16 ? LARGEST_F16 : LARGEST_BF16;
    for (int64_t i = 0; i < count; i++)
        values[i] = bv_bits_float(saturated(values[i], largest));
}

/* Adds noise below the last bit that is kept, and truncates. */
BV_INLINE uint32_t cut(uint32_t bits, uint32_t noise, int dropped) {
    const uint32_t rounded = (bits + (noise >> (16 - dropped))) >> dropped << dropped;
    return (int32_t)(bits & 0x7fffffff) < INFINITE ? rounded : bits;
}

static void dither(bv_type half, float *restrict values, const uint16_t *restrict noise,
                   int64_t count) {
    BV_ASSERT(half & BV_HALVES);
    const uint32_t least_normal = bv_float_bits(0x1p-14F);
    if (half == BV_BF16)
        for (int64_t i = 0; i < count; i++)
            values[i] = bv_bits_float(cut(saturated(values[i], LARGEST_BF16), noise[i], 16));
    else /* a subnormal float16 is lifted to the least normal ones, which are spaced alike */
        for (int64_t i = 0; i < count; i++) {
            const uint32_t bits = saturated(values[i], LARGEST_F16), magnitude = bits & 0x7fffffff;
            const float lift =
                bv_bits_float(least_normal & -((int32_t)magnitude < (int32_t)least_normal));
            const uint32_t lifted =
                cut(bv_float_bits(bv_bits_float(magnitude) + lift), noise[i], 13);
            values[i] =
                bv_bits_float(bv_float_bits(bv_bits_float(lifted) - lift) | (bits ^ magnitude));
        }
}

const bv_optimizer_kernels BV_TIERED(bv_optimizer_kernels) = {
    divide, multiply, dot, descend, adagrad, follow, adam, saturate, dither};

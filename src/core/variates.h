/* From Philox words to numbers. The logarithm and the sine are our own, and made of exact steps and
 * fused multiply-adds alone, so that they vectorise and every processor gets the same bits. GPU
 * kernels include this too. */
#ifndef BEVEL_CORE_VARIATES_H
#define BEVEL_CORE_VARIATES_H

#include <math.h>

#include "core/types.h"

/* In (0, 1]. */
BV_INLINE float bv_unit_float(uint32_t word) { return fmaf((float)word, 0x1p-32F, 0x1p-33F); }

BV_INLINE float bv_uniform_float(uint32_t word, float scale, float shift, float end) {
    const float x = fmaf(bv_unit_float(word), scale, shift);
    return x == end ? shift : x;
}

/* word mod divisor. Multiplying by `reciprocal`, UINT32_MAX / divisor, gives the quotient or one
 * less. */
BV_INLINE uint32_t bv_narrow_remainder(uint32_t word, uint32_t divisor, uint32_t reciprocal) {
    const uint32_t rest = word - (uint32_t)((uint64_t)word * reciprocal >> 32) * divisor;
    return rest < rest - divisor ? rest : rest - divisor;
}

/* Likewise, with `estimate` the high half of x * bv_wide_reciprocal(divisor). */
BV_INLINE uint64_t bv_wide_remainder(uint64_t x, uint64_t divisor, uint64_t estimate) {
    const uint64_t rest = x - estimate * divisor;
    return rest >= divisor ? rest - divisor : rest;
}

/* The whole range of 2^64 has a divisor of 0, which changes nothing. */
BV_INLINE uint64_t bv_wide_reciprocal(uint64_t divisor) {
    return divisor ? ~(uint64_t)0 / divisor : 0;
}

/* A loop up to `count` itself may be unrolled before that is known, and then stays a loop. */
enum { BV_LONGEST_SERIES = 9 };

/* The coefficients here are Chebyshev fits, highest power first. */
BV_INLINE float bv_polynomial_float(float x, const float *coefficients, int count) {
    float sum = coefficients[0];
    BV_UNROLL
    for (int i = 1; i < BV_LONGEST_SERIES; i++)
        if (i < count)
            sum = fmaf(sum, x, coefficients[i]);
    return sum;
}

/* Lists, since an array that all functions see is spelt otherwise on each GPU. The first is
 * -2 ln(1 + f) / f, for 1 + f within a factor of sqrt(2) of 1. */
#define BV_LOG_SERIES                                                                              \
    -0.175745308F, 0.283192933F, -0.296695739F, 0.331769764F, -0.399441004F, 0.500022948F,         \
        -0.666673422F, 0.99999994F, -2
/* sin(x) / x and cos(x) in the square of x, for x within a quarter turn of 0. */
#define BV_SINE_SERIES 2.63473271e-06F, -0.000198227324F, 0.0083332425F, -0.166666657F, 1
#define BV_COSINE_SERIES -2.62972719e-07F, 2.47745684e-05F, -0.00138886517F, 0.0416666605F, -0.5F, 1

#define BV_SQRT_HALF_BITS 0x3f3504f3U
#define BV_LOG_OF_EXPONENT_BIT (-0x1.62e43p-23F) /* -2 ln 2 / 2^23 */
#define BV_PI 0x1.921fb6p1F
#define BV_PI_EXCESS 0x1.777a5cp-24F /* of BV_PI over pi */
#define BV_INVERSE_PI 0x1.45f306p-2F
#define BV_ANGLE_STEP (BV_PI * 0x1p-31F)
#define BV_ROUNDER 0x1.8p23F /* a sum with it is a whole number, held in the lowest bits */

/* sqrt(-2 ln u) */
BV_INLINE float bv_radius_float(uint32_t word) {
    const float series[] = {BV_LOG_SERIES};
    const uint32_t u = bv_float_bits(bv_unit_float(word));
    const uint32_t exponent = (u - BV_SQRT_HALF_BITS) & 0xff800000;
    const float f = bv_bits_float(u - exponent) - 1;
    return sqrtf(fmaf(bv_polynomial_float(f, series, BV_COUNT(series)), f,
                      (float)(int32_t)exponent * BV_LOG_OF_EXPONENT_BIT));
}

/* shift + radius times the sine and the cosine of a word's angle. The angle is rounded to float32
 * as on the GPU, and then brought near 0 by half turns, each of which flips both signs. */
BV_INLINE void bv_rotate_float(float radius, uint32_t word, float shift, float *sine,
                               float *cosine) {
    const float sine_series[] = {BV_SINE_SERIES}, cosine_series[] = {BV_COSINE_SERIES};
    const float angle = fmaf((float)word, BV_ANGLE_STEP, BV_ANGLE_STEP / 2);
    const float rounded = fmaf(angle, BV_INVERSE_PI, BV_ROUNDER), half_turns = rounded - BV_ROUNDER;
    const float x = fmaf(half_turns, BV_PI_EXCESS, fmaf(half_turns, -BV_PI, angle));
    radius = bv_bits_float(bv_float_bits(radius) ^ bv_float_bits(rounded) << 31);
    *sine = fmaf(bv_polynomial_float(x * x, sine_series, BV_COUNT(sine_series)), radius * x, shift);
    *cosine =
        fmaf(bv_polynomial_float(x * x, cosine_series, BV_COUNT(cosine_series)), radius, shift);
}

#if defined(HAS_FLOAT64) || !defined(BEVEL_GPU_DIALECT_H)

typedef union bv_double_word {
    double value;
    uint64_t bits;
} bv_double_word;

BV_INLINE uint64_t bv_double_bits(double x) {
    bv_double_word word;
    word.value = x;
    return word.bits;
}

BV_INLINE double bv_bits_double(uint64_t bits) {
    bv_double_word word;
    word.bits = bits;
    return word.value;
}

/* From the 53 bits of first ^ (second << 21), in halves, since few tiers convert 64-bit lanes. */
BV_INLINE double bv_unit_double(uint32_t first, uint32_t second) {
    const double low = (double)(int32_t)(first ^ second << 21 ^ 0x80000000) + 0x1p31;
    return fma(fma((double)(int32_t)(second >> 11), 0x1p32, low), 0x1p-53, 0x1p-54);
}

BV_INLINE double bv_uniform_double(uint32_t first, uint32_t second, double scale, double shift,
                                   double end) {
    const double x = fma(bv_unit_double(first, second), scale, shift);
    return x == end ? shift : x;
}

BV_INLINE double bv_polynomial_double(double x, const double *coefficients, int count) {
    double sum = coefficients[0];
    BV_UNROLL
    for (int i = 1; i < BV_LONGEST_SERIES; i++)
        if (i < count)
            sum = fma(sum, x, coefficients[i]);
    return sum;
}

/* ln(1 + f) = 2 atanh(s) for s = f / (2 + f), and 2s = f - sf keeps the leading term exact. */
BV_INLINE double bv_radius_double(double u) {
    const double series[] = {0.14616576421689886, 0.15331711346668644, 0.18182889433757676,
                             0.22222211130560723, 0.28571428626001427, 0.3999999999989945,
                             0.666666666666667};
    const double sqrt_half = 0x1.6a09e667f3bcdp-1, ln2 = 0x1.62e42fefa39efp-1;
    const uint64_t one = bv_double_bits(1),
                   biased = (bv_double_bits(u) + one - bv_double_bits(sqrt_half)) >> 52;
    const double exponent = bv_bits_double(bv_double_bits(0x1p52) | biased) - (0x1p52 + 1023);
    const double f = bv_bits_double(bv_double_bits(u) + one - (biased << 52)) - 1, s = f / (2 + f);
    const double rest = fma(bv_polynomial_double(s * s, series, BV_COUNT(series)), s * s, -f);
    const double ln2_tail = 2.3190468138462996e-17;
    return sqrt(-2 * fma(exponent, ln2, f + fma(s, rest, exponent * ln2_tail)));
}

/* Likewise for a share of a whole turn, which quarter turns reduce exactly. */
BV_INLINE void bv_rotate_double(double radius, double turn, double *sine, double *cosine) {
    const double sine_series[] = {-6.635152387230837e-10, 5.691991364926124e-08,
                                  -3.598842925925207e-06, 0.00016044118476030617,
                                  -0.004681754135317561,  0.07969262624616703,
                                  -0.6459640975062463,    6.123233995736766e-17};
    const double cosine_series[] = {-6.329396344967424e-09,  4.710678405505227e-07,
                                    -2.5202039028029178e-05, 0.0009192602745468447,
                                    -0.020863480763340773,   0.2536695079010478,
                                    -1.2337005501361697,     1};
    const double half_pi = 0x1.921fb54442d18p0, rounder = 0x1.8p52,
                 shifted = fma(turn, 4.0, rounder);
    const double x = fma(turn, 4.0, rounder - shifted);
    const uint64_t quarters = bv_double_bits(shifted);
    const uint64_t s = bv_double_bits(
        fma(x, half_pi, x * bv_polynomial_double(x * x, sine_series, BV_COUNT(sine_series))));
    const uint64_t c =
        bv_double_bits(bv_polynomial_double(x * x, cosine_series, BV_COUNT(cosine_series)));
    const uint64_t exchange = (s ^ c) & -(quarters & 1);
    *sine = radius * bv_bits_double(s ^ exchange ^ quarters >> 1 << 63);
    *cosine = radius * bv_bits_double(c ^ exchange ^ (quarters + 1) >> 1 << 63);
}

#endif

#endif

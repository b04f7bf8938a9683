/* From Philox words to numbers. The logarithm and the sine are our own, and made of exact steps and
 * fused multiply-adds alone, so that they vectorise and every processor gets the same bits. */
#ifndef BEVEL_RANDOM_FORMULAS_H
#define BEVEL_RANDOM_FORMULAS_H

#include <math.h>

#include "core/types.h"

/* In (0, 1]. */
BV_INLINE float bv_unit_float(uint32_t word) { return fmaf((float)word, 0x1p-32F, 0x1p-33F); }

/* From the 53 bits of first ^ (second << 21), in halves, since few tiers convert 64-bit lanes. */
BV_INLINE double bv_unit_double(uint32_t first, uint32_t second) {
    const double low = (double)(int32_t)(first ^ second << 21 ^ 0x80000000) + 0x1p31;
    return fma(fma((int32_t)(second >> 11), 0x1p32, low), 0x1p-53, 0x1p-54);
}

/* The coefficients here are Chebyshev fits, highest power first. */
BV_INLINE float polynomial_float(float x, const float *coefficients, int count) {
    float sum = coefficients[0];
    BV_UNROLL
    for (int i = 1; i < count; i++)
        sum = fmaf(sum, x, coefficients[i]);
    return sum;
}

BV_INLINE double polynomial_double(double x, const double *coefficients, int count) {
    double sum = coefficients[0];
    BV_UNROLL
    for (int i = 1; i < count; i++)
        sum = fma(sum, x, coefficients[i]);
    return sum;
}

/* -2 ln(1 + f) / f, for 1 + f within a factor of sqrt(2) of 1. */
static const float bv_log_series[] = {-0.175745308F, 0.283192933F,  -0.296695739F,
                                      0.331769764F,  -0.399441004F, 0.500022948F,
                                      -0.666673422F, 0.99999994F,   -2};
/* sin(x) / x and cos(x) in the square of x, for x within a quarter turn of 0. */
static const float bv_sine_series[] = {2.63473271e-06F, -0.000198227324F, 0.0083332425F,
                                       -0.166666657F, 1};
static const float bv_cosine_series[] = {-2.62972719e-07F, 2.47745684e-05F, -0.00138886517F,
                                         0.0416666605F,    -0.5F,           1};

#define BV_SQRT_HALF_BITS 0x3f3504f3U
#define BV_LOG_OF_EXPONENT_BIT ((float)(-2 * M_LN2 * 0x1p-23))
#define BV_ANGLE_STEP ((float)(2 * M_PI) * 0x1p-32F)
#define BV_PI_EXCESS ((float)((float)M_PI - M_PI))
#define BV_ROUNDER 0x1.8p23F /* a sum with it is a whole number, held in the lowest bits */

/* sqrt(-2 ln u) */
BV_INLINE float bv_radius_float(uint32_t word) {
    const uint32_t u = bv_float_bits(bv_unit_float(word));
    const uint32_t exponent = (u - BV_SQRT_HALF_BITS) & 0xff800000;
    const float f = bv_bits_float(u - exponent) - 1;
    return sqrtf(fmaf(polynomial_float(f, bv_log_series, BV_COUNT(bv_log_series)), f,
                      (float)(int32_t)exponent * BV_LOG_OF_EXPONENT_BIT));
}

/* shift + radius times the sine and the cosine of a word's angle. The angle is rounded to float32
 * as on the GPU, and then brought near 0 by half turns, each of which flips both signs. */
BV_INLINE void bv_rotate_float(float radius, uint32_t word, float shift, float *sine,
                               float *cosine) {
    const float angle = fmaf((float)word, BV_ANGLE_STEP, BV_ANGLE_STEP / 2);
    const float rounded = fmaf(angle, (float)M_1_PI, BV_ROUNDER), half_turns = rounded - BV_ROUNDER;
    const float x = fmaf(half_turns, BV_PI_EXCESS, fmaf(half_turns, (float)-M_PI, angle));
    radius = bv_bits_float(bv_float_bits(radius) ^ bv_float_bits(rounded) << 31);
    *sine =
        fmaf(polynomial_float(x * x, bv_sine_series, BV_COUNT(bv_sine_series)), radius * x, shift);
    *cosine =
        fmaf(polynomial_float(x * x, bv_cosine_series, BV_COUNT(bv_cosine_series)), radius, shift);
}

BV_INLINE uint64_t double_bits(double x) {
    uint64_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

BV_INLINE double bits_double(uint64_t bits) {
    double x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

/* ln(1 + f) = 2 atanh(s) for s = f / (2 + f), and 2s = f - sf keeps the leading term exact. */
BV_INLINE double bv_radius_double(double u) {
    static const double series[] = {0.14616576421689886, 0.15331711346668644, 0.18182889433757676,
                                    0.22222211130560723, 0.28571428626001427, 0.3999999999989945,
                                    0.666666666666667};
    const uint64_t one = double_bits(1),
                   biased = (double_bits(u) + one - double_bits(M_SQRT1_2)) >> 52;
    const double exponent = bits_double(double_bits(0x1p52) | biased) - (0x1p52 + 1023);
    const double f = bits_double(double_bits(u) + one - (biased << 52)) - 1, s = f / (2 + f);
    const double rest = fma(polynomial_double(s * s, series, BV_COUNT(series)), s * s, -f);
    const double ln2_tail = 2.3190468138462996e-17;
    return sqrt(-2 * fma(exponent, M_LN2, f + fma(s, rest, exponent * ln2_tail)));
}

/* Likewise for a share of a whole turn, which quarter turns reduce exactly. */
BV_INLINE void bv_rotate_double(double radius, double turn, double *sine, double *cosine) {
    static const double sine_series[] = {-6.635152387230837e-10, 5.691991364926124e-08,
                                         -3.598842925925207e-06, 0.00016044118476030617,
                                         -0.004681754135317561,  0.07969262624616703,
                                         -0.6459640975062463,    6.123233995736766e-17};
    static const double cosine_series[] = {-6.329396344967424e-09,  4.710678405505227e-07,
                                           -2.5202039028029178e-05, 0.0009192602745468447,
                                           -0.020863480763340773,   0.2536695079010478,
                                           -1.2337005501361697,     1};
    const double rounder = 0x1.8p52, shifted = fma(turn, 4, rounder);
    const double x = fma(turn, 4, rounder - shifted);
    const uint64_t quarters = double_bits(shifted);
    const uint64_t s = double_bits(
        fma(x, M_PI_2, x * polynomial_double(x * x, sine_series, BV_COUNT(sine_series))));
    const uint64_t c =
        double_bits(polynomial_double(x * x, cosine_series, BV_COUNT(cosine_series)));
    const uint64_t exchange = (s ^ c) & -(quarters & 1);
    *sine = radius * bits_double(s ^ exchange ^ quarters >> 1 << 63);
    *cosine = radius * bits_double(c ^ exchange ^ (quarters + 1) >> 1 << 63);
}

#endif

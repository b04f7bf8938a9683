/* Elementary functions, within 4 ulp unless they say otherwise. The scalar tier compiles them with
 * one lane, so every tier gives the same bits. NaN goes through.
 *
 * The coefficients are minimax fits, lowest degree first. */
#pragma once

#include <math.h>

#include "core/base.h"

#ifdef BV_HAS_VECTORS
#include "simd/simd.h"
#else
#include "simd/one_lane.h"
#endif

/* `mask` comes from a comparison. */
BV_INLINE vf32 vf32_select(vi32 mask, vf32 yes, vf32 no) {
    return (vf32)vi32_select(mask, (vi32)yes, (vi32)no);
}

BV_INLINE vf32 vf32_abs(vf32 x) { return (vf32)((vi32)x & INT32_MAX); }

BV_INLINE vi32 vf32_is_nan(vf32 x) { return x != x; } // NOLINT(misc-redundant-expression)

/* `magnitude` must not be negative. */
BV_INLINE vf32 vf32_with_sign(vf32 magnitude, vf32 like) {
    return (vf32)((vi32)magnitude | ((vi32)like & INT32_MIN));
}

/* Keeps NaN, and gives `high` where the bounds cross. */
BV_INLINE vf32 vf32_clamp(vf32 x, float low, float high) {
    return vf32_min(vf32_splat(high), vf32_max(vf32_splat(low), x));
}

/* These functions are long chains of dependent instructions, and overlapping several of them takes
 * more than a processor's scheduler holds. So the hot ones can also work in place on a group of
 * `n` vectors, up to V_GROUP, which take each step together. The bits are the same. */
enum { V_GROUP = V_LANES > 1 ? 4 : 1 };

// NOLINTBEGIN(bugprone-macro-parentheses): `i` is a name
#define V_EACH(i, n)                                                                               \
    BV_UNROLL                                                                                      \
    for (int64_t i = 0; i < (n); i++)
// NOLINTEND(bugprone-macro-parentheses)

BV_INLINE void vf32_load_group(vf32 group[V_GROUP], const float *from) {
    V_EACH(i, V_GROUP) group[i] = vf32_load(from + i * V_LANES);
}

BV_INLINE void vf32_store_group(float *to, const vf32 group[V_GROUP]) {
    V_EACH(i, V_GROUP) vf32_store(to + i * V_LANES, group[i]);
}

BV_INLINE void vf32_group_polynomial(vf32 *x, int n, const float *coefficients, int count) {
    vf32 sums[V_GROUP];
    V_EACH(i, n) sums[i] = vf32_splat(coefficients[count - 1]);
    V_EACH(k, count - 1) {
        V_EACH(i, n) sums[i] = vf32_fma(sums[i], x[i], vf32_splat(coefficients[count - 2 - k]));
    }
    V_EACH(i, n) x[i] = sums[i];
}

BV_INLINE vf32 vf32_polynomial(vf32 x, const float *coefficients, int count) {
    vf32_group_polynomial(&x, 1, coefficients, count);
    return x;
}

/* Adding this rounds to an integer n, and leaves the exponent field of 2^(n - 1) in the low bits.
 * That power is 0 at n = -126 and finite at n = 128, so one product with twice the rest of the
 * exponential covers all normal floats, and is never subnormal. */
#define BV_EXP_ROUNDER (0x1.8p23F + 126)

/* It has no upper clamp, and is right up to 89. */
BV_INLINE void vf32_group_exp_nonpositive(vf32 *x, int n) {
    static const float twice_exp[] = {
        2, 1.9999994F, 0.999982953F, 0.333353043F, 0.083796382F, 0.0165786259F};
    vf32 rounded[V_GROUP];
    V_EACH(i, n) x[i] = vf32_max(vf32_splat(-87.5F), x[i]);
    V_EACH(i, n) rounded[i] = vf32_fma(x[i], vf32_splat(1.44269502F), vf32_splat(BV_EXP_ROUNDER));
    V_EACH(i, n) {
        const vf32 whole = rounded[i] - BV_EXP_ROUNDER;
        x[i] = vf32_fma(whole, vf32_splat(1.90465421e-9F),
                        vf32_fma(whole, vf32_splat(-0.693147182F), x[i]));
    }
    vf32_group_polynomial(x, n, twice_exp, BV_COUNT(twice_exp));
    V_EACH(i, n) x[i] *= (vf32)((vu32)rounded[i] << 23);
}

/* For x <= 0, as in a softmax. Exactly 1 at 0, and exactly 0 below -87. */
BV_INLINE vf32 vf32_exp_nonpositive(vf32 x) {
    vf32_group_exp_nonpositive(&x, 1);
    return x;
}

BV_INLINE void vf32_group_exp(vf32 *x, int n) {
    V_EACH(i, n) x[i] = vf32_min(vf32_splat(89), x[i]);
    vf32_group_exp_nonpositive(x, n);
}

BV_INLINE vf32 vf32_exp(vf32 x) {
    vf32_group_exp(&x, 1);
    return x;
}

BV_INLINE void vf32_group_sigmoid(vf32 *x, int n) {
    vf32 e[V_GROUP];
    V_EACH(i, n) e[i] = (vf32)((vi32)x[i] | INT32_MIN);
    vf32_group_exp_nonpositive(e, n);
    V_EACH(i, n) x[i] = vf32_select((vi32)x[i] < 0, e[i], vf32_splat(1)) / (1 + e[i]);
}

BV_INLINE vf32 vf32_sigmoid(vf32 x) {
    vf32_group_sigmoid(&x, 1);
    return x;
}

BV_INLINE void vf32_group_tanh(vf32 *x, int n) {
    static const float odd[] = {-0.333332807F, 0.133314088F, -0.0537369177F, 0.0206298362F,
                                -0.00569446804F};
    vf32 e[V_GROUP];
    V_EACH(i, n) e[i] = -2 * vf32_abs(x[i]);
    vf32_group_exp_nonpositive(e, n);
    V_EACH(i, n) {
        const vf32 a = vf32_abs(x[i]), small = vf32_max(vf32_splat(0x1p-20F), a),
                   square = small * small;
        const vf32 near =
            a * vf32_fma(square, vf32_polynomial(square, odd, BV_COUNT(odd)), vf32_splat(1));
        x[i] = vf32_with_sign(vf32_select(a < 0.625F, near, (1 - e[i]) / (1 + e[i])), x[i]);
    }
}

BV_INLINE vf32 vf32_tanh(vf32 x) {
    vf32_group_tanh(&x, 1);
    return x;
}

/* Where the fit below reaches 2^-126, and so gives 0. */
#define BV_NORMAL_TAIL_END 11.724F

/* The standard normal's mass above a, for a in [0, BV_NORMAL_TAIL_END], to within 2^-23. It is the
 * exponential of a polynomial, so small values keep several digits. */
BV_INLINE void vf32_group_normal_tail(vf32 *a, int n) {
    static const float log2_tail[] = {-1,
                                      -1.1511116F,
                                      -0.459137559F,
                                      -0.0527452081F,
                                      0.00745729264F,
                                      -0.000452885055F,
                                      -5.38248023e-05F,
                                      1.20072273e-05F,
                                      -6.43790941e-07F};
    static const float twice_exp2[] = {
        2, 1.38629401F, 0.480444938F, 0.111014232F, 0.0193426032F, 0.00265385886F};
    vf32 rounded[V_GROUP];
    vf32_group_polynomial(a, n, log2_tail, BV_COUNT(log2_tail));
    V_EACH(i, n) rounded[i] = a[i] + BV_EXP_ROUNDER;
    V_EACH(i, n) a[i] -= rounded[i] - BV_EXP_ROUNDER;
    vf32_group_polynomial(a, n, twice_exp2, BV_COUNT(twice_exp2));
    V_EACH(i, n) a[i] *= (vf32)((vu32)rounded[i] << 23);
}

BV_INLINE vf32 vf32_erf(vf32 x) {
    static const float odd[] = {0.128379136F,   -0.376124114F,  0.112809844F,
                                -0.0267374534F, 0.00495182537F, -0.000578723848F};
    const vf32 a = vf32_abs(x), small = vf32_clamp(a, 0x1p-20F, 1);
    const vf32 near = vf32_fma(a, vf32_polynomial(small * small, odd, BV_COUNT(odd)), a);
    vf32 tail = vf32_min(vf32_splat(BV_NORMAL_TAIL_END), a * 1.41421354F);
    vf32_group_normal_tail(&tail, 1);
    const vf32 far = vf32_fma(tail, vf32_splat(-2), vf32_splat(1));
    return vf32_with_sign(vf32_select(a < 0.95F, near, far), x);
}

/* x (1 + erf(x / sqrt 2)) / 2, to within 2^-22 |x|. */
BV_INLINE void vf32_group_gelu(vf32 *x, int n) {
    vf32 a[V_GROUP], tail[V_GROUP];
    V_EACH(i, n) tail[i] = a[i] = vf32_min(vf32_splat(BV_NORMAL_TAIL_END), vf32_abs(x[i]));
    vf32_group_normal_tail(tail, n);
    V_EACH(i, n) x[i] = vf32_fma(-a[i], tail[i], vf32_max((vf32){0}, x[i]));
}

BV_INLINE vf32 vf32_log(vf32 x) {
    static const float above_linear[] = {-0.499999911F, 0.333339483F, -0.250017881F, 0.199621573F,
                                         -0.165699154F, 0.149166435F, -0.143108845F, 0.0874230713F};
    /* A subnormal's bits are an integer multiple of 2^-149. */
    const vi32 is_subnormal = (vi32)x < 0x00800000;
    const vu32 bits = (vu32)vf32_select(is_subnormal, vf32_from_i32((vi32)x), x);
    /* x = 2^n (1 + f), with 1 + f between the square roots of 1/2 and 2. */
    const vi32 exponent = (vi32)(bits - 0x3f3504f3) >> 23;
    const vf32 f = (vf32)(bits - ((vu32)exponent << 23)) - 1;
    const vf32 n = vf32_from_i32(exponent - (is_subnormal & 149));
    const vf32 rest = vf32_fma(f * f, vf32_polynomial(f, above_linear, BV_COUNT(above_linear)), f);
    const vf32 y = vf32_fma(n, vf32_splat(0.693147182F), rest);
    const vf32 special =
        vf32_select(x == 0, vf32_splat(-INFINITY), vf32_select(x < 0, vf32_splat(NAN), x));
    return vf32_select((x > 0) & (x < INFINITY), y, special);
}

/* For references. */
static inline float bv_exp(float x) { return vf32_exp(vf32_splat(x))[0]; }
static inline float bv_log(float x) { return vf32_log(vf32_splat(x))[0]; }
static inline float bv_tanh(float x) { return vf32_tanh(vf32_splat(x))[0]; }

/* The elementary functions that no epilogue needs. They follow the rules of simd/math.h. */
#pragma once

#include "simd/math.h"

BV_INLINE bool vi32_any(vi32 mask) {
    uint64_t words[(V_LANES + 1) / 2] = {0}, any = 0;
    memcpy(words, &mask, sizeof mask);
    V_EACH(i, BV_COUNT(words)) any |= words[i];
    return any != 0;
}

/* To nearest, ties to even. */
BV_INLINE vf32 vf32_nearest(vf32 x) {
    const vf32 a = vf32_abs(x);
    return vf32_select(a < 0x1p23F, vf32_with_sign((a + 0x1p23F) - 0x1p23F, x), x);
}

BV_INLINE vf32 vf32_floor(vf32 x) {
    const vf32 nearest = vf32_nearest(x);
    return vf32_select(nearest > x, nearest - 1, nearest);
}

BV_INLINE vf32 vf32_expm1(vf32 x) {
    static const float taylor[] = {1.F / 2,   1.F / 6,    1.F / 24,   1.F / 120,
                                   1.F / 720, 1.F / 5040, 1.F / 40320};
    const vf32 near = vf32_fma(x * x, vf32_polynomial(x, taylor, BV_COUNT(taylor)), x);
    return vf32_select(vf32_abs(x) < 0.5F, near, vf32_exp(x) - 1);
}

/* The quotient restores what rounding 1 + x lost. */
static inline vf32 vf32_log1p(vf32 x) {
    const vf32 u = 1 + x;
    return vf32_log(u) + vf32_select((u > 0) & (u < INFINITY), (x - (u - 1)) / u, (vf32){0});
}

BV_INLINE vf32 vf32_softplus(vf32 x) {
    return vf32_max((vf32){0}, x) + vf32_log1p(vf32_exp_nonpositive(-vf32_abs(x)));
}

/* tanh(log(1 + e)) is n / (n + 2), for n = e (e + 2). */
BV_INLINE vf32 vf32_mish(vf32 x) {
    const vf32 e = vf32_exp(vf32_min(vf32_splat(20), x)), n = e * (e + 2);
    return x * (n / (n + 2));
}

/* As C's powf. The exponent magnifies the logarithm's error, so both series run in float64. */
static inline vf32 vf32_pow(vf32 x, vf32 y) {
    typedef double wide __attribute__((vector_size(2 * sizeof(vf32))));
    const vf32 a = vf32_abs(x);
    const vi32 is_subnormal = (vi32)a < 0x00800000;
    const vu32 bits = (vu32)vf32_select(is_subnormal, vf32_from_i32((vi32)a), a);
    const vi32 exponent = (vi32)(bits - 0x3f3504f3) >> 23;
    const wide m = __builtin_convertvector((vf32)(bits - ((vu32)exponent << 23)), wide);
    const wide t = (m - 1) / (m + 1), t2 = t * t, t4 = t2 * t2;
    const wide series =
        (1 + t2 * (1.0 / 3)) +
        t4 * ((1.0 / 5 + t2 * (1.0 / 7)) + t4 * ((1.0 / 9 + t2 * (1.0 / 11)) + t4 * (1.0 / 13)));
    const wide power = __builtin_convertvector(y, wide) *
                       (__builtin_convertvector(exponent - (is_subnormal & 149), wide) +
                        t * 2.8853900817779268 * series);
    const vf32 rough = __builtin_convertvector(power, vf32),
               rounded = vf32_clamp(rough, -200, 200) + 0x1.8p23F;
    const wide r = (power - __builtin_convertvector(rounded - 0x1.8p23F, wide)) *
                   0.69314718055994531,
               r2 = r * r, r4 = r2 * r2;
    const wide rest = ((1 + r) + r2 * (1.0 / 2 + r * (1.0 / 6))) +
                      r4 * (((1.0 / 24 + r * (1.0 / 120)) + r2 * (1.0 / 720 + r * (1.0 / 5040))) +
                            r4 * (1.0 / 40320));
    /* The power of two is applied in halves, since it need not be a float. */
    const vi32 n = (vi32)((vu32)rounded - 0x4b400000), half = n >> 1;
    vf32 result = __builtin_convertvector(rest, vf32) * (vf32)((vu32)(half + 127) << 23) *
                  (vf32)((vu32)(n - half + 127) << 23);

    const vi32 is_extreme = (a == 0) | (a == INFINITY) | ~(vf32_abs(rough) < 200);
    result = vf32_select(is_extreme,
                         vf32_select((a > 1) == (y > 0), vf32_splat(INFINITY), (vf32){0}), result);
    const vi32 is_whole = vf32_nearest(y) == y, is_odd = is_whole & (vf32_nearest(y / 2) != y / 2);
    const vi32 is_nan = vf32_is_nan(x) | vf32_is_nan(y) | ((x < 0) & (a < INFINITY) & ~is_whole);
    const vi32 is_one = (y == 0) | (x == 1) | ((x == -1) & is_whole & ~is_odd);
    result = vf32_select(is_odd, vf32_with_sign(result, x), result);
    return vf32_select(is_one, vf32_splat(1), vf32_select(is_nan, vf32_splat(NAN), result));
}

/* x modulo a turn, in quarter turns. Each piece of 2 / pi has 24 bits, so that its product with x
 * and that product's remainder are exact. */
static inline double quarter_turns(float x) {
    static const double two_over_pi[] = {0xa2f983p-24,  0x6e4e44p-48,  0x1529fcp-72,
                                         0x2757d1p-96,  0xf534ddp-120, 0xc0db62p-144,
                                         0x95993cp-168, 0x439041p-192};
    double sum = 0;
    for (int i = 0; i < BV_COUNT(two_over_pi); i++)
        sum += fmod(x * two_over_pi[i], 4);
    return sum;
}

/* sin(x + quarters pi / 2). */
static inline vf32 vf32_sine(vf32 x, uint32_t quarters) {
    static const float sine[] = {1, -0.166666538F, 0.00833210442F, -0.000195074448F};
    static const float cosine[] = {1, -0.5F, 0.0416666456F, -0.00138872943F, 2.44294133e-05F};
    const vf32 rounded = vf32_fma(x, vf32_splat(0.636619747F), vf32_splat(0x1.8p23F));
    const vf32 n = rounded - 0x1.8p23F;
    vu32 quadrant = (vu32)rounded;
    vf32 rest = vf32_fma(n, vf32_splat(-1.57079637F), x);
    rest = vf32_fma(n, vf32_splat(4.37113883e-08F), rest);
    rest = vf32_select(n == 0, x, vf32_fma(n, vf32_splat(1.71512451e-15F), rest));
    const vi32 is_far = vf32_abs(x) > 0x1p17F;
    if (vi32_any(is_far))
        for (int lane = 0; lane < V_LANES; lane++)
            if (is_far[lane] && isfinite(x[lane])) {
                const double turns = quarter_turns(x[lane]), whole = floor(turns + 0.5);
                quadrant[lane] = (uint32_t)(int)whole;
                rest[lane] = (float)((turns - whole) * 1.5707963267948966);
            }
    quadrant += quarters;
    const vf32 y =
        vf32_select((quadrant & 1) == 0, rest * vf32_polynomial(rest * rest, sine, BV_COUNT(sine)),
                    vf32_polynomial(rest * rest, cosine, BV_COUNT(cosine)));
    return (vf32)((vu32)y ^ (quadrant & 2) << 30);
}

/* The angle of a point that has y >= 0. The series gets a tangent within tan(pi / 8). */
static inline vf32 vf32_angle(vf32 x, vf32 y) {
    static const float taylor[] = {-1.F / 3,  1.F / 5,  -1.F / 7,  1.F / 9,
                                   -1.F / 11, 1.F / 13, -1.F / 15, 1.F / 17};
    const vf32 a = vf32_abs(x);
    const vi32 is_steep = y > a * 2.41421366F, is_flat = y < a * 0.414213568F;
    const vf32 t = vf32_select(is_steep, -a, vf32_select(is_flat, y, y - a)) /
                   vf32_select(is_steep, y, vf32_select(is_flat, a, y + a));
    const vf32 start = vf32_select(is_steep, vf32_splat(1.57079637F),
                                   vf32_select(is_flat, (vf32){0}, vf32_splat(0.785398185F)));
    const vf32 angle =
        start + vf32_fma(t * t * t, vf32_polynomial(t * t, taylor, BV_COUNT(taylor)), t);
    return vf32_select(x < 0, 3.14159274F - angle, angle);
}

/* sqrt(1 - x^2). */
BV_INLINE vf32 vf32_other_leg(vf32 x) { return vf32_sqrt((1 - x) * (1 + x)); }

/* exp(|x|) / 2, which is finite a little further than exp is. */
static inline vf32 vf32_half_exp(vf32 x) {
    const vf32 a = vf32_abs(x);
    return vf32_exp(vf32_select(a > 64, a - 1, a)) *
           vf32_select(a > 64, vf32_splat(1.35914087F), vf32_splat(0.5F));
}

BV_INLINE vf32 vf32_sinh(vf32 x) {
    const vf32 a = vf32_abs(x), e = vf32_expm1(a);
    return vf32_with_sign(vf32_select(a > 16, vf32_half_exp(a), 0.5F * (e + e / (e + 1))), x);
}

BV_INLINE vf32 vf32_cosh(vf32 x) {
    const vf32 half = vf32_half_exp(x);
    return half + 0.25F / half;
}

/* log1p(near), or log(2 x) where x is so large that they agree. */
static inline vf32 inverse_hyperbolic(vf32 x, vf32 near) {
    const vi32 is_large = x > 0x1p12F;
    return vf32_log1p(vf32_select(is_large, x - 1, near)) +
           vf32_select(is_large, vf32_splat(0.693147182F), (vf32){0});
}

BV_INLINE vf32 vf32_asinh(vf32 x) {
    const vf32 a = vf32_abs(x);
    return vf32_with_sign(inverse_hyperbolic(a, a + a * a / (1 + vf32_sqrt(1 + a * a))), x);
}

BV_INLINE vf32 vf32_acosh(vf32 x) {
    return inverse_hyperbolic(x, (x - 1) + vf32_sqrt(x - 1) * vf32_sqrt(x + 1));
}

BV_INLINE vf32 vf32_atanh(vf32 x) {
    const vf32 a = vf32_abs(x);
    return vf32_with_sign(0.5F * vf32_log1p(2 * a / (1 - a)), x);
}

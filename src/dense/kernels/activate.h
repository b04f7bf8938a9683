/* Activations on vectors. */
#pragma once

#include "dense/activation.h"
#include "simd/math.h"

/* In place, on a group of vectors as in simd/math.h. `kind` and `n` are constants. Swish and
 * the tanh form of GELU are only in bv_activate_vectors. */
BV_INLINE void vf32_group_activate(bv_activation_kind kind, float alpha, float beta, vf32 *x,
                                   int n) {
    switch (kind) {
    case BV_ACTIVATION_CLAMP:
        V_EACH(i, n) x[i] = vf32_clamp(x[i], alpha, beta);
        break;
    case BV_ACTIVATION_LEAKY_RELU:
        V_EACH(i, n) x[i] = vf32_select(x[i] < 0, x[i] * alpha, x[i]);
        break;
    case BV_ACTIVATION_GELU:
        vf32_group_gelu(x, n);
        break;
    case BV_ACTIVATION_SIGMOID:
        vf32_group_sigmoid(x, n);
        break;
    case BV_ACTIVATION_HARD_SWISH:
    case BV_ACTIVATION_HARD_SIGMOID:
        V_EACH(i, n) {
            const vf32 gate = vf32_clamp(vf32_fma(x[i], vf32_splat(alpha), vf32_splat(beta)), 0, 1);
            x[i] = kind == BV_ACTIVATION_HARD_SWISH ? x[i] * gate : gate;
        }
        break;
    case BV_ACTIVATION_TANH:
        vf32_group_tanh(x, n);
        break;
    default:
        break;
    }
}

BV_INLINE vf32 vf32_activate(bv_activation_kind kind, float alpha, float beta, vf32 x) {
    vf32_group_activate(kind, alpha, beta, &x, 1);
    return x;
}

/* From `count` whole vectors to as many, which may be the same ones. Neither need be aligned. Each
 * tier has one copy, so that epilogues do not each hold every activation. */
void BV_TIERED(bv_activate_vectors)(bv_activation activation, const void *from, void *to,
                                    int64_t count);

/* In place, on any number. */
void BV_TIERED(bv_activate_floats)(bv_activation activation, float *x, int64_t count);

BV_INLINE void activate_vectors(bv_activation activation, vf32 *vectors, int64_t count) {
    if (activation.kind != BV_ACTIVATION_NONE)
        BV_TIERED(bv_activate_vectors)(activation, vectors, vectors, count);
}

/* Activations on vectors. */
#pragma once

#include "dense/activation.h"
#include "simd/math.h"

/* For a `kind` that is a constant. */
BV_INLINE vf32 vf32_activate(bv_activation_kind kind, float alpha, float beta, vf32 x) {
    switch (kind) {
    case BV_ACTIVATION_CLAMP:
        return vf32_clamp(x, alpha, beta);
    case BV_ACTIVATION_LEAKY_RELU:
        return vf32_select(x < 0, x * alpha, x);
    case BV_ACTIVATION_GELU:
        return vf32_gelu(x);
    case BV_ACTIVATION_GELU_TANH:
        return vf32_gelu_tanh(x);
    case BV_ACTIVATION_SWISH:
        return x * vf32_sigmoid(x * alpha);
    case BV_ACTIVATION_SIGMOID:
        return vf32_sigmoid(x);
    case BV_ACTIVATION_HARD_SWISH:
        return x * vf32_clamp(vf32_fma(x, vf32_splat(alpha), vf32_splat(beta)), 0, 1);
    case BV_ACTIVATION_HARD_SIGMOID:
        return vf32_clamp(vf32_fma(x, vf32_splat(alpha), vf32_splat(beta)), 0, 1);
    case BV_ACTIVATION_TANH:
        return vf32_tanh(x);
    default:
        return x;
    }
}

/* From `count` whole vectors to as many, which may be the same ones. Neither need be aligned. Each
 * tier has one copy, so that epilogues do not each hold every activation. */
void BV_TIERED(bv_activate_vectors)(bv_activation activation, const void *from, void *to,
                                    int64_t count);

BV_INLINE void activate_vectors(bv_activation activation, vf32 *vectors, int64_t count) {
    if (activation.kind != BV_ACTIVATION_NONE)
        BV_TIERED(bv_activate_vectors)(activation, vectors, vectors, count);
}

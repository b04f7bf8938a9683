#include "dense/kernels/activate.h"

BV_INLINE void activate_as(bv_activation_kind kind, bv_activation a, const float *from, float *to,
                           int64_t count) {
    int64_t i = 0;
    for (; V_GROUP > 1 && i + (int64_t)V_GROUP * V_LANES <= count * V_LANES;
         i += (int64_t)V_GROUP * V_LANES) {
        vf32 group[V_GROUP];
        vf32_load_group(group, from + i);
        vf32_group_activate(kind, a.alpha, a.beta, group, V_GROUP);
        vf32_store_group(to + i, group);
    }
    for (; i < count * V_LANES; i += V_LANES)
        vf32_store(to + i, vf32_activate(kind, a.alpha, a.beta, vf32_load(from + i)));
}

/* From x to e, where the activation is x / (1 + e). In GELU, (1 + tanh(u)) / 2 is sigmoid(2 u). */
BV_INLINE void find_odds(bv_activation_kind kind, float alpha, const float *from, vf32 *to, int n) {
    vf32 e[V_GROUP];
    V_EACH(i, n) {
        const vf32 x = vf32_load(from + i * V_LANES);
        e[i] = x * (kind == BV_ACTIVATION_SWISH
                        ? vf32_splat(-alpha)
                        : vf32_fma(x * x, vf32_splat(-0.0713548163F), vf32_splat(-1.59576912F)));
    }
    vf32_group_exp(e, n);
    V_EACH(i, n) to[i] = e[i];
}

/* The divisions get a loop of their own. At the end of each exponential's chain, they would fill
 * the scheduler and hold up the next group. */
BV_INLINE void gate_as(bv_activation_kind kind, float alpha, const float *from, float *to,
                       int64_t count) {
    enum { CHUNK = 32 };
    for (int64_t first = 0; first < count; first += CHUNK) {
        const int64_t size = bv_min(CHUNK, count - first);
        const float *x = from + first * V_LANES;
        vf32 odds[CHUNK];
        int64_t i = 0;
        for (; V_GROUP > 1 && i + V_GROUP <= size; i += V_GROUP)
            find_odds(kind, alpha, x + i * V_LANES, odds + i, V_GROUP);
        for (; i < size; i++)
            find_odds(kind, alpha, x + i * V_LANES, odds + i, 1);
        for (i = 0; i < size; i++)
            vf32_store(to + (first + i) * V_LANES, vf32_load(x + i * V_LANES) / (1 + odds[i]));
    }
}

void BV_TIERED(bv_activate_vectors)(bv_activation activation, const void *from, void *to,
                                    int64_t count) {
#define CASE(kind)                                                                                 \
    case kind:                                                                                     \
        activate_as(kind, activation, from, to, count);                                            \
        break
    switch (activation.kind) {
        CASE(BV_ACTIVATION_NONE);
        CASE(BV_ACTIVATION_CLAMP);
        CASE(BV_ACTIVATION_LEAKY_RELU);
        CASE(BV_ACTIVATION_GELU);
        CASE(BV_ACTIVATION_SIGMOID);
        CASE(BV_ACTIVATION_HARD_SWISH);
        CASE(BV_ACTIVATION_HARD_SIGMOID);
        CASE(BV_ACTIVATION_TANH);
    case BV_ACTIVATION_GELU_TANH:
        gate_as(BV_ACTIVATION_GELU_TANH, 0, from, to, count);
        break;
    case BV_ACTIVATION_SWISH:
        gate_as(BV_ACTIVATION_SWISH, activation.alpha, from, to, count);
        break;
    }
#undef CASE
}

void BV_TIERED(bv_activate_floats)(bv_activation activation, float *x, int64_t count) {
    const int64_t rest = count % V_LANES;
    if (activation.kind == BV_ACTIVATION_NONE)
        return;
    BV_TIERED(bv_activate_vectors)(activation, x, x, count / V_LANES);
    if (rest == 0)
        return;
    vf32 last = vf32_load_part(x + count - rest, rest);
    activate_vectors(activation, &last, 1);
    vf32_store_part(x + count - rest, last, rest);
}

#ifndef BV_HAS_VECTORS
float bv_activate(bv_activation activation, float x) {
    bv_activate_vectors_scalar(activation, &x, &x, 1);
    return x;
}
#endif

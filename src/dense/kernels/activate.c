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
        CASE(BV_ACTIVATION_GELU_TANH);
        CASE(BV_ACTIVATION_SWISH);
        CASE(BV_ACTIVATION_SIGMOID);
        CASE(BV_ACTIVATION_HARD_SWISH);
        CASE(BV_ACTIVATION_HARD_SIGMOID);
        CASE(BV_ACTIVATION_TANH);
    }
#undef CASE
}

#ifndef BV_HAS_VECTORS
float bv_activate(bv_activation activation, float x) {
    bv_activate_vectors_scalar(activation, &x, &x, 1);
    return x;
}
#endif

/* Exchanges and reductions of lanes, which compilers do not always find by themselves. */
#pragma once

#include "simd/math.h"

/* Lane i gets lane i ^ stride, for a constant power of 2 below V_LANES. */
BV_INLINE vf32 vf32_swap_lanes(vf32 x, int stride) {
#if !defined(BV_HAS_VECTORS)
    return x;
#elif defined(__AVX512F__)
    return stride == 1   ? _mm512_permute_ps(x, 0xb1)
           : stride == 2 ? _mm512_permute_ps(x, 0x4e)
           : stride == 4 ? _mm512_shuffle_f32x4(x, x, 0xb1)
                         : _mm512_shuffle_f32x4(x, x, 0x4e);
#elif defined(__AVX2__)
    return stride == 1   ? _mm256_permute_ps(x, 0xb1)
           : stride == 2 ? _mm256_permute_ps(x, 0x4e)
                         : _mm256_permute2f128_ps(x, x, 1);
#else
    return stride == 1 ? vrev64q_f32(x) : vextq_f32(x, x, 2);
#endif
}

/* Of values without a sign. It compares their bits, and so cannot miss a NaN. */
BV_INLINE vf32 vf32_larger_magnitude(vf32 a, vf32 b) {
#ifdef BV_HAS_VECTORS
    return (vf32)vu32_max((vu32)a, (vu32)b);
#else
    return ((vu32)a)[0] > ((vu32)b)[0] ? a : b;
#endif
}

BV_INLINE float vf32_largest_magnitude(vf32 x) {
    BV_UNROLL
    for (int stride = V_LANES / 2; stride > 0; stride /= 2)
        x = vf32_larger_magnitude(x, vf32_swap_lanes(x, stride));
    return x[0];
}

/* Exchanges of lanes, which compilers do not always find by themselves. */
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

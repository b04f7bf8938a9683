/* Lanes that each hold two int16, in vectors of floats so that they can be moved as floats are. */
#pragma once

#include "simd/math.h"
#ifdef BV_HAS_VECTORS
#include "simd/dot.h"
#endif

/* Both products, rounded. They must fit. Adding 1.5 * 2^23 leaves an integer in the low bits. */
BV_INLINE vf32 vf32_round_pair(vf32 low, vf32 low_factor, vf32 high, vf32 high_factor) {
    const vf32 rounder = vf32_splat(0x1.8p23F);
    return (vf32)(((vu32)vf32_fma(low, low_factor, rounder) & 0xffff) |
                  (vu32)vf32_fma(high, high_factor, rounder) << 16);
}

#ifdef BV_HAS_VECTORS
/* Adds to each int32 sum the dot product of that lane's pair with `pair`, which all lanes share. */
BV_INLINE vf32 vf32_add_pair_products(vf32 sums, vf32 pair, vf32 pairs) {
#ifdef __aarch64__
    const int16x4_t both = vget_low_s16((int16x8_t)pair);
    const int32x4_t first = vmlal_lane_s16((int32x4_t)sums, vmovn_s32((int32x4_t)pairs), both, 0);
    return (vf32)vmlal_lane_s16(first, vshrn_n_s32((int32x4_t)pairs, 16), both, 1);
#else
    return (vf32)vi16_dot_add((vu32)sums, (vi16)pair, (vi16)pairs);
#endif
}
#endif

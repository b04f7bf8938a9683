/* The vector layer on Armv8.0 NEON. avx2.h has the contracts. Include simd.h instead. */
#ifndef BEVEL_SIMD_NEON_H
#define BEVEL_SIMD_NEON_H

#include <arm_neon.h>

#include "simd/short_by_copy.h"

BV_INLINE vf32 vf32_fma(vf32 a, vf32 b, vf32 c) { return vfmaq_f32(c, a, b); }
BV_INLINE vf64 vf64_fma(vf64 a, vf64 b, vf64 c) { return vfmaq_f64(c, a, b); }

/* NEON's own minimum and maximum have other rules for NaN. */
BV_INLINE vf32 vf32_min(vf32 a, vf32 b) { return vbslq_f32(vcltq_f32(a, b), a, b); }
BV_INLINE vf32 vf32_max(vf32 a, vf32 b) { return vbslq_f32(vcgtq_f32(a, b), a, b); }

BV_INLINE vf32 vf32_sqrt(vf32 x) { return vsqrtq_f32(x); }
BV_INLINE vf32 vf32_from_u32(vu32 x) { return vcvtq_f32_u32(x); }
BV_INLINE vi32 vf32_round(vf32 x) { return vcvtnq_s32_f32(x); }
BV_INLINE vi32 vi32_max(vi32 a, vi32 b) { return vmaxq_s32(a, b); }
BV_INLINE vu32 vu32_max(vu32 a, vu32 b) { return vmaxq_u32(a, b); }

BV_INLINE vu32 vu32_cross(vu32 x) { return x; }

BV_INLINE vu32 vu32_multiply_crossed(vu32 x, uint32_t factor, vu32 *low) {
    const vu32 first = (vu32)vmull_n_u32(vget_low_u32(x), factor);
    const vu32 second = (vu32)vmull_high_n_u32(x, factor);
    *low = vuzp1q_u32(first, second);
    return vuzp2q_u32(first, second);
}

BV_INLINE vu64 vu64_swap_halves(vu64 x) { return (vu64)vrev64q_u32((vu32)x); }

BV_INLINE vu64 vu64_multiply_low_halves(vu64 a, vu64 b) {
    return (vu64)vmull_u32(vmovn_u64((uint64x2_t)a), vmovn_u64((uint64x2_t)b));
}

BV_INLINE vf32 vf32_from_f16(vu16_half bits) { return vcvt_f32_f16(vreinterpret_f16_u16(bits)); }
BV_INLINE vu16_half vf32_to_f16(vf32 x) { return vreinterpret_u16_f16(vcvt_f16_f32(x)); }
BV_INLINE vu32 vu32_from_u16(vu16_half x) { return vmovl_u16(x); }
BV_INLINE vu16_half vu32_to_u16(vu32 x) { return vmovn_u32(x); }

BV_INLINE vi32 vi32_load_u8(const void *from) {
    return (vi32)vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load_bits(from, 4)))));
}

BV_INLINE vf32 vf32_load_fields(const void *from, int bits) {
    const vi32 fields = (vi32)vdupq_n_u32(load_bits(from, bits / 2)) >> (vi32){0, 1, 2, 3} * bits;
    return vcvtq_f32_s32(fields & ((1 << bits) - 1));
}

BV_INLINE vf32 vf32_order_fields(vf32 x, int bits) { return x; }

BV_INLINE void vf32_broadcast_f16_pair(const void *from, vf32 *first, vf32 *second) {
    const vf32 pair = vcvt_f32_f16(vcreate_f16(load_bits(from, 4)));
    *first = vdupq_laneq_f32(pair, 0);
    *second = vdupq_laneq_f32(pair, 1);
}

BV_INLINE vu8 vu8_pack(const vi32 v[4]) {
    return vqmovun_high_s16(vqmovun_s16(vqmovn_high_s32(vqmovn_s32(v[0]), v[1])),
                            vqmovn_high_s32(vqmovn_s32(v[2]), v[3]));
}

BV_INLINE vu32 vu8_partial_sums(vu8 bytes) { return vpaddlq_u16(vpaddlq_u8(bytes)); }

BV_INLINE unsigned vf64_signs(vf64 x) {
    const uint64x2_t signs = vshrq_n_u64((uint64x2_t)x, 63);
    return (unsigned)(signs[0] | signs[1] << 1);
}

BV_INLINE vu32 vu32_running_sums(vu32 x) {
    x += vextq_u32(vdupq_n_u32(0), x, 3);
    return x + vextq_u32(vdupq_n_u32(0), x, 2);
}

BV_INLINE void vu8_deal(vu8 a, vu8 b, int piece_bytes, vu8 *even, vu8 *odd) {
    *even = piece_bytes == 4 ? (vu8)vuzp1q_u32((vu32)a, (vu32)b)
                             : (vu8)vuzp1q_u64((uint64x2_t)a, (uint64x2_t)b);
    *odd = piece_bytes == 4 ? (vu8)vuzp2q_u32((vu32)a, (vu32)b)
                            : (vu8)vuzp2q_u64((uint64x2_t)a, (uint64x2_t)b);
}

BV_INLINE void vf32_transpose(vf32 rows[V_LANES]) {
    const vf32 a = vzip1q_f32(rows[0], rows[2]), b = vzip2q_f32(rows[0], rows[2]);
    const vf32 c = vzip1q_f32(rows[1], rows[3]), d = vzip2q_f32(rows[1], rows[3]);
    rows[0] = vzip1q_f32(a, c);
    rows[1] = vzip2q_f32(a, c);
    rows[2] = vzip1q_f32(b, d);
    rows[3] = vzip2q_f32(b, d);
}

/* bytes[indices]. */
BV_INLINE vu8 vu8_shuffle_16(vu8 bytes, vu8 indices) { return vqtbl1q_u8(bytes, indices); }

BV_INLINE vf32 vf32_row_sums(const vf32 rows[V_LANES]) {
    return vpaddq_f32(vpaddq_f32(rows[0], rows[1]), vpaddq_f32(rows[2], rows[3]));
}

#endif

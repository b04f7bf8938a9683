/* Loads and stores of a part of a vector's bytes, beyond those of simd.h. */
#ifndef BEVEL_SIMD_PARTS_H
#define BEVEL_SIMD_PARTS_H

#include "simd/simd.h"

/* Whether a store of some bytes is as cheap as one of all. */
enum { V_MASKS_BYTES = V_BYTES == 64 };

/* As vu8_store_part for at most a vector, without a branch where masks allow. */
BV_INLINE void vu8_store_some(void *to, vu8 v, int64_t count) {
#if defined(__AVX512F__)
    _mm512_mask_storeu_epi8(to, UINT64_MAX >> (V_BYTES - count), (__m512i)v);
#else
    vu8_store_part(to, v, count);
#endif
}

/* Up to V_LANES bytes, widened. */
BV_INLINE vi32 vi32_load_u8_part(const uint8_t *from, int64_t count) {
#if defined(__AVX512F__)
    return (vi32)_mm512_cvtepu8_epi32(_mm_maskz_loadu_epi8((__mmask16)((1 << count) - 1), from));
#else
    uint8_t copy[V_BYTES];
    if (count < V_LANES) {
        vu8_store(copy, vu8_load_short(from, count));
        from = copy;
    }
    return vi32_load_u8(from);
#endif
}

/* Up to half a vector of bytes, widened. */
BV_INLINE vi16 vi16_load_u8_part(const uint8_t *from, int64_t count) {
    uint8_t copy[V_BYTES];
    if (__builtin_expect(count < V_BYTES / 2, 0)) {
        vu8_store(copy, vu8_load_short(from, count));
        from = copy;
    }
#ifdef __x86_64__
    return vi16_load_u8(from);
#else
    return (vi16)vmovl_u8(vld1_u8(from));
#endif
}

BV_INLINE vu8 vu8_load_halves(const void *low, const void *high) {
#if defined(__AVX512F__)
    return (vu8)_mm512_inserti64x4(_mm512_castsi256_si512(_mm256_loadu_si256(low)),
                                   _mm256_loadu_si256(high), 1);
#elif defined(__AVX2__)
    return (vu8)_mm256_loadu2_m128i(high, low);
#else
    return vcombine_u8(vld1_u8(low), vld1_u8(high));
#endif
}

/* The first `count` bytes of each half. */
BV_INLINE void vu8_store_halves(void *low, void *high, vu8 v, int64_t count) {
#if defined(__AVX512F__)
    const __mmask32 mask = (__mmask32)((UINT64_C(1) << count) - 1);
    _mm256_mask_storeu_epi8(low, mask, _mm512_castsi512_si256((__m512i)v));
    _mm256_mask_storeu_epi8(high, mask, _mm512_extracti64x4_epi64((__m512i)v, 1));
#else
    if (count < V_BYTES / 2) {
        char bytes[V_BYTES];
        vu8_store(bytes, v);
        copy_short(low, bytes, count);
        copy_short(high, bytes + V_BYTES / 2, count);
        return;
    }
#if defined(__AVX2__)
    _mm256_storeu2_m128i(high, low, (__m256i)v);
#else
    vst1_u8(low, vget_low_u8(v));
    vst1_u8(high, vget_high_u8(v));
#endif
#endif
}

#endif

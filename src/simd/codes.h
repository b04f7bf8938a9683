/* Vectors to and from 8-bit codes. */
#ifndef BEVEL_SIMD_CODES_H
#define BEVEL_SIMD_CODES_H

#include "simd/simd.h"

/* `x`, worked out here: the compiler may not put that off until its first use. */
BV_INLINE vf32 vf32_now(vf32 x) {
#if defined(__aarch64__)
    __asm__ volatile("" : "+w"(x));
#else
    __asm__ volatile("" : "+v"(x));
#endif
    return x;
}

BV_INLINE void vu8_store_halves(void *low, void *high, vu8 v) {
#if defined(__AVX512F__)
    _mm256_storeu_si256(low, _mm512_castsi512_si256((__m512i)v));
    _mm256_storeu_si256(high, _mm512_extracti64x4_epi64((__m512i)v, 1));
#elif defined(__AVX2__)
    _mm256_storeu2_m128i(high, low, (__m256i)v);
#else
    vst1_u8(low, vget_low_u8(v));
    vst1_u8(high, vget_high_u8(v));
#endif
}

/* round(steps) + zero_point for the lanes of four vectors in order, saturated to [0, 255]. NaN
 * gives 0. Steps may be as low as they like, but must be below 2^31. */
BV_INLINE vu8 vu8_round_pack(const vf32 steps[4], int16_t zero_point) {
    vi32 whole[4];
#if defined(__aarch64__)
    BV_UNROLL
    for (int v = 0; v < 4; v++)
        whole[v] = vf32_round(vmaxnmq_f32(steps[v], vf32_splat(-256)));
    const int16x8_t offset = vdupq_n_s16(zero_point);
    const int16x8_t low = vqaddq_s16(vqmovn_high_s32(vqmovn_s32(whole[0]), whole[1]), offset);
    const int16x8_t high = vqaddq_s16(vqmovn_high_s32(vqmovn_s32(whole[2]), whole[3]), offset);
    return vqmovun_high_s16(vqmovun_s16(low), high);
#else
    BV_UNROLL
    for (int v = 0; v < 4; v++)
        whole[v] = vf32_round(steps[v]); /* what does not fit becomes the lowest int32 */
#if defined(__AVX512F__)
    const __m512i offset = _mm512_set1_epi16(zero_point);
    const __m512i bytes = _mm512_packus_epi16(
        _mm512_adds_epi16(_mm512_packs_epi32((__m512i)whole[0], (__m512i)whole[1]), offset),
        _mm512_adds_epi16(_mm512_packs_epi32((__m512i)whole[2], (__m512i)whole[3]), offset));
    const __m512i order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    return (vu8)_mm512_permutexvar_epi32(order, bytes);
#else
    const __m256i offset = _mm256_set1_epi16(zero_point);
    const __m256i bytes = _mm256_packus_epi16(
        _mm256_adds_epi16(_mm256_packs_epi32((__m256i)whole[0], (__m256i)whole[1]), offset),
        _mm256_adds_epi16(_mm256_packs_epi32((__m256i)whole[2], (__m256i)whole[3]), offset));
    return (vu8)_mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
#endif
#endif
}

#endif

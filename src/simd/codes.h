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

/* round(steps) + zero_point for the lanes of four vectors, saturated to [0, 255]. NaN gives 0.
 * Steps may be as low as they like, but must be below 2^31. Each 128 bits of the result come from
 * the same 128 bits of the four, which undoes two rounds of zips (words.h). */
BV_INLINE vu8 vu8_round_pack(const vf32 steps[4], int16_t zero_point) {
    const vi16 offset = zero_point + (vi16){0};
    vi16 halves[2];
    BV_UNROLL
    for (int i = 0; i < 2; i++) {
        const vf32 a = steps[2 * i], b = steps[2 * i + 1];
#if defined(__AVX512F__) /* on x86, what does not fit rounds to the lowest int32 */
        halves[i] = (vi16)_mm512_adds_epi16(
            _mm512_packs_epi32((__m512i)vf32_round(a), (__m512i)vf32_round(b)), (__m512i)offset);
#elif defined(__AVX2__)
        halves[i] = (vi16)_mm256_adds_epi16(
            _mm256_packs_epi32((__m256i)vf32_round(a), (__m256i)vf32_round(b)), (__m256i)offset);
#else
        const vf32 floor = vf32_splat(-256);
        const int16x4_t low = vqmovn_s32(vf32_round(vmaxnmq_f32(a, floor)));
        halves[i] = vqaddq_s16(vqmovn_high_s32(low, vf32_round(vmaxnmq_f32(b, floor))), offset);
#endif
    }
#if defined(__AVX512F__)
    return (vu8)_mm512_packus_epi16((__m512i)halves[0], (__m512i)halves[1]);
#elif defined(__AVX2__)
    return (vu8)_mm256_packus_epi16((__m256i)halves[0], (__m256i)halves[1]);
#else
    return vqmovun_high_s16(vqmovun_s16(halves[0]), halves[1]);
#endif
}

/* Puts the bytes of vu8_round_pack in the order of the four vectors, one after another. */
BV_INLINE vu8 vu8_unzip(vu8 bytes) {
#if defined(__AVX512F__)
    const __m512i order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    return (vu8)_mm512_permutexvar_epi32(order, (__m512i)bytes);
#elif defined(__AVX2__)
    return (vu8)_mm256_permutevar8x32_epi32((__m256i)bytes,
                                            _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
#else
    return bytes;
#endif
}

#endif

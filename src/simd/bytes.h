/* The vector layer's operations on bytes and 16-bit words.
 *
 * Widening and narrowing stay within each 128 bits, a "quad", as x86 does them. A kernel that
 * narrows what it has widened gets its order back. One that needs the wide lanes in memory order
 * spreads its bytes first, and unspreads the result. */
#ifndef BEVEL_SIMD_BYTES_H
#define BEVEL_SIMD_BYTES_H

#include "simd/simd.h"

enum { QUAD_BYTES = 16, V_QUADS = V_BYTES / QUAD_BYTES };

typedef uint16_t vu16 __attribute__((vector_size(sizeof(vf32))));
typedef int8_t vi8 __attribute__((vector_size(sizeof(vf32))));
typedef uint8_t quad __attribute__((vector_size(sizeof(char[QUAD_BYTES]))));

BV_INLINE vu8 vu8_splat(uint8_t x) { return x + (vu8){0}; }
BV_INLINE vu16 vu16_splat(uint16_t x) { return x + (vu16){0}; }

BV_INLINE quad quad_load(const void *from) {
    quad q;
    memcpy(&q, from, sizeof q);
    return q;
}

BV_INLINE void quad_store(void *to, quad q) { memcpy(to, &q, sizeof q); }

#if defined(__AVX512F__)

#define X86(name) _mm512_##name
typedef __m512i x86_vector;

/* `index` is a constant. */
BV_INLINE quad vu8_quad(vu8 v, int index) {
    return (quad)(index == 0   ? _mm512_castsi512_si128((__m512i)v)
                  : index == 1 ? _mm512_extracti32x4_epi32((__m512i)v, 1)
                  : index == 2 ? _mm512_extracti32x4_epi32((__m512i)v, 2)
                               : _mm512_extracti32x4_epi32((__m512i)v, 3));
}

BV_INLINE vu8 vu8_spread_32(vu8 v) {
    const __m512i order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    return (vu8)_mm512_permutexvar_epi32(order, (__m512i)v);
}

BV_INLINE vu8 vu8_unspread_32(vu8 v) { return vu8_spread_32(v); }

BV_INLINE vu8 vu8_spread_16(vu8 v) {
    return (vu8)_mm512_permutexvar_epi64(_mm512_setr_epi64(0, 4, 1, 5, 2, 6, 3, 7), (__m512i)v);
}

BV_INLINE vu8 vu8_unspread_16(vu8 v) {
    return (vu8)_mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), (__m512i)v);
}

BV_INLINE vu8 vu8_select_by_sign(vu8 signs, vu8 set, vu8 clear) {
    return (vu8)_mm512_mask_blend_epi8(_mm512_movepi8_mask((__m512i)signs), (__m512i)clear,
                                       (__m512i)set);
}

BV_INLINE uint64_t vu8_signs(vu8 v) { return _mm512_movepi8_mask((__m512i)v); }

BV_INLINE vf32 vf32_nearest(vf32 x) { return _mm512_roundscale_ps(x, _MM_FROUND_TO_NEAREST_INT); }

#elif defined(__AVX2__)

#define X86(name) _mm256_##name
typedef __m256i x86_vector;

BV_INLINE quad vu8_quad(vu8 v, int index) {
    return (quad)(index == 0 ? _mm256_castsi256_si128((__m256i)v)
                             : _mm256_extracti128_si256((__m256i)v, 1));
}

/* For widening to 32 bits, and after narrowing from them. */
BV_INLINE vu8 vu8_spread_32(vu8 v) {
    return (vu8)_mm256_permutevar8x32_epi32((__m256i)v, _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7));
}

BV_INLINE vu8 vu8_unspread_32(vu8 v) {
    return (vu8)_mm256_permutevar8x32_epi32((__m256i)v, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

/* Likewise for 16 bits. */
BV_INLINE vu8 vu8_spread_16(vu8 v) { return (vu8)_mm256_permute4x64_epi64((__m256i)v, 0xd8); }
BV_INLINE vu8 vu8_unspread_16(vu8 v) { return vu8_spread_16(v); }

/* By the top bit of each byte of `signs`. */
BV_INLINE vu8 vu8_select_by_sign(vu8 signs, vu8 set, vu8 clear) {
    return (vu8)_mm256_blendv_epi8((__m256i)clear, (__m256i)set, (__m256i)signs);
}

/* The bytes' top bits, the first lowest. */
BV_INLINE uint64_t vu8_signs(vu8 v) { return (uint32_t)_mm256_movemask_epi8((__m256i)v); }

/* The nearest whole number, ties to even. */
BV_INLINE vf32 vf32_nearest(vf32 x) { return _mm256_round_ps(x, _MM_FROUND_TO_NEAREST_INT); }

#endif

#ifdef X86

BV_INLINE vu8 vu8_min(vu8 a, vu8 b) { return (vu8)X86(min_epu8)((x86_vector)a, (x86_vector)b); }
BV_INLINE vu8 vu8_max(vu8 a, vu8 b) { return (vu8)X86(max_epu8)((x86_vector)a, (x86_vector)b); }

/* a[0], b[0], a[1], b[1] and so on, from the low and the high half of each quad. */
BV_INLINE void vu8_interleave(vu8 a, vu8 b, vu8 halves[2]) {
    halves[0] = (vu8)X86(unpacklo_epi8)((x86_vector)a, (x86_vector)b);
    halves[1] = (vu8)X86(unpackhi_epi8)((x86_vector)a, (x86_vector)b);
}

BV_INLINE void vu16_interleave(vu16 a, vu16 b, vi32 halves[2]) {
    halves[0] = (vi32)X86(unpacklo_epi16)((x86_vector)a, (x86_vector)b);
    halves[1] = (vi32)X86(unpackhi_epi16)((x86_vector)a, (x86_vector)b);
}

/* These three saturate. */
BV_INLINE vi16 vi16_narrow(vi32 low, vi32 high) {
    return (vi16)X86(packs_epi32)((x86_vector)low, (x86_vector)high);
}

BV_INLINE vu8 vu8_narrow(vi16 low, vi16 high) {
    return (vu8)X86(packus_epi16)((x86_vector)low, (x86_vector)high);
}

BV_INLINE vi16 vi16_add(vi16 a, vi16 b) {
    return (vi16)X86(adds_epi16)((x86_vector)a, (x86_vector)b);
}

/* As vf32_round, for any input: what does not fit 16 bits stays beyond them, and NaN is below. */
BV_INLINE vi32 vf32_round_any(vf32 x) { return vf32_round(vf32_min(vf32_splat(0x1p16F), x)); }

/* Lanes that add up to the sum of the bytes' squares. */
BV_INLINE vu32 vu8_partial_squares(vu8 bytes) {
    const vi16 even = (vi16)((vu16)bytes & 0xff), odd = (vi16)((vu16)bytes >> 8);
    return vi16_dot(even, even) + vi16_dot(odd, odd);
}

/* Each of `picks` is below 16. */
BV_INLINE quad quad_shuffle(quad bytes, quad picks) {
    return (quad)_mm_shuffle_epi8((__m128i)bytes, (__m128i)picks);
}

BV_INLINE uint8_t vu8_highest(vu8 v) {
    __m128i q = (__m128i)vu8_quad(v, 0);
    BV_UNROLL
    for (int i = 1; i < V_QUADS; i++)
        q = _mm_max_epu8(q, (__m128i)vu8_quad(v, i));
    q = _mm_min_epu8(~q,
                     _mm_srli_epi16(~q, 8)); /* the one horizontal instruction finds a minimum */
    return (uint8_t)~_mm_cvtsi128_si32(_mm_minpos_epu16(q));
}

#undef X86

#else

BV_INLINE quad vu8_quad(vu8 v, int index) { return v; }
BV_INLINE vu8 vu8_spread_32(vu8 v) { return v; }
BV_INLINE vu8 vu8_unspread_32(vu8 v) { return v; }
BV_INLINE vu8 vu8_spread_16(vu8 v) { return v; }
BV_INLINE vu8 vu8_unspread_16(vu8 v) { return v; }

BV_INLINE uint64_t vu8_signs(vu8 v) {
    const vu8 bits =
        (vu8)((vi8)v < 0) & (vu8){1, 2, 4, 8, 16, 32, 64, 128, 1, 2, 4, 8, 16, 32, 64, 128};
    return vaddv_u8(vget_low_u8(bits)) | (uint64_t)vaddv_u8(vget_high_u8(bits)) << 8;
}

BV_INLINE vf32 vf32_nearest(vf32 x) { return vrndnq_f32(x); }
BV_INLINE vu8 vu8_min(vu8 a, vu8 b) { return vminq_u8(a, b); }
BV_INLINE vu8 vu8_max(vu8 a, vu8 b) { return vmaxq_u8(a, b); }

BV_INLINE void vu8_interleave(vu8 a, vu8 b, vu8 halves[2]) {
    halves[0] = vzip1q_u8(a, b);
    halves[1] = vzip2q_u8(a, b);
}

BV_INLINE void vu16_interleave(vu16 a, vu16 b, vi32 halves[2]) {
    halves[0] = (vi32)vzip1q_u16(a, b);
    halves[1] = (vi32)vzip2q_u16(a, b);
}

BV_INLINE vi16 vi16_narrow(vi32 low, vi32 high) { return vqmovn_high_s32(vqmovn_s32(low), high); }
BV_INLINE vu8 vu8_narrow(vi16 low, vi16 high) { return vqmovun_high_s16(vqmovun_s16(low), high); }
BV_INLINE vi16 vi16_add(vi16 a, vi16 b) { return vqaddq_s16(a, b); }

/* A NaN here is the result of arithmetic, so it is quiet, and this maximum drops it. */
BV_INLINE vi32 vf32_round_any(vf32 x) { return vf32_round(vmaxnmq_f32(x, vf32_splat(-0x1p16F))); }

BV_INLINE vu32 vu8_partial_squares(vu8 bytes) {
    const uint8x8_t low = vget_low_u8(bytes);
    return vpadalq_u16(vpaddlq_u16(vmull_u8(low, low)), vmull_high_u8(bytes, bytes));
}

BV_INLINE quad quad_shuffle(quad bytes, quad picks) { return vqtbl1q_u8(bytes, picks); }
BV_INLINE uint8_t vu8_highest(vu8 v) { return vmaxvq_u8(v); }

#endif

BV_INLINE void vu8_widen(vu8 bytes, vu16 halves[2]) {
    vu8 pairs[2];
    vu8_interleave(bytes, (vu8){0}, pairs);
    halves[0] = (vu16)pairs[0];
    halves[1] = (vu16)pairs[1];
}

/* The sum of the lanes, which must fit. */
BV_INLINE uint32_t vu32_total(vu32 v) {
    typedef uint64_t pairs __attribute__((vector_size(sizeof(quad))));
    pairs sums = {0};
    BV_UNROLL
    for (int i = 0; i < V_QUADS; i++)
        sums += (pairs)vu8_quad((vu8)v, i);
    const uint64_t pair = sums[0] + sums[1];
    return (uint32_t)(pair + (pair >> 32));
}

/* 255 in the first `count` bytes, which may be more than all, and 0 in the others. */
BV_INLINE vu8 vu8_first(int64_t count) {
    static const uint64_t ones_then_zeros[16] = {~0ULL, ~0ULL, ~0ULL, ~0ULL,
                                                 ~0ULL, ~0ULL, ~0ULL, ~0ULL};
    return vu8_load((const char *)ones_then_zeros + 64 - bv_min(count, V_BYTES));
}

#endif

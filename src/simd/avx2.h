/* The vector layer on AVX2 with FMA and F16C. This header states each function's contract; those of
 * the other tiers follow it. Include simd.h instead. */
#ifndef BEVEL_SIMD_AVX2_H
#define BEVEL_SIMD_AVX2_H

#include <immintrin.h>

#include "simd/short_by_copy.h" /* the masked moves have no byte form, and store slowly on AMD */

/* a * b + c, rounded once. */
BV_INLINE vf32 vf32_fma(vf32 a, vf32 b, vf32 c) { return _mm256_fmadd_ps(a, b, c); }
BV_INLINE vf64 vf64_fma(vf64 a, vf64 b, vf64 c) { return _mm256_fmadd_pd(a, b, c); }

/* a < b ? a : b, and a > b ? a : b. So they give `b` where either is NaN. */
BV_INLINE vf32 vf32_min(vf32 a, vf32 b) { return _mm256_min_ps(a, b); }
BV_INLINE vf32 vf32_max(vf32 a, vf32 b) { return _mm256_max_ps(a, b); }

BV_INLINE vf32 vf32_sqrt(vf32 x) { return _mm256_sqrt_ps(x); }

/* Each half goes under an exponent that makes it exact, so that only their sum rounds. */
BV_INLINE vf32 vf32_from_u32(vu32 x) {
    const vf32 low = (vf32)_mm256_blend_epi16((__m256i)x, (__m256i)_mm256_set1_ps(0x1p23F), 0xaa);
    const vf32 high =
        (vf32)_mm256_blend_epi16((__m256i)(x >> 16), (__m256i)_mm256_set1_ps(0x1p39F), 0xaa);
    return (high - (0x1p39F + 0x1p23F)) + low;
}

/* To nearest, ties to even. The result must fit. */
BV_INLINE vi32 vf32_round(vf32 x) { return (vi32)_mm256_cvtps_epi32(x); }

BV_INLINE vi32 vi32_max(vi32 a, vi32 b) { return (vi32)_mm256_max_epi32((__m256i)a, (__m256i)b); }
BV_INLINE vu32 vu32_max(vu32 a, vu32 b) { return (vu32)_mm256_max_epu32((__m256i)a, (__m256i)b); }

/* An exchange of lanes that undoes itself: whichever the next function makes for free. */
BV_INLINE vu32 vu32_cross(vu32 x) { return (vu32)_mm256_shuffle_epi32((__m256i)x, 0xd8); }

/* The high halves of the 64-bit products, crossed. The low halves keep their order. */
BV_INLINE vu32 vu32_multiply_crossed(vu32 x, uint32_t factor, vu32 *low) {
    const __m256i factors = _mm256_set1_epi32((int32_t)factor);
    const __m256i even = _mm256_mul_epu32((__m256i)x, factors);
    const __m256i odd = _mm256_mul_epu32(_mm256_srli_epi64((__m256i)x, 32), factors);
    *low = (vu32)_mm256_mullo_epi32((__m256i)x, factors);
    return (vu32)_mm256_shuffle_ps((__m256)even, (__m256)odd, 0xdd);
}

BV_INLINE vu64 vu64_swap_halves(vu64 x) { return (vu64)_mm256_shuffle_epi32((__m256i)x, 0xb1); }

/* The 64-bit products of the lanes' low 32 bits. */
BV_INLINE vu64 vu64_multiply_low_halves(vu64 a, vu64 b) {
    return (vu64)_mm256_mul_epu32((__m256i)a, (__m256i)b);
}

BV_INLINE vf32 vf32_from_f16(vu16_half bits) { return _mm256_cvtph_ps((__m128i)bits); }
BV_INLINE vu16_half vf32_to_f16(vf32 x) {
    return (vu16_half)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
}

BV_INLINE vu32 vu32_from_u16(vu16_half x) { return (vu32)_mm256_cvtepu16_epi32((__m128i)x); }
/* The lanes must fit. */
BV_INLINE vu16_half vu32_to_u16(vu32 x) {
    return (vu16_half)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)x),
                                       _mm256_extracti128_si256((__m256i)x, 1));
}

/* A byte from memory for each lane. */
BV_INLINE vi32 vi32_load_u8(const void *from) {
    return (vi32)_mm256_cvtepu8_epi32(_mm_loadl_epi64(from));
}

/* A field of 2 or 4 bits from memory for each lane, in whichever order of lanes is cheapest. */
BV_INLINE vf32 vf32_load_fields(const void *from, int bits) {
    const __m256i word = bits == 4 ? _mm256_set1_epi32((int32_t)load_bits(from, 4))
                                   : _mm256_set1_epi16((int16_t)load_bits(from, 2));
    const vi32 fields = (vi32)word >> (vi32){0, 1, 2, 3, 4, 5, 6, 7} * bits;
    return bits == 4 ? (vf32)_mm256_cvtepi32_ps((__m256i)(fields & 15))
                     : (vf32)_mm256_permutevar_ps((vf32){0, 1, 2, 3, 0, 1, 2, 3}, (__m256i)fields);
}

/* From that order to the fields' own, the lowest first. */
BV_INLINE vf32 vf32_order_fields(vf32 x, int bits) { return x; }

/* Two float16 from memory, each in every lane. */
BV_INLINE void vf32_broadcast_f16_pair(const void *from, vf32 *first, vf32 *second) {
    const vf32 pairs = _mm256_cvtph_ps(_mm_set1_epi32((int32_t)load_bits(from, 4)));
    *first = _mm256_moveldup_ps(pairs);
    *second = _mm256_movehdup_ps(pairs);
}

/* The lanes of four vectors in order, saturated to [0, 255]. */
BV_INLINE vu8 vu8_pack(const vi32 v[4]) {
    const __m256i bytes = _mm256_packus_epi16(_mm256_packs_epi32((__m256i)v[0], (__m256i)v[1]),
                                              _mm256_packs_epi32((__m256i)v[2], (__m256i)v[3]));
    return (vu8)_mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

/* Lanes that add up to the sum of the bytes. */
BV_INLINE vu32 vu8_partial_sums(vu8 bytes) {
    return (vu32)_mm256_sad_epu8((__m256i)bytes, _mm256_setzero_si256());
}

/* The lanes' sign bits, the first lowest. */
BV_INLINE unsigned vf64_signs(vf64 x) { return (unsigned)_mm256_movemask_pd(x); }

/* Each lane gets the sum of itself and those before it. */
BV_INLINE vu32 vu32_running_sums(vu32 x) {
    x += (vu32)_mm256_slli_si256((__m256i)x, 4);
    x += (vu32)_mm256_slli_si256((__m256i)x, 8);
    const __m256i last_of_half = _mm256_shuffle_epi32((__m256i)x, 0xff);
    return x + (vu32)_mm256_permute2x128_si256(last_of_half, last_of_half, 0x08);
}

/* The even pieces of `a` and then of `b`, and likewise the odd ones. Pieces of 4 or 8 bytes stay
 * within their 128 bits, and those of 16 are for registers that have several. */
BV_INLINE void vu8_deal(vu8 a, vu8 b, int piece_bytes, vu8 *even, vu8 *odd) {
    const __m256 x = (__m256)a, y = (__m256)b;
    *even = (vu8)(piece_bytes == 4   ? _mm256_shuffle_ps(x, y, 0x88)
                  : piece_bytes == 8 ? _mm256_shuffle_ps(x, y, 0x44)
                                     : _mm256_permute2f128_ps(x, y, 0x20));
    *odd = (vu8)(piece_bytes == 4   ? _mm256_shuffle_ps(x, y, 0xdd)
                 : piece_bytes == 8 ? _mm256_shuffle_ps(x, y, 0xee)
                                    : _mm256_permute2f128_ps(x, y, 0x31));
}

BV_INLINE void vf32_transpose(vf32 rows[V_LANES]) {
    vf32 pairs[8], quads[8];
    BV_UNROLL
    for (int i = 0; i < 8; i += 2) {
        pairs[i] = _mm256_unpacklo_ps(rows[i], rows[i + 1]);
        pairs[i + 1] = _mm256_unpackhi_ps(rows[i], rows[i + 1]);
    }
    BV_UNROLL
    for (int i = 0; i < 8; i += 2) {
        const int first = (i & 4) + (i >> 1 & 1);
        quads[i] = _mm256_shuffle_ps(pairs[first], pairs[first + 2], 0x44);
        quads[i + 1] = _mm256_shuffle_ps(pairs[first], pairs[first + 2], 0xee);
    }
    BV_UNROLL
    for (int i = 0; i < 4; i++) {
        rows[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
        rows[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
    }
}

/* In each half: the sums of the neighbouring lanes of `a`, then those of `b`. */
BV_INLINE vf32 add_neighbours(vf32 a, vf32 b) {
    return _mm256_shuffle_ps(a, b, 0x88) + _mm256_shuffle_ps(a, b, 0xdd);
}

/* Lane i gets the sum of the lanes of rows[i]. */
BV_INLINE vf32 vf32_row_sums(const vf32 rows[V_LANES]) {
    const vf32 a =
        add_neighbours(add_neighbours(rows[0], rows[1]), add_neighbours(rows[2], rows[3]));
    const vf32 b =
        add_neighbours(add_neighbours(rows[4], rows[5]), add_neighbours(rows[6], rows[7]));
    return _mm256_blend_ps(a, b, 0xf0) + _mm256_permute2f128_ps(a, b, 0x21);
}

/* ---- On AVX2 only ---- */

/* The lanes' sign bits, the first lowest. */
BV_INLINE unsigned vi32_signs(vi32 x) { return (unsigned)_mm256_movemask_ps((__m256)x); }

/* ---- On x86 only ---- */

BV_INLINE vi16 vi16_load_i8(const void *from) {
    return (vi16)_mm256_cvtepi8_epi16(_mm_loadu_si128(from));
}

BV_INLINE vi16 vi16_load_u8(const void *from) {
    return (vi16)_mm256_cvtepu8_epi16(_mm_loadu_si128(from));
}

/* Sixteen bytes from memory, in each 128 bits. */
BV_INLINE vu8 vu8_broadcast_16(const void *from) {
    return (vu8)_mm256_broadcastsi128_si256(_mm_loadu_si128(from));
}

/* bytes[indices], within each 128 bits. */
BV_INLINE vu8 vu8_shuffle_16(vu8 bytes, vu8 indices) {
    return (vu8)_mm256_shuffle_epi8((__m256i)bytes, (__m256i)indices);
}

/* In each lane, the sum of its two 16-bit products. */
BV_INLINE vu32 vi16_dot(vi16 a, vi16 b) { return (vu32)_mm256_madd_epi16((__m256i)a, (__m256i)b); }

#endif

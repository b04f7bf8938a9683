/* The vector layer on AVX-512 F, BW, DQ and VL. avx2.h has the contracts. Include simd.h instead.
 */
#ifndef BEVEL_SIMD_AVX512_H
#define BEVEL_SIMD_AVX512_H

#include <immintrin.h>

BV_INLINE vu8 vu8_load_short(const void *from, int64_t count) {
    return (vu8)_mm512_maskz_loadu_epi8((UINT64_C(1) << count) - 1, from);
}

BV_INLINE void vu8_store_short(void *to, vu8 v, int64_t count) {
    _mm512_mask_storeu_epi8(to, (UINT64_C(1) << count) - 1, (__m512i)v);
}

BV_INLINE vf32 vf32_fma(vf32 a, vf32 b, vf32 c) { return _mm512_fmadd_ps(a, b, c); }
BV_INLINE vf64 vf64_fma(vf64 a, vf64 b, vf64 c) { return _mm512_fmadd_pd(a, b, c); }
BV_INLINE vf32 vf32_min(vf32 a, vf32 b) { return _mm512_min_ps(a, b); }
BV_INLINE vf32 vf32_max(vf32 a, vf32 b) { return _mm512_max_ps(a, b); }
BV_INLINE vf32 vf32_sqrt(vf32 x) { return _mm512_sqrt_ps(x); }
BV_INLINE vf32 vf32_from_u32(vu32 x) { return _mm512_cvtepu32_ps((__m512i)x); }
BV_INLINE vi32 vf32_round(vf32 x) { return (vi32)_mm512_cvtps_epi32(x); }
BV_INLINE vi32 vi32_max(vi32 a, vi32 b) { return (vi32)_mm512_max_epi32((__m512i)a, (__m512i)b); }
BV_INLINE vu32 vu32_max(vu32 a, vu32 b) { return (vu32)_mm512_max_epu32((__m512i)a, (__m512i)b); }

BV_INLINE vu32 vu32_cross(vu32 x) { return x; }

BV_INLINE vu32 vu32_multiply_crossed(vu32 x, uint32_t factor, vu32 *low) {
    const __m512i factors = _mm512_set1_epi32((int32_t)factor);
    const __m512i even = _mm512_mul_epu32((__m512i)x, factors);
    const __m512i odd = _mm512_mul_epu32(_mm512_srli_epi64((__m512i)x, 32), factors);
    *low = (vu32)_mm512_mask_shuffle_epi32(even, 0xaaaa, odd, _MM_PERM_CDAB);
    return (vu32)_mm512_mask_shuffle_epi32(odd, 0x5555, even, _MM_PERM_CDAB);
}

BV_INLINE vu64 vu64_swap_halves(vu64 x) { return x << 32 | x >> 32; }

BV_INLINE vu64 vu64_multiply_low_halves(vu64 a, vu64 b) {
    return (vu64)_mm512_mul_epu32((__m512i)a, (__m512i)b);
}

BV_INLINE vf32 vf32_from_f16(vu16_half bits) { return _mm512_cvtph_ps((__m256i)bits); }
BV_INLINE vu16_half vf32_to_f16(vf32 x) {
    return (vu16_half)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
}

BV_INLINE vu32 vu32_from_u16(vu16_half x) { return (vu32)_mm512_cvtepu16_epi32((__m256i)x); }
BV_INLINE vu16_half vu32_to_u16(vu32 x) { return (vu16_half)_mm512_cvtepi32_epi16((__m512i)x); }

BV_INLINE vi32 vi32_load_u8(const void *from) {
    return (vi32)_mm512_cvtepu8_epi32(_mm_loadu_si128(from));
}

/* A permutation reads only the lowest bits of its indices, so it masks and converts at once. */
BV_INLINE vf32 vf32_load_fields(const void *from, int bits) {
    const vi32 lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const vi32 fields = bits == 4
                            ? (vi32)_mm512_broadcastq_epi64(_mm_loadl_epi64(from)) >> lanes / 2 * 4
                            : (vi32)_mm512_set1_epi32((int32_t)load_bits(from, 4)) >> lanes * 2;
    return _mm512_permutexvar_ps((__m512i)fields,
                                 __builtin_convertvector(lanes & ((1 << bits) - 1), vf32));
}

BV_INLINE vf32 vf32_order_fields(vf32 x, int bits) {
    const __m512i order = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15);
    return bits == 4 ? (vf32)_mm512_permutexvar_ps(order, x) : x;
}

BV_INLINE void vf32_broadcast_f16_pair(const void *from, vf32 *first, vf32 *second) {
    const vf32 pairs = _mm512_cvtph_ps(_mm256_set1_epi32((int32_t)load_bits(from, 4)));
    *first = _mm512_moveldup_ps(pairs);
    *second = _mm512_movehdup_ps(pairs);
}

BV_INLINE vu8 vu8_pack(const vi32 v[4]) {
    const __m512i bytes = _mm512_packus_epi16(_mm512_packs_epi32((__m512i)v[0], (__m512i)v[1]),
                                              _mm512_packs_epi32((__m512i)v[2], (__m512i)v[3]));
    const __m512i order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    return (vu8)_mm512_permutexvar_epi32(order, bytes);
}

BV_INLINE vu32 vu8_partial_sums(vu8 bytes) {
    return (vu32)_mm512_sad_epu8((__m512i)bytes, _mm512_setzero_si512());
}

BV_INLINE unsigned vf64_signs(vf64 x) { return _mm512_movepi64_mask((__m512i)x); }

BV_INLINE vu32 vu32_running_sums(vu32 x) {
    const __m512i zeros = _mm512_setzero_si512();
    x += (vu32)_mm512_alignr_epi32((__m512i)x, zeros, 15);
    x += (vu32)_mm512_alignr_epi32((__m512i)x, zeros, 14);
    x += (vu32)_mm512_alignr_epi32((__m512i)x, zeros, 12);
    return x + (vu32)_mm512_alignr_epi32((__m512i)x, zeros, 8);
}

BV_INLINE void vu8_deal(vu8 a, vu8 b, int piece_bytes, vu8 *even, vu8 *odd) {
    const __m512 x = (__m512)a, y = (__m512)b;
    *even = (vu8)(piece_bytes == 4   ? _mm512_shuffle_ps(x, y, 0x88)
                  : piece_bytes == 8 ? _mm512_shuffle_ps(x, y, 0x44)
                                     : _mm512_shuffle_f32x4(x, y, 0x88));
    *odd = (vu8)(piece_bytes == 4   ? _mm512_shuffle_ps(x, y, 0xdd)
                 : piece_bytes == 8 ? _mm512_shuffle_ps(x, y, 0xee)
                                    : _mm512_shuffle_f32x4(x, y, 0xdd));
}

/* Interleaving the two halves of the square, once for each bit of a lane's index, transposes it. */
BV_INLINE void vf32_transpose(vf32 rows[V_LANES]) {
    const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    const __m512i high = (__m512i)((vi32)low + 8);
    BV_UNROLL
    for (int round = 0; round < 4; round++) {
        vf32 mixed[16];
        BV_UNROLL
        for (int i = 0; i < 16; i++)
            mixed[i] = _mm512_permutex2var_ps(rows[i / 2], i % 2 ? high : low, rows[i / 2 + 8]);
        BV_UNROLL
        for (int i = 0; i < 16; i++)
            rows[i] = mixed[i];
    }
}

BV_INLINE vf32 vf32_row_sums(const vf32 rows[V_LANES]) {
    const __m512i even =
        _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
    const __m512i odd = (__m512i)((vi32)even + 1);
    vf32 tree[2 * V_LANES]; /* as a heap */
    BV_UNROLL
    for (int i = 0; i < V_LANES; i++)
        tree[V_LANES + i] = rows[i];
    BV_UNROLL
    for (int i = V_LANES - 1; i > 0; i--)
        tree[i] = _mm512_permutex2var_ps(tree[2 * i], even, tree[2 * i + 1]) +
                  _mm512_permutex2var_ps(tree[2 * i], odd, tree[2 * i + 1]);
    return tree[1];
}

BV_INLINE vi16 vi16_load_i8(const void *from) {
    return (vi16)_mm512_cvtepi8_epi16(_mm256_loadu_si256(from));
}

BV_INLINE vi16 vi16_load_u8(const void *from) {
    return (vi16)_mm512_cvtepu8_epi16(_mm256_loadu_si256(from));
}

BV_INLINE vu8 vu8_broadcast_16(const void *from) {
    return (vu8)_mm512_broadcast_i32x4(_mm_loadu_si128(from));
}

BV_INLINE vu8 vu8_shuffle_16(vu8 bytes, vu8 indices) {
    return (vu8)_mm512_shuffle_epi8((__m512i)bytes, (__m512i)indices);
}

BV_INLINE vu32 vi16_dot(vi16 a, vi16 b) { return (vu32)_mm512_madd_epi16((__m512i)a, (__m512i)b); }

#endif

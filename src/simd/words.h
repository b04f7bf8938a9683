/* Widening within each 128 bits, which is where x86 does it cheaply, and sums of 16-bit products.
 */
#ifndef BEVEL_SIMD_WORDS_H
#define BEVEL_SIMD_WORDS_H

#include "simd/simd.h"

#if defined(__AVX512F__)

BV_INLINE vu8 vu8_zip_low(vu8 a, vu8 b) {
    return (vu8)_mm512_unpacklo_epi8((__m512i)a, (__m512i)b);
}
BV_INLINE vu8 vu8_zip_high(vu8 a, vu8 b) {
    return (vu8)_mm512_unpackhi_epi8((__m512i)a, (__m512i)b);
}

BV_INLINE void vu32_store_unzipped(uint32_t *to, const vu32 v[4]) {
    const __m512i a = _mm512_shuffle_i32x4((__m512i)v[0], (__m512i)v[1], 0x44);
    const __m512i b = _mm512_shuffle_i32x4((__m512i)v[2], (__m512i)v[3], 0x44);
    const __m512i c = _mm512_shuffle_i32x4((__m512i)v[0], (__m512i)v[1], 0xee);
    const __m512i d = _mm512_shuffle_i32x4((__m512i)v[2], (__m512i)v[3], 0xee);
    vu32_store(to, (vu32)_mm512_shuffle_i32x4(a, b, 0x88));
    vu32_store(to + 16, (vu32)_mm512_shuffle_i32x4(a, b, 0xdd));
    vu32_store(to + 32, (vu32)_mm512_shuffle_i32x4(c, d, 0x88));
    vu32_store(to + 48, (vu32)_mm512_shuffle_i32x4(c, d, 0xdd));
}

#elif defined(__AVX2__)

/* Within each 128 bits, bytes of `a` and `b` in turn: from the first eight, or from the last. */
BV_INLINE vu8 vu8_zip_low(vu8 a, vu8 b) {
    return (vu8)_mm256_unpacklo_epi8((__m256i)a, (__m256i)b);
}
BV_INLINE vu8 vu8_zip_high(vu8 a, vu8 b) {
    return (vu8)_mm256_unpackhi_epi8((__m256i)a, (__m256i)b);
}

/* Stores the lanes that two rounds of zips made of one vector's bytes, in the bytes' order. */
BV_INLINE void vu32_store_unzipped(uint32_t *to, const vu32 v[4]) {
    BV_UNROLL
    for (int i = 0; i < 4; i += 2) {
        vu32_store(to + 4 * i,
                   (vu32)_mm256_permute2x128_si256((__m256i)v[i], (__m256i)v[i + 1], 0x20));
        vu32_store(to + 4 * i + 16,
                   (vu32)_mm256_permute2x128_si256((__m256i)v[i], (__m256i)v[i + 1], 0x31));
    }
}

#else

BV_INLINE vu8 vu8_zip_low(vu8 a, vu8 b) { return vzip1q_u8(a, b); }
BV_INLINE vu8 vu8_zip_high(vu8 a, vu8 b) { return vzip2q_u8(a, b); }

BV_INLINE void vu32_store_unzipped(uint32_t *to, const vu32 v[4]) {
    BV_UNROLL
    for (int i = 0; i < 4; i++)
        vu32_store(to + 4 * i, v[i]);
}

#endif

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

#ifdef __x86_64__
/* sums + vi16_dot(a, b). In assembly, or GCC computes all of a tile's products first and spills. */
BV_INLINE vu32 vi16_dot_add(vu32 sums, vi16 a, vi16 b) {
#if defined(__AVX512VNNI__)
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "vm"(b));
#elif defined(__AVXVNNI__)
    __asm__("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sums) : "x"(a), "xm"(b));
#else
    __asm__("vpaddd %1, %0, %0" : "+v"(sums) : "v"(vi16_dot(a, b)));
#endif
    return sums;
}
#endif

#endif

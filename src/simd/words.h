/* Widening within each 128 bits, which is where x86 does it cheaply, and sums of 16-bit products.
 */
#ifndef BEVEL_SIMD_WORDS_H
#define BEVEL_SIMD_WORDS_H

#include "simd/bytes.h"

/* Two rounds of zips make four vectors of one vector's bytes. This is where they put lane `i` of 4
 * * V_LANES, in pieces of four lanes. */
BV_INLINE int zipped_lane(int i) { return i / 4 % 4 * V_LANES + i / 16 * 4; }

/* From the order of the bytes to that of the zips, and back. */
BV_INLINE void zip_lanes(void *four_vectors) {
#ifdef __AVX512F__ /* by way of memory, each vector would wait for its four pieces to be stored */
    __m512i v[4], pairs[4];
    memcpy(v, four_vectors, sizeof v);
    BV_UNROLL
    for (int i = 0; i < 2; i++) {
        pairs[i] = _mm512_shuffle_i32x4(v[2 * i], v[2 * i + 1], 0x44);
        pairs[2 + i] = _mm512_shuffle_i32x4(v[2 * i], v[2 * i + 1], 0xee);
    }
    BV_UNROLL
    for (int i = 0; i < 2; i++) {
        v[2 * i] = _mm512_shuffle_i32x4(pairs[2 * i], pairs[2 * i + 1], 0x88);
        v[2 * i + 1] = _mm512_shuffle_i32x4(pairs[2 * i], pairs[2 * i + 1], 0xdd);
    }
    memcpy(four_vectors, v, sizeof v);
#else
    char given[4 * V_BYTES];
    memcpy(given, four_vectors, sizeof given);
    BV_UNROLL
    for (int i = 0; i < V_BYTES; i += 4)
        memcpy((uint32_t *)four_vectors + zipped_lane(i), given + 4 * i, 16);
#endif
}

BV_INLINE void vu32_store_unzipped(uint32_t *to, const vu32 v[4]) {
    vu32 copy[4] = {v[0], v[1], v[2], v[3]}; /* or the caller's would live in memory */
    if (V_QUADS == 4) {                      /* then zipping is a transposition */
        zip_lanes(copy);
        memcpy(to, copy, sizeof copy);
        return;
    }
    BV_UNROLL
    for (int i = 0; i < V_BYTES; i += 4)
        memcpy(to + i, (const uint32_t *)copy + zipped_lane(i), 16);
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

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
#define V_HAS_BYTE_DOT

/* Adds to each lane the products of its four uint8 in `a` and int8 in `b`. In assembly, because
 * GCC 12 copies the sums before and after each use of the intrinsic. */
BV_INLINE vu32 vu8_dot_add(vu32 sums, vu8 a, vu8 b) {
#ifdef __AVX512VNNI__
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
#else
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
#endif
    return sums;
}
#endif

#endif

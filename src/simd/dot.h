/* Sums of the products of bytes or of 16-bit words, as x86 has them. */
#ifndef BEVEL_SIMD_DOT_H
#define BEVEL_SIMD_DOT_H

#include "simd/simd.h"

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

/* The vector layer: one register's worth of lanes, at the width of the tier being compiled.
 *
 * Arithmetic, comparisons and casts are the compiler's vector operators. A tier's header adds only
 * what those cannot say, and this file builds the rest on top. No load or store needs alignment,
 * and one that takes a count touches no memory past it, and fills the other lanes with zeros. */
#ifndef BEVEL_SIMD_SIMD_H
#define BEVEL_SIMD_SIMD_H

#include "core/base.h"

#if defined(__AVX512F__)
enum { V_BYTES = 64, V_REGISTERS = 32 };
#elif defined(__AVX2__)
enum { V_BYTES = 32, V_REGISTERS = 16 };
#else
enum { V_BYTES = 16, V_REGISTERS = 32 };
#endif

enum { V_LANES = V_BYTES / 4 };

typedef float vf32 __attribute__((vector_size(sizeof(char[V_BYTES]))));
typedef double vf64 __attribute__((vector_size(sizeof(vf32))));
typedef int32_t vi32 __attribute__((vector_size(sizeof(vf32))));
typedef uint32_t vu32 __attribute__((vector_size(sizeof(vf32))));
typedef uint64_t vu64 __attribute__((vector_size(sizeof(vf32))));
typedef int16_t vi16 __attribute__((vector_size(sizeof(vf32))));
typedef uint8_t vu8 __attribute__((vector_size(sizeof(vf32))));
/* A 16-bit element for each 32-bit lane. */
typedef uint16_t vu16_half __attribute__((vector_size(sizeof(vf32) / 2)));

BV_INLINE vu8 vu8_load(const void *from) {
    vu8 v;
    memcpy(&v, from, sizeof v);
    return v;
}

BV_INLINE void vu8_store(void *to, vu8 v) { memcpy(to, &v, sizeof v); }

BV_INLINE uint32_t load_bits(const void *from, size_t bytes) {
    uint32_t bits = 0;
    memcpy(&bits, from, bytes);
    return bits;
}

#if defined(__AVX512F__)
#include "simd/avx512.h"
#elif defined(__AVX2__)
#include "simd/avx2.h"
#elif defined(__aarch64__)
#include "simd/neon.h"
#else
#error "This source is for the vector tiers only."
#endif

/* A count may exceed the vector's, so that loops can pass what they have left. */
BV_INLINE vu8 vu8_load_part(const void *from, int64_t count) {
    return __builtin_expect(count >= V_BYTES, 1) ? vu8_load(from) : vu8_load_short(from, count);
}

BV_INLINE void vu8_store_part(void *to, vu8 v, int64_t count) {
    if (__builtin_expect(count >= V_BYTES, 1))
        vu8_store(to, v);
    else
        vu8_store_short(to, v, count);
}

BV_INLINE vf32 vf32_load(const void *from) { return (vf32)vu8_load(from); }
BV_INLINE vi32 vi32_load(const void *from) { return (vi32)vu8_load(from); }
BV_INLINE vu32 vu32_load(const void *from) { return (vu32)vu8_load(from); }
BV_INLINE void vf32_store(void *to, vf32 v) { vu8_store(to, (vu8)v); }
BV_INLINE void vu32_store(void *to, vu32 v) { vu8_store(to, (vu8)v); }

BV_INLINE vf32 vf32_load_part(const void *from, int64_t count) {
    return (vf32)vu8_load_part(from, 4 * count);
}

BV_INLINE void vf32_store_part(void *to, vf32 v, int64_t count) {
    vu8_store_part(to, (vu8)v, 4 * count);
}

BV_INLINE vu16_half vu16_half_load(const void *from, int64_t count) {
    vu16_half v;
    if (count >= V_LANES) {
        memcpy(&v, from, sizeof v);
    } else {
        const vu8 bytes = vu8_load_short(from, 2 * count);
        memcpy(&v, &bytes, sizeof v);
    }
    return v;
}

BV_INLINE void vu16_half_store(void *to, vu16_half v, int64_t count) {
    if (count >= V_LANES) {
        memcpy(to, &v, sizeof v);
    } else {
        vu8 bytes = {0};
        memcpy(&bytes, &v, sizeof v);
        vu8_store_short(to, bytes, 2 * count);
    }
}

BV_INLINE vf32 vf32_splat(float x) { return x - (vf32){0}; } /* adding would lose the sign of -0 */
BV_INLINE vi32 vi32_splat(int32_t x) { return x + (vi32){0}; }

/* Four bytes from memory, in every lane. */
BV_INLINE vi32 vi32_broadcast(const void *from) { return vi32_splat((int32_t)load_bits(from, 4)); }

BV_INLINE vf32 vf32_from_i32(vi32 x) { return __builtin_convertvector(x, vf32); }

/* `mask` comes from a comparison. */
BV_INLINE vi32 vi32_select(vi32 mask, vi32 yes, vi32 no) { return (mask & yes) | (~mask & no); }

/* The first `count` lanes of `x`, and the others of `rest`. A count past V_LANES, but under twice
 * that, gives some mixture of the two. */
BV_INLINE vi32 vi32_keep_first(vi32 x, int64_t count, vi32 rest) {
#if defined(__AVX512F__)
    static const uint16_t masks[2 * V_LANES] = {0,     0x1,    0x3,    0x7,    0xf,   0x1f,
                                                0x3f,  0x7f,   0xff,   0x1ff,  0x3ff, 0x7ff,
                                                0xfff, 0x1fff, 0x3fff, 0x7fff, 0xffff};
    return (vi32)_mm512_mask_mov_epi32((__m512i)rest, masks[count], (__m512i)x);
#else
    static const int64_t ones_then_zeros[12] = {-1, -1, -1, -1, -1, -1, -1, -1};
    return vi32_select(vi32_load((const char *)ones_then_zeros + 64 - 4 * count), x, rest);
#endif
}

BV_INLINE vf32 vf32_from_bf16(vu16_half bits) { return (vf32)(vu32_from_u16(bits) << 16); }

/* As bv_to_bf16. */
BV_INLINE vu16_half vf32_to_bf16(vf32 x) {
    const vu32 bits = (vu32)x, rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    const vi32 is_nan = (bits & 0x7fffffff) > 0x7f800000;
    return vu32_to_u16((vu32)vi32_select(is_nan, (vi32)(bits >> 16 | 0x40), (vi32)rounded));
}

BV_INLINE uint32_t vu32_sum(vu32 v) {
    uint32_t sum = 0;
    for (int lane = 0; lane < V_LANES; lane++)
        sum += v[lane];
    return sum;
}

#endif

/* Element types, and the scalar conversions of the 16-bit floats. GPU kernels include this too. */
#ifndef BEVEL_CORE_TYPES_H
#define BEVEL_CORE_TYPES_H

#include "core/base.h"

/* Each is a bit, so that they combine into the set that an argument may have. */
typedef enum bv_type {
    BV_U8 = 1 << 0,
    BV_I8 = 1 << 1,
    BV_I16 = 1 << 2,
    BV_I32 = 1 << 3,
    BV_I64 = 1 << 4,
    BV_F16 = 1 << 5,
    BV_BF16 = 1 << 6,
    BV_F32 = 1 << 7,
    BV_F64 = 1 << 8,
    /* Only ever copied. */
    BV_BOOL = 1 << 9,
    BV_U16 = 1 << 10,
    BV_U32 = 1 << 11,
    BV_U64 = 1 << 12,
} bv_type;

enum {
    BV_BYTES = BV_U8 | BV_I8,
    BV_INTEGERS = BV_BYTES | BV_I16 | BV_I32 | BV_I64,
    BV_HALVES = BV_F16 | BV_BF16,
    BV_FLOATS = BV_HALVES | BV_F32 | BV_F64,
    BV_INDICES = BV_I32 | BV_I64,
    BV_ANY = BV_INTEGERS | BV_FLOATS | BV_BOOL | BV_U16 | BV_U32 | BV_U64,
};

static inline int64_t bv_type_size(bv_type type) {
    return type & (BV_BYTES | BV_BOOL)            ? 1
           : type & (BV_I16 | BV_U16 | BV_HALVES) ? 2
           : type & (BV_I32 | BV_U32 | BV_F32)    ? 4
                                                  : 8;
}

typedef union bv_float_word {
    float value;
    uint32_t bits;
} bv_float_word;

static inline uint32_t bv_float_bits(float x) {
    bv_float_word word;
    word.value = x;
    return word.bits;
}

static inline float bv_bits_float(uint32_t bits) {
    bv_float_word word;
    word.bits = bits;
    return word.value;
}

static inline float bv_from_bf16(uint16_t bits16) { return bv_bits_float((uint32_t)bits16 << 16); }

/* To nearest, ties to even. Rounding could turn a NaN into infinity, so it is made quiet instead.
 */
static inline uint16_t bv_to_bf16(float x) {
    const uint32_t bits = bv_float_bits(x);
    return (uint16_t)(x != x ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

static inline float bv_from_f16(uint16_t bits16) {
    const uint32_t sign = (uint32_t)(bits16 & 0x8000) << 16, magnitude = bits16 & 0x7fffU;
    if (magnitude < 0x400) /* subnormal */
        return bv_bits_float(sign | bv_float_bits((float)magnitude * 0x1p-24F));
    const uint32_t rebias = magnitude >= 0x7c00 ? 255 - 31 : 127 - 15;
    return bv_bits_float(sign | ((magnitude << 13) + (rebias << 23)));
}

static inline uint16_t bv_to_f16(float x) {
    const uint32_t sign = bv_float_bits(x) >> 16 & 0x8000, bits = bv_float_bits(x) & 0x7fffffff;
    const float magnitude = bv_bits_float(bits);
    if (x != x)
        return (uint16_t)(sign | 0x7e00 | (bits >> 13 & 0x3ff));
    if (magnitude >= 0x1p16F)
        return (uint16_t)(sign | 0x7c00);
    if (magnitude < 0x1p-14F) /* adding 0.5 rounds to the spacing of subnormals, 2^-24 */
        return (uint16_t)(sign | (bv_float_bits(magnitude + 0.5F) & 0x7ff));
    return (uint16_t)(sign | (bits - ((127U - 15) << 23) + 0xfff + (bits >> 13 & 1)) >> 13);
}

#endif

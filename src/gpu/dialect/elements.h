/* Loads and stores by bv_type. A `type` that is a constant of the kernel costs nothing, and one
 * that is an argument costs a branch that all threads take alike, but saves compiling a variant. */
#ifndef BEVEL_GPU_ELEMENTS_H
#define BEVEL_GPU_ELEMENTS_H

#include "gpu/dialect/dialect.h"

#include "core/types.h"

#ifdef HAS_FLOAT64
BV_INLINE double from_bits64(uint64_t bits) {
    union {
        uint64_t bits;
        double value;
    } word;
    word.bits = bits;
    return word.value;
}
#endif

/* For BV_HALVES: the lower 16 bits of a word, the upper ones, and both. */
BV_INLINE float from_half(int type, uint32_t bits) {
    return type == BV_F16 ? from_f16((uint16_t)bits) : bv_from_bf16((uint16_t)bits);
}

BV_INLINE float from_upper_half(int type, uint32_t bits) {
    return type == BV_F16 ? from_f16((uint16_t)(bits >> 16)) : bv_bits_float(bits & 0xffff0000);
}

BV_INLINE uint32_t to_halves(int type, float lower, float upper) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    uint32_t bits;
    if (type == BV_F16)
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(upper), "f"(lower));
    else
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(upper), "f"(lower));
    return bits;
#else
    return type == BV_F16 ? to_f16(lower) | (uint32_t)to_f16(upper) << 16
                          : bv_to_bf16(lower) | (uint32_t)bv_to_bf16(upper) << 16;
#endif
}

/* For BV_FLOATS. */
BV_INLINE float load_float(GLOBAL const void *data, int type, int64_t i) {
#ifdef HAS_FLOAT64
    if (type == BV_F64)
        return (float)((GLOBAL const double *)data)[i];
#endif
    if (type == BV_F32)
        return ((GLOBAL const float *)data)[i];
    const uint16_t bits = ((GLOBAL const uint16_t *)data)[i];
    return type == BV_F16 ? from_f16(bits) : bv_from_bf16(bits);
}

BV_INLINE void store_float(GLOBAL void *data, int type, int64_t i, float x) {
    if (type == BV_F32)
        ((GLOBAL float *)data)[i] = x;
    else if (type != BV_F64)
        ((GLOBAL uint16_t *)data)[i] = type == BV_F16 ? to_f16(x) : bv_to_bf16(x);
#ifdef HAS_FLOAT64
    else
        ((GLOBAL double *)data)[i] = x;
#endif
}

/* For BV_INDICES. */
BV_INLINE int64_t load_index(GLOBAL const void *data, bool wide, int64_t i) {
    return wide ? ((GLOBAL const int64_t *)data)[i] : ((GLOBAL const int32_t *)data)[i];
}

BV_INLINE void store_index(GLOBAL void *data, bool wide, int64_t i, int64_t value) {
    if (wide)
        ((GLOBAL int64_t *)data)[i] = value;
    else
        ((GLOBAL int32_t *)data)[i] = (int32_t)value;
}

/* For any element of 1, 2, 4 or 8 bytes. */
BV_INLINE uint64_t load_bits(GLOBAL const void *data, int size, int64_t i) {
    return size == 1   ? ((GLOBAL const uint8_t *)data)[i]
           : size == 2 ? ((GLOBAL const uint16_t *)data)[i]
           : size == 4 ? ((GLOBAL const uint32_t *)data)[i]
                       : ((GLOBAL const uint64_t *)data)[i];
}

BV_INLINE void store_bits(GLOBAL void *data, int size, int64_t i, uint64_t bits) {
    if (size == 1)
        ((GLOBAL uint8_t *)data)[i] = (uint8_t)bits;
    else if (size == 2)
        ((GLOBAL uint16_t *)data)[i] = (uint16_t)bits;
    else if (size == 4)
        ((GLOBAL uint32_t *)data)[i] = (uint32_t)bits;
    else
        ((GLOBAL uint64_t *)data)[i] = bits;
}

#endif

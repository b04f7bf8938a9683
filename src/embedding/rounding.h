/* How a trained value becomes one of a 16-bit row. GPU kernels include this too. */
#ifndef BEVEL_EMBEDDING_ROUNDING_H
#define BEVEL_EMBEDDING_ROUNDING_H

#include "core/types.h"

/* As the bits of a float32. */
enum { BV_LARGEST_F16 = 0x477fe000, BV_LARGEST_BF16 = 0x7f7f0000, BV_INFINITE = 0x7f800000 };

/* A Philox block has 16 bits for each of so many columns. */
enum { BV_NOISE_PER_BLOCK = 8 };

BV_INLINE uint32_t bv_saturated_bits(float x, int32_t largest) {
    const uint32_t bits = bv_float_bits(x);
    const int32_t magnitude = (int32_t)(bits & 0x7fffffff);
    const int32_t clamped = magnitude < largest ? magnitude : largest;
    return magnitude < BV_INFINITE ? (bits ^ (uint32_t)magnitude) | (uint32_t)clamped : bits;
}

/* Adds noise below the last bit that is kept, and truncates. */
BV_INLINE uint32_t bv_cut_bits(uint32_t bits, uint32_t noise, int dropped) {
    const uint32_t rounded = (bits + (noise >> (16 - dropped))) >> dropped << dropped;
    return (int32_t)(bits & 0x7fffffff) < BV_INFINITE ? rounded : bits;
}

BV_INLINE float bv_dither_bf16(float x, uint16_t noise) {
    return bv_bits_float(bv_cut_bits(bv_saturated_bits(x, BV_LARGEST_BF16), noise, 16));
}

/* A subnormal float16 is lifted to the least normal ones, which are spaced alike. */
BV_INLINE float bv_dither_f16(float x, uint16_t noise) {
    const uint32_t least_normal = bv_float_bits(0x1p-14F);
    const uint32_t bits = bv_saturated_bits(x, BV_LARGEST_F16), magnitude = bits & 0x7fffffff;
    const float lift = bv_bits_float(least_normal & -((int32_t)magnitude < (int32_t)least_normal));
    const uint32_t lifted = bv_cut_bits(bv_float_bits(bv_bits_float(magnitude) + lift), noise, 13);
    return bv_bits_float(bv_float_bits(bv_bits_float(lifted) - lift) | (bits ^ magnitude));
}

#endif

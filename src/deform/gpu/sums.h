/* For kernels: the gradient of an image, summed in 64-bit fixed point, where order does not matter.
 *
 * Finite terms are multiples of 4. The two bits below them note a term of each infinity, and a NaN
 * sets both, so that a sum comes out as it would in floats. */
#ifndef BEVEL_DEFORM_GPU_SUMS_H
#define BEVEL_DEFORM_GPU_SUMS_H

#include "gpu/dialect/elements.h"

#include "deform/gpu/layout.h"

#define INFINITY_BITS 0x7f800000U

/* A power of two above the magnitude that has these bits. A factor that is absent has none. */
BV_INLINE int exponent_above(uint32_t bits) { return bits ? (int)(bits >> 23) - 126 : 0; }

/* Keeps a sum of 2^term_bits products of the factors under 2^60. `largest` is
 * [images][BV_LARGEST_FACTORS], and only the first image has the weights' entry. */
BV_INLINE float scale_of(GLOBAL const uint32_t *largest, int term_bits, int image) {
    GLOBAL const uint32_t *own = largest + (int64_t)image * BV_LARGEST_FACTORS;
    const int bound = term_bits + exponent_above(own[BV_LARGEST_GRADIENT]) +
                      exponent_above(own[BV_LARGEST_MASK]) +
                      exponent_above(largest[BV_LARGEST_WEIGHT]);
    return bv_bits_float((uint32_t)(bv_clamp(60 - bound, -126, 126) + 127) << 23);
}

BV_INLINE void add_term(GLOBAL uint64_t *sum, float scaled) {
    if (!(fabsf(scaled) < bv_bits_float(INFINITY_BITS)))
        set_bits(sum, scaled > 0 ? 1 : scaled < 0 ? 2 : 3);
    else if (scaled != 0)
        add_wide(sum, (uint64_t)(int64_t)rintf(scaled) << 2);
}

BV_INLINE float value_of(int64_t sum, float inverse_scale) {
    const float infinity = bv_bits_float(INFINITY_BITS);
    return sum & 3 ? (sum & 1 ? infinity : 0) - (sum & 2 ? infinity : 0)
                   : (float)(sum >> 2) * inverse_scale;
}

#endif

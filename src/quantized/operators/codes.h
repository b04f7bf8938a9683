/* Between vectors of codes and of floats, for the kernels of this folder. */
#ifndef BEVEL_QUANTIZED_OPERATORS_CODES_H
#define BEVEL_QUANTIZED_OPERATORS_CODES_H

#include "quantized/operators/kernels.h"
#include "simd/codes.h"

/* Under this high half, a word w reads as the float 2^23 + w. So one subtraction both converts a
 * code and takes off its zero point. */
enum { BIAS_BITS = 0x4b00 };

/* What to subtract. `zero_point` is below 2^23. */
BV_INLINE vf32 biased(int32_t zero_point) { return vf32_splat(0x1p23F + (float)zero_point); }

BV_INLINE void words_to_steps(vu16 words, vf32 biased_zero_point, vf32 steps[2]) {
    vi32 halves[2];
    vu16_interleave(words, vu16_splat(BIAS_BITS), halves);
    steps[0] = (vf32)halves[0] - biased_zero_point;
    steps[1] = (vf32)halves[1] - biased_zero_point;
}

BV_INLINE void to_steps(vu8 codes, vf32 biased_zero_point, vf32 steps[4]) {
    vu16 words[2];
    vu8_widen(codes, words);
    words_to_steps(words[0], biased_zero_point, steps);
    words_to_steps(words[1], biased_zero_point, steps + 2);
}

/* Rounds, adds the zero point and saturates. `small` promises that the steps fit an int32. */
BV_INLINE vu8 to_codes(const vf32 steps[4], bool small, int32_t zero_point) {
    vi32 whole[4];
    BV_UNROLL
    for (int v = 0; v < 4; v++)
        whole[v] = small ? vf32_round(steps[v]) : vf32_round_any(steps[v]);
    return vu8_saturate(whole, (int16_t)zero_point);
}

/* With an output's ReLU and flip. */
BV_INLINE vu8 finished(vu8 codes, bv_coding out) {
    return vu8_max(codes, vu8_splat(out.lowest)) ^ out.flip;
}

/* Where the vector that covers `at` begins. The last of a run steps back to stay whole, which is
 * sound because no kernel works in place. */
BV_INLINE int64_t vector_start(int64_t at, int64_t count) {
    return bv_min(at, bv_max(count - V_BYTES, 0));
}

#endif

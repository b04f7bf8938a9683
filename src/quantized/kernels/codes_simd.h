/* Vectors of codes: loading them, and converting to and from float32 steps. */
#pragma once

#include "quantized/kernels/codes.h"
#include "simd/codes.h"

/* The magic-number conversion: under this high half, a word w reads as the float 2^23 + w. So one
 * subtraction both converts a code and takes off its zero point. */
enum { BIAS_BITS = 0x4b00 };

BV_INLINE vf32 biased(int32_t zero_point) {
    BV_ASSERT(zero_point >= 0 && zero_point < 1 << 23);
    return vf32_splat(0x1p23F + (float)zero_point);
}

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
BV_INLINE vu8 finished(vu8 codes, bv_qparams out) {
    return vu8_max(codes, vu8_splat(out.lowest)) ^ out.flip;
}

/* Where the vector that covers `at` begins. The tail overlaps the vector before it, which is
 * sound because no kernel works in place. */
BV_INLINE int64_t vector_start(int64_t at, int64_t count) {
    return bv_min(at, bv_max(count - V_BYTES, 0));
}

/* Flipped codes from `at`, and zeros after the first `count`. */
BV_INLINE vu8 load_codes(const bv_code_rows *rows, const uint8_t *at, int64_t count) {
    if (count >= V_BYTES)
        return vu8_load(at) ^ rows->flip;
    return (vu8_load_part(at, rows->end - at) ^ rows->flip) & vu8_first(count);
}

BV_INLINE uint8_t highest_of(const bv_code_rows *rows, const uint8_t *row) {
    vu8 highest = {0};
    for (int64_t c = 0; c < rows->columns; c += V_BYTES)
        highest = vu8_max(highest, load_codes(rows, row + c, rows->columns - c));
    return vu8_highest(highest);
}

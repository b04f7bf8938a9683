/* Scales and zero points, and the formulas that reference kernels and GPU kernels share.
 *
 * Kernels work in uint8. An int8 code is its uint8 twin with the top bit flipped and a zero point
 * 128 lower, so they take zero points in [0, 255] and a `flip` that is XORed into stored codes.
 * "Steps" are a code less its zero point, or a value over its scale. */
#ifndef BEVEL_QUANTIZED_QPARAMS_H
#define BEVEL_QUANTIZED_QPARAMS_H

#include "core/types.h"

static inline uint8_t bv_flip_of(bv_type codes) { return codes == BV_I8 ? 0x80 : 0; }

/* Positive, finite and normal. */
static inline bool bv_is_usable_scale(float scale) {
    return scale >= 0x1p-126F && scale <= 0x1.fffffep127F;
}

/* How a tensor's bytes stand for values. */
typedef struct bv_qparams {
    float scale;
    int32_t zero_point; /* 0 to 255 */
    uint8_t flip;
    uint8_t lowest; /* of an output: 0, or under a ReLU its zero point */
} bv_qparams;

static inline bv_qparams bv_qparams_of(float scale, int32_t zero_point, uint8_t flip) {
    const bv_qparams qparams = {scale, zero_point, flip, 0};
    return qparams;
}

static inline float bv_steps_of(uint8_t code, bv_qparams qparams) {
    return (float)((code ^ qparams.flip) - qparams.zero_point);
}

/* Adding 1.5 * 2^23 rounds to a whole number, ties to even, and leaves it in the lowest bits. */
static inline uint8_t bv_code_of(float steps, bv_qparams qparams) {
    const float low = (float)(qparams.lowest - qparams.zero_point);
    const float high = (float)(255 - qparams.zero_point);
    const float clamped = steps > high ? high : steps > low ? steps : low; /* NaN is neither */
    return (uint8_t)((bv_float_bits(clamped + 0x1.8p23F) + qparams.zero_point) ^ qparams.flip);
}

static inline uint8_t bv_to_code(float steps, int32_t zero_point, uint8_t flip) {
    return bv_code_of(steps, bv_qparams_of(1, zero_point, flip));
}

/* `divide` is ONNX's rounding. */
static inline uint8_t bv_quantized(float x, bv_qparams qparams, bool divide) {
    return bv_code_of(divide ? x / qparams.scale : x * (1 / qparams.scale), qparams);
}

static inline float bv_dequantized(uint8_t code, bv_qparams qparams) {
    return bv_steps_of(code, qparams) * qparams.scale;
}

typedef struct bv_binary_formula {
    bv_qparams a, b, out;
    uint8_t multiplies;
    float factor; /* from the sum of the values, or the product of the steps, to steps of out */
} bv_binary_formula;

static inline uint8_t bv_combined(bv_binary_formula formula, uint8_t a, uint8_t b) {
    const float p = bv_steps_of(a, formula.a), q = bv_steps_of(b, formula.b);
    const float y = formula.multiplies ? p * q : p * formula.a.scale + q * formula.b.scale;
    return bv_code_of(y * formula.factor, formula.out);
}

#endif

/* The formulas that the reference kernels and the GPU's share. kernels.h explains `flip`. */
#ifndef BEVEL_QUANTIZED_FORMULAS_H
#define BEVEL_QUANTIZED_FORMULAS_H

#include "core/types.h"

/* Positive, finite and normal. */
static inline bool bv_is_usable_scale(float scale) {
    return scale >= 0x1p-126F && scale <= 0x1.fffffep127F;
}

/* How a tensor's bytes stand for values. */
typedef struct bv_coding {
    float scale;
    int32_t zero_point; /* 0 to 255 */
    uint8_t flip;
    uint8_t lowest; /* of an output: 0, or under a ReLU its zero point */
} bv_coding;

static inline bv_coding bv_plain_coding(float scale, int32_t zero_point, uint8_t flip) {
    const bv_coding coding = {scale, zero_point, flip, 0};
    return coding;
}

static inline float bv_steps_of(uint8_t code, bv_coding coding) {
    return (float)((code ^ coding.flip) - coding.zero_point);
}

/* Adding 1.5 * 2^23 rounds to a whole number, ties to even, and leaves it in the lowest bits. */
static inline uint8_t bv_code_of(float steps, bv_coding coding) {
    const float low = (float)(coding.lowest - coding.zero_point);
    const float high = (float)(255 - coding.zero_point);
    const float clamped = steps > high ? high : steps > low ? steps : low; /* NaN is neither */
    return (uint8_t)((bv_float_bits(clamped + 0x1.8p23F) + coding.zero_point) ^ coding.flip);
}

static inline uint8_t bv_to_code(float steps, int32_t zero_point, uint8_t flip) {
    return bv_code_of(steps, bv_plain_coding(1, zero_point, flip));
}

/* `divide` is ONNX's rounding. */
static inline uint8_t bv_quantized(float x, bv_coding coding, bool divide) {
    return bv_code_of(divide ? x / coding.scale : x * (1 / coding.scale), coding);
}

static inline float bv_dequantized(uint8_t code, bv_coding coding) {
    return bv_steps_of(code, coding) * coding.scale;
}

typedef struct bv_binary {
    bv_coding a, b, out;
    uint8_t multiplies;
    float factor; /* from the sum of the values, or the product of the steps, to steps of out */
} bv_binary;

static inline uint8_t bv_combined(bv_binary binary, uint8_t a, uint8_t b) {
    const float p = bv_steps_of(a, binary.a), q = bv_steps_of(b, binary.b);
    const float y = binary.multiplies ? p * q : p * binary.a.scale + q * binary.b.scale;
    return bv_code_of(y * binary.factor, binary.out);
}

#endif

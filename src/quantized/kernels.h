/* The kernels of the quantized family.
 *
 * They think in uint8. An int8 code is its uint8 twin with the top bit flipped and a zero point 128
 * lower, so kernels take zero points in [0, 255] and a `flip` that is XORed into stored codes. */
#ifndef BEVEL_QUANTIZED_KERNELS_H
#define BEVEL_QUANTIZED_KERNELS_H

#include <math.h>

#include "quantized/formulas.h"

static inline uint8_t bv_flip_of(bv_type codes) { return codes == BV_I8 ? 0x80 : 0; }

/* The parameters of a run of elements. */
typedef struct bv_affine {
    const float *scales;
    const int32_t *zero_points;
    bool per_element; /* otherwise the first of each serves the whole run */
    bool divide;      /* ONNX's rounding */
    uint8_t flip;
} bv_affine;

/* Always includes 0. The bounds mean nothing unless `finite`. */
typedef struct bv_range {
    float low, high;
    bool finite;
} bv_range;

typedef struct bv_quantized_kernels {
    void (*quantize)(const float *x, int64_t count, const bv_affine *affine, uint8_t *codes);
    void (*dequantize)(const uint8_t *codes, int64_t count, const bv_affine *affine, float *x);
    bv_range (*range)(const float *x, int64_t count);
    /* Widens lows[i] and highs[i] to cover x[i]. Returns whether x is all finite. */
    bool (*cover)(const float *x, int64_t count, float *lows, float *highs);
    /* to = from ^ flip, which may be in place. */
    void (*flip_codes)(const uint8_t *from, int64_t count, uint8_t flip, uint8_t *to);
    /* The sum of codes ^ flip, modulo 2^32. */
    uint32_t (*sum_codes)(const uint8_t *codes, int64_t count, uint8_t flip);

} bv_quantized_kernels;

#endif

/* The formulas of the quantized family, one element at a time. */
#include <math.h>

#include "quantized/kernels.h"

static void quantize(const float *x, int64_t count, const bv_affine *affine, uint8_t *codes) {
    for (int64_t i = 0; i < count; i++) {
        const int64_t p = affine->per_element ? i : 0;
        const float scale = affine->scales[p];
        codes[i] = bv_to_code(affine->divide ? x[i] / scale : x[i] * (1 / scale),
                              affine->zero_points[p], affine->flip);
    }
}

static void dequantize(const uint8_t *codes, int64_t count, const bv_affine *affine, float *x) {
    for (int64_t i = 0; i < count; i++) {
        const int64_t p = affine->per_element ? i : 0;
        x[i] = (float)((codes[i] ^ affine->flip) - affine->zero_points[p]) * affine->scales[p];
    }
}

static bool cover(const float *x, int64_t count, float *lows, float *highs) {
    bool finite = true;
    for (int64_t i = 0; i < count; i++) {
        lows[i] = x[i] < lows[i] ? x[i] : lows[i];
        highs[i] = x[i] > highs[i] ? x[i] : highs[i];
        finite &= isfinite(x[i]) != 0;
    }
    return finite;
}

static bv_range range(const float *x, int64_t count) {
    bv_range found = {0, 0, true};
    for (int64_t i = 0; i < count; i++)
        found.finite &= cover(x + i, 1, &found.low, &found.high);
    return found;
}

static void flip_codes(const uint8_t *from, int64_t count, uint8_t flip, uint8_t *to) {
    for (int64_t i = 0; i < count; i++)
        to[i] = from[i] ^ flip;
}

static uint32_t sum_codes(const uint8_t *codes, int64_t count, uint8_t flip) {
    uint32_t sum = 0;
    for (int64_t i = 0; i < count; i++)
        sum += codes[i] ^ flip;
    return sum;
}

const bv_quantized_kernels bv_quantized_kernels_scalar = {
    quantize, dequantize, range, cover, flip_codes, sum_codes,
};

/* The formulas of the quantized family, one element at a time. */
#include <math.h>

#include "quantized/kernels.h"

static bv_coding coding_at(const bv_affine *affine, int64_t i) {
    const int64_t p = affine->per_element ? i : 0;
    return bv_plain_coding(affine->scales[p], affine->zero_points[p], affine->flip);
}

static void quantize(const float *x, int64_t count, const bv_affine *affine, uint8_t *codes) {
    for (int64_t i = 0; i < count; i++)
        codes[i] = bv_quantized(x[i], coding_at(affine, i), affine->divide);
}

static void dequantize(const uint8_t *codes, int64_t count, const bv_affine *affine, float *x) {
    for (int64_t i = 0; i < count; i++)
        x[i] = bv_dequantized(codes[i], coding_at(affine, i));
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

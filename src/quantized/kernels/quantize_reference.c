#include "quantized/kernels/quantize.h"

static bv_qparams qparams_at(const bv_qparams_run *run, int64_t i) {
    const int64_t p = run->per_element ? i : 0;
    return bv_qparams_of(run->scales[p], run->zero_points[p], run->flip);
}

static void quantize(const float *x, int64_t count, const bv_qparams_run *run, uint8_t *codes) {
    for (int64_t i = 0; i < count; i++)
        codes[i] = bv_quantized(x[i], qparams_at(run, i), run->divide);
}

static void dequantize(const uint8_t *codes, int64_t count, const bv_qparams_run *run, float *x) {
    for (int64_t i = 0; i < count; i++)
        x[i] = bv_dequantized(codes[i], qparams_at(run, i));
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

static bv_value_range range(const float *x, int64_t count) {
    bv_value_range found = {0, 0, true};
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

const bv_quantize_kernels bv_quantize_kernels_scalar = {
    quantize, dequantize, range, cover, flip_codes, sum_codes,
};

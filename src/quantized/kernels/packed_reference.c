#include "quantized/kernels/packed.h"

static void encode(const bv_float_qparams_run *run, const float *x, int64_t count, uint8_t *codes) {
    for (int64_t i = 0; i < count; i++)
        codes[i] = (int)bv_nearest_point(run, i, x[i]).code & run->code_mask;
}

static void decode(const bv_float_qparams_run *run, const uint8_t *codes, int64_t count, float *x) {
    for (int64_t i = 0; i < count; i++) {
        bv_quantized_point p = bv_point_at(run, i);
        p.code = (float)((codes[i] ^ run->sign_bit) - run->sign_bit);
        x[i] = bv_point_value(p);
    }
}

static void join(const uint8_t *pairs, int64_t count, int bits, uint8_t *joined) {
    for (int64_t i = 0; i < count; i++)
        joined[i] = (uint8_t)(pairs[2 * i] | pairs[2 * i + 1] << bits);
}

static void split(const uint8_t *joined, int64_t count, int bits, uint8_t *pairs) {
    for (int64_t i = 0; i < count; i++) {
        pairs[2 * i] = joined[i] & ((1 << bits) - 1);
        pairs[2 * i + 1] = joined[i] >> bits;
    }
}

const bv_packed_kernels bv_packed_kernels_scalar = {encode, decode, join, split};

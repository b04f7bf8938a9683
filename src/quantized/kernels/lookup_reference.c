#include "quantized/kernels/lookup.h"

static void lookup(const uint8_t table[256], const uint8_t *x, int64_t rows, int64_t columns,
                   uint8_t *out, int64_t out_stride) {
    for (int64_t r = 0; r < rows; r++)
        for (int64_t c = 0; c < columns; c++)
            out[r * out_stride + c] = table[*x++];
}

static void clamp(bv_code_clamp c, const uint8_t *x, int64_t count, uint8_t *out) {
    for (int64_t i = 0; i < count; i++)
        out[i] = (uint8_t)(bv_clamp(x[i] ^ c.x_flip, c.low, c.high) ^ c.out_flip);
}

const bv_lookup_kernels bv_lookup_kernels_scalar = {lookup, clamp};

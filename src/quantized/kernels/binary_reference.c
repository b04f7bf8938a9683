#include "quantized/kernels/binary.h"

static void combine(const bv_binary_formula *formula, const uint8_t *a, const uint8_t *b,
                    int64_t count, uint8_t *out) {
    for (int64_t i = 0; i < count; i++)
        out[i] = bv_combined(*formula, a[i], b[i]);
}

static void repeat(const uint8_t *from, bool fills, int64_t rows, int64_t columns, uint8_t *to) {
    for (int64_t r = 0; r < rows; r++)
        for (int64_t c = 0; c < columns; c++)
            *to++ = from[fills ? r : c];
}

const bv_binary_kernels bv_binary_kernels_scalar = {combine, repeat};

/* Byte to byte through a 256-entry table. */
#pragma once

#include "quantized/kernels/codes.h"

typedef struct bv_code_clamp {
    uint8_t x_flip, low, high, out_flip;
} bv_code_clamp;

typedef struct bv_lookup_kernels {
    /* From dense rows to rows that are `out_stride` apart. */
    void (*lookup)(const uint8_t table[256], const uint8_t *x, int64_t rows, int64_t columns,
                   uint8_t *out, int64_t out_stride);
    /* The fast path for a table that is a clamp, such as a ReLU. */
    void (*clamp)(bv_code_clamp clamping, const uint8_t *x, int64_t count, uint8_t *out);
} bv_lookup_kernels;

/* Add and mul of two flat runs of codes. */
#pragma once

#include "quantized/kernels/codes.h"

typedef struct bv_binary_kernels {
    void (*combine)(const bv_binary_formula *formula, const uint8_t *a, const uint8_t *b,
                    int64_t count, uint8_t *out);
    /* Broadcasts: row r of `to`, which is padded, gets from[r] throughout if `fills`, and else a
     * copy of `from`. */
    void (*repeat)(const uint8_t *from, bool fills, int64_t rows, int64_t columns, uint8_t *to);
} bv_binary_kernels;

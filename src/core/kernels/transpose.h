/* Transposition of a matrix of bytes. */
#pragma once

#include "core/base.h"

typedef struct bv_transpose_kernels {
    /* to[c][r] = from[r][c]. Vector loads may over-read up to `from_end`. */
    void (*transpose)(const uint8_t *from, int64_t from_stride, const uint8_t *from_end,
                      int64_t rows, int64_t columns, uint8_t *to, int64_t to_stride);
} bv_transpose_kernels;

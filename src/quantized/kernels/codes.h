/* What the operators' kernels share. None of them works in place. */
#pragma once

#include "quantized/qparams.h"

/* A padded buffer has this many more elements, which a kernel may read and write. */
enum { BV_PADDING = 64 };

/* Rows of a matrix. Vector loads may over-read up to `end`. */
typedef struct bv_code_rows {
    const uint8_t *codes, *end;
    int64_t count, columns, stride;
    uint8_t flip;
} bv_code_rows;

static inline int bv_code_at(const bv_code_rows *rows, int64_t r, int64_t c) {
    return rows->codes[r * rows->stride + c] ^ rows->flip;
}

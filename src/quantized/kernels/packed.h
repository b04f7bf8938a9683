/* Codes of 2, 4 or 8 bits. */
#pragma once

#include "quantized/kernels/float_qparams.h"

typedef struct bv_packed_kernels {
    /* To and from a padded buffer with one code in each byte. */
    void (*encode)(const bv_float_qparams_run *run, const float *x, int64_t count, uint8_t *codes);
    void (*decode)(const bv_float_qparams_run *run, const uint8_t *codes, int64_t count, float *x);
    /* Joins `count` pairs of bytes that hold `bits` bits each, and the reverse. `pairs` is padded.
     */
    void (*join)(const uint8_t *pairs, int64_t count, int bits, uint8_t *joined);
    void (*split)(const uint8_t *joined, int64_t count, int bits, uint8_t *pairs);
} bv_packed_kernels;

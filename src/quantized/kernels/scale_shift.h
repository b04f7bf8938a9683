/* Requantizing through a gain and an offset for each row, each column or both. */
#pragma once

#include "quantized/kernels/codes.h"

typedef struct bv_gain_offset {
    const float *gains, *offsets;
} bv_gain_offset;

/* Steps of x go through fma(steps, gain, offset) with their row's terms, and then with their
 * column's, which are padded. Either may be missing. If `rectifies`, the gains of one of the two
 * are instead the slopes of a leaky ReLU. */
typedef struct bv_scale_shift {
    bv_qparams x, out;
    bv_gain_offset of_rows, of_columns;
    bool rectifies;
} bv_scale_shift;

typedef struct bv_scale_shift_kernels {
    void (*scale)(const bv_scale_shift *formula, const uint8_t *x, int64_t rows, int64_t columns,
                  uint8_t *out);
} bv_scale_shift_kernels;

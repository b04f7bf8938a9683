/* From rows of floats to codes, with a factor for each channel. */
#pragma once

#include "quantized/kernels/quantize.h"

enum { BV_MOST_RANGED_ROWS = 16, BV_ROUNDING_PADDING = 64 };

/* code = round(x * factor) + zero point, saturated. The arrays of channels are padded with
 * BV_ROUNDING_PADDING finite values. */
typedef struct bv_float_rows {
    const float *x;
    int64_t rows, channels, stride;
    const float *factors;
    const int32_t *zero_points;
    uint8_t flip;
    uint8_t *to, *to_end; /* a row may spill over later ones, up to `to_end` */
    int64_t to_stride;
} bv_float_rows;

typedef struct bv_rounding_kernels {
    /* Returns whether every x * factor is finite. */
    bool (*round)(const bv_float_rows *rows);
    /* The range of every x * factor. */
    bv_value_range (*range)(const bv_float_rows *rows);
    /* For up to BV_MOST_RANGED_ROWS. Each has the qparams that bv_qparams_of_pixel gives the range
     * of its x * factor, and `zero_points` is not read. */
    void (*round_by_row)(const bv_float_rows *rows, int top_code, bv_qparams *qparams);
} bv_rounding_kernels;

/* The range holds 0, and spans the codes up to `top_code`. If it is not finite, or too wide to be,
 * the scale is NaN. */
static inline bv_qparams bv_qparams_of_pixel(bv_value_range range, int top_code,
                                             float *inverse_scale) {
    const float width = range.high - range.low,
                scale = (width > 0x1p-100F ? width : 0x1p-100F) * (1 / (float)top_code);
    *inverse_scale = 1 / scale;
    if (!range.finite || width == INFINITY)
        return bv_qparams_of(NAN, 0, 0);
    return bv_qparams_of(scale, bv_to_code(-range.low * *inverse_scale, 0, 0), 0);
}

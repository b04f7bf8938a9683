/* Gathering pixels out of rows, and linear interpolation. */
#pragma once

#include "quantized/kernels/codes.h"

enum { BV_SHUFFLE_BYTES = 16 };

/* out[to + i] = row[from + picks[i]]. The next one may overwrite the end. */
typedef struct bv_byte_shuffle {
    uint8_t picks[BV_SHUFFLE_BYTES];
    int64_t from, to;
} bv_byte_shuffle;

/* Picks pixels out of a row. */
typedef struct bv_pixel_gather {
    const int64_t *sources; /* in bytes, never decreasing */
    int64_t pixels, channels;
    const bv_byte_shuffle *shuffles; /* the same thing, for pixels smaller than a shuffle */
    int64_t shuffle_count;
} bv_pixel_gather;

typedef struct bv_resize_kernels {
    /* From the rows at x + offsets[r] to dense ones. Memory may be read up to `x_end`, and written
     * up to `out_end`. */
    void (*gather)(const bv_pixel_gather *gather, const uint8_t *x, const uint8_t *x_end,
                   const int64_t *offsets, int64_t rows, uint8_t *out, const uint8_t *out_end);
    /* Interpolates two rows of codes to one of steps. All four are padded. */
    void (*blend_codes)(const uint8_t *left, const uint8_t *right, const float *weights,
                        int64_t count, bv_qparams qparams, float *steps);
    /* And two padded rows of steps to one of codes, with `room` bytes that may be written. */
    void (*blend_steps)(const float *top, const float *bottom, float weight, int64_t count,
                        bv_qparams qparams, uint8_t *out, int64_t room);
} bv_resize_kernels;

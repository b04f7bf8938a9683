/* The im2col of a deformable convolution on channels-last images. */
#pragma once

#include "dense/kernels/conv.h"

/* Of [N, channels, H, W], with strides in floats. */
typedef struct bv_strided_field {
    const float *data;
    int64_t strides[4];
} bv_strided_field;

typedef struct bv_bilinear_rows {
    const bv_float_conv *conv;
    const float *x;
    const float *zeros;             /* a pixel's worth */
    bv_strided_field offsets, mask; /* the mask's data may be NULL */
    int64_t offset_groups;
} bv_bilinear_rows;

/* The part of the matrix [pixels][taps][channels] to write. It lies in one offset group. */
typedef struct bv_bilinear_block {
    int64_t pixel, pixels, tap, taps, channel, channels;
    float *to;
    int64_t pixel_stride, tap_stride;
} bv_bilinear_block;

typedef struct bv_bilinear_rows_kernel {
    void (*sample)(const bv_bilinear_rows *rows, const bv_bilinear_block *block);
} bv_bilinear_rows_kernel;

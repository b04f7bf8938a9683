/* See dense/planar_conv.h. */
#pragma once

#include "dense/kernels/conv.h"

/* A register tile may pass a block's last pixel by this many, in the inputs and in the sums. */
enum { BV_PLANAR_OVERHANG = 128 };

/* Pixels are counted straight through the lines of a plane, so a tap is one offset for all. */
typedef struct bv_planar_block {
    const float *x; /* [in_channels] planes, with their padding */
    int64_t line_stride, plane_stride;
    int64_t pixels;
    float *sums; /* [out_channels] planes */
    int64_t sums_stride;
} bv_planar_block;

typedef struct bv_planar_conv_kernel {
    /* Leaves bias + conv(x) in the sums. */
    void (*convolve)(const bv_float_conv *conv, const bv_float_conv_operands *operands,
                     const bv_planar_block *block);
    void (*activate)(bv_activation activation, float *sums, int64_t count);
} bv_planar_conv_kernel;

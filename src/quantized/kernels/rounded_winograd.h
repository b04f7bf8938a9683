/* 3x3 convolution by Winograd's F(2x2, 3x3), with 8-bit points on both sides.
 *
 * A tile's 16 points are sums and differences of four pixels. They are divided by 4 and rounded,
 * ties to even, so that the int8 microkernels can take them. That is 4 products for each output in
 * place of 9, with about four times the noise. The weights are rounded as points too.
 *
 * Only the centre point, which is a mean, sees the codes' zero point. The others have 128 added,
 * and saturate. */
#pragma once

#include "core/base.h"

enum { BV_ROUNDED_POINTS = 16, BV_CENTRE_POINT = 5 };

/* The products of some tiles side by side with one strip of weights. */
typedef struct bv_point_sums {
    const uint32_t *sums; /* [points][tiles][width] */
    int64_t point_stride, tiles, width, columns;
    const uint32_t *offsets; /* [4][width], to take off a tile's outputs */
} bv_point_sums;

typedef struct bv_rounded_winograd_kernels {
    /* `pixels` are the tile's, row by row. Points are `stride` apart, which is whole cache lines.
     */
    void (*transform_input)(const uint8_t *const *pixels, int64_t channels, uint8_t x_flip,
                            uint8_t a_flip, uint8_t *points, int64_t stride);
    /* Writes two lines of [tiles * 2][width]. */
    void (*transform_output)(const bv_point_sums *points, uint32_t *sums);
} bv_rounded_winograd_kernels;

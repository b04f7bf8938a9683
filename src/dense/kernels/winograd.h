/* The transforms of Winograd's F(m x m, r x r), whose patches have a side of n = m + r - 1. The n
 * points are 0, then pairs +a and -a, then infinity. Bevel's own files depend on them.
 *
 * A kernel of one row takes F(4, 3) along the line alone. Its taps are cut into segments of three,
 * the last filled with zeros, whose products are summed as those of channels are. */
#pragma once

#include "dense/kernels/conv.h"

enum { BV_LARGEST_PATCH = 8, BV_LINE_TILE = 4, BV_SEGMENT_TAPS = 3, BV_LINE_POINTS = 6 };

/* The a of a pair. Points near each other's reciprocals keep the transforms well conditioned, and
 * these have few bits, so that the transforms' coefficients are exact. */
BV_INLINE float bv_winograd_point(int64_t side, int pair) {
    if (side == 6)
        return pair == 0 ? 0.625F : 1.5F;
    return pair == 0 ? 1 : pair == 1 ? 2 : 0.5F;
}

static inline bool bv_has_winograd_tile(int64_t kernel, int64_t tile) {
    return (kernel == 3 && tile == 4) || ((kernel == 3 || kernel == 5 || kernel == 7) && tile == 2);
}

static inline int64_t bv_patch_side(const bv_float_conv *conv) {
    return conv->tile + conv->kernel[1] - 1;
}

static inline bool bv_is_line_kernel(const int64_t kernel[2]) { return kernel[0] == 1; }

static inline int64_t bv_segments_of(const int64_t kernel[2]) {
    return bv_is_line_kernel(kernel) ? bv_ceil_div(kernel[1], BV_SEGMENT_TAPS) : 1;
}

/* `at` is a tile's first output, and the others lie a dilation apart. A transformed tile is [n *
 * n][channels], or a line's [n][segments][channels], with `stride` between its points and room for
 * whole vectors. */
typedef struct bv_float_winograd_kernels {
    void (*transform_input)(const bv_float_conv *conv, const float *x, int64_t channels,
                            bv_conv_position at, float *points, int64_t stride);
    /* For output channels [first, end), with the epilogue. */
    void (*transform_output)(const bv_float_conv *conv, const bv_float_conv_operands *operands,
                             bv_conv_position at, int64_t first, int64_t end, const float *points,
                             int64_t stride);
    int lanes;
} bv_float_winograd_kernels;

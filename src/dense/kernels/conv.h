/* What the float32 convolutions of networks share:
 *
 *     y = after(activation(bias + conv(x)) + residual)
 *
 * Images are channels-last. Pairs are {vertical, horizontal}, and strides count floats. */
#pragma once

#include "core/base.h"
#include "dense/activation.h"

/* A window along the depth of volumes, whose slices take turns in the lines of images. */
typedef struct bv_slice_window {
    int64_t kernel, stride, dilation, before;
    int64_t in, out; /* depths */
    int64_t x_slice; /* from one slice to the next */
} bv_slice_window;

typedef struct bv_float_conv {
    int64_t images, groups, in_channels, out_channels;
    int64_t in[2], out[2], kernel[2], stride[2], dilation[2], padding[2]; /* padding before */
    int64_t tile;                    /* of outputs, for Winograd's algorithm; or 0 */
    int64_t x_pixel, residual_pixel; /* from one pixel to the next. y is dense */
    int64_t x_strides[4];            /* of [N, C, H, W], for the layers that take any layout */
    /* With a kernel, a depthwise layer reads its images in place from volumes. x_strides are then
     * those of [N, C, H, W] in a volume. */
    bv_slice_window slices;
    bv_activation activation, after;
    bool skips_zeros;   /* x comes from a ReLU, and the weights are finite */
    bool skips_padding; /* many taps fall in the padding, and the weights are finite */
} bv_float_conv;

typedef struct bv_float_conv_operands {
    const float *x, *weights;     /* packed as conv_weights.h says */
    const float *bias, *residual; /* or NULL. The residual may be y, unless transposed */
    float *y;
} bv_float_conv_operands;

static inline int64_t bv_conv_taps(const bv_float_conv *conv) {
    return conv->kernel[0] * conv->kernel[1];
}

static inline int64_t bv_conv_pixels(const bv_float_conv *conv) {
    return conv->images * conv->out[0] * conv->out[1];
}

static inline bool bv_is_depthwise(const bv_float_conv *conv) {
    return conv->groups > 1 && conv->groups == conv->in_channels;
}

/* A group has so few input channels that a matrix product would spend its time between taps. */
static inline bool bv_is_narrow(const bv_float_conv *conv) {
    const int64_t channels = conv->in_channels / conv->groups;
    return conv->kernel[1] == 3 && conv->stride[1] <= 2 && conv->dilation[1] == 1 && !conv->tile &&
           !bv_is_depthwise(conv) && channels > 0 && channels <= (conv->groups > 1 ? 16 : 4);
}

/* A narrow layer whose groups are so small that they share vectors, and so panels of weights. */
static inline bool bv_shares_vectors(const bv_float_conv *conv) {
    const int64_t channels = conv->in_channels;
    return (channels == 2 * conv->groups || channels == 4 * conv->groups) &&
           conv->out_channels == channels && channels % 16 == 0 && bv_is_narrow(conv);
}

/* An output pixel, for loops that step through them without dividing. */
typedef struct bv_conv_position {
    int64_t image, y, x;
} bv_conv_position;

static inline bv_conv_position bv_conv_position_of(const int64_t size[2], int64_t index) {
    return (bv_conv_position){index / size[1] / size[0], index / size[1] % size[0],
                              index % size[1]};
}

static inline void bv_next_conv_position(const int64_t size[2], bv_conv_position *at) {
    if (++at->x < size[1])
        return;
    at->x = 0;
    if (++at->y < size[0])
        return;
    at->y = 0;
    at->image++;
}

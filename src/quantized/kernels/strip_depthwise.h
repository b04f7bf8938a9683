/* Float depthwise convolution of one strip of channels, which a matrix product has left in cache.
 */
#pragma once

#include "dense/kernels/conv.h"

/* What a whole layer's strips share. */
typedef struct bv_strip_layer {
    bv_float_conv conv;   /* see bv_suits_strips. It has an activation, and nothing after that */
    const float *weights; /* as dense/conv_weights.h packs them */
    /* These have bv_padded_columns entries. With the last two, the output is uint8 codes. */
    const float *bias, *inverse_scales;
    const int32_t *zero_points;
} bv_strip_layer;

/* Some rows of one image's output, and the lines of the input that they read. */
typedef struct bv_depthwise_band {
    int64_t row, rows, line;
    int64_t channel, channels;
    const float *x;   /* [lines][width][pixel_floats]. Whole vectors are read */
    char *image;      /* of the output */
    float *row_means; /* [rows][channels] of that image, if it is floats; or NULL */
} bv_depthwise_band;

typedef struct bv_strip_depthwise_kernel {
    void (*convolve)(const bv_strip_layer *layer, const bv_depthwise_band *band);
    int pixel_floats; /* at least the columns of any strip on this tier */
} bv_strip_depthwise_kernel;

/* Every window must also meet the image, as it does if padding is narrower than the kernel. */
static inline bool bv_suits_strips(const bv_float_conv *conv) {
    return (conv->kernel[1] == 3 || conv->kernel[1] == 5) && conv->stride[1] <= 2 &&
           conv->dilation[0] == 1 && conv->dilation[1] == 1;
}

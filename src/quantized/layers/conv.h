/* Quantized convolution from inside. Images are dense and channels-last here, so the output is a
 * matrix with a row for each pixel. A one-dimensional layer has a height of 1. */
#ifndef BEVEL_QUANTIZED_CONV_H
#define BEVEL_QUANTIZED_CONV_H

#include "quantized/kernels/depthwise.h"
#include "quantized/layers/linear.h"

typedef struct bv_winograd bv_winograd;

/* Pairs are {vertical, horizontal}. */
struct bevel_conv {
    bevel_allocator allocator;
    int ndim;
    int64_t in_channels, groups, kernel[2];
    bevel_window window;
    /* Depth runs over [kh][kw][channels]. A layer for the depthwise kernel is one matrix, which it
     * does not multiply. Other narrow groups are joined into wider ones, with weights of 0. */
    bevel_linear *matrix;
    int64_t joined;
    char *depthwise; /* or NULL */
    bv_depthwise_form depthwise_form;
    bv_winograd *winograd; /* the weights once more, for the images where that is faster; or NULL */
};

typedef struct bv_conv_job {
    bv_layer_job layer;
    const bevel_conv *conv;
    int64_t batch, image[2], out[2];
    const bv_choice *choices; /* of each image, for a dynamic layer */
    /* For each choice, `padding_bytes` of its zero point: a row of the kernel, or for a depthwise
     * layer what one tap of `padding_pixels` outputs reads, and a cache line more. */
    const uint8_t *padding;
    int64_t padding_bytes, padding_pixels;
} bv_conv_job;

/* Output pixels side by side, for which the same taps fall inside the image. */
typedef struct bv_pixel_run {
    int64_t image, pixels;
    int64_t first[2], end[2]; /* those taps */
    int64_t origin;           /* where in x the first pixel has its tap (0, 0), inside or not */
} bv_pixel_run;

/* The run from output row `row`, which stops before row `end` at the latest. */
bv_pixel_run bv_pixel_run_at(const bv_conv_job *job, int64_t row, int64_t end);

/* Where the first pixel of a run has a tap that falls inside. */
static inline const uint8_t *bv_run_tap(const bv_conv_job *job, const bv_pixel_run *run, int64_t y,
                                        int64_t x) {
    const int32_t *dilation = job->conv->window.dilation;
    const int64_t pixel = run->origin + y * dilation[0] * job->image[1] + x * dilation[1];
    return job->layer.x + pixel * job->conv->in_channels;
}

static inline bv_choice bv_conv_choice(const bv_conv_job *job, int64_t image) {
    return job->layer.dynamic ? job->choices[image] : job->layer.choice;
}

/* Codes of the input's type that stand for 0 in an image. */
static inline const uint8_t *bv_conv_padding(const bv_conv_job *job, int64_t image) {
    return job->padding + (job->layer.dynamic ? image * job->padding_bytes : 0);
}

/* The ways to run a layer. */
bevel_status bv_conv_by_matrix(bevel_context *context, const bv_conv_job *job);
bevel_status bv_conv_depthwise(bevel_context *context, const bv_conv_job *job);
bevel_status bv_conv_winograd(bevel_context *context, const bv_conv_job *job);
bool bv_winograd_pays(const bv_conv_job *job);

/* These leave a layer that does not suit them as it is. */
bevel_status bv_pack_winograd(bevel_context *context, const bv_weights *weights, bevel_conv *conv);
bevel_status bv_pack_depthwise(bevel_context *context, const bv_weights *weights, bevel_conv *conv);

#endif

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

typedef struct bv_qconv_job bv_qconv_job;

typedef struct bv_qconv_plan {
    bv_qgemm_plan qgemm;
    const bevel_conv *conv;
    int64_t batch, image[2], out[2];
    void (*algorithm)(bevel_context *context, const bv_qconv_job *job, void *scratch);
    /* For each image's qparams, `padding_bytes` of its zero point: a row of the kernel, or for a
     * depthwise layer what one tap of `padding_pixels` outputs reads, and a cache line more. */
    int64_t padding_bytes, padding_pixels;
    bv_slot padding, algorithm_scratch;
    bv_slot ranges, qparams, codes; /* of a dynamic layer's images */
    int64_t tiles[2];               /* Winograd's, down and across an image */
    struct bv_depthwise_plan {
        const bv_depthwise_kernel *kernel;
        int workers;
        int64_t blocks, block_rows; /* of an image */
        int64_t workspace_bytes;
        bv_slot tail;
    } depthwise;
    int64_t scratch;
} bv_qconv_plan;

bevel_status bv_plan_qconv(bevel_context *context, const bevel_conv *conv, int64_t batch,
                           const int64_t image[2], const bv_qgemm_options *options,
                           bv_qconv_plan *plan);

void bv_run_qconv(bevel_context *context, const bv_qconv_plan *plan, const void *x,
                  const void *residual, void *out, void *scratch);

/* ---- What the algorithms share ---- */

struct bv_qconv_job {
    bv_qgemm_job qgemm;
    const bv_qconv_plan *plan;
    const bv_qparams *qparams; /* of each image, for a dynamic layer */
    const uint8_t *padding;
};

/* Output pixels side by side, for which the same taps fall inside the image. */
typedef struct bv_pixel_run {
    int64_t image, pixels;
    int64_t first[2], end[2]; /* those taps */
    int64_t origin;           /* where in x the first pixel has its tap (0, 0), inside or not */
} bv_pixel_run;

/* The run from output row `row`, which stops before row `end` at the latest. */
bv_pixel_run bv_pixel_run_at(const bv_qconv_plan *plan, int64_t row, int64_t end);

/* Where the first pixel of a run has a tap that falls inside. */
static inline const uint8_t *bv_run_tap(const bv_qconv_job *job, const bv_pixel_run *run, int64_t y,
                                        int64_t x) {
    const int32_t *dilation = job->plan->conv->window.dilation;
    const int64_t pixel = run->origin + y * dilation[0] * job->plan->image[1] + x * dilation[1];
    return job->qgemm.x + pixel * job->plan->conv->in_channels;
}

static inline bv_qparams bv_qconv_qparams(const bv_qconv_job *job, int64_t image) {
    return job->qparams ? job->qparams[image] : job->plan->qgemm.x_qparams;
}

/* Codes of the input's type that stand for 0 in an image. */
static inline const uint8_t *bv_qconv_padding(const bv_qconv_job *job, int64_t image) {
    return job->padding + (job->qparams ? image * job->plan->padding_bytes : 0);
}

/* Each completes a plan with its algorithm, and returns the scratch that this needs. */
int64_t bv_plan_im2col(const bevel_context *context, bv_qconv_plan *plan);
int64_t bv_plan_depthwise(const bevel_context *context, bv_qconv_plan *plan);
int64_t bv_plan_winograd(const bevel_context *context, bv_qconv_plan *plan);
bool bv_winograd_pays(const bv_qconv_plan *plan);

/* These leave a layer that does not suit them as it is. */
bevel_status bv_pack_winograd(bevel_context *context, const bv_qweights *weights, bevel_conv *conv);
bevel_status bv_pack_depthwise(bevel_context *context, const bv_qweights *weights,
                               bevel_conv *conv);

#endif

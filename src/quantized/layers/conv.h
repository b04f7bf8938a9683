/* Quantized convolution from inside. Images are dense and channels-last here, so the output is a
 * matrix with a row for each pixel. A one-dimensional layer has a height of 1. */
#ifndef BEVEL_QUANTIZED_CONV_H
#define BEVEL_QUANTIZED_CONV_H

#include "quantized/kernels/depthwise.h"
#include "quantized/kernels/rounded_winograd.h"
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
    /* Its weights are the 4x4 points of rounded_winograd.h, as int8 without zero points. */
    bool rounds_points;
    bv_microkernel points_kernel; /* what the matrix's kernel then is to the driver */
};

/* `weight` is [O, C / groups, kh, kw], or has no kh. This checks it, and fills in the geometry. */
bevel_status bv_read_qconv(bevel_context *context, const bv_view *weight,
                           const bevel_window *window, int64_t groups, bevel_conv *header);
/* From that, and its allocator. */
bevel_status bv_make_qconv(bevel_context *context, const bevel_conv *header, bv_qweights *weights,
                           bv_int8_use use, bevel_conv **conv);

/* How floats become codes, once they are multiplied by their factors. */
typedef enum bv_qconv_rounding {
    BV_ROUND_NOTHING,
    BV_ROUND_STATICALLY, /* to codes with the options' qparams */
    BV_ROUND_BY_IMAGE,   /* with qparams from each image's range */
    BV_ROUND_BY_PIXEL,   /* or from each pixel's, where bv_reads_single_pixels */
} bv_qconv_rounding;

/* Whether each output reads just one pixel, all of its channels, and no padding. */
bool bv_reads_single_pixels(const bevel_conv *conv);

typedef struct bv_qconv_operands {
    const void *x, *residual;
    void *out;
    /* These have a value for each input channel, or are NULL. All but the gates are padded with
     * BV_ROUNDING_PADDING zeros. */
    const float *factors;
    const float *gates;         /* further factors, for each image */
    const int32_t *zero_points; /* in place of 0, for static rounding and for padding */
    atomic_bool *marks;         /* of each image, which rounding may set; or NULL if x is codes */
    float *row_means;           /* of an expansion's floats, as [images][rows][channels]; or NULL */
} bv_qconv_operands;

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
    bv_qconv_rounding rounding;
    const bv_rounding_kernels *rounding_kernels;
    bool rounds_into_a; /* a block at a time. Otherwise there is a pass from floats to `codes` */
    int64_t row_pixels; /* that such a pass takes as one row */
    bv_slot factors, zero_points;   /* of a row, for each image */
    bv_slot ranges, qparams, codes; /* of the images */
    int64_t tile_side, tiles[2];    /* Winograd's, down and across an image */
    const bv_rounded_winograd_kernels *rounded_winograd;
    struct bv_depthwise_plan {
        const bv_depthwise_kernel *kernel;
        int workers;
        int64_t blocks, block_rows; /* of an image */
        int64_t workspace_bytes;
        bv_slot tail;
    } depthwise;
    int64_t scratch;
} bv_qconv_plan;

/* options->x has the type of the codes, or BV_F32 where their qparams come from ranges. */
bevel_status bv_plan_qconv(bevel_context *context, const bevel_conv *conv, int64_t batch,
                           const int64_t image[2], bv_qconv_rounding rounding,
                           const bv_qgemm_options *options, bv_qconv_plan *plan);

void bv_run_qconv(bevel_context *context, const bv_qconv_plan *plan,
                  const bv_qconv_operands *operands, void *scratch);

/* ---- What the algorithms share ---- */

struct bv_qconv_job {
    bv_qgemm_job qgemm;
    const bv_qconv_plan *plan;
    const bv_qparams *qparams; /* of each image, for a dynamic layer */
    const uint8_t *padding;
    const float *floats, *factors; /* before rounding */
    const int32_t *zero_points;
    int64_t factor_stride, zero_point_stride; /* from one image's to the next's */
    atomic_bool *marks;
    float *row_means;
};

/* ---- conv_rounding.c ---- */

void bv_plan_qconv_rounding(bv_qconv_plan *plan);
/* Completes the job, and rounds x unless the source will. */
void bv_start_rounding(bevel_context *context, const bv_qconv_operands *operands, bv_qconv_job *job,
                       void *scratch);
/* The driver's job for a layer that rounds into A. */
void bv_round_in_source(const bv_qconv_plan *plan, bv_gemm *gemm);

/* ---- The algorithms ---- */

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

/* Winograd's tiles side by side, from the output (y, x). */
typedef struct bv_tile_run {
    int64_t image, y, x, tiles;
} bv_tile_run;

void bv_plan_tiles(bv_qconv_plan *plan, int64_t side);
/* The run from that tile of the batch, which has no more than `most`. */
bv_tile_run bv_tile_run_at(const bv_qconv_plan *plan, int64_t tile, int64_t most);
/* What one of its tiles reads, row by row. */
void bv_point_at_pixels(const bv_qconv_job *job, bv_tile_run run, int64_t tile,
                        const uint8_t **pixels);
/* `raw` has the run's lines of sums, their stride and their columns. */
void bv_finish_tiles(const bv_qconv_job *job, bv_tile_run run, uint8_t a_flip, bv_raw_sums raw);

/* Each completes a plan with its algorithm, and returns the scratch that this needs. */
int64_t bv_plan_im2col(const bevel_context *context, bv_qconv_plan *plan);
int64_t bv_plan_depthwise(const bevel_context *context, bv_qconv_plan *plan);
int64_t bv_plan_winograd(const bevel_context *context, bv_qconv_plan *plan);
int64_t bv_plan_rounded_winograd(const bevel_context *context, bv_qconv_plan *plan);
bool bv_winograd_pays(const bv_qconv_plan *plan);

/* From the layer's allocator. `pointer` is the address of any object pointer. */
bevel_status bv_allocate_for_qconv(bevel_context *context, const bevel_conv *conv, int64_t bytes,
                                   void *pointer);

bevel_status bv_pack_rounded_winograd(bevel_context *context, const bv_qweights *weights,
                                      bv_int8_use use, bevel_conv *conv);

/* These leave a layer that does not suit them as it is. */
bevel_status bv_pack_winograd(bevel_context *context, const bv_qweights *weights, bevel_conv *conv);
bevel_status bv_pack_depthwise(bevel_context *context, const bv_qweights *weights,
                               bevel_conv *conv);

#endif

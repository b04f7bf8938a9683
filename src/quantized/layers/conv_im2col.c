/* Convolution on the matrix driver. The source does im2col for one block of pixels at a time, into
 * L2, so the column matrix never exists as a whole. */
#include "quantized/layers/conv.h"

/* Each tap is a run of its own, unless one group has all the channels. */
static void gather_padding(const bv_qconv_job *job, bv_gather_runs *padding, int64_t channels,
                           int64_t taps, char *to) {
    const bool whole = channels == job->plan->conv->in_channels;
    padding->bytes = whole ? taps * channels : channels;
    padding->more = whole ? 0 : taps - 1;
    padding->to = to;
    job->plan->qgemm.kernels->gather(padding);
}

static void gather_run(const bv_qconv_job *job, const bv_pixel_run *run, int64_t group, char *a,
                       int64_t a_stride) {
    const bv_qconv_plan *plan = job->plan;
    const bevel_conv *conv = plan->conv;
    const int64_t channels = conv->in_channels / conv->matrix->weights.groups;
    const int64_t width = conv->kernel[1];
    /* Where taps touch, as in a stem, a row of the kernel is one copy. */
    const bool touching = channels == conv->in_channels && conv->window.dilation[1] == 1;
    const uint8_t *zeros = bv_qconv_padding(job, run->image);
    const int64_t tap_bytes = channels * plan->qgemm.microkernel->a_size;
    void (*const gather)(const bv_gather_runs *) = plan->qgemm.kernels->gather;
    bv_gather_runs padding = bv_runs_to_a(&job->qgemm, run->pixels, a, a_stride);
    bv_gather_runs inside = bv_runs_to_a(&job->qgemm, run->pixels, a, a_stride);
    padding.from = zeros + group * channels;
    padding.end = zeros + plan->padding_bytes;
    inside.from_stride = conv->window.stride[1] * conv->in_channels;
    inside.more_stride = conv->window.dilation[1] * conv->in_channels;
    inside.more = touching ? 0 : run->end[1] - run->first[1] - 1;
    inside.bytes = touching ? (run->end[1] - run->first[1]) * channels : channels;

    /* In the order of k, since each copy may spill into the place of the next. */
    for (int64_t y = 0; y < conv->kernel[0]; y++) {
        const bool within = y >= run->first[0] && y < run->end[0];
        const int64_t first = within ? run->first[1] : width, end = within ? run->end[1] : width;
        char *row = a + y * width * tap_bytes;
        if (first > 0)
            gather_padding(job, &padding, channels, first, row);
        if (first < end) {
            inside.from = bv_run_tap(job, run, y, first) + group * channels;
            inside.to = row + first * tap_bytes;
            gather(&inside);
        }
        if (end < width)
            gather_padding(job, &padding, channels, width - end, row + end * tap_bytes);
    }
}

static void gather_windows(const void *argument, const bv_gemm_block *block, char *a,
                           int64_t a_stride) {
    const bv_qconv_job *job = argument;
    for (int64_t r = 0; r < block->rows;) {
        const bv_pixel_run run =
            bv_pixel_run_at(job->plan, block->row + r, block->row + block->rows);
        gather_run(job, &run, block->product, a + r * a_stride, a_stride);
        for (int64_t i = r; i < r + run.pixels && bv_has_row_terms(&job->plan->qgemm); i++)
            bv_set_row_terms(&job->plan->qgemm, block, i, bv_qconv_qparams(job, run.image),
                             a + i * a_stride);
        r += run.pixels;
    }
}

static void run_im2col(bevel_context *context, const bv_qconv_job *job, void *scratch) {
    bv_run_gemm(context, &job->plan->qgemm.gemm,
                (bv_gemm_operands){job->qgemm.x, job->plan->conv->matrix->packed, .job = job},
                scratch);
}

/* Whether the input is A as it stands. */
static bool is_pointwise(const bv_qconv_plan *plan) {
    const bevel_conv *conv = plan->conv;
    bool pointwise = conv->matrix->weights.groups == 1 && !plan->qgemm.dynamic;
    for (int axis = 0; axis < 2; axis++)
        pointwise &= conv->kernel[axis] == 1 && conv->window.stride[axis] == 1 &&
                     plan->out[axis] == plan->image[axis];
    return pointwise;
}

int64_t bv_plan_im2col(const bevel_context *context, bv_qconv_plan *plan) {
    bv_gemm gemm = bv_qgemm_as_gemm(&plan->qgemm, &plan->conv->matrix->weights,
                                    plan->batch * plan->out[0] * plan->out[1]);
    if (plan->rounds_into_a)
        bv_round_in_source(plan, &gemm);
    else if (!is_pointwise(plan))
        gemm.a.source = gather_windows;
    bv_plan_gemm(context, &gemm, &plan->qgemm.gemm);
    plan->algorithm = run_im2col;
    return plan->qgemm.gemm.scratch;
}

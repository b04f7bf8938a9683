/* Convolution on the matrix driver. The source gathers the windows of one block of pixels at a
 * time, so no column matrix exists. */
#include "quantized/layers/conv.h"

static void gather_run(const bv_conv_job *job, const bv_pixel_run *run, int64_t group, char *a,
                       int64_t a_stride) {
    const bevel_conv *conv = job->conv;
    const int64_t channels = conv->in_channels / job->layer.weights->groups;
    const int64_t width = conv->kernel[1];
    /* Where taps touch, as in a stem, a row of the kernel is one copy. */
    const bool touching = channels == conv->in_channels && conv->window.dilation[1] == 1;
    const uint8_t *zeros = bv_conv_padding(job, run->image);
    const int64_t tap_bytes = channels * job->layer.weights->gemm->kernel.a_size;
    void (*const gather)(const bv_runs *) = job->layer.kernels->gather;
    bv_runs padding = bv_layer_runs(&job->layer, run->pixels, a, a_stride);
    bv_runs inside = bv_layer_runs(&job->layer, run->pixels, a, a_stride);
    padding.from = zeros;
    padding.end = zeros + job->padding_bytes;
    inside.from_stride = conv->window.stride[1] * conv->in_channels;
    inside.more_stride = conv->window.dilation[1] * conv->in_channels;
    inside.more = touching ? 0 : run->end[1] - run->first[1] - 1;
    inside.bytes = touching ? (run->end[1] - run->first[1]) * channels : channels;

    /* In the order of k, since each copy may spill into the place of the next. */
    for (int64_t y = 0; y < conv->kernel[0]; y++) {
        const bool within = y >= run->first[0] && y < run->end[0];
        const int64_t first = within ? run->first[1] : width, end = within ? run->end[1] : width;
        char *row = a + y * width * tap_bytes;
        if (first > 0) {
            padding.bytes = first * channels;
            padding.to = row;
            gather(&padding);
        }
        if (first < end) {
            inside.from = bv_run_tap(job, run, y, first) + group * channels;
            inside.to = row + first * tap_bytes;
            gather(&inside);
        }
        if (end < width) {
            padding.bytes = (width - end) * channels;
            padding.to = row + end * tap_bytes;
            gather(&padding);
        }
    }
}

static void gather_windows(const void *argument, const bv_gemm_block *block, char *a,
                           int64_t a_stride) {
    const bv_conv_job *job = argument;
    for (int64_t r = 0; r < block->rows;) {
        const bv_pixel_run run = bv_pixel_run_at(job, block->row + r, block->row + block->rows);
        gather_run(job, &run, block->group, a + r * a_stride, a_stride);
        for (int64_t i = r; i < r + run.pixels && bv_layer_notes_rows(&job->layer); i++)
            bv_layer_note_row(&job->layer, block, i, bv_conv_choice(job, run.image),
                              a + i * a_stride);
        r += run.pixels;
    }
}

static void load_pixels(const void *argument, const bv_gemm_block *block, char *a,
                        int64_t a_stride) {
    const bv_conv_job *job = argument;
    bv_layer_load_rows(&job->layer, block, job->layer.x, a, a_stride);
}

static void finish_strip(const void *argument, const bv_gemm_block *block, int64_t column,
                         const bv_gemm_strip *strip) {
    const bv_layer_job *layer = &((const bv_conv_job *)argument)->layer;
    bv_layer_finish(layer, &layer->stage, block, block->row,
                    block->group * layer->weights->columns + column, strip);
}

/* Whether the input is A as it stands. */
static bool is_pointwise(const bv_conv_job *job) {
    const bevel_conv *conv = job->conv;
    bool pointwise = job->layer.weights->groups == 1 && !job->layer.dynamic;
    for (int axis = 0; axis < 2; axis++)
        pointwise &= conv->kernel[axis] == 1 && conv->window.stride[axis] == 1 &&
                     job->out[axis] == job->image[axis];
    return pointwise;
}

bevel_status bv_conv_by_matrix(bevel_context *context, const bv_conv_job *job) {
    const bool pointwise = is_pointwise(job);
    bv_gemm gemm = bv_layer_gemm(&job->layer, job->conv->matrix->packed,
                                 job->batch * job->out[0] * job->out[1], pointwise);
    gemm.source = pointwise ? load_pixels : gather_windows;
    gemm.multiplying_sink = finish_strip;
    gemm.job = job;
    return bv_gemm_run(context, &gemm);
}

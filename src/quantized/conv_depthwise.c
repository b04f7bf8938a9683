/* Depthwise convolution. A task lists the pixels that a block of outputs reads, and then takes the
 * block through the channels a strip at a time. */
#include "core/context.h"
#include "dispatch/depthwise_kernel.h"
#include "quantized/conv.h"
#include "quantized/depthwise_kernel.h"

enum {
    BLOCK_BYTES = 12 << 10, /* of sums and pointers, which stay in L1 */
    TASKS_PER_WORKER = 4,
    PRODUCTS_PER_WORKER = 48 << 10,
};

static int64_t strip_weights(const bv_depthwise_kernel *kernel, int64_t taps) {
    return bv_round_up(taps, 2) * kernel->width;
}

bevel_status bv_pack_depthwise(bevel_context *context, const bv_weights *weights,
                               int16_t **packed) {
    const bv_depthwise_kernel *kernel = bv_depthwise_kernel_for(context->tiers);
    const int64_t taps = weights->depth, each = strip_weights(kernel, taps);
    const int64_t bytes =
        bv_product(bv_ceil_div(weights->columns, kernel->width), each * (int64_t)sizeof(int16_t));
    BV_TRY(bv_allocate(context, bytes, packed));
    memset(*packed, 0, bytes);
    for (int64_t c = 0; c < weights->columns; c++) {
        int16_t *strip = *packed + c / kernel->width * each;
        for (int64_t tap = 0; tap < taps; tap++)
            strip[bv_depthwise_slot(kernel->width, tap, c % kernel->width)] =
                (int16_t)(weights->codes[c * taps + tap] - bv_weight_zero_point(weights, c));
    }
    return BEVEL_OK;
}

typedef struct depthwise_job {
    const bv_conv_job *conv;
    const bv_depthwise_kernel *kernel;
    bv_output_stage stage;
    int64_t taps, block_rows, blocks; /* of an image */
    /* A strip read from `tail` onwards could pass the end of x, so it reads a copy with room. */
    const uint8_t *tail, *tail_copy;
    char *workspaces;
    int64_t workspace_bytes;
} depthwise_job;

static void list_run(const depthwise_job *job, const bv_pixel_run *run, int64_t rows,
                     const uint8_t **pixels) {
    const bevel_conv *conv = job->conv->conv;
    const int64_t count = run->pixels, stride = conv->window.stride[1] * conv->in_channels;
    for (int64_t y = 0; y < conv->kernel[0]; y++)
        for (int64_t x = 0; x < conv->kernel[1]; x++, pixels += rows) {
            const bool inside =
                y >= run->first[0] && y < run->end[0] && x >= run->first[1] && x < run->end[1];
            const uint8_t *first =
                inside ? bv_run_tap(job->conv, run, y, x) : bv_conv_padding(job->conv, run->image);
            const int64_t step = inside ? stride : 0;
            for (int64_t i = 0; i < count; i++)
                pixels[i] = first + i * step;
            for (int64_t i = count - 1; inside && i >= 0 && pixels[i] >= job->tail; i--)
                pixels[i] = job->tail_copy + (pixels[i] - job->tail);
        }
}

static void run_block(void *argument, int64_t task, int worker) {
    const depthwise_job *job = argument;
    const bv_conv_job *conv = job->conv;
    const int64_t image = task / job->blocks, first = task % job->blocks * job->block_rows;
    const int64_t image_rows = conv->out[0] * conv->out[1], row = image * image_rows + first;
    const int64_t rows = bv_min(job->block_rows, image_rows - first), width = job->kernel->width;
    uint32_t *sums = (uint32_t *)(job->workspaces + worker * job->workspace_bytes);
    const uint8_t **pixels = (const uint8_t **)(sums + job->block_rows * width);
    for (int64_t r = 0; r < rows;) {
        const bv_pixel_run run = bv_pixel_run_at(conv, row + r, row + rows);
        list_run(job, &run, rows, pixels + r);
        r += run.pixels;
    }

    const bv_row_terms terms = bv_row_terms_of(bv_conv_choice(conv, image), 0);
    bv_depthwise_strip strip = {pixels, job->taps, rows, 0, conv->layer.flip, conv->conv->depthwise,
                                sums};
    bv_raw_sums raw = {sums, width, row, rows, .row_terms = &terms, .uniform = true};
    for (; strip.channel < conv->conv->in_channels; strip.channel += width) {
        job->kernel->sum(&strip);
        raw.column = strip.channel;
        raw.columns = bv_min(width, conv->conv->in_channels - strip.channel);
        conv->layer.kernels->finish(&job->stage, &raw);
        strip.weights += strip_weights(job->kernel, job->taps);
    }
}

static bevel_status copy_tail(bevel_context *context, depthwise_job *job) {
    const bv_layer_job *layer = &job->conv->layer;
    const int64_t channels = job->conv->conv->in_channels;
    const int64_t reach = bv_round_up(channels, job->kernel->width);
    const int64_t bytes = reach == channels ? 0 : bv_min(reach, layer->x_end - layer->x);
    uint8_t *copy;
    BV_TRY(bv_scratch_take_zeroed(context, 2, bytes ? reach : 0, &copy));
    job->tail = layer->x_end - bytes;
    job->tail_copy = memcpy(copy, job->tail, bytes);
    return BEVEL_OK;
}

bevel_status bv_conv_depthwise(bevel_context *context, const bv_conv_job *conv) {
    depthwise_job job = {.conv = conv,
                         .kernel = bv_depthwise_kernel_for(conv->conv->matrix->tiers),
                         .stage = conv->layer.stage,
                         .taps = conv->conv->matrix->in_features};
    job.stage.columns.zero_points = NULL; /* the weights have lost theirs */
    BV_TRY(copy_tail(context, &job));

    const int64_t image_rows = conv->out[0] * conv->out[1];
    const int64_t outputs = conv->batch * image_rows * conv->conv->in_channels;
    const int workers = bv_workers(context, bv_product(outputs, job.taps), PRODUCTS_PER_WORKER);
    const int64_t row_bytes =
        job.kernel->width * (int64_t)sizeof(uint32_t) + job.taps * (int64_t)sizeof(void *);
    const int64_t wanted = workers == 1 ? 1 : bv_ceil_div(workers * TASKS_PER_WORKER, conv->batch);
    job.block_rows = bv_even_block(
        image_rows, bv_clamp(BLOCK_BYTES / row_bytes, 1, bv_ceil_div(image_rows, wanted)), 1);
    job.blocks = bv_ceil_div(image_rows, job.block_rows);
    job.workspace_bytes = bv_round_up(job.block_rows * row_bytes, BV_CACHE_LINE);
    BV_TRY(bv_scratch_take(context, workers, job.workspace_bytes, &job.workspaces));
    bv_parallel(context, workers, conv->batch * job.blocks, run_block, &job);
    return BEVEL_OK;
}

/* Depthwise convolution, and that of narrow groups. A task lists the pixels that a block of outputs
 * reads, and then takes the block through the channels a strip at a time. */
#include "core/context.h"
#include "dispatch/depthwise_kernel.h"
#include "quantized/layers/conv.h"

enum {
    MOST_BLOCK_ROWS = 128,
    MOST_POINTERS = 8 << 10,
    TASKS_PER_WORKER = 4,
    PRODUCTS_PER_WORKER = 48 << 10,
};

static int32_t weight_at(const bv_weights *weights, int64_t column, int64_t k) {
    return weights->codes[column * weights->depth + k] - bv_weight_zero_point(weights, column);
}

static bv_depthwise_form choose_form(const bv_depthwise_kernel *kernel, const bv_weights *weights,
                                     int64_t channels) {
    /* To the kernel, two groups of 2 are one of 4. */
    bv_depthwise_form form = {channels == 2 ? 4 : (int)channels,
                              kernel->takes_bytes && channels == 1};
    for (int64_t n = 0; n < weights->columns && form.in_bytes; n++)
        for (int64_t k = 0; k < weights->depth; k++)
            form.in_bytes &= weight_at(weights, n, k) == (int8_t)weight_at(weights, n, k);
    return form;
}

bevel_status bv_pack_depthwise(bevel_context *context, const bv_weights *weights,
                               bevel_conv *conv) {
    const bv_depthwise_kernel *kernel = bv_depthwise_kernel_for(context->tiers);
    const int64_t channels = conv->in_channels / conv->groups,
                  taps = conv->kernel[0] * conv->kernel[1];
    if (conv->groups == 1 || conv->in_channels != weights->columns ||
        kernel->widest_group % channels != 0)
        return BEVEL_OK;
    const int width = kernel->width;
    const bv_depthwise_form form = conv->depthwise_form = choose_form(kernel, weights, channels);
    const int64_t each = bv_depthwise_strip_bytes(width, form, taps);
    const int64_t bytes = bv_product(bv_ceil_div(weights->columns, width), each);
    BV_TRY(bv_allocate(context, bytes, &conv->depthwise));
    memset(conv->depthwise, 0, bytes);
    for (int64_t n = 0; n < weights->columns; n++) {
        char *strip = conv->depthwise + n / width * each;
        const bool repeats = channels == 1 && weights->columns - n / width * width <= width / 2;
        for (int64_t output = n % width; output < width; output += repeats ? width / 2 : width)
            for (int64_t k = 0; k < weights->depth; k++) {
                const int64_t input = output / channels * channels + k % channels;
                const int64_t slot = bv_depthwise_slot(width, form, k / channels, input, output);
                if (form.in_bytes)
                    ((int8_t *)strip)[slot] = (int8_t)weight_at(weights, n, k);
                else
                    ((int16_t *)strip)[slot] = (int16_t)weight_at(weights, n, k);
            }
    }
    return BEVEL_OK;
}

typedef struct depthwise_job {
    const bv_conv_job *conv;
    const bv_depthwise_kernel *kernel;
    bv_output_stage stage;
    int64_t taps, step;
    int64_t blocks, block_rows; /* of an image */
    /* A strip read from `tail` onwards could pass the end of x, so it reads a copy with room. */
    const uint8_t *tail, *tail_copy;
    char *workspaces;
    int64_t workspace_bytes;
} depthwise_job;

/* Returns how many of the run's pixels these pointers can serve. */
static int64_t point_at_taps(const depthwise_job *job, const bv_pixel_run *run,
                             const uint8_t **taps) {
    const bv_conv_job *conv = job->conv;
    const int64_t height = conv->conv->kernel[0], width = conv->conv->kernel[1];
    int64_t pixels = run->pixels;
    if ((run->end[0] - run->first[0]) * (run->end[1] - run->first[1]) < job->taps) {
        for (int64_t tap = 0; tap < height * width; tap++)
            taps[tap] = bv_conv_padding(conv, run->image);
        pixels = bv_min(pixels, conv->padding_pixels);
    }
    for (int64_t y = run->first[0]; y < run->end[0]; y++)
        for (int64_t x = run->first[1]; x < run->end[1]; x++) {
            const uint8_t *first = bv_run_tap(conv, run, y, x);
            const int64_t room = job->tail - first;
            if (room <= (pixels - 1) * job->step)
                pixels = room > 0 ? bv_ceil_div(room, job->step) : 1;
            taps[y * width + x] = room > 0 ? first : job->tail_copy - room;
        }
    return pixels;
}

static void run_block(void *argument, int64_t task, int worker) {
    const depthwise_job *job = argument;
    const bv_conv_job *conv = job->conv;
    const int64_t image = task / job->blocks, first = task % job->blocks * job->block_rows;
    const int64_t image_rows = conv->out[0] * conv->out[1], row = image * image_rows + first;
    const int64_t rows = bv_min(job->block_rows, image_rows - first), width = job->kernel->width;
    uint32_t *sums = (uint32_t *)(job->workspaces + worker * job->workspace_bytes);
    int64_t *run_pixels = (int64_t *)(sums + job->block_rows * width), runs = 0;
    const uint8_t **run_taps = (const uint8_t **)(run_pixels + job->block_rows);
    for (int64_t r = 0; r < rows; r += run_pixels[runs++]) {
        const bv_pixel_run run = bv_pixel_run_at(conv, row + r, row + rows);
        run_pixels[runs] = point_at_taps(job, &run, run_taps + runs * job->taps);
    }

    const bv_row_terms terms = bv_row_terms_of(bv_conv_choice(conv, image), 0);
    const bv_depthwise_form form = conv->conv->depthwise_form;
    const bool at_once = job->kernel->to_codes && form.group == 1 && job->stage.type & BV_BYTES &&
                         !job->stage.residual.codes;
    bv_depthwise_strip strip = {runs, job->taps,        job->step,
                                form, run_pixels,       run_taps,
                                0,    conv->layer.flip, conv->conv->depthwise};
    bv_raw_sums raw = {sums, width, row, rows, .row_terms = &terms, .uniform = true};
    for (; strip.channel < conv->conv->in_channels; strip.channel += width) {
        raw.column = strip.channel;
        raw.columns = bv_min(width, conv->conv->in_channels - strip.channel);
        if (at_once) {
            job->kernel->to_codes(&strip, &job->stage, &raw);
        } else {
            job->kernel->sum(&strip, sums);
            conv->layer.kernels->finish(&job->stage, &raw);
        }
        strip.weights += bv_depthwise_strip_bytes((int)width, form, job->taps);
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
                         .taps = conv->conv->kernel[0] * conv->conv->kernel[1],
                         .step = conv->conv->window.stride[1] * conv->conv->in_channels};
    job.stage.columns.zero_points = NULL; /* the weights have lost theirs */
    BV_TRY(copy_tail(context, &job));

    const int64_t image_rows = conv->out[0] * conv->out[1];
    const int64_t outputs = conv->batch * image_rows * conv->conv->in_channels;
    const int workers = bv_workers(context, bv_product(outputs, conv->conv->matrix->in_features),
                                   PRODUCTS_PER_WORKER);
    const int64_t row_bytes =
        job.kernel->width * (int64_t)sizeof(uint32_t) + (job.taps + 1) * (int64_t)sizeof(int64_t);
    const int64_t wanted = workers == 1 ? 1 : bv_ceil_div(workers * TASKS_PER_WORKER, conv->batch);
    job.block_rows =
        bv_even_block(image_rows,
                      bv_clamp(MOST_POINTERS / job.taps, 1,
                               bv_min(MOST_BLOCK_ROWS, bv_ceil_div(image_rows, wanted))),
                      1);
    job.blocks = bv_ceil_div(image_rows, job.block_rows);
    job.workspace_bytes = bv_round_up(job.block_rows * row_bytes, BV_CACHE_LINE);
    BV_TRY(bv_scratch_take(context, workers, job.workspace_bytes, &job.workspaces));
    bv_parallel(context, workers, conv->batch * job.blocks, run_block, &job);
    return BEVEL_OK;
}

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

static int32_t weight_at(const bv_qweights *weights, int64_t column, int64_t k) {
    return weights->codes[column * weights->depth + k] - bv_weight_zero_point(weights, column);
}

static bv_depthwise_form choose_form(const bv_depthwise_kernel *kernel, const bv_qweights *weights,
                                     int64_t channels) {
    /* To the kernel, two groups of 2 are one of 4. */
    bv_depthwise_form form = {channels == 2 ? 4 : (int)channels,
                              kernel->takes_bytes && channels == 1};
    for (int64_t n = 0; n < weights->columns && form.in_bytes; n++)
        for (int64_t k = 0; k < weights->depth; k++)
            form.in_bytes &= weight_at(weights, n, k) == (int8_t)weight_at(weights, n, k);
    return form;
}

bevel_status bv_pack_depthwise(bevel_context *context, const bv_qweights *weights,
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
    BV_TRY(bv_allocate_for_qconv(context, conv, bytes, &conv->depthwise));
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
    const bv_qconv_job *conv;
    int64_t taps, step;
    /* A strip read from `tail` onwards could pass the end of x, so it reads a copy with room. */
    const uint8_t *tail, *tail_copy;
    char *workspaces;
} depthwise_job;

/* Returns how many of the run's pixels these pointers can serve. */
static int64_t point_at_taps(const depthwise_job *job, const bv_pixel_run *run,
                             const uint8_t **taps) {
    const bv_qconv_job *conv = job->conv;
    const int64_t height = conv->plan->conv->kernel[0], width = conv->plan->conv->kernel[1];
    int64_t pixels = run->pixels;
    if ((run->end[0] - run->first[0]) * (run->end[1] - run->first[1]) < job->taps) {
        for (int64_t tap = 0; tap < height * width; tap++)
            taps[tap] = bv_qconv_padding(conv, run->image);
        pixels = bv_min(pixels, conv->plan->padding_pixels);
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
    const bv_qconv_plan *plan = job->conv->plan;
    const struct bv_depthwise_plan *own = &plan->depthwise;
    const int64_t image = task / own->blocks, first = task % own->blocks * own->block_rows;
    const int64_t image_rows = plan->out[0] * plan->out[1], row = image * image_rows + first;
    const int64_t rows = bv_min(own->block_rows, image_rows - first), width = own->kernel->width;
    uint32_t *sums = (uint32_t *)(job->workspaces + worker * own->workspace_bytes);
    int64_t *run_pixels = (int64_t *)(sums + own->block_rows * width), runs = 0;
    const uint8_t **run_taps = (const uint8_t **)(run_pixels + own->block_rows);
    for (int64_t r = 0; r < rows; r += run_pixels[runs++]) {
        const bv_pixel_run run = bv_pixel_run_at(plan, row + r, row + rows);
        run_pixels[runs] = point_at_taps(job, &run, run_taps + runs * job->taps);
    }

    const bv_qgemm_epilogue *epilogue = &job->conv->qgemm.epilogue;
    const bv_row_terms terms = bv_row_terms_of(bv_qconv_qparams(job->conv, image), 0);
    const bv_depthwise_form form = plan->conv->depthwise_form;
    const bool fused = own->kernel->to_codes && form.group == 1 && epilogue->type & BV_BYTES &&
                       !epilogue->residual.codes && !epilogue->extras;
    bv_depthwise_strip strip = {.runs = runs,
                                .taps = job->taps,
                                .step = job->step,
                                .form = form,
                                .run_pixels = run_pixels,
                                .run_taps = run_taps,
                                .flip = plan->qgemm.x_flip,
                                .weights = plan->conv->depthwise};
    bv_raw_sums raw = {sums, width, row, rows, .row_terms = &terms, .uniform = true};
    for (; strip.channel < plan->conv->in_channels; strip.channel += width) {
        raw.column = strip.channel;
        raw.columns = bv_min(width, plan->conv->in_channels - strip.channel);
        if (fused) {
            own->kernel->to_codes(&strip, epilogue, &raw);
        } else {
            own->kernel->sum(&strip, sums);
            plan->qgemm.kernels->finish(epilogue, &raw);
        }
        strip.weights += bv_depthwise_strip_bytes((int)width, form, job->taps);
    }
}

static void run_depthwise(bevel_context *context, const bv_qconv_job *conv, void *scratch) {
    const bv_qconv_plan *plan = conv->plan;
    const struct bv_depthwise_plan *own = &plan->depthwise;
    const int64_t tail_bytes = bv_min(own->tail.bytes / 2, conv->qgemm.x_end - conv->qgemm.x);
    const uint8_t *tail = conv->qgemm.x_end - tail_bytes;
    uint8_t *copy = memset(bv_slot_at(scratch, own->tail), 0, own->tail.bytes);
    depthwise_job job = {.conv = conv,
                         .taps = plan->conv->kernel[0] * plan->conv->kernel[1],
                         .step = plan->conv->window.stride[1] * plan->conv->in_channels,
                         .tail = tail,
                         .tail_copy = memcpy(copy, tail, tail_bytes),
                         .workspaces = scratch};
    bv_parallel(context, own->workers, plan->batch * own->blocks, run_block, &job);
}

int64_t bv_plan_depthwise(const bevel_context *context, bv_qconv_plan *plan) {
    const bevel_conv *conv = plan->conv;
    struct bv_depthwise_plan *own = &plan->depthwise;
    own->kernel = bv_depthwise_kernel_for(conv->matrix->tiers);
    plan->algorithm = run_depthwise;
    plan->qgemm.epilogue.columns.zero_points = NULL; /* packing has subtracted them */

    const int64_t taps = conv->kernel[0] * conv->kernel[1], rows = plan->out[0] * plan->out[1];
    const int64_t outputs = plan->batch * rows * conv->in_channels;
    own->workers =
        bv_workers(context, bv_product(outputs, conv->matrix->in_features), PRODUCTS_PER_WORKER);
    const int64_t wanted =
        own->workers == 1 ? 1 : bv_ceil_div(own->workers * TASKS_PER_WORKER, plan->batch);
    const int64_t most = bv_min(MOST_BLOCK_ROWS, bv_ceil_div(rows, wanted));
    own->block_rows = bv_even_block(rows, bv_clamp(MOST_POINTERS / taps, 1, most), 1);
    own->blocks = bv_ceil_div(rows, own->block_rows);

    const int64_t width = own->kernel->width, reach = bv_round_up(conv->in_channels, width);
    const int64_t row_bytes =
        width * (int64_t)sizeof(uint32_t) + (taps + 1) * (int64_t)sizeof(int64_t);
    int64_t scratch = 0;
    own->workspace_bytes = bv_round_up(own->block_rows * row_bytes, BV_CACHE_LINE);
    bv_reserve(&scratch, own->workers, own->workspace_bytes);
    own->tail = bv_reserve(&scratch, 2, reach == conv->in_channels ? 0 : reach);
    return scratch;
}

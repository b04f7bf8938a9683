/* 3x3 layers of stride 1 on the matrix driver, as kernels/winograd.h describes. */
#include <stdlib.h>

#include "core/context.h"
#include "dispatch/winograd_kernels.h"
#include "quantized/kernels/winograd.h"
#include "quantized/layers/conv.h"

enum {
    /* The larger tile has 8 times the bytes of the plain weights, and the smaller 3.6 times. Layers
     * with more filters than this have small images, which would not repay reading them. */
    MOST_FILTERS_FOR_4 = 1 << 16,
    MOST_FILTERS_FOR_ONLY_4 = 1 << 18, /* where the smaller tile is no gain */
    MOST_FILTERS = 1 << 20,
    LARGEST_WEIGHT_FOR_4 = INT16_MAX / 144,
    TILES_PER_RUN = 8,
};

struct bv_winograd {
    const bv_winograd_kernels *kernels;
    int64_t m, points, channels; /* the last rounded up to even */
    int64_t strip_bytes;
    _Alignas(BV_CACHE_LINE) char packed[];
};

static const bv_winograd_form *form_of(const bv_winograd *w) {
    return &w->kernels->forms[w->m / 4];
}

/* The largest m that is exact for these weights with any input, or 0. */
static int64_t exact_tile(const bv_qweights *weights) {
    int64_t largest = 0, largest_sum = 0;
    for (int64_t n = 0; n < weights->columns; n++) {
        const int32_t zero_point = bv_weight_zero_point(weights, n);
        int64_t sum = 0, magnitude = 0;
        for (int64_t k = 0; k < weights->depth; k++) {
            const int32_t weight = weights->codes[n * weights->depth + k] - zero_point;
            largest = bv_max(largest, abs(weight));
            magnitude += abs(weight);
            sum += weight;
        }
        /* Kernels see codes, which are never negative: the worst meet the weights of one sign. */
        largest_sum = bv_max(largest_sum, 255 * (magnitude + llabs(sum)) / 2);
    }
    if (largest <= LARGEST_WEIGHT_FOR_4 && largest_sum <= INT32_MAX >> 6)
        return 4;
    return largest_sum <= INT32_MAX >> 2 ? 2 : 0;
}

typedef struct pack_job {
    bv_winograd *winograd;
    const bv_qweights *weights;
} pack_job;

static void transform_filter(int64_t m, const int32_t taps[9], int32_t points[BV_MOST_POINTS]) {
    /* The last point for m = 4 has a quarter of its weight, which the output's transform makes up.
     */
    static const int32_t matrices[2][6][3] = {
        {{2, 0, 0}, {1, 1, 1}, {1, -1, 1}, {0, 0, 2}},
        {{6, 0, 0}, {-4, -4, -4}, {-4, 4, -4}, {1, 2, 4}, {1, -2, 4}, {0, 0, 6}}};
    const int32_t(*g)[3] = matrices[m / 4];
    for (int64_t y = 0; y < m + 2; y++) {
        int32_t row[3];
        for (int x = 0; x < 3; x++)
            row[x] = g[y][0] * taps[x] + g[y][1] * taps[3 + x] + g[y][2] * taps[6 + x];
        for (int64_t x = 0; x < m + 2; x++)
            *points++ = g[x][0] * row[0] + g[x][1] * row[1] + g[x][2] * row[2];
    }
}

static void pack_strip(void *argument, int64_t index, int worker) {
    const pack_job *job = argument;
    const bv_winograd *w = job->winograd;
    const bv_qweights *weights = job->weights;
    const int64_t width = form_of(w)->kernel.tile_columns, part = w->kernels->part_columns;
    const int64_t channels = weights->depth / 9, first = index * width;
    int16_t *strip = memset(job->winograd->packed + index * w->strip_bytes, 0, w->strip_bytes);
    for (int64_t c = 0; c < channels; c++)
        for (int64_t n = 0; n < bv_min(width, weights->columns - first); n++) {
            int32_t taps[9], points[BV_MOST_POINTS];
            for (int tap = 0; tap < 9; tap++)
                taps[tap] = weights->codes[((first + n) * 9 + tap) * channels + c] -
                            bv_weight_zero_point(weights, first + n);
            transform_filter(w->m, taps, points);
            int16_t *to =
                strip + (n / part * w->channels + c / 2 * 2) * part + n % part * 2 + c % 2;
            for (int64_t point = 0; point < w->points; point++)
                to[point * w->channels * width] = (int16_t)points[point];
        }
}

static bool could_save_a_fifth(const bv_winograd_kernels *kernels, int64_t m) {
    return m > 0 && (m + 2) * (m + 2) * kernels->product_cost <= m * m * 9 * 80;
}

bevel_status bv_pack_winograd(bevel_context *context, const bv_qweights *weights,
                              bevel_conv *conv) {
    const bv_winograd_kernels *kernels = bv_winograd_kernels_for(context->tiers);
    const int64_t filters = conv->in_channels * weights->columns;
    bool suits = kernels && conv->groups == 1 && filters <= MOST_FILTERS &&
                 bv_min(conv->in_channels, weights->columns) >= BV_FEWEST_WINOGRAD_CHANNELS;
    for (int axis = 0; axis < 2; axis++)
        suits &= conv->kernel[axis] == 3 && conv->window.stride[axis] == 1 &&
                 conv->window.dilation[axis] == 1;
    const int64_t most_for_4 =
        suits && could_save_a_fifth(kernels, 2) ? MOST_FILTERS_FOR_4 : MOST_FILTERS_FOR_ONLY_4;
    const int64_t m = suits ? bv_min(exact_tile(weights), filters <= most_for_4 ? 4 : 2) : 0;
    if (!could_save_a_fifth(kernels, m))
        return BEVEL_OK;

    bv_winograd header = {kernels, m, (m + 2) * (m + 2), bv_round_up(conv->in_channels, 2), 0};
    const bv_microkernel *kernel = &form_of(&header)->kernel;
    const int64_t strips = bv_ceil_div(weights->columns, kernel->tile_columns);
    header.strip_bytes = bv_gemm_strip_bytes(kernel, header.points * header.channels);
    BV_TRY(bv_allocate_for_qconv(
        context, conv, (int64_t)sizeof header + strips * header.strip_bytes, &conv->winograd));
    *conv->winograd = header;
    bv_parallel(context, context->threads, strips, pack_strip,
                &(pack_job){conv->winograd, weights});
    return BEVEL_OK;
}

static void transform_tiles(const void *argument, const bv_gemm_block *block, char *a,
                            int64_t a_stride) {
    const bv_qconv_job *job = argument;
    const bv_qconv_plan *plan = job->plan;
    const bv_winograd *w = plan->conv->winograd;
    for (int64_t r = 0; r < block->rows; r++) {
        const uint8_t *pixels[BV_MOST_POINTS];
        bv_point_at_pixels(job, bv_tile_run_at(plan, block->row + r, 1), 0, pixels);
        form_of(w)->transform_input(pixels, plan->conv->in_channels, plan->qgemm.x_flip,
                                    (int16_t *)(a + r * a_stride), w->channels);
    }
}

static void finish_tiles(const void *argument, const bv_gemm_block *block, int64_t column,
                         const bv_gemm_strip *strip) {
    const bv_qconv_job *job = argument;
    const bv_winograd *w = job->plan->conv->winograd;
    const bv_winograd_form *form = form_of(w);
    const int64_t width = form->kernel.tile_columns;
    form->kernel.multiply(strip);
    for (int64_t r = 0; r < block->rows;) {
        const bv_tile_run run =
            bv_tile_run_at(job->plan, block->row + r, bv_min(block->rows - r, TILES_PER_RUN));
        form->transform_output((uint32_t *)strip->c + r * w->points * width, run.tiles,
                               block->workspace, run.tiles * w->m * width);
        bv_finish_tiles(job, run, 0,
                        (bv_raw_sums){block->workspace, width, .column = column, strip->columns});
        r += run.tiles;
    }
}

static void run_winograd(bevel_context *context, const bv_qconv_job *job, void *scratch) {
    bv_run_gemm(context, &job->plan->qgemm.gemm,
                (bv_gemm_operands){.packed_b = job->plan->conv->winograd->packed, .job = job},
                scratch);
}

bool bv_winograd_pays(const bv_qconv_plan *plan) {
    const bv_winograd *w = plan->conv->winograd;
    if (!w)
        return false;
    /* For one filter. Tiles that hang over an edge cost as much as the others. */
    const double channels = (double)plan->conv->in_channels,
                 columns = (double)plan->conv->matrix->out_features;
    const double pixels = (double)(plan->batch * plan->out[0] * plan->out[1]);
    const double tiles =
        (double)(plan->batch * bv_ceil_div(plan->out[0], w->m) * bv_ceil_div(plan->out[1], w->m));
    const double byte = w->kernels->byte_cost; /* prefetching overlaps the products */
    const double point = w->kernels->product_cost * (double)w->channels / channels +
                         w->kernels->transform_cost * (1 / channels + 1 / columns);
    return (double)w->points * fmax(tiles * point, 2 * byte) < 9 * fmax(pixels * 100, byte);
}

int64_t bv_plan_winograd(const bevel_context *context, bv_qconv_plan *plan) {
    const bv_winograd *w = plan->conv->winograd;
    const bv_microkernel *kernel = &form_of(w)->kernel;
    bv_plan_tiles(plan, w->m);
    plan->algorithm = run_winograd;
    plan->qgemm.epilogue.columns.zero_points = NULL; /* packing has subtracted them */
    const bv_gemm gemm = {.kernel = kernel,
                          .products = 1,
                          .rows = plan->batch * plan->tiles[0] * plan->tiles[1],
                          .columns = plan->conv->matrix->out_features,
                          .depth = w->points * w->channels,
                          .a = {.source = transform_tiles, .computes = true},
                          .b.strip_bytes = w->strip_bytes,
                          .c.epilogue = finish_tiles,
                          .workspace_bytes = TILES_PER_RUN * w->m * w->m * kernel->tile_columns *
                                             (int64_t)sizeof(uint32_t)};
    bv_plan_gemm(context, &gemm, &plan->qgemm.gemm);
    return plan->qgemm.gemm.scratch;
}

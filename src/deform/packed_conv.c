/* A worker samples a few taps for a block of pixels, and adds their products to the block's sums.
 * So samples and sums stay in L2 however many taps there are. */
#include "deform/packed_conv.h"

#include "core/context.h"
#include "dispatch/bilinear_rows_kernel.h"
#include "dispatch/matmul_kernel.h"

enum {
    PASS_DEPTH = 768, /* the sums go through L2 between passes, which costs more than B's misses */
    BLOCK_BYTES = 384 << 10,
    FEWEST_BLOCK_ROWS = 24, /* fewer would not repay streaming the weights once more */
    MOST_BLOCK_ROWS = 96,
    PRODUCTS_PER_WORKER = 64 << 10,
};

/* An odd number of cache lines, or the rows of a tile could alias in one cache set. */
static int64_t spread_stride(int64_t floats) { return (bv_panel_count(floats) | 1) * BV_PANEL; }

void bv_plan_packed_deform(const bevel_context *context, const bv_float_conv *conv,
                           int64_t offset_groups, bv_packed_deform_plan *plan) {
    const bv_matmul m = bv_conv_as_matmul(conv);
    BV_ASSERT(m.rows > 0 && m.columns > 0 && m.depth > 0);
    const int64_t channels = conv->in_channels / conv->groups;
    *plan = (bv_packed_deform_plan){
        *conv, offset_groups, bv_bilinear_rows_kernel_for(context->tiers),
        bv_matmul_kernel_for(context->tiers),
        bv_workers(context, bv_product(m.rows * conv->out_channels, m.depth), PRODUCTS_PER_WORKER)};
    plan->pass_taps = bv_even_block(bv_conv_taps(conv), bv_max(PASS_DEPTH / channels, 1), 1);
    plan->sample_stride = spread_stride(plan->pass_taps * channels);
    plan->sum_stride = spread_stride(m.columns);

    const int64_t row_bytes = (plan->sample_stride + plan->sum_stride) * (int64_t)sizeof(float);
    const int64_t most = bv_clamp(BLOCK_BYTES / row_bytes, FEWEST_BLOCK_ROWS, MOST_BLOCK_ROWS);
    const int64_t tiles = bv_ceil_div(m.rows, BV_MATMUL_TILE_ROWS);
    const int64_t each_group = bv_ceil_div(plan->workers, conv->groups);
    const int64_t sharing = bv_clamp(m.rows / FEWEST_BLOCK_ROWS, 1, each_group);
    plan->blocks =
        bv_min(tiles, bv_round_up(bv_ceil_div(tiles, most / BV_MATMUL_TILE_ROWS), sharing));
    /* Workers that share a block each sample it. */
    plan->part_columns =
        bv_round_up(bv_ceil_div(m.columns, bv_ceil_div(each_group, plan->blocks)), BV_PANEL);
    plan->parts = bv_ceil_div(m.columns, plan->part_columns);

    const int64_t row_size =
        bv_ceil_div(tiles, plan->blocks) * BV_MATMUL_TILE_ROWS * (int64_t)sizeof(float);
    plan->samples = bv_reserve(&plan->worker_scratch, plan->sample_stride, row_size);
    plan->sums = bv_reserve(&plan->worker_scratch, plan->sum_stride, row_size);
    plan->zeros = bv_reserve(&plan->scratch, channels, sizeof(float));
    plan->own = bv_reserve(&plan->scratch, plan->workers, plan->worker_scratch);
}

typedef struct deform_job {
    const bv_packed_deform_plan *plan;
    bv_float_conv_operands operands;
    bv_bilinear_rows rows;
    char *scratch;
} deform_job;

static int64_t first_pixel(const bv_packed_deform_plan *plan, int64_t block) {
    const int64_t pixels = bv_conv_pixels(&plan->conv);
    const __int128 tiles = bv_ceil_div(pixels, BV_MATMUL_TILE_ROWS);
    return bv_min((int64_t)(tiles * block / plan->blocks) * BV_MATMUL_TILE_ROWS, pixels);
}

/* A group's channels may lie in several offset groups. */
static void sample_taps(const deform_job *job, bv_bilinear_block block) {
    const int64_t each = job->plan->conv.in_channels / job->plan->offset_groups;
    for (const int64_t end = block.channel + block.tap_stride; block.channel < end;
         block.channel += block.channels, block.to += block.channels) {
        block.channels = bv_min(end - block.channel, each - block.channel % each);
        job->plan->sampler->sample(&job->rows, &block);
    }
}

static void run_task(void *argument, int64_t task, int worker) {
    const deform_job *job = argument;
    const bv_packed_deform_plan *plan = job->plan;
    const bv_float_conv *conv = &plan->conv;
    const bv_float_conv_operands *o = &job->operands;
    char *own = job->scratch + worker * plan->worker_scratch;
    const int64_t channels = conv->in_channels / conv->groups, taps = bv_conv_taps(conv);
    const int64_t columns = conv->out_channels / conv->groups;
    const int64_t group = task / plan->parts / plan->blocks,
                  index = task / plan->parts % plan->blocks;
    const int64_t column = task % plan->parts * plan->part_columns,
                  first = group * columns + column;
    const int64_t pixel = first_pixel(plan, index);

    bv_bilinear_block block = {.pixel = pixel,
                               .pixels = first_pixel(plan, index + 1) - pixel,
                               .channel = group * channels,
                               .to = bv_slot_at(own, plan->samples),
                               .pixel_stride = plan->sample_stride,
                               .tap_stride = channels};
    bv_matmul_block product = {.rows = block.pixels,
                               .columns = bv_min(plan->part_columns, columns - column),
                               .a = block.to,
                               .a_stride = block.pixel_stride,
                               .b = o->weights + group * bv_panel_floats(taps * channels, columns) +
                                    column * taps * channels,
                               .panel_stride = taps * channels * BV_PANEL,
                               .bias = o->bias ? o->bias + first : NULL,
                               .c = bv_slot_at(own, plan->sums),
                               .c_stride = plan->sum_stride};
    for (; block.tap < taps; block.tap += block.taps) {
        block.taps = bv_min(plan->pass_taps, taps - block.tap);
        product.depth = block.taps * channels;
        product.next_b = product.b + product.depth * BV_PANEL;
        if (block.tap + block.taps == taps) {
            product.residual =
                o->residual ? o->residual + pixel * conv->residual_pixel + first : NULL;
            product.residual_stride = conv->residual_pixel;
            product.c = o->y + pixel * conv->out_channels + first;
            product.c_stride = conv->out_channels;
            product.activation = conv->activation;
            product.after = conv->after;
        }
        sample_taps(job, block);
        plan->matmul->multiply(&product);
        product.b = product.next_b;
        product.start = product.c;
        product.start_stride = product.c_stride;
    }
}

void bv_run_packed_deform(bevel_context *context, const bv_packed_deform_plan *plan,
                          bv_float_conv_operands operands, bv_strided_field offsets,
                          bv_strided_field mask, void *scratch) {
    const float *zeros = memset(bv_slot_at(scratch, plan->zeros), 0, plan->zeros.bytes);
    deform_job job = {plan,
                      operands,
                      {&plan->conv, operands.x, zeros, offsets, mask, plan->offset_groups},
                      bv_slot_at(scratch, plan->own)};
    bv_parallel(context, plan->workers, plan->conv.groups * plan->blocks * plan->parts, run_task,
                &job);
}

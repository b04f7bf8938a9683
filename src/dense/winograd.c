/* A worker transforms a block of tiles, multiplies it by each point's weights, and transforms the
 * products back, so that neither transformed image exists as a whole. */
#include "dense/winograd.h"

#include "core/context.h"
#include "dense/panels.h"
#include "dense/planar_conv.h"
#include "dispatch/float_winograd_kernels.h"
#include "dispatch/matmul_kernel.h"

enum {
    FEWEST_CHANNELS = 16, /* with fewer, the transforms cost more than they save */
    /* Of input times output channels. F(4, 3) makes the weights four times as large. Wide layers
     * see small images, whose few tiles would wait for those to stream from memory. */
    MOST_FOR_LARGE_TILES = 320 * 320,
    /* A dilated layer is a plain one on each of its interleaved grids. Past this they are so small
     * that tiles would mostly hang over their edges. */
    WIDEST_DILATION = 8,
    /* Lines are long, but their transform saves only half. */
    WIDEST_LINE_DILATION = 32,
    FEWEST_LINE_CHANNELS = 32,
    MOST_FOR_LINES = 512 * 512,
    MOST_LINE_TAPS = 24,
    BLOCK_BYTES = 320 << 10, /* of transformed inputs and products, which should stay in L2 */
    FEWEST_BLOCK_TILES = 48, /* fewer would not repay streaming the weights once more */
    FEWEST_SHARED_TILES = 24,
    MOST_BLOCK_TILES = 96,
    PART_COLUMNS = 128,
    TASKS_PER_WORKER = 4,
    PRODUCTS_PER_WORKER = 64 << 10,
};

bool bv_suits_winograd(const bv_float_conv *conv, int64_t tile) {
    if (conv->in_channels <= 0 || bv_is_depthwise(conv) || conv->stride[0] > 1 ||
        conv->stride[1] > 1)
        return false;
    if (bv_is_line_kernel(conv->kernel))
        return tile == BV_LINE_TILE && conv->kernel[1] >= BV_SEGMENT_TAPS &&
               conv->kernel[1] <= MOST_LINE_TAPS && conv->dilation[1] <= WIDEST_LINE_DILATION &&
               conv->in_channels / conv->groups % BV_PANEL == 0;
    return conv->kernel[0] == conv->kernel[1] && bv_has_winograd_tile(conv->kernel[0], tile) &&
           conv->dilation[0] == conv->dilation[1] && conv->dilation[0] <= WIDEST_DILATION;
}

/* A layer without padding may be one that streams, a few outputs at a time. Those would only wait
 * for weights that are twice as large. */
static bool is_worth_lines(const bv_float_conv *conv, int64_t inputs, int64_t outputs) {
    return conv->padding[1] > 0 && bv_min(inputs, outputs) >= FEWEST_LINE_CHANNELS &&
           inputs * conv->out_channels <= MOST_FOR_LINES;
}

int64_t bv_choose_winograd_tile(const bv_float_conv *conv) {
    const int64_t inputs = conv->in_channels / conv->groups;
    const int64_t outputs = conv->out_channels / conv->groups;
    if (bv_suits_winograd(conv, BV_LINE_TILE) && bv_is_line_kernel(conv->kernel))
        return is_worth_lines(conv, inputs, outputs) ? BV_LINE_TILE : 0;
    if (inputs < FEWEST_CHANNELS || (conv->groups > 1 && outputs < FEWEST_CHANNELS) ||
        !bv_suits_winograd(conv, 2) || bv_planar_beats_winograd(conv))
        return 0;
    const bool is_narrow = inputs * conv->out_channels <= MOST_FOR_LARGE_TILES;
    return is_narrow && bv_suits_winograd(conv, 4) ? 4 : 2;
}

/* ---- The plan ---- */

static int64_t points_of(const bv_float_conv *conv) {
    return bv_is_line_kernel(conv->kernel) ? BV_LINE_POINTS
                                           : bv_patch_side(conv) * bv_patch_side(conv);
}

static int64_t tiles_along(const bv_float_conv *conv, int axis) {
    if (conv->kernel[axis] == 1)
        return conv->out[axis];
    const int64_t step = conv->dilation[1], period = conv->tile * step;
    return conv->out[axis] / period * step + bv_min(conv->out[axis] % period, step);
}

/* An odd number of cache lines, or the points of a tile could alias in one cache set. */
static int64_t spread_stride(int64_t floats) { return (floats / BV_PANEL | 1) * BV_PANEL; }

/* Workers share out tiles where each gets enough, and otherwise the weights. */
static void plan_tasks(bv_float_winograd_plan *plan, int all_workers) {
    const bv_float_conv *conv = &plan->conv;
    const int64_t columns = bv_round_up(plan->columns, BV_PANEL);
    const int64_t workers = bv_ceil_div(all_workers, conv->groups); /* of each group */
    plan->part_columns = bv_even_block(columns, PART_COLUMNS, BV_PANEL);
    const int64_t tile_bytes =
        points_of(conv) * (plan->input_row + plan->part_columns) * (int64_t)sizeof(float);
    const int64_t fewest = FEWEST_BLOCK_TILES;
    const int64_t most = bv_clamp(BLOCK_BYTES / tile_bytes, fewest, MOST_BLOCK_TILES);
    const int64_t row_tiles = bv_ceil_div(plan->tiles, BV_MATMUL_TILE_ROWS);
    const int64_t usual_part = bv_max(plan->matmul->tile_columns, 2 * BV_PANEL);
    const bool has_few_parts = bv_ceil_div(columns, usual_part) < workers;
    const int64_t sharing = bv_clamp(
        plan->tiles / (has_few_parts ? BV_MATMUL_TILE_ROWS : FEWEST_SHARED_TILES), 1, workers);
    plan->blocks =
        bv_min(row_tiles, bv_round_up(bv_ceil_div(row_tiles, most / BV_MATMUL_TILE_ROWS), sharing));
    const int64_t wanted = all_workers > 1 ? bv_ceil_div((int64_t)all_workers * TASKS_PER_WORKER,
                                                         conv->groups * plan->blocks)
                                           : 1;
    const int64_t least = has_few_parts && plan->blocks < workers ? BV_PANEL : usual_part;
    plan->part_columns =
        bv_min(plan->part_columns, bv_round_up(bv_ceil_div(columns, wanted), least));
    plan->parts = bv_ceil_div(columns, plan->part_columns);
    plan->workers = (int)bv_min(all_workers, conv->groups * plan->blocks * plan->parts);
}

void bv_plan_float_winograd(const bevel_context *context, const bv_float_conv *conv,
                            bv_float_winograd_plan *plan) {
    BV_ASSERT(bv_suits_winograd(conv, conv->tile) && bv_conv_pixels(conv) > 0);
    *plan = (bv_float_winograd_plan){.conv = *conv,
                                     .kernels = bv_float_winograd_kernels_for(context->tiers),
                                     .matmul = bv_matmul_kernel_for(context->tiers),
                                     .grid = {tiles_along(conv, 0), tiles_along(conv, 1)},
                                     .channels = conv->in_channels / conv->groups,
                                     .columns = conv->out_channels / conv->groups};
    plan->depth = plan->channels * bv_segments_of(conv->kernel);
    plan->input_row = bv_round_up(plan->depth, BV_PANEL);
    plan->tiles = conv->images * plan->grid[0] * plan->grid[1];
    const int64_t points = points_of(conv);
    const int64_t weights = points * plan->depth * conv->out_channels;
    plan_tasks(plan, bv_workers(context, bv_product(plan->tiles, weights), PRODUCTS_PER_WORKER));

    const int64_t row_tiles = bv_ceil_div(plan->tiles, BV_MATMUL_TILE_ROWS);
    const int64_t rows =
        bv_min(plan->tiles, bv_ceil_div(row_tiles, plan->blocks) * BV_MATMUL_TILE_ROWS);
    plan->input_point = spread_stride(rows * plan->input_row);
    plan->product_point = spread_stride(rows * plan->part_columns);
    int64_t *each = &plan->worker_scratch;
    plan->block = bv_reserve(each, 1, sizeof(int64_t));
    plan->inputs = bv_reserve(each, plan->input_point, points * (int64_t)sizeof(float));
    plan->products = bv_reserve(each, plan->product_point, points * (int64_t)sizeof(float));
    bv_reserve(&plan->scratch, plan->workers, *each);
}

/* ---- The run ---- */

typedef struct winograd_job {
    const bevel_context *context;
    const bv_float_winograd_plan *plan;
    bv_float_conv_operands operands;
    char *scratch;
} winograd_job;

static int64_t first_tile(const bv_float_winograd_plan *plan, int64_t block) {
    const __int128 row_tiles = bv_ceil_div(plan->tiles, BV_MATMUL_TILE_ROWS);
    return bv_min((int64_t)(row_tiles * block / plan->blocks) * BV_MATMUL_TILE_ROWS, plan->tiles);
}

static int64_t corner_along(const bv_float_conv *conv, int axis, int64_t tile) {
    const int64_t step = conv->dilation[1], others = conv->kernel[axis] > 1 ? conv->tile - 1 : 0;
    return tile + (step == 1 ? tile : tile / step * step) * others;
}

static bv_conv_position corner_of(const bv_float_conv *conv, bv_conv_position tile) {
    return (bv_conv_position){tile.image, corner_along(conv, 0, tile.y),
                              corner_along(conv, 1, tile.x)};
}

static void multiply_points(const winograd_job *job, int64_t group, int64_t tiles, int64_t first,
                            int64_t end, const float *inputs, float *products) {
    const bv_float_winograd_plan *plan = job->plan;
    const int64_t points = points_of(&plan->conv), depth = plan->depth;
    const float *weights = job->operands.weights +
                           (group * bv_round_up(plan->columns, BV_PANEL) + first) * points * depth;
    bv_matmul_block block = {.rows = tiles,
                             .columns = bv_round_up(end - first, plan->kernels->lanes),
                             .depth = depth,
                             .a_stride = plan->input_row,
                             .panel_stride = points * depth * BV_PANEL,
                             .c_stride = plan->part_columns};
    for (int64_t point = 0; point < points; point++) {
        block.a = inputs + point * plan->input_point;
        block.b = weights + point * depth * BV_PANEL;
        block.next_b = point + 1 < points ? block.b + depth * BV_PANEL : NULL;
        block.c = products + point * plan->product_point;
        plan->matmul->multiply(&block);
    }
}

static void run_task(void *argument, int64_t task, int worker) {
    const winograd_job *job = argument;
    const bv_float_winograd_plan *plan = job->plan;
    const bv_float_conv *conv = &plan->conv;
    char *own = bv_scratch_of_worker(job->context, job->scratch, plan->workers,
                                     plan->worker_scratch, worker);
    int64_t *loaded = bv_slot_at(own, plan->block);
    float *inputs = bv_slot_at(own, plan->inputs), *products = bv_slot_at(own, plan->products);
    const int64_t block = task / plan->parts, group = block % conv->groups;
    const int64_t tile = first_tile(plan, block / conv->groups);
    const int64_t tiles = first_tile(plan, block / conv->groups + 1) - tile;
    const int64_t first = task % plan->parts * plan->part_columns;
    const int64_t end = bv_min(first + plan->part_columns, plan->columns);
    const int64_t before = group * plan->columns;
    const bv_conv_position start = bv_conv_position_of(plan->grid, tile);

    bv_conv_position at = start;
    for (int64_t i = 0; i < tiles && *loaded != block; i++, bv_next_conv_position(plan->grid, &at))
        plan->kernels->transform_input(conv, job->operands.x + group * plan->channels,
                                       plan->channels, corner_of(conv, at),
                                       inputs + i * plan->input_row, plan->input_point);
    *loaded = block;
    multiply_points(job, group, tiles, first, end, inputs, products);
    at = start;
    for (int64_t i = 0; i < tiles; i++, bv_next_conv_position(plan->grid, &at))
        plan->kernels->transform_output(conv, &job->operands, corner_of(conv, at), before + first,
                                        before + end, products + i * plan->part_columns,
                                        plan->product_point);
}

void bv_run_float_winograd(bevel_context *context, const bv_float_winograd_plan *plan,
                           bv_float_conv_operands operands, void *scratch) {
    for (int worker = 0; worker < plan->workers; worker++) {
        char *own =
            bv_scratch_of_worker(context, scratch, plan->workers, plan->worker_scratch, worker);
        *(int64_t *)bv_slot_at(own, plan->block) = -1;
    }
    bv_parallel(context, plan->workers, plan->conv.groups * plan->blocks * plan->parts, run_task,
                &(winograd_job){context, plan, operands, scratch});
}

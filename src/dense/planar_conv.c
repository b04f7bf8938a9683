#include "dense/planar_conv.h"

#include "core/context.h"
#include "core/copy.h"
#include "dispatch/planar_conv_kernel.h"

enum {
    MOST_OUTPUTS = 7,
    MOST_INPUTS = 96, /* with more, a tile's inputs leave L1 between taps */
    FEWEST_TAPS = 3,  /* with fewer, the copy costs more than it saves */
    FEWEST_PIXELS = 32,
    MOST_HALO_LINES = 16,
    MOST_HALO_COLUMNS = 128,
    BLOCK_LINES = 32,
    MOST_BLOCK_PIXELS = 4096,
    FEWEST_BLOCK_PIXELS = 256,
    BLOCK_FLOATS = 64 << 10, /* of the copy, which should stay in L2 */
    PRODUCTS_PER_WORKER = 64 << 10,
    TASKS_PER_WORKER = 4,
};

/* How many more inputs than outputs a block has along the axis. */
static int64_t halo_of(const bv_float_conv *conv, int axis) {
    return (conv->kernel[axis] - 1) * conv->dilation[axis];
}

static bool has_planar_weights(const bv_float_conv *conv) {
    const int64_t most = conv->in_channels <= MOST_INPUTS ? MOST_OUTPUTS : 1;
    return conv->groups == 1 && conv->in_channels > 0 && conv->out_channels <= most &&
           conv->stride[0] == 1 && conv->stride[1] == 1 && bv_conv_taps(conv) >= FEWEST_TAPS &&
           halo_of(conv, 0) <= MOST_HALO_LINES && halo_of(conv, 1) <= MOST_HALO_COLUMNS;
}

/* The halo's columns are computed too, and dropped. */
bool bv_suits_planar_conv(const bv_float_conv *conv) {
    return has_planar_weights(conv) && conv->out[0] * conv->out[1] >= FEWEST_PIXELS &&
           halo_of(conv, 1) <= conv->out[1] / 2;
}

/* Winograd's algorithm saves most at 3x3. */
bool bv_planar_beats_winograd(const bv_float_conv *conv) {
    return has_planar_weights(conv) && conv->out_channels <= (conv->kernel[0] == 3 ? 1 : 3);
}

/* Halves the blocks until they fit the cache and each worker has a few. Lines stay long, since a
 * column of halo costs products, but a line of it only a copy. */
static void plan_blocks(bv_planar_conv_plan *plan) {
    const bv_float_conv *conv = &plan->conv;
    int64_t *block = plan->block, *grid = plan->grid;
    grid[0] = bv_ceil_div(conv->out[0], BLOCK_LINES);
    grid[1] = bv_ceil_div(conv->out[1], MOST_BLOCK_PIXELS / bv_min(conv->out[0], BLOCK_LINES));
    for (;;) {
        for (int d = 0; d < 2; d++) {
            block[d] = bv_ceil_div(conv->out[d], grid[d]);
            grid[d] = bv_ceil_div(conv->out[d], block[d]);
        }
        plan->line_stride = block[1] + halo_of(conv, 1);
        plan->plane_stride = (block[0] + halo_of(conv, 0)) * plan->line_stride;
        const int64_t tasks = conv->images * grid[0] * grid[1];
        if (block[0] * block[1] < 2 * FEWEST_BLOCK_PIXELS ||
            (plan->plane_stride <= BLOCK_FLOATS / conv->in_channels &&
             tasks > (int64_t)(plan->workers - 1) * TASKS_PER_WORKER))
            return;
        grid[block[1] > 8 * block[0] && block[1] >= 4 * halo_of(conv, 1)] *= 2;
    }
}

/* An odd number of cache lines, or the planes could alias in one cache set. */
static int64_t spread_stride(int64_t floats) {
    const int64_t line = BV_CACHE_LINE / sizeof(float);
    return (bv_ceil_div(floats, line) | 1) * line;
}

void bv_plan_planar_conv(const bevel_context *context, const bv_float_conv *conv,
                         bv_planar_conv_plan *plan) {
    BV_ASSERT(bv_suits_planar_conv(conv) && bv_conv_pixels(conv) > 0);
    const int64_t weights = bv_conv_taps(conv) * conv->in_channels * conv->out_channels;
    *plan = (bv_planar_conv_plan){
        *conv, bv_planar_conv_kernel_for(context->tiers),
        bv_workers(context, bv_product(bv_conv_pixels(conv), weights), PRODUCTS_PER_WORKER)};
    plan_blocks(plan);
    plan->plane_stride = spread_stride(plan->plane_stride);
    plan->sums_stride = spread_stride(plan->block[0] * plan->line_stride + BV_PLANAR_OVERHANG);
    int64_t *each = &plan->worker_scratch;
    plan->planes =
        bv_reserve(each, bv_product(conv->in_channels, plan->plane_stride) + BV_PLANAR_OVERHANG,
                   sizeof(float));
    plan->sums = bv_reserve(each, conv->out_channels * plan->sums_stride, sizeof(float));
    bv_reserve(&plan->scratch, plan->workers, *each);
}

typedef struct planar_job {
    const bevel_context *context;
    const bv_planar_conv_plan *plan;
    const bv_view *x;
    bv_float_conv_operands operands;
    void *scratch;
} planar_job;

/* All of the planes are written, since stale bytes could be subnormal, and so slow. */
static void copy_planes(const planar_job *job, bv_conv_position at, float *planes) {
    const bv_planar_conv_plan *plan = job->plan;
    const bv_float_conv *conv = &plan->conv;
    const int64_t *strides = job->x->strides, size = sizeof(float);
    const int64_t top = at.y - conv->padding[0], left = at.x - conv->padding[1];
    const int64_t bottom = bv_min(top + plan->block[0] + halo_of(conv, 0), conv->in[0]);
    const int64_t first = bv_max(left, 0), end = bv_min(left + plan->line_stride, conv->in[1]);
    memset(planes, 0, plan->planes.bytes);
    for (int64_t y = bv_max(top, 0); y < bottom && first < end; y++)
        bv_copy_matrix(
            job->context, conv->in_channels, end - first,
            (bv_matrix){job->x->data + at.image * strides[0] + y * strides[2] + first * strides[3],
                        BV_F32, strides[1], strides[3]},
            bv_row_major(planes + (y - top) * plan->line_stride + first - left, BV_F32,
                         plan->plane_stride * size));
}

static void run_task(void *argument, int64_t task, int worker) {
    const planar_job *job = argument;
    const bv_planar_conv_plan *plan = job->plan;
    const bv_float_conv *conv = &plan->conv;
    const bv_float_conv_operands *o = &job->operands;
    char *own = bv_scratch_of_worker(job->context, job->scratch, plan->workers,
                                     plan->worker_scratch, worker);
    bv_conv_position at = bv_conv_position_of(plan->grid, task);
    at.y *= plan->block[0];
    at.x *= plan->block[1];
    const int64_t lines = bv_min(plan->block[0], conv->out[0] - at.y);
    const int64_t columns = bv_min(plan->block[1], conv->out[1] - at.x);
    const bv_planar_block block = {bv_slot_at(own, plan->planes),
                                   plan->line_stride,
                                   plan->plane_stride,
                                   (lines - 1) * plan->line_stride + columns,
                                   bv_slot_at(own, plan->sums),
                                   plan->sums_stride};
    copy_planes(job, at, bv_slot_at(own, plan->planes));
    plan->kernel->convolve(conv, o, &block);

    const int64_t corner = (at.image * conv->out[0] + at.y) * conv->out[1] + at.x;
    const int64_t channels = conv->out_channels;
    for (int64_t c = 0; c < channels; c++) {
        float *sums = block.sums + c * block.sums_stride;
        plan->kernel->activate(conv->activation, sums, block.pixels);
        for (int64_t y = 0; y < lines && o->residual; y++)
            for (int64_t x = 0; x < columns; x++)
                sums[y * block.line_stride + x] +=
                    o->residual[(corner + y * conv->out[1] + x) * conv->residual_pixel + c];
        plan->kernel->activate(conv->after, sums, block.pixels);
    }
    for (int64_t y = 0, size = sizeof(float); y < lines; y++)
        bv_copy_matrix(
            job->context, columns, channels,
            (bv_matrix){block.sums + y * block.line_stride, BV_F32, size, block.sums_stride * size},
            bv_row_major(o->y + (corner + y * conv->out[1]) * channels, BV_F32, channels * size));
}

void bv_run_planar_conv(bevel_context *context, const bv_planar_conv_plan *plan, const bv_view *x,
                        bv_float_conv_operands operands, void *scratch) {
    bv_parallel(context, plan->workers, plan->conv.images * plan->grid[0] * plan->grid[1], run_task,
                &(planar_job){context, plan, x, operands, scratch});
}

#include "dense/pool.h"

#include "core/context.h"
#include "dispatch/pixel_kernels.h"

enum { TAPS_PER_TASK = 64 << 10 };

typedef struct pool_job {
    const bv_float_pool_plan *plan;
    const float *x;
    float *out;
} pool_job;

void bv_plan_float_pool(const bevel_context *context, bool is_max, bv_float_pool_plan *plan) {
    const bv_pixel_kernels *kernels = bv_pixel_kernels_for(context->tiers);
    int64_t taps = plan->out.sizes[2] * plan->out.channels;
    for (int axis = 0; axis < 3; axis++)
        taps = bv_product(taps, bv_max(plan->windows[axis].most_taps, 1));
    plan->kernel = is_max ? kernels->max_pool : kernels->average_pool;
    plan->rows_per_task = bv_ceil_div(TAPS_PER_TASK, taps);
}

static void pool_rows(int64_t begin, int64_t end, void *argument) {
    const pool_job *job = argument;
    const bv_float_pool_plan *plan = job->plan;
    const int64_t *from = plan->x.sizes, *to = plan->out.sizes;
    const int64_t row_stride = from[2] * plan->pixel_stride, slice_stride = from[1] * row_stride;
    for (int64_t row = begin; row < end; row++) {
        const int64_t image = row / to[1] / to[0];
        const bv_pool_span z = plan->windows[0].spans[row / to[1] % to[0]];
        const bv_pool_span y = plan->windows[1].spans[row % to[1]];
        plan->kernel(&(bv_float_pool_row){
            job->x + (image * from[0] + z.first) * slice_stride + y.first * row_stride, z.count,
            slice_stride * plan->windows[0].dilation, y.count,
            row_stride * plan->windows[1].dilation, z.share * y.share, &plan->windows[2], to[2],
            plan->pixel_stride, plan->x.channels, job->out + row * to[2] * plan->x.channels});
    }
}

void bv_run_float_pool(bevel_context *context, const bv_float_pool_plan *plan, const float *x,
                       float *out) {
    bv_parallel_ranges(context, plan->out.count * plan->out.sizes[0] * plan->out.sizes[1],
                       plan->rows_per_task, pool_rows, &(pool_job){plan, x, out});
}

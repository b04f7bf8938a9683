/* Fake quantization and its gradients. */
#include "quantized/operators/grid.h"

/* A channel's elements are summed in C order, in blocks counted from its first. So the sums do not
 * depend on the layout or the threads. */
enum { BLOCK = 2048, ELEMENTS_PER_TASK = 8 << 10 };

typedef struct block_sums {
    double scale, clamped;
} block_sums;

typedef struct fake_job {
    bv_grid grid;
    const float *x, *grad_out;
    float *out;
    uint8_t *mask;
    int64_t blocks; /* of a channel */
    block_sums *sums;
} fake_job;

static void run_range(int64_t begin, int64_t end, void *argument) {
    const fake_job *job = argument;
    bv_grid_run run;
    for (int64_t at = begin, count; at < end; at += count) {
        count = bv_run_at(&job->grid, at, end, &run);
        if (job->grad_out)
            job->grid.kernels->gradients(&run, job->x + at, job->grad_out + at, count,
                                         job->out + at, NULL);
        else
            job->grid.kernels->snap(&run, job->x + at, count, job->out + at,
                                    job->mask ? job->mask + at : NULL);
    }
}

static bevel_status view_like(bevel_context *context, const bevel_tensor *tensor, const char *name,
                              unsigned types, const bv_view *x, const bv_order *order,
                              bv_view *view) {
    BV_TRY(bv_view_of(context, tensor, name, types, view));
    BV_TRY(bv_expect_shape(context, view, x->ndim, x->shape, "the shape of x"));
    bv_reorder(view, order);
    return BEVEL_OK;
}

static bevel_status read_x(bevel_context *context, bv_view *x, const bv_order *order,
                           fake_job *job) {
    const int axis = job->grid.axis;
    bv_reorder(x, order);
    if (x->count > 0)
        BV_TRY(bv_plan_runs(context,
                            bv_channels_of(x, axis == BV_NO_AXIS ? axis : bv_place_of(order, axis)),
                            &job->grid));
    return bv_read(context, x, BV_F32, &job->x);
}

bevel_status bevel_fake_quantize(bevel_context *context, const bevel_tensor *x,
                                 const bevel_grid *grid, const bevel_tensor *out,
                                 const bevel_tensor *mask) {
    bv_view from, to, inside;
    fake_job job = {0};
    BV_CALL(context);
    BV_TRY(bv_view_of(context, x, "x", BV_FLOATS, &from));
    BV_TRY(bv_read_grid(context, grid, &from, &job.grid));
    const bv_order order = bv_memory_order(&from);
    BV_TRY(view_like(context, out, "out", BV_FLOATS, &from, &order, &to));
    if (mask)
        BV_TRY(view_like(context, mask, "mask", BV_BOOL, &from, &order, &inside));
    BV_TRY(read_x(context, &from, &order, &job));
    BV_TRY(bv_write(context, &to, BV_F32, &job.out));
    if (mask)
        BV_TRY(bv_write(context, &inside, BV_BOOL, &job.mask));
    bv_parallel_ranges(context, from.count, ELEMENTS_PER_TASK, run_range, &job);
    return bv_call_end(context);
}

static void sum_blocks(int64_t begin, int64_t end, void *argument) {
    const fake_job *job = argument;
    for (int64_t block = begin; block < end; block++) {
        const int64_t at = block / job->blocks * job->grid.run_length + block % job->blocks * BLOCK;
        bv_grid_run run;
        bv_gradient_sums lanes;
        const int64_t count = bv_run_at(&job->grid, at, at + BLOCK, &run);
        job->grid.kernels->gradients(&run, job->x + at, job->grad_out + at, count, job->out + at,
                                     &lanes);
        block_sums sums = {0};
        for (int i = 0; i < BV_GRADIENT_SUMS; i++) {
            sums.scale += lanes.scale[i];
            sums.clamped += lanes.clamped[i];
        }
        job->sums[block] = sums;
    }
}

static bevel_status write_per_channel(bevel_context *context, const bevel_tensor *tensor,
                                      const char *name, int64_t channels, float **floats) {
    bv_view view;
    BV_TRY(bv_view_of(context, tensor, name, BV_FLOATS, &view));
    if (view.count != 1 || channels != 1)
        BV_TRY(bv_expect_shape(context, &view, 1, &channels, "one for each scale"));
    return bv_write(context, &view, BV_F32, floats);
}

static bevel_status learn(bevel_context *context, fake_job *job, double factor,
                          const bevel_tensor *grad_scales, const bevel_tensor *grad_zero_points) {
    const int64_t channels = job->grid.channels, length = job->grid.run_length;
    float *of_scales, *of_zero_points;
    BV_TRY(write_per_channel(context, grad_scales, "grad_scales", channels, &of_scales));
    BV_TRY(write_per_channel(context, grad_zero_points, "grad_zero_points", channels,
                             &of_zero_points));
    job->blocks = bv_ceil_div(length, BLOCK);
    BV_TRY(bv_scratch_take(context, channels * job->blocks, sizeof *job->sums, &job->sums));
    bv_parallel_ranges(context, channels * job->blocks,
                       ELEMENTS_PER_TASK / bv_clamp(length, 64, BLOCK), sum_blocks, job);
    for (int64_t c = 0; c < channels; c++) {
        block_sums total = {0};
        for (int64_t block = c * job->blocks; block < (c + 1) * job->blocks; block++) {
            total.scale += job->sums[block].scale;
            total.clamped -= job->sums[block].clamped;
        }
        of_scales[c] = (float)(total.scale * factor);
        of_zero_points[c] = (float)(total.clamped * job->grid.first.scales[c] * factor);
    }
    return BEVEL_OK;
}

bevel_status bevel_fake_quantize_backward(bevel_context *context, const bevel_tensor *grad_out,
                                          const bevel_tensor *x, const bevel_grid *grid,
                                          double factor, const bevel_tensor *grad_x,
                                          const bevel_tensor *grad_scales,
                                          const bevel_tensor *grad_zero_points) {
    const bool learns = grad_scales || grad_zero_points;
    bv_view from, incoming, outgoing;
    fake_job job = {0};
    BV_CALL(context);
    BV_TRY(bv_view_of(context, x, "x", BV_FLOATS, &from));
    BV_TRY(bv_read_grid(context, grid, &from, &job.grid));
    bv_order order = learns ? bv_plain_order() : bv_memory_order(&from);
    if (learns && job.grid.axis != BV_NO_AXIS)
        bv_move_place(&order, job.grid.axis, 0);
    BV_TRY(view_like(context, grad_out, "grad_out", BV_FLOATS, &from, &order, &incoming));
    BV_TRY(view_like(context, grad_x, "grad_x", BV_FLOATS, &from, &order, &outgoing));
    BV_TRY(read_x(context, &from, &order, &job));
    BV_TRY(bv_read(context, &incoming, BV_F32, &job.grad_out));
    BV_TRY(bv_write(context, &outgoing, BV_F32, &job.out));
    if (learns)
        BV_TRY(learn(context, &job, factor, grad_scales, grad_zero_points));
    else
        bv_parallel_ranges(context, from.count, ELEMENTS_PER_TASK, run_range, &job);
    return bv_call_end(context);
}

#include "quantized/fake_quantize.h"

#include "dispatch/fake_quantize_kernels.h"

/* A channel's gradients are summed in C order, in blocks counted from its first element. So the
 * sums do not depend on the layout or the threads. */
enum { BLOCK = 2048, ELEMENTS_PER_TASK = 8 << 10 };

typedef struct block_sums {
    double scale, clamped;
} block_sums;

bevel_status bv_plan_fake_quantize(bevel_context *context, bv_split_shape shape,
                                   bv_float_qparams_run qparams, bool learns,
                                   bv_fake_quantize_plan *plan) {
    BV_ASSERT(!learns || shape.outer == 1);
    *plan = (bv_fake_quantize_plan){bv_fake_quantize_kernels_for(context->tiers), qparams,
                                    .blocks = learns ? bv_ceil_div(shape.inner, BLOCK) : 0};
    plan->sums = bv_reserve(&plan->scratch, shape.count * plan->blocks, sizeof(block_sums));
    return bv_plan_float_runs(context, shape, &plan->qparams, &plan->runs);
}

typedef struct fake_job {
    const bv_fake_quantize_plan *plan;
    const float *x, *grad_out;
    float *out;
    uint8_t *mask;
    block_sums *sums;
} fake_job;

static void run_range(int64_t begin, int64_t end, void *argument) {
    const fake_job *job = argument;
    const bv_fake_quantize_plan *plan = job->plan;
    for (bv_channel_run run = bv_first_run(&plan->runs, begin, end); run.count > 0;
         run = bv_next_run(&plan->runs, run, end)) {
        const bv_float_qparams_run qparams = bv_float_qparams_from(plan->qparams, run.index);
        if (job->grad_out)
            plan->kernels->gradients(&qparams, job->x + run.at, job->grad_out + run.at, run.count,
                                     job->out + run.at, NULL);
        else
            plan->kernels->snap(&qparams, job->x + run.at, run.count, job->out + run.at,
                                job->mask ? job->mask + run.at : NULL);
    }
}

void bv_run_fake_quantize(bevel_context *context, const bv_fake_quantize_plan *plan, const float *x,
                          float *out, uint8_t *mask) {
    bv_parallel_ranges(context, plan->runs.elements, ELEMENTS_PER_TASK, run_range,
                       &(fake_job){plan, x, .out = out, .mask = mask});
}

void bv_run_fake_quantize_backward(bevel_context *context, const bv_fake_quantize_plan *plan,
                                   const float *x, const float *grad_out, float *grad_x) {
    bv_parallel_ranges(context, plan->runs.elements, ELEMENTS_PER_TASK, run_range,
                       &(fake_job){plan, x, grad_out, .out = grad_x});
}

static void sum_blocks(int64_t begin, int64_t end, void *argument) {
    const fake_job *job = argument;
    const bv_fake_quantize_plan *plan = job->plan;
    for (int64_t block = begin; block < end; block++) {
        const int64_t channel = block / plan->blocks, within = block % plan->blocks * BLOCK;
        const int64_t at = channel * plan->runs.length + within;
        const bv_float_qparams_run qparams = bv_float_qparams_from(plan->qparams, channel);
        bv_gradient_sums lanes;
        plan->kernels->gradients(&qparams, job->x + at, job->grad_out + at,
                                 bv_min(plan->runs.length - within, BLOCK), job->out + at, &lanes);
        block_sums sums = {0};
        for (int i = 0; i < BV_GRADIENT_SUMS; i++) {
            sums.scale += lanes.scale[i];
            sums.clamped += lanes.clamped[i];
        }
        job->sums[block] = sums;
    }
}

void bv_run_fake_quantize_learning(bevel_context *context, const bv_fake_quantize_plan *plan,
                                   const float *x, const float *grad_out, double factor,
                                   float *grad_x, float *grad_scales, float *grad_zero_points,
                                   void *scratch) {
    const int64_t channels = plan->runs.period;
    fake_job job = {plan, x, grad_out, grad_x, .sums = bv_slot_at(scratch, plan->sums)};
    bv_parallel_ranges(context, channels * plan->blocks,
                       ELEMENTS_PER_TASK / bv_clamp(plan->runs.length, 64, BLOCK), sum_blocks,
                       &job);
    for (int64_t c = 0; c < channels; c++) {
        block_sums total = {0};
        for (int64_t block = c * plan->blocks; block < (c + 1) * plan->blocks; block++) {
            total.scale += job.sums[block].scale;
            total.clamped -= job.sums[block].clamped;
        }
        grad_scales[c] = (float)(total.scale * factor);
        grad_zero_points[c] = (float)(total.clamped * plan->qparams.scales[c] * factor);
    }
}

static bevel_status view_like(bevel_context *context, const bevel_tensor *tensor, const char *name,
                              unsigned types, const bv_view *x, const bv_axis_order *order,
                              bv_view *view) {
    BV_TRY(bv_view_of(context, tensor, name, types, view));
    BV_TRY(bv_expect_shape(context, view, x->ndim, x->shape, "the shape of x"));
    bv_reorder(view, order);
    return BEVEL_OK;
}

bevel_status bevel_fake_quantize(bevel_context *context, const bevel_tensor *x,
                                 const bevel_grid *grid, const bevel_tensor *out,
                                 const bevel_tensor *mask) {
    bv_view from, to, inside;
    bv_float_qparams_run qparams;
    int axis;
    BV_CALL(context);
    BV_TRY(bv_view_of(context, x, "x", BV_FLOATS, &from));
    BV_TRY(bv_read_float_qparams(context, grid, &from, &qparams, &axis));
    const bv_axis_order order = bv_memory_order(&from);
    BV_TRY(view_like(context, out, "out", BV_FLOATS, &from, &order, &to));
    if (mask)
        BV_TRY(view_like(context, mask, "mask", BV_BOOL, &from, &order, &inside));
    bv_reorder(&from, &order);

    const bv_split_shape shape = bv_split_at(&from, bv_place_of(&order, axis));
    bv_fake_quantize_plan plan;
    void *input, *output, *flags = NULL;
    BV_TRY(bv_plan_fake_quantize(context, shape, qparams, false, &plan));
    BV_TRY(bv_read(context, &from, BV_F32, &input));
    BV_TRY(bv_write(context, &to, BV_F32, &output));
    if (mask)
        BV_TRY(bv_write(context, &inside, BV_BOOL, &flags));
    bv_run_fake_quantize(context, &plan, input, output, flags);
    return bv_call_end(context);
}

static bevel_status write_per_channel(bevel_context *context, const bevel_tensor *tensor,
                                      const char *name, int64_t channels, void *pointer) {
    bv_view view;
    BV_TRY(bv_view_of(context, tensor, name, BV_FLOATS, &view));
    if (view.count != 1 || channels != 1)
        BV_TRY(bv_expect_shape(context, &view, 1, &channels, "one for each scale"));
    return bv_write(context, &view, BV_F32, pointer);
}

bevel_status bevel_fake_quantize_backward(bevel_context *context, const bevel_tensor *grad_out,
                                          const bevel_tensor *x, const bevel_grid *grid,
                                          double factor, const bevel_tensor *grad_x,
                                          const bevel_tensor *grad_scales,
                                          const bevel_tensor *grad_zero_points) {
    const bool learns = grad_scales || grad_zero_points;
    bv_view from, incoming, outgoing;
    bv_float_qparams_run qparams;
    int axis;
    BV_CALL(context);
    BV_TRY(bv_view_of(context, x, "x", BV_FLOATS, &from));
    BV_TRY(bv_read_float_qparams(context, grid, &from, &qparams, &axis));
    bv_axis_order order = learns ? bv_plain_order() : bv_memory_order(&from);
    if (learns && axis != BV_NO_AXIS)
        bv_move_place(&order, axis, 0);
    BV_TRY(view_like(context, grad_out, "grad_out", BV_FLOATS, &from, &order, &incoming));
    BV_TRY(view_like(context, grad_x, "grad_x", BV_FLOATS, &from, &order, &outgoing));
    bv_reorder(&from, &order);

    const bv_split_shape shape = bv_split_at(&from, bv_place_of(&order, axis));
    bv_fake_quantize_plan plan;
    void *input, *of_out, *of_x, *of_scales, *of_zero_points, *scratch;
    BV_TRY(bv_plan_fake_quantize(context, shape, qparams, learns, &plan));
    BV_TRY(bv_read(context, &from, BV_F32, &input));
    BV_TRY(bv_read(context, &incoming, BV_F32, &of_out));
    BV_TRY(bv_write(context, &outgoing, BV_F32, &of_x));
    if (!learns) {
        bv_run_fake_quantize_backward(context, &plan, input, of_out, of_x);
        return bv_call_end(context);
    }
    BV_TRY(write_per_channel(context, grad_scales, "grad_scales", shape.count, &of_scales));
    BV_TRY(write_per_channel(context, grad_zero_points, "grad_zero_points", shape.count,
                             &of_zero_points));
    BV_TRY(bv_scratch_take(context, plan.scratch, 1, &scratch));
    bv_run_fake_quantize_learning(context, &plan, input, of_out, factor, of_x, of_scales,
                                  of_zero_points, scratch);
    return bv_call_end(context);
}

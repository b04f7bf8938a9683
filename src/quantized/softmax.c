#include "quantized/softmax.h"

#include <math.h>

#include "core/copy.h"
#include "dispatch/softmax_kernels.h"
#include "dispatch/transpose_kernels.h"

enum { WORK_PER_TASK = 8 << 10, WORK_PER_ROW = 48 };
/* Shorter rows than this are transposed into columns, which go a strip at a time. */
enum { SHORTEST_ROW = 48, STRIP = 256, FEWEST_COLUMNS = 8 };

typedef struct softmax_job {
    const bv_softmax_plan *plan;
    const uint8_t *x, *x_end;
    uint8_t *out;
    float *buffers;
} softmax_job;

static bv_softmax_constants constants_for(const softmax_job *job, int worker) {
    bv_softmax_constants constants = job->plan->constants;
    constants.buffer = job->buffers + worker * job->plan->worker_floats;
    return constants;
}

static void along_rows(void *argument, int64_t begin, int64_t end, int worker) {
    const softmax_job *job = argument;
    const bv_softmax_constants constants = constants_for(job, worker);
    const int64_t length = job->plan->shape.count, at = begin * length;
    const bv_code_rows rows = {job->x + at, job->x_end, end - begin,
                               length,      length,     job->plan->flip};
    job->plan->kernels->softmax_rows(&rows, &constants, job->out + at);
}

static void along_short_rows(void *argument, int64_t begin, int64_t end, int worker) {
    const softmax_job *job = argument;
    const bv_softmax_plan *plan = job->plan;
    const bv_softmax_constants constants = constants_for(job, worker);
    const int64_t length = plan->shape.count;
    uint8_t codes[SHORTEST_ROW * STRIP], out[SHORTEST_ROW * STRIP];
    for (int64_t row = begin * STRIP; row < end * STRIP; row += STRIP) {
        const int64_t count = bv_min(plan->shape.outer - row, STRIP);
        const bv_code_rows turned = {codes, codes + sizeof codes, length, count, STRIP, plan->flip};
        plan->layout_kernels->transpose(job->x + row * length, length, job->x_end, count, length,
                                        codes, STRIP);
        plan->kernels->softmax_columns(&turned, &constants, out);
        plan->layout_kernels->transpose(out, STRIP, out + sizeof out, length, count,
                                        job->out + row * length, length);
    }
}

static void down_columns(void *argument, int64_t begin, int64_t end, int worker) {
    const softmax_job *job = argument;
    const bv_softmax_constants constants = constants_for(job, worker);
    const int64_t length = job->plan->shape.count, inner = job->plan->shape.inner;
    const int64_t strips = bv_ceil_div(inner, STRIP);
    for (int64_t strip = begin; strip < end; strip++) {
        const int64_t column = strip % strips * STRIP,
                      at = strip / strips * length * inner + column;
        const int64_t columns = bv_min(inner - column, STRIP);
        const bv_code_rows rows = {job->x + at, job->x_end, length,
                                   columns,     inner,      job->plan->flip};
        job->plan->kernels->softmax_columns(&rows, &constants, job->out + at);
    }
}

bool bv_softmax_takes(bv_split_shape shape) {
    return shape.inner == 1 ||
           (shape.inner >= FEWEST_COLUMNS && shape.count <= BV_LONGEST_SOFTMAX_COLUMN);
}

void bv_plan_softmax(bevel_context *context, bv_split_shape shape, bv_qparams x, bv_qparams out,
                     bv_softmax_plan *plan) {
    BV_ASSERT(bv_softmax_takes(shape));
    *plan = (bv_softmax_plan){bv_softmax_kernels_for(context->tiers),
                              bv_transpose_kernels_for(context->tiers),
                              along_rows,
                              shape,
                              x.flip,
                              .constants = {fminf(x.scale * (float)M_LOG2E, -BV_SOFTMAX_FLOOR),
                                            1 / out.scale, out, NULL}};
    int64_t items = shape.outer, work = shape.count + WORK_PER_ROW;
    if (shape.inner > 1) {
        plan->method = down_columns;
        items = shape.outer * bv_ceil_div(shape.inner, STRIP);
        work = shape.count * bv_clamp(shape.inner, WORK_PER_ROW, STRIP);
    } else if (shape.count < SHORTEST_ROW && shape.outer >= SHORTEST_ROW) {
        plan->method = along_short_rows;
        items = bv_ceil_div(shape.outer, STRIP);
        work = shape.count * STRIP;
    }
    plan->schedule = bv_grain_schedule(context, items, bv_ceil_div(WORK_PER_TASK, work));
    plan->worker_floats = bv_round_up(plan->method == along_rows ? shape.count + BV_PADDING
                                                                 : shape.count * BV_PADDING,
                                      BV_CACHE_LINE / sizeof(float));
    plan->buffers =
        bv_reserve(&plan->scratch, plan->schedule.workers * plan->worker_floats, sizeof(float));
}

void bv_run_softmax(bevel_context *context, const bv_softmax_plan *plan, const uint8_t *x,
                    uint8_t *out, void *scratch) {
    softmax_job job = {plan, x, x + bv_split_elements(plan->shape), out,
                       bv_slot_at(scratch, plan->buffers)};
    bv_zero(context, job.buffers,
            plan->buffers.bytes); /* subnormals in the padding would be slow */
    bv_parallel_blocks(context, plan->schedule, plan->method, &job);
}

bevel_status bevel_quantized_softmax(bevel_context *context, const bevel_tensor *x,
                                     const bevel_quantization *x_quantization, int32_t axis,
                                     const bevel_quantization *out_quantization,
                                     const bevel_tensor *out) {
    bv_qview from, to;
    BV_CALL(context);
    BV_TRY(bv_qview_of(context, x, x_quantization, "x", &from));
    BV_TRY(bv_resolve_axis(context, &from.view, axis, &axis));
    BV_TRY(bv_qview_of_out(context, out, out_quantization, NULL, from.view.ndim, from.view.shape,
                           &to));
    if (from.view.count == 0)
        return bv_call_end(context);

    const bv_axis_order order = bv_memory_order(&from.view);
    bv_reorder(&from.view, &order);
    bv_reorder(&to.view, &order);
    axis = bv_place_of(&order, axis);
    if (!bv_softmax_takes(bv_split_at(&from.view, axis))) {
        bv_put_last(&from.view, axis);
        bv_put_last(&to.view, axis);
        axis = from.view.ndim - 1;
    }
    bv_softmax_plan plan;
    bv_staged_codes staged;
    bv_plan_softmax(context, bv_split_at(&from.view, axis), from.qparams, to.qparams, &plan);
    BV_TRY(bv_stage_codes(context, &from.view, &to.view, plan.scratch, &staged));
    bv_run_softmax(context, &plan, staged.x, staged.out, staged.scratch);
    return bv_call_end(context);
}

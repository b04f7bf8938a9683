#include "jagged/reduce.h"

#include <math.h>

#include "dispatch/segment_reduce_kernels_f32.h"
#include "dispatch/segment_reduce_kernels_f64.h"
#include "dispatch/segment_reduce_kernels_i32.h"
#include "dispatch/segment_reduce_kernels_i64.h"
#include "jagged/gpu/reduce.h"
#include "jagged/operands.h"

/* Rows are summed one after another, so their blocks are shorter than those of single values. */
enum { MOST_BLOCK_ROWS = 256, FEWEST_BLOCK_ROWS = 16, ROW_BLOCK_BYTES = 128 << 10 };

__extension__ typedef __int128 int128;

typedef struct reduce_job {
    bevel_reduction reduction;
    bv_type type;
    const bv_segment_reduce_kernels *kernels;
    bv_segment_values values;
    bv_partition partition;
    char *out, *partials;
    int64_t *first_of;
    _Atomic int64_t overflowed; /* the first such segment */
} reduce_job;

static bool sums_integers(bv_type type, bevel_reduction reduction) {
    return type & BV_INDICES && (reduction == BEVEL_REDUCE_SUM || reduction == BEVEL_REDUCE_MEAN);
}

static int64_t row_bytes(const reduce_job *job) {
    return job->values.width * bv_type_size(job->type);
}

static int64_t integer_at(bv_type type, const void *data, int64_t i) {
    return type == BV_I64 ? ((const int64_t *)data)[i] : ((const int32_t *)data)[i];
}

static int128 exact_sum(const reduce_job *job, const int64_t bounds[2], int64_t column) {
    int128 sum = 0;
    for (int64_t row = bounds[0]; row < bounds[1]; row++)
        sum += integer_at(job->type, job->values.data, row * job->values.width + column);
    return sum;
}

static void store_integer_sum(reduce_job *job, int64_t segment, int64_t column, int128 sum,
                              int64_t length) {
    const int64_t at = segment * job->values.width + column;
    if (job->reduction == BEVEL_REDUCE_MEAN) {
        ((double *)job->out)[at] = (double)sum / (double)bv_max(length, 1);
    } else if (job->type == BV_I64 && sum == (int64_t)sum) {
        ((int64_t *)job->out)[at] = (int64_t)sum;
    } else if (job->type == BV_I32 && sum == (int32_t)sum) {
        ((int32_t *)job->out)[at] = (int32_t)sum;
    } else {
        bv_atomic_min(&job->overflowed, segment);
    }
}

static void reduce_piece(const reduce_job *job, const bv_span *span) {
    const int64_t width = job->values.width;
    const bevel_reduction reduction =
        job->reduction == BEVEL_REDUCE_MEAN ? BEVEL_REDUCE_SUM : job->reduction;
    if (span->skipped == 0)
        job->first_of[span->slot] = 1 + span->segment;
    if (!sums_integers(job->type, job->reduction)) {
        job->kernels->reduce(reduction, job->values, span->bounds, 1,
                             job->partials + span->slot * row_bytes(job));
        return;
    }
    char *sums = job->partials + span->slot * width * sizeof(int128);
    const bool exact = job->kernels->reduce(reduction, job->values, span->bounds, 1, sums);
    for (int64_t c = width - 1; c >= 0; c--) { /* widens in place, so from the end */
        const int128 sum = exact ? integer_at(job->type, sums, c) : exact_sum(job, span->bounds, c);
        memcpy(sums + c * sizeof sum, &sum, sizeof sum);
    }
}

static void reduce_span(void *argument, const bv_span *span) {
    reduce_job *job = argument;
    if (span->is_piece) {
        reduce_piece(job, span);
        return;
    }
    const bool integer_mean =
        sums_integers(job->type, job->reduction) && job->reduction == BEVEL_REDUCE_MEAN;
    char *out = job->out + span->segment * row_bytes(job);
    if (!integer_mean && span->bounds[0] == span->bounds[span->count]) {
        memset(out, 0, span->count * row_bytes(job));
        return;
    }
    if (!integer_mean &&
        job->kernels->reduce(job->reduction, job->values, span->bounds, span->count, out))
        return;
    for (int64_t i = 0; i < span->count; i++)
        for (int64_t c = 0; c < job->values.width; c++)
            store_integer_sum(job, span->segment + i, c, exact_sum(job, span->bounds + i, c),
                              span->bounds[i + 1] - span->bounds[i]);
}

/* Compensated summation (TwoSum) in float64. */
static void join_float_sums(const reduce_job *job, int64_t segment, int64_t slot, int64_t pieces,
                            int64_t length) {
    const int64_t width = job->values.width;
    for (int64_t c = 0; c < width; c++) {
        double sum = 0, lost = 0;
        for (int64_t at = slot * width + c; at < (slot + pieces) * width; at += width) {
            const double part =
                job->type == BV_F64 ? ((double *)job->partials)[at] : ((float *)job->partials)[at];
            const double next = sum + part, taken = next - sum;
            lost += (sum - (next - taken)) + (part - taken);
            sum = next;
        }
        sum = (isfinite(sum) ? sum + lost : sum) /
              (job->reduction == BEVEL_REDUCE_MEAN ? (double)length : 1);
        if (job->type == BV_F64)
            ((double *)job->out)[segment * width + c] = sum;
        else
            ((float *)job->out)[segment * width + c] = (float)sum;
    }
}

static void join_pieces(reduce_job *job, int64_t segment, int64_t slot) {
    const bv_partition *p = &job->partition;
    const int64_t length = bv_segment_start(p, segment + 1) - bv_segment_start(p, segment);
    const int64_t pieces = bv_clamp(bv_ceil_div(length, p->block), 1, bv_piece_slots(p) - slot),
                  width = job->values.width;
    if (sums_integers(job->type, job->reduction)) {
        for (int64_t c = 0; c < width; c++) {
            int128 sum = 0;
            for (int64_t piece = slot; piece < slot + pieces; piece++)
                sum += ((const int128 *)job->partials)[piece * width + c];
            store_integer_sum(job, segment, c, sum, length);
        }
    } else if (job->reduction == BEVEL_REDUCE_MIN || job->reduction == BEVEL_REDUCE_MAX) {
        const bv_segment_values partials = {job->partials + slot * row_bytes(job), pieces, width};
        job->kernels->reduce(job->reduction, partials, (int64_t[]){0, pieces}, 1,
                             job->out + segment * row_bytes(job));
    } else {
        join_float_sums(job, segment, slot, pieces, length);
    }
}

static reduce_job job_of(const bv_segment_reduce_plan *plan, const void *values,
                         const bv_indices *offsets, void *out, void *scratch) {
    return (reduce_job){plan->reduction,
                        plan->type,
                        plan->kernels,
                        {values, plan->rows, plan->width},
                        bv_partition_over(&plan->partition, offsets),
                        out,
                        bv_slot_at(scratch, plan->partials),
                        bv_slot_at(scratch, plan->first_of),
                        INT64_MAX};
}

static void reduce(bevel_context *context, reduce_job *job) {
    const int64_t slots = bv_piece_slots(&job->partition);
    memset(job->first_of, 0, slots * sizeof *job->first_of);
    bv_for_each_span(context, &job->partition, reduce_span, job);
    for (int64_t slot = 0; slot < slots; slot++)
        if (job->first_of[slot] > 0)
            join_pieces(job, job->first_of[slot] - 1, slot);
}

static bv_type result_type(bv_type type, bevel_reduction reduction) {
    return type & BV_INDICES && reduction == BEVEL_REDUCE_MEAN ? BV_F64 : type;
}

void bv_plan_segment_reduce(const bevel_context *context, bevel_reduction reduction,
                            const bv_view *values, const bv_view *offsets, int64_t scale,
                            bv_segment_reduce_plan *plan) {
    const bv_type type = values->type & BV_HALVES ? BV_F32 : values->type;
    const int64_t width = bv_jagged_width(values), bytes = width * bv_type_size(type);
    plan->reduction = reduction;
    plan->type = type;
    plan->out_type = result_type(type, reduction);
    plan->kernels = (type == BV_F32   ? bv_segment_reduce_kernels_f32_for
                     : type == BV_F64 ? bv_segment_reduce_kernels_f64_for
                     : type == BV_I32 ? bv_segment_reduce_kernels_i32_for
                                      : bv_segment_reduce_kernels_i64_for)(context->tiers);
    plan->rows = values->shape[0];
    plan->width = width;
    plan->offsets = bv_indices_like(context, offsets);

    bv_partition *p = &plan->partition;
    *p = bv_plan_partition(offsets->count - 1, plan->rows / scale, bytes);
    p->scale = scale;
    p->block = width <= 1 ? BV_LONGEST_REDUCTION
                          : bv_clamp(ROW_BLOCK_BYTES / bytes, FEWEST_BLOCK_ROWS, MOST_BLOCK_ROWS);
    p->segment_cost += bytes;
    const int64_t slots = width > 0 && p->segments > 0 ? bv_piece_slots(p) : 0;
    plan->scratch = 0;
    plan->partials =
        bv_reserve(&plan->scratch, slots,
                   sums_integers(type, reduction) ? bv_product(width, sizeof(int128)) : bytes);
    plan->first_of = bv_reserve(&plan->scratch, slots, sizeof(int64_t));
}

bevel_status bv_run_segment_reduce(bevel_context *context, const bv_segment_reduce_plan *plan,
                                   const void *values, const void *offsets, void *out,
                                   void *scratch) {
    const bv_indices list = bv_indices_in(&plan->offsets, offsets);
    BV_TRY(bv_check_offsets(context, &list, plan->partition.last));
    if (plan->width == 0 || list.count == 1)
        return BEVEL_OK;
    reduce_job job = job_of(plan, values, &list, out, scratch);
    reduce(context, &job);
    if (job.overflowed == INT64_MAX)
        return BEVEL_OK;
    return BV_FAIL(context, BEVEL_ERROR_OVERFLOW, "the sum of segment %" PRId64 " overflows int%d",
                   (int64_t)job.overflowed, plan->type == BV_I64 ? 64 : 32);
}

bevel_status bevel_segment_reduce(bevel_context *context, bevel_reduction reduction,
                                  const bevel_tensor *values, const bevel_tensor *offsets,
                                  const bevel_segment_options *given, const bevel_tensor *out) {
    bevel_segment_options options = bevel_segment_defaults();
    bv_view view, offsets_view, out_view;
    BV_CALL(context);
    BV_TRY(bv_call_on(context, values, "values"));
    BV_TRY(bv_read_options(context, given, "options", &options));
    if ((unsigned)reduction > BEVEL_REDUCE_MAX)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "reduction is %d, expected a bevel_reduction",
                       (int)reduction);
    if (options.batch_size < 1)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "batch_size is %" PRId64 ", expected 1 or more",
                       options.batch_size);
    BV_TRY(bv_view_jagged(context, values, "values", BV_FLOATS | BV_INDICES, &view));
    BV_TRY(bv_view_offsets(context, offsets, options.batch_size > 1 ? "batch offsets" : "offsets",
                           &offsets_view));
    BV_TRY(bv_view_jagged_like(context, out, "out", result_type(view.type, reduction), &view,
                               offsets_view.count - 1, &out_view));
    if (bv_on_gpu(context)) {
        BV_TRY(bv_gpu_segment_reduce(context, reduction, &view, &offsets_view, options.batch_size,
                                     &out_view));
        return bv_call_end(context);
    }

    bv_segment_reduce_plan plan;
    void *input = NULL, *bounds, *output, *scratch;
    bv_plan_segment_reduce(context, reduction, &view, &offsets_view, options.batch_size, &plan);
    if (out_view.count > 0)
        BV_TRY(bv_read(context, &view, plan.type, &input));
    BV_TRY(bv_read(context, &offsets_view, offsets_view.type, &bounds));
    BV_TRY(bv_write(context, &out_view, plan.out_type, &output));
    BV_TRY(bv_scratch_take(context, plan.scratch, 1, &scratch));
    BV_TRY(bv_run_segment_reduce(context, &plan, input, bounds, output, scratch));
    return bv_call_end(context);
}

bevel_status bevel_segment_sum(bevel_context *context, const bevel_tensor *values,
                               const bevel_tensor *offsets, const bevel_tensor *out) {
    return bevel_segment_reduce(context, BEVEL_REDUCE_SUM, values, offsets, NULL, out);
}

typedef struct softmax_job {
    reduce_job reduction; /* whose `out` has a row for each segment */
    void *results;
} softmax_job;

static void exponentiate_span(void *argument, const bv_span *span) {
    const softmax_job *job = argument;
    const reduce_job *r = &job->reduction;
    r->kernels->exponentiate(r->values, span->bounds, span->count,
                             r->out + span->segment * row_bytes(r), job->results);
}

static void divide_span(void *argument, const bv_span *span) {
    const softmax_job *job = argument;
    const reduce_job *r = &job->reduction;
    r->kernels->divide(r->values.width, span->bounds, span->count,
                       r->out + span->segment * row_bytes(r), job->results);
}

void bv_plan_segment_softmax(const bevel_context *context, const bv_view *values,
                             const bv_view *offsets, bv_segment_softmax_plan *plan) {
    bv_plan_segment_reduce(context, BEVEL_REDUCE_MAX, values, offsets, 1, &plan->reduce);
    plan->scratch = plan->reduce.scratch;
    plan->reduced = bv_reserve(&plan->scratch, values->count > 0 ? offsets->count - 1 : 0,
                               plan->reduce.width * bv_type_size(plan->reduce.type));
}

bevel_status bv_run_segment_softmax(bevel_context *context, const bv_segment_softmax_plan *plan,
                                    const void *values, const void *offsets, void *out,
                                    void *scratch) {
    const bv_indices list = bv_indices_in(&plan->reduce.offsets, offsets);
    BV_TRY(bv_check_offsets(context, &list, plan->reduce.rows));
    BV_TRY(bv_expect_cover(context, &list, plan->reduce.rows, "values"));
    if (plan->reduce.rows == 0 || plan->reduce.width == 0 || list.count == 1)
        return BEVEL_OK;
    softmax_job job = {
        job_of(&plan->reduce, values, &list, bv_slot_at(scratch, plan->reduced), scratch), out};
    reduce_job *r = &job.reduction;
    reduce(context, r);
    bv_for_each_span(context, &r->partition, exponentiate_span, &job);
    r->reduction = BEVEL_REDUCE_SUM;
    r->values.data = out;
    reduce(context, r);
    bv_for_each_span(context, &r->partition, divide_span, &job);
    return BEVEL_OK;
}

bevel_status bevel_segment_softmax(bevel_context *context, const bevel_tensor *values,
                                   const bevel_tensor *offsets, const bevel_tensor *out) {
    bv_view view, offsets_view, out_view;
    BV_CALL(context);
    BV_TRY(bv_view_jagged(context, values, "values", BV_FLOATS, &view));
    BV_TRY(bv_view_offsets(context, offsets, "offsets", &offsets_view));
    BV_TRY(bv_view_jagged_like(context, out, "out", view.type, &view, view.shape[0], &out_view));

    bv_segment_softmax_plan plan;
    void *input, *bounds, *output, *scratch;
    bv_plan_segment_softmax(context, &view, &offsets_view, &plan);
    BV_TRY(bv_read(context, &view, plan.reduce.type, &input));
    BV_TRY(bv_read(context, &offsets_view, offsets_view.type, &bounds));
    BV_TRY(bv_write(context, &out_view, plan.reduce.type, &output));
    BV_TRY(bv_scratch_take(context, plan.scratch, 1, &scratch));
    BV_TRY(bv_run_segment_softmax(context, &plan, input, bounds, output, scratch));
    return bv_call_end(context);
}

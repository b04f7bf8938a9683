/* Segment reductions and softmax. */
#include <math.h>

#include "dispatch/segment_reduce_kernels_f32.h"
#include "dispatch/segment_reduce_kernels_f64.h"
#include "dispatch/segment_reduce_kernels_i32.h"
#include "dispatch/segment_reduce_kernels_i64.h"
#include "jagged/gpu/segments.h"
#include "jagged/kernels/reduce.h"
#include "jagged/operands.h"

/* Rows are summed one after another, so their blocks are shorter than those of single values. */
enum { MOST_BLOCK_ROWS = 256, FEWEST_BLOCK_ROWS = 16, ROW_BLOCK_BYTES = 128 << 10 };

__extension__ typedef __int128 int128;

typedef struct reduce_job {
    bevel_reduction reduction;
    bv_type type; /* of the values as kernels see them */
    const bv_segment_reduce_kernels *kernels;
    bv_segment_values values;
    bv_partition partition;
    char *out;
    /* For each slot of a piece: its row of results, as int128 for integer sums and else as `type`,
     * and 1 + its segment if it is the first of that. */
    char *partials;
    int64_t *first_of;
    _Atomic int64_t overflowed; /* the first such segment */
} reduce_job;

static bool sums_integers(const reduce_job *job) {
    return job->type & BV_INDICES &&
           (job->reduction == BEVEL_REDUCE_SUM || job->reduction == BEVEL_REDUCE_MEAN);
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
    if (!sums_integers(job)) {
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
    const bool integer_mean = sums_integers(job) && job->reduction == BEVEL_REDUCE_MEAN;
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

/* In float64, with the rounding error of each step carried along. */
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
    if (sums_integers(job)) {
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

static bevel_status reduce(bevel_context *context, reduce_job *job, bevel_reduction reduction,
                           void *out) {
    job->reduction = reduction;
    job->out = out;
    job->overflowed = INT64_MAX;
    const int64_t slots = bv_piece_slots(&job->partition);
    const int64_t partial_size =
        sums_integers(job) ? (int64_t)sizeof(int128) : bv_type_size(job->type);
    BV_TRY(bv_scratch_take(context, slots, job->values.width * partial_size, &job->partials));
    BV_TRY(bv_scratch_take_zeroed(context, slots, sizeof(int64_t), &job->first_of));
    bv_for_each_span(context, &job->partition, reduce_span, job);
    for (int64_t slot = 0; slot < slots; slot++)
        if (job->first_of[slot] > 0)
            join_pieces(job, job->first_of[slot] - 1, slot);
    if (job->overflowed == INT64_MAX)
        return BEVEL_OK;
    return BV_FAIL(context, BEVEL_ERROR_OVERFLOW, "the sum of segment %" PRId64 " overflows int%d",
                   (int64_t)job->overflowed, job->type == BV_I64 ? 64 : 32);
}

static bevel_status prepare(bevel_context *context, const bv_view *values, int64_t width,
                            const bv_indices *offsets, int64_t scale, reduce_job *job) {
    const bv_type type = values->type & BV_HALVES ? BV_F32 : values->type;
    *job = (reduce_job){
        .type = type,
        .kernels = (type == BV_F32   ? bv_segment_reduce_kernels_f32_for
                    : type == BV_F64 ? bv_segment_reduce_kernels_f64_for
                    : type == BV_I32 ? bv_segment_reduce_kernels_i32_for
                                     : bv_segment_reduce_kernels_i64_for)(context->tiers),
        .values = {.rows = values->shape[0], .width = width},
        .partition =
            bv_partition_within(offsets, values->shape[0] / scale, width * bv_type_size(type))};
    job->partition.scale = scale;
    job->partition.block =
        width == 1 ? BV_LONGEST_REDUCTION
                   : bv_clamp(ROW_BLOCK_BYTES / row_bytes(job), FEWEST_BLOCK_ROWS, MOST_BLOCK_ROWS);
    job->partition.segment_cost += row_bytes(job);
    return bv_read(context, values, type, &job->values.data);
}

bevel_status bevel_segment_reduce(bevel_context *context, bevel_reduction reduction,
                                  const bevel_tensor *values, const bevel_tensor *offsets,
                                  const bevel_segment_options *given, const bevel_tensor *out) {
    bevel_segment_options options = bevel_segment_defaults();
    bv_view view, out_view;
    bv_indices bounds;
    int64_t width;
    BV_CALL(context);
    BV_TRY(bv_call_on(context, values, "values"));
    BV_TRY(bv_read_options(context, given, "options", &options));
    if ((unsigned)reduction > BEVEL_REDUCE_MAX)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "reduction is %d, expected a bevel_reduction",
                       (int)reduction);
    if (options.batch_size < 1)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "batch_size is %" PRId64 ", expected 1 or more",
                       options.batch_size);
    BV_TRY(bv_view_jagged(context, values, "values", BV_FLOATS | BV_INDICES, &view, &width));
    BV_TRY(bv_read_indices(context, offsets, options.batch_size > 1 ? "batch offsets" : "offsets",
                           &bounds));
    BV_TRY(bv_check_offsets(context, &bounds, view.shape[0] / options.batch_size));
    const bv_type out_type =
        view.type & BV_INDICES && reduction == BEVEL_REDUCE_MEAN ? BV_F64 : view.type;
    BV_TRY(bv_view_jagged_like(context, out, "out", out_type, &view, bounds.count - 1, &out_view));
    if (bv_on_gpu(context)) {
        bv_gpu_offsets listed =
            bv_gpu_listed(context, &bounds, view.shape[0] / options.batch_size, false);
        listed.bounds.scale = options.batch_size;
        BV_TRY(bv_gpu_reduce(context, reduction, &view, width, &listed, &out_view));
        return bv_call_end(context);
    }
    if (out_view.count == 0)
        return bv_call_end(context);

    reduce_job job;
    void *results;
    BV_TRY(prepare(context, &view, width, &bounds, options.batch_size, &job));
    BV_TRY(bv_write(context, &out_view, out_type & BV_HALVES ? BV_F32 : out_type, &results));
    BV_TRY(reduce(context, &job, reduction, results));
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

bevel_status bevel_segment_softmax(bevel_context *context, const bevel_tensor *values,
                                   const bevel_tensor *offsets, const bevel_tensor *out) {
    bv_view view, out_view;
    bv_indices bounds;
    int64_t width;
    BV_CALL(context);
    BV_TRY(bv_view_jagged(context, values, "values", BV_FLOATS, &view, &width));
    BV_TRY(bv_read_offsets(context, offsets, view.shape[0], &bounds));
    BV_TRY(bv_expect_cover(context, &bounds, view.shape[0], "values"));
    BV_TRY(bv_view_jagged_like(context, out, "out", view.type, &view, view.shape[0], &out_view));
    if (view.count == 0)
        return bv_call_end(context);

    softmax_job job;
    reduce_job *r = &job.reduction;
    void *of_segments;
    BV_TRY(prepare(context, &view, width, &bounds, 1, r));
    BV_TRY(bv_write(context, &out_view, r->type, &job.results));
    BV_TRY(bv_scratch_take(context, bounds.count - 1, row_bytes(r), &of_segments));
    BV_TRY(reduce(context, r, BEVEL_REDUCE_MAX, of_segments));
    bv_for_each_span(context, &r->partition, exponentiate_span, &job);
    r->values.data = job.results;
    BV_TRY(reduce(context, r, BEVEL_REDUCE_SUM, of_segments));
    bv_for_each_span(context, &r->partition, divide_span, &job);
    return bv_call_end(context);
}

/* Sums, means and standard deviations. The sums are integers, so they may be cut anywhere. */
#include "quantized/operators/moments.h"

#include <float.h>
#include <math.h>

#include "dispatch/quantized_kernels.h"
#include "dispatch/reduce_kernels.h"

enum { BYTES_PER_WORKER = 80 << 10, STRIP = 1024, NARROWEST = 64, RESULTS_PER_TASK = 4 << 10 };

/* The summed axis is cut into `parts`. Narrow rows are taken `fold` at a time, as one. So the
 * kernels give [outer][parts * fold][inner], which is summed once more. */
typedef struct moments_job {
    const bv_reduce_kernels *kernels;
    bv_rows all;
    bv_channels shape;
    int64_t parts, fold, strips;
    bv_moments partial;
} moments_job;

static bv_moments moments_from(bv_moments m, int64_t index) {
    return (bv_moments){m.sums + index, m.squares ? m.squares + index : NULL};
}

static void sum_short_rows(int64_t begin, int64_t end, void *argument) {
    const moments_job *job = argument;
    bv_rows rows = job->all;
    rows.codes += begin * job->shape.count;
    rows.count = end - begin;
    rows.columns = rows.stride = job->shape.count;
    job->kernels->sum_rows(&rows, moments_from(job->partial, begin));
}

static void sum_parts_of_rows(int64_t begin, int64_t end, void *argument) {
    const moments_job *job = argument;
    for (int64_t task = begin; task < end; task++) {
        const int64_t first = task % job->parts * BV_MOST_SUMMED_COLUMNS;
        bv_rows row = job->all;
        row.codes += task / job->parts * job->shape.count + first;
        row.count = 1;
        row.columns = bv_min(job->shape.count - first, BV_MOST_SUMMED_COLUMNS);
        job->kernels->sum_rows(&row, moments_from(job->partial, task));
    }
}

static void sum_strip(const moments_job *job, int64_t task) {
    const int64_t width = job->shape.inner * job->fold, height = job->shape.count / job->fold;
    const int64_t column = task % job->strips * STRIP, piece = task / job->strips;
    const int64_t part = piece % job->parts, end = bv_part_begin(height, job->parts, part + 1);
    const uint8_t *codes =
        job->all.codes + piece / job->parts * job->shape.count * job->shape.inner + column;
    const bv_moments sums = moments_from(job->partial, piece * width + column);
    bv_rows rows = job->all;
    rows.stride = width;
    rows.columns = bv_min(width - column, STRIP);
    memset(sums.sums, 0, rows.columns * sizeof(int64_t));
    if (sums.squares)
        memset(sums.squares, 0, rows.columns * sizeof(int64_t));
    for (int64_t row = bv_part_begin(height, job->parts, part); row < end; row += rows.count) {
        rows.codes = codes + row * width;
        rows.count = bv_min(end - row, BV_MOST_SUMMED_ROWS);
        job->kernels->sum_columns(&rows, sums);
    }
    const int64_t left_over = job->shape.count % job->fold * job->shape.inner;
    if (part == 0 && left_over > 0) { /* a folded row is one strip */
        rows.codes = codes + height * width;
        rows.count = 1;
        rows.columns = left_over;
        job->kernels->sum_columns(&rows, sums);
    }
}

static void sum_strips(int64_t begin, int64_t end, void *argument) {
    for (int64_t task = begin; task < end; task++)
        sum_strip(argument, task);
}

/* In place, since no total lies after its first term. */
static void join_pieces(int64_t *sums, bv_channels shape, int64_t pieces) {
    for (int64_t outer = 0; outer < shape.outer && sums && pieces > 1; outer++) {
        int64_t *totals = sums + outer * shape.inner;
        const int64_t *terms = sums + outer * pieces * shape.inner;
        memmove(totals, terms, shape.inner * sizeof *terms);
        for (int64_t piece = 1; piece < pieces; piece++)
            for (int64_t i = 0; i < shape.inner; i++)
                totals[i] += terms[piece * shape.inner + i];
    }
}

bevel_status bv_find_moments(bevel_context *context, const uint8_t *codes, bv_channels shape,
                             uint8_t flip, bool with_squares, bv_moments *moments) {
    const int64_t bytes = shape.outer * shape.count * shape.inner;
    const int64_t run = shape.inner == 1 ? shape.count : INT64_MAX; /* narrow columns are folded */
    moments_job job = {.kernels = bv_reduce_kernels_for(bv_tiers_for_runs(context->tiers, run)),
                       .all = {.codes = codes, .end = codes + bytes, .flip = flip},
                       .shape = shape,
                       .fold = 1,
                       .strips = 1};
    bevel_range_function function = sum_strips;
    if (shape.inner == 1) {
        job.parts = bv_ceil_div(shape.count, BV_MOST_SUMMED_COLUMNS);
        function = job.parts > 1 ? sum_parts_of_rows : sum_short_rows;
    } else {
        if (shape.inner < NARROWEST)
            job.fold = bv_clamp(shape.count / 16, 1, 2 * NARROWEST / shape.inner);
        job.strips = bv_ceil_div(shape.inner, STRIP);
        const int workers = bv_workers(context, bytes, BYTES_PER_WORKER);
        const int64_t wanted = workers > 1 ? bv_ceil_div(4 * workers, shape.outer * job.strips) : 1;
        job.parts = bv_clamp(shape.count / job.fold / 32, 1, wanted);
    }
    const int64_t count = shape.outer * job.parts * job.fold * shape.inner;
    BV_TRY(bv_scratch_take(context, count, sizeof(int64_t), &job.partial.sums));
    if (with_squares)
        BV_TRY(bv_scratch_take(context, count, sizeof(int64_t), &job.partial.squares));
    const int64_t tasks = shape.outer * job.parts * job.strips;
    const int64_t share = BYTES_PER_WORKER / (bytes / tasks + BV_CACHE_LINE);
    bv_share_out(context, tasks, share, share, 1, function, &job);
    join_pieces(job.partial.sums, shape, job.parts * job.fold);
    join_pieces(job.partial.squares, shape, job.parts * job.fold);
    *moments = job.partial;
    return BEVEL_OK;
}

/* A mean without squares, and a standard deviation with them. */
typedef struct statistic_job {
    const bv_quantized_kernels *kernels;
    bv_moments moments;
    int64_t count;
    bv_coding x, to;
    float factor;   /* of a mean */
    double degrees; /* of freedom */
    uint8_t *out;
} statistic_job;

static void finish_statistics(int64_t begin, int64_t end, void *argument) {
    const statistic_job *job = argument;
    const bv_moments m = moments_from(job->moments, begin);
    float values[RESULTS_PER_TASK];
    if (m.squares)
        for (int64_t i = 0; i < end - begin; i++)
            values[i] = (float)(job->x.scale * sqrt(bv_spread(job->count, m.sums[i], m.squares[i]) /
                                                    ((double)job->count * job->degrees)));
    else
        for (int64_t i = 0; i < end - begin; i++)
            values[i] = (float)(m.sums[i] - job->count * job->x.zero_point) * job->factor;
    const float scale = m.squares ? job->to.scale : 1;
    job->kernels->quantize(values, end - begin,
                           &(bv_affine){&scale, &job->to.zero_point, .flip = job->to.flip},
                           job->out + begin);
}

static bevel_status find_statistics(bevel_context *context, const uint8_t *codes, bv_channels shape,
                                    bool with_squares, statistic_job job) {
    job.kernels = bv_quantized_kernels_for(context->tiers);
    job.count = shape.count;
    BV_TRY(bv_find_moments(context, codes, shape, job.x.flip, with_squares, &job.moments));
    bv_parallel_ranges(context, shape.outer * shape.inner, RESULTS_PER_TASK, finish_statistics,
                       &job);
    return BEVEL_OK;
}

bevel_status bv_average(bevel_context *context, const uint8_t *codes, bv_channels shape,
                        bv_coding x, float factor, bv_coding to, uint8_t *out) {
    return find_statistics(context, codes, shape, false,
                           (statistic_job){.x = x, .to = to, .factor = factor, .out = out});
}

/* Puts both views in the order of `x` in memory, but with the reduced dimensions side by side. */
static bv_channels gather_reduced(bv_view *x, bv_view *out) {
    bv_order order = bv_memory_order(x);
    bv_channels shape = {1, 1, 1};
    for (int place = x->ndim - 1, next = -1; place >= 0; place--) {
        const int axis = order.axes[place];
        if (out->shape[axis] == x->shape[axis]) {
            *(shape.count > 1 ? &shape.outer : &shape.inner) *= x->shape[axis];
            continue;
        }
        next = shape.count > 1 ? next - 1 : place;
        bv_move_place(&order, place, next);
        shape.count *= x->shape[axis];
    }
    bv_reorder(x, &order);
    bv_reorder(out, &order);
    return shape;
}

/* `correction` is NULL for a mean. */
static bevel_status reduce(bevel_context *context, const bevel_tensor *x,
                           const bevel_quantization *x_quantization, const double *correction,
                           const bevel_quantization *out_quantization, const bevel_tensor *out) {
    bv_codes from, to;
    BV_TRY(bv_codes_of(context, x, x_quantization, "x", &from));
    BV_TRY(bv_codes_of(context, out, out_quantization, "out", &to));
    bevel_shape expected = bv_shape_of(&from.view);
    for (int d = 0; d < expected.ndim && d < to.view.ndim; d++)
        expected.sizes[d] = to.view.shape[d] == 1 ? 1 : expected.sizes[d];
    BV_TRY(bv_expect_shape(context, &to.view, expected.ndim, expected.sizes,
                           "that of x, with 1 for each reduced dimension"));
    if (correction && !isfinite(*correction))
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "correction is %g, expected a finite number",
                       *correction);
    if (to.view.count == 0)
        return bv_call_end(context);
    if (from.view.count == 0)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "x is empty in a dimension that is reduced");

    const bv_channels shape = gather_reduced(&from.view, &to.view);
    const uint8_t *codes;
    statistic_job job = {.x = from.coding,
                         .to = to.coding,
                         .factor = 1 / (float)shape.count *
                                   fminf(from.coding.scale / to.coding.scale, FLT_MAX),
                         .degrees = correction ? fmax((double)shape.count - *correction, 0) : 0};
    BV_TRY(bv_read(context, &from.view, from.view.type, &codes));
    BV_TRY(bv_write(context, &to.view, to.view.type, &job.out));
    BV_TRY(find_statistics(context, codes, shape, correction != NULL, job));
    return bv_call_end(context);
}

bevel_status bevel_quantized_mean(bevel_context *context, const bevel_tensor *x,
                                  const bevel_quantization *x_quantization,
                                  const bevel_quantization *out_quantization,
                                  const bevel_tensor *out) {
    BV_CALL(context);
    return reduce(context, x, x_quantization, NULL, out_quantization, out);
}

bevel_status bevel_quantized_std(bevel_context *context, const bevel_tensor *x,
                                 const bevel_quantization *x_quantization, double correction,
                                 const bevel_quantization *out_quantization,
                                 const bevel_tensor *out) {
    BV_CALL(context);
    return reduce(context, x, x_quantization, &correction, out_quantization, out);
}

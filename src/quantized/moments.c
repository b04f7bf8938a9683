/* The sums are integers, so no result depends on how the work is cut. */
#include "quantized/moments.h"

#include "dispatch/moments_kernels.h"

enum { BYTES_PER_WORKER = 80 << 10, STRIP = 1024, NARROWEST = 64 };

void bv_plan_moments(bevel_context *context, bv_split_shape shape, uint8_t flip, bool with_squares,
                     int64_t *scratch, bv_moments_plan *plan) {
    const int64_t bytes = bv_split_elements(shape);
    const int64_t run = shape.inner == 1 ? shape.count : INT64_MAX; /* narrow columns are folded */
    *plan = (bv_moments_plan){bv_moments_kernels_for(bv_tiers_for_runs(context->tiers, run)),
                              shape,
                              flip,
                              with_squares,
                              .fold = 1,
                              .strips = 1};
    if (shape.inner == 1) {
        plan->parts = bv_ceil_div(shape.count, BV_MOST_SUMMED_COLUMNS);
    } else {
        if (shape.inner < NARROWEST)
            plan->fold = bv_clamp(shape.count / 16, 1, 2 * NARROWEST / shape.inner);
        plan->strips = bv_ceil_div(shape.inner, STRIP);
        const int workers = bv_workers(context, bytes, BYTES_PER_WORKER);
        const int64_t wanted =
            workers > 1 ? bv_ceil_div(4 * workers, shape.outer * plan->strips) : 1;
        plan->parts = bv_clamp(shape.count / plan->fold / 32, 1, wanted);
    }
    const int64_t count = shape.outer * plan->parts * plan->fold * shape.inner;
    plan->sums = bv_reserve(scratch, count, sizeof(int64_t));
    plan->squares = bv_reserve(scratch, with_squares ? count : 0, sizeof(int64_t));
    const int64_t tasks = shape.outer * plan->parts * plan->strips;
    const int64_t share = BYTES_PER_WORKER / (bytes / tasks + BV_CACHE_LINE);
    plan->schedule = bv_even_schedule(context, tasks, share, share, 1);
}

typedef struct moments_job {
    const bv_moments_plan *plan;
    bv_code_rows all;
    bv_moments partial;
} moments_job;

static bv_moments moments_from(bv_moments m, int64_t index) {
    return (bv_moments){m.sums + index, m.squares ? m.squares + index : NULL};
}

static void sum_short_rows(void *argument, int64_t begin, int64_t end, int worker) {
    const moments_job *job = argument;
    const bv_moments_plan *plan = job->plan;
    bv_code_rows rows = job->all;
    rows.codes += begin * plan->shape.count;
    rows.count = end - begin;
    rows.columns = rows.stride = plan->shape.count;
    plan->kernels->sum_rows(&rows, moments_from(job->partial, begin));
}

static void sum_parts_of_rows(void *argument, int64_t begin, int64_t end, int worker) {
    const moments_job *job = argument;
    const bv_moments_plan *plan = job->plan;
    for (int64_t task = begin; task < end; task++) {
        const int64_t first = task % plan->parts * BV_MOST_SUMMED_COLUMNS;
        bv_code_rows row = job->all;
        row.codes += task / plan->parts * plan->shape.count + first;
        row.count = 1;
        row.columns = bv_min(plan->shape.count - first, BV_MOST_SUMMED_COLUMNS);
        plan->kernels->sum_rows(&row, moments_from(job->partial, task));
    }
}

static void sum_strip(const moments_job *job, int64_t task) {
    const bv_moments_plan *plan = job->plan;
    const int64_t width = plan->shape.inner * plan->fold, height = plan->shape.count / plan->fold;
    const int64_t column = task % plan->strips * STRIP, piece = task / plan->strips;
    const int64_t part = piece % plan->parts, end = bv_part_begin(height, plan->parts, part + 1);
    const uint8_t *codes =
        job->all.codes + piece / plan->parts * plan->shape.count * plan->shape.inner + column;
    const bv_moments sums = moments_from(job->partial, piece * width + column);
    bv_code_rows rows = job->all;
    rows.stride = width;
    rows.columns = bv_min(width - column, STRIP);
    memset(sums.sums, 0, rows.columns * sizeof(int64_t));
    if (sums.squares)
        memset(sums.squares, 0, rows.columns * sizeof(int64_t));
    for (int64_t row = bv_part_begin(height, plan->parts, part); row < end; row += rows.count) {
        rows.codes = codes + row * width;
        rows.count = bv_min(end - row, BV_MOST_SUMMED_ROWS);
        plan->kernels->sum_columns(&rows, sums);
    }
    const int64_t left_over = plan->shape.count % plan->fold * plan->shape.inner;
    if (part == 0 && left_over > 0) { /* a folded row is one strip */
        rows.codes = codes + height * width;
        rows.count = 1;
        rows.columns = left_over;
        plan->kernels->sum_columns(&rows, sums);
    }
}

static void sum_strips(void *argument, int64_t begin, int64_t end, int worker) {
    for (int64_t task = begin; task < end; task++)
        sum_strip(argument, task);
}

/* In place, since no total lies after its first term. */
static void join_pieces(int64_t *sums, bv_split_shape shape, int64_t pieces) {
    for (int64_t outer = 0; outer < shape.outer && sums && pieces > 1; outer++) {
        int64_t *totals = sums + outer * shape.inner;
        const int64_t *terms = sums + outer * pieces * shape.inner;
        memmove(totals, terms, shape.inner * sizeof *terms);
        for (int64_t piece = 1; piece < pieces; piece++)
            for (int64_t i = 0; i < shape.inner; i++)
                totals[i] += terms[piece * shape.inner + i];
    }
}

bv_moments bv_run_moments(bevel_context *context, const bv_moments_plan *plan, const uint8_t *x,
                          void *scratch) {
    moments_job job = {plan,
                       {.codes = x, .end = x + bv_split_elements(plan->shape), .flip = plan->flip},
                       {bv_slot_at(scratch, plan->sums),
                        plan->with_squares ? bv_slot_at(scratch, plan->squares) : NULL}};
    const bv_block_function sum = plan->shape.inner > 1 ? sum_strips
                                  : plan->parts > 1     ? sum_parts_of_rows
                                                        : sum_short_rows;
    bv_parallel_blocks(context, plan->schedule, sum, &job);
    join_pieces(job.partial.sums, plan->shape, plan->parts * plan->fold);
    join_pieces(job.partial.squares, plan->shape, plan->parts * plan->fold);
    return job.partial;
}

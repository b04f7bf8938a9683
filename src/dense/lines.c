#include "dense/lines.h"

#include "core/context.h"
#include "core/numbers.h"
#include "dense/kernels/rare_functions.h"
#include "dispatch/lines_kernel.h"

enum {
    ROW_BLOCK = 2048,       /* elements, which with their results fit in L1 */
    COLUMN_BLOCK = 1 << 16, /* in L2 */
    FEWEST_COLUMNS = 64,    /* unless threads would idle: shorter pieces of rows prefetch badly */
    SHARE = 1 << 13,        /* for a worker */
    TASK = 1 << 15,
};

static const float zeros[BV_MOST_LINES];

bv_lines_plan bv_plan_lines(const bevel_context *context, bv_split_shape shape) {
    bv_lines_plan plan = {bv_lines_kernel_for(context->tiers), shape};
    const int64_t length = bv_max(shape.count, 1);
    int64_t blocks;
    if (shape.inner == 1) {
        plan.block_lines = bv_clamp(ROW_BLOCK / length / 2 * 2, 2, BV_MOST_LINES);
        blocks = bv_ceil_div(shape.outer, plan.block_lines);
    } else {
        const int workers = bv_workers(context, bv_split_elements(shape), SHARE);
        const int64_t most =
            bv_clamp(COLUMN_BLOCK / length / 16 * 16, FEWEST_COLUMNS, BV_MOST_LINES);
        const int64_t share = bv_ceil_div(shape.inner, bv_ceil_div(workers, shape.outer));
        plan.block_lines = bv_even_block(share, most, 16);
        plan.blocks_across = bv_ceil_div(shape.inner, plan.block_lines);
        blocks = shape.outer * plan.blocks_across;
    }
    const int64_t elements =
        bv_product(bv_min(plan.block_lines, shape.outer * shape.inner), length);
    plan.schedule = bv_even_schedule(context, blocks, bv_ceil_div(SHARE, elements),
                                     bv_max(TASK / elements, 1), 1);
    return plan;
}

bv_lines_plan bv_plan_some_rows(const bv_lines_plan *plan, int64_t rows) {
    const int64_t blocks = bv_ceil_div(rows, plan->block_lines);
    bv_lines_plan some = *plan;
    some.shape.outer = rows;
    some.schedule = (bv_schedule){1, blocks, blocks};
    return some;
}

/* `line` and `element` are the indices of the block's first. */
typedef void (*block_function)(const bv_lines_kernel *kernel, const void *job,
                               const bv_line_block *block, int64_t line, int64_t element);

typedef struct walk {
    const bv_lines_plan *plan;
    block_function function;
    const void *job;
} walk;

static void run_blocks(void *argument, int64_t begin, int64_t end, int worker) {
    const walk *w = argument;
    const bv_lines_plan *plan = w->plan;
    const bv_split_shape s = plan->shape;
    for (int64_t i = begin; i < end; i++) {
        if (s.inner == 1) {
            const int64_t row = i * plan->block_lines;
            const bv_line_block rows = {bv_min(plan->block_lines, s.outer - row), s.count, s.count};
            w->function(plan->kernel, w->job, &rows, row, row * s.count);
        } else {
            const int64_t outer = i / plan->blocks_across,
                          column = i % plan->blocks_across * plan->block_lines;
            const bv_line_block columns = {bv_min(plan->block_lines, s.inner - column), s.count,
                                           s.inner, true};
            w->function(plan->kernel, w->job, &columns, outer * s.inner + column,
                        outer * s.count * s.inner + column);
        }
    }
}

static void for_each_block(bevel_context *context, const bv_lines_plan *plan,
                           block_function function, const void *job) {
    bv_parallel_blocks(context, plan->schedule, run_blocks, &(walk){plan, function, job});
}

/* ---- Reductions ---- */

typedef struct reduction_job {
    bv_line_reduction reduction;
    bool is_mean, is_last;
    bv_type type;
    const char *x;
    char *results;
} reduction_job;

static void divide(float *sums, const bv_line_block *block) {
    for (int64_t i = 0; i < block->lines; i++)
        sums[i] /= (float)block->length;
}

static void reduce_floats(const bv_lines_kernel *kernel, const void *job,
                          const bv_line_block *block, int64_t line, int64_t element) {
    const reduction_job *j = job;
    float *results = (float *)j->results + line;
    kernel->reduce(j->reduction, block, (const float *)j->x + element, zeros, results);
    if (j->is_mean)
        divide(results, block);
}

static double reduce_doubles(const reduction_job *j, const char *x, int64_t length, int64_t step) {
    const bv_line_reduction r = j->reduction;
    double all = r == BV_LINE_MAX ? -INFINITY : r == BV_LINE_MIN ? INFINITY : r == BV_LINE_PRODUCT;
    for (int64_t i = 0; i < length; i++) {
        const double next = *(const double *)(x + i * step);
        if (r == BV_LINE_MAX || r == BV_LINE_MIN)
            all = next != next || (r == BV_LINE_MAX ? next > all : next < all) ? next : all;
        else if (r == BV_LINE_PRODUCT)
            all *= next;
        else
            all += r == BV_LINE_SUM ? next : r == BV_LINE_SQUARES ? next * next : fabs(next);
    }
    return j->is_mean ? all / (double)length : all;
}

/* With this bit flipped, a loaded integer has the order of a uint64. */
static uint64_t sign_bit(bv_type type) { return (uint64_t)(type != BV_U64) << 63; }

static uint64_t reduce_integers(const reduction_job *j, const char *x, int64_t length,
                                int64_t step) {
    const bv_line_reduction r = j->reduction;
    const bool is_signed = j->type & BV_INTEGERS & ~BV_U8;
    const uint64_t flip = sign_bit(j->type),
                   highest = UINT64_MAX >> (64 - 8 * bv_type_size(j->type) + is_signed);
    uint64_t all = r == BV_LINE_MAX   ? (is_signed ? ~highest : 0)
                   : r == BV_LINE_MIN ? highest
                                      : r == BV_LINE_PRODUCT;
    for (int64_t i = 0; i < length; i++) {
        const uint64_t next = bv_load_integer(j->type, x + i * step);
        if (r == BV_LINE_MAX || r == BV_LINE_MIN)
            all = ((next ^ flip) > (all ^ flip)) == (r == BV_LINE_MAX) ? next : all;
        else if (r == BV_LINE_PRODUCT)
            all *= next;
        else
            all += r == BV_LINE_SQUARES                     ? next * next
                   : r == BV_LINE_MAGNITUDES && next & flip ? -next
                                                            : next;
    }
    if (!j->is_mean || length == 0)
        return all;
    return is_signed ? (uint64_t)((int64_t)all / length) : all / length;
}

static void reduce_others(const bv_lines_kernel *kernel, const void *job,
                          const bv_line_block *block, int64_t line, int64_t element) {
    const reduction_job *j = job;
    const int64_t size = bv_type_size(j->type),
                  step = size * (block->are_columns ? block->stride : 1);
    for (int64_t i = 0; i < block->lines; i++) {
        const char *x = j->x + size * (element + (block->are_columns ? i : i * block->stride));
        void *result = j->results + size * (line + i);
        if (j->type == BV_F64)
            *(double *)result = reduce_doubles(j, x, block->length, step);
        else
            bv_store_integer(j->type, result, (int64_t)reduce_integers(j, x, block->length, step));
    }
}

void bv_run_line_reduction(bevel_context *context, const bv_lines_plan *plan,
                           bv_line_reduction reduction, bool is_mean, bv_type type, const void *x,
                           void *results) {
    for_each_block(context, plan, type == BV_F32 ? reduce_floats : reduce_others,
                   &(reduction_job){reduction, is_mean, false, type, x, results});
}

/* Finds the extremes by the reduction, and then their places. */
static void search(const bv_lines_kernel *kernel, const void *job, const bv_line_block *block,
                   int64_t line, int64_t element) {
    reduction_job j = *(const reduction_job *)job;
    int64_t *places = (int64_t *)j.results + line;
    union {
        float floats[BV_MOST_LINES];
        int64_t widest[BV_MOST_LINES];
    } extremes;
    j.results = (char *)&extremes;
    (j.type == BV_F32 ? reduce_floats : reduce_others)(kernel, &j, block, 0, element);
    const int64_t size = bv_type_size(j.type),
                  step = size * (block->are_columns ? block->stride : 1);
    const int64_t last = j.is_last ? 0 : block->length - 1, direction = j.is_last ? -1 : 1;
    for (int64_t i = 0; i < block->lines; i++) {
        const char *x = j.x + size * (element + (block->are_columns ? i : i * block->stride));
        int64_t at = block->length - 1 - last;
        for (; at != last; at += direction) {
            const void *next = x + at * step, *extreme = j.results + i * size;
            if (j.type == BV_F32
                    ? *(const float *)next == extremes.floats[i] || isnan(*(const float *)next)
                : j.type == BV_F64
                    ? *(const double *)next == *(const double *)extreme ||
                          isnan(*(const double *)next)
                    : bv_load_integer(j.type, next) == bv_load_integer(j.type, extreme))
                break;
        }
        places[i] = at;
    }
}

void bv_run_line_search(bevel_context *context, const bv_lines_plan *plan, bool is_max,
                        bool is_last, bv_type type, const void *x, int64_t *places) {
    BV_ASSERT(plan->shape.count > 0);
    for_each_block(context, plan, search,
                   &(reduction_job){is_max ? BV_LINE_MAX : BV_LINE_MIN, false, is_last, type, x,
                                    (char *)places});
}

/* ---- Softmax ---- */

typedef struct softmax_job {
    bool is_log;
    const float *x;
    float *y;
} softmax_job;

/* Replaces each line's sum of the exponentials in y by its negated logarithm. Where the top's 1 is
 * most of the sum, the others are summed without it, so that a likely class keeps its digits. */
static void negate_logs(const bv_lines_kernel *kernel, const bv_line_block *block, float *y,
                        float *sums) {
    const int64_t rows = block->are_columns ? block->length : block->lines;
    const int64_t columns = block->are_columns ? block->lines : block->length;
    float others[BV_MOST_LINES];
    for (int64_t row = 0; row < rows; row++)
        for (float *e = y + row * block->stride, *end = e + columns; e < end; e++)
            *e = *e == 1 ? 0 : *e;
    kernel->reduce(BV_LINE_SUM, block, y, zeros, others);
    for (int64_t i = 0; i < block->lines; i++)
        sums[i] = sums[i] < 2 ? -vf32_log1p(vf32_splat(others[i]))[0] : -bv_log(sums[i]);
}

static void softmax(const bv_lines_kernel *kernel, const void *job, const bv_line_block *block,
                    int64_t line, int64_t element) {
    const softmax_job *j = job;
    const float *x = j->x + element;
    float *y = j->y + element, tops[BV_MOST_LINES], ones[BV_MOST_LINES], sums[BV_MOST_LINES];
    for (int64_t i = 0; i < block->lines; i++)
        ones[i] = 1;
    kernel->reduce(BV_LINE_MAX, block, x, zeros, tops);
    kernel->transform(block, x, &(bv_line_affine){tops, ones, zeros}, y);
    if (block->are_columns && block->lines < block->stride)
        for (int64_t i = 0; i < block->length; i++)
            kernel->exponentiate(y + i * block->stride, block->lines);
    else
        kernel->exponentiate(y, block->lines * block->length);
    kernel->reduce(BV_LINE_SUM, block, y, zeros, sums);
    if (j->is_log) {
        negate_logs(kernel, block, y, sums);
        kernel->transform(block, x, &(bv_line_affine){tops, ones, sums}, y);
        return;
    }
    for (int64_t i = 0; i < block->lines; i++)
        sums[i] = 1 / sums[i];
    kernel->transform(block, y, &(bv_line_affine){zeros, sums, zeros}, y);
}

void bv_run_line_softmax(bevel_context *context, const bv_lines_plan *plan, bool is_log,
                         const float *x, float *y) {
    for_each_block(context, plan, softmax, &(softmax_job){is_log, x, y});
}

/* ---- Normalization ---- */

static void normalize(const bv_lines_kernel *kernel, const void *job, const bv_line_block *block,
                      int64_t line, int64_t element) {
    const bv_line_norm *norm = job;
    const float *x = norm->x + element;
    float means[BV_MOST_LINES], spreads[BV_MOST_LINES];
    const float *centers = norm->is_centered ? means : zeros;
    if (norm->is_centered) {
        kernel->reduce(BV_LINE_SUM, block, x, zeros, means);
        divide(means, block);
    }
    kernel->reduce(BV_LINE_SQUARES, block, x, centers, spreads);
    divide(spreads, block);
    if (norm->means)
        memcpy(norm->means + line, centers, block->lines * sizeof *centers);
    if (norm->variances)
        memcpy(norm->variances + line, spreads, block->lines * sizeof *spreads);
    if (!norm->y)
        return;
    for (int64_t i = 0; i < block->lines; i++)
        spreads[i] = 1 / sqrtf(spreads[i] + norm->epsilon);
    kernel->transform(block, x,
                      &(bv_line_affine){centers, spreads, zeros, norm->scales, norm->biases},
                      norm->y + element);
}

void bv_run_line_norm(bevel_context *context, const bv_lines_plan *plan, const bv_line_norm *norm) {
    for_each_block(context, plan, normalize, norm);
}

#include "quantized/scale_shift.h"

#include "dispatch/scale_shift_kernels.h"
#include "quantized/channel_runs.h"

enum { ELEMENTS_PER_WORKER = 20 << 10, WIDEST_VECTOR = 64, LONG_ROW = 256, SHORTEST_PLANE = 24 };

static bv_scale_shift_plan plan_matrices(bevel_context *context, bv_scale_shift formula,
                                         int64_t count, int64_t matrix_size, int64_t columns) {
    /* A short row takes as long as a whole vector. */
    const int64_t share = ELEMENTS_PER_WORKER * bv_min(columns, SHORTEST_PLANE) / SHORTEST_PLANE;
    return (bv_scale_shift_plan){
        bv_scale_shift_kernels_for(bv_tiers_for_runs(context->tiers, columns)), formula,
        matrix_size, columns,
        .schedule = bv_even_schedule(context, count, share, share,
                                     columns < share ? columns : BV_CACHE_LINE)};
}

void bv_plan_scale_matrix(bevel_context *context, bv_scale_shift formula, int64_t rows,
                          int64_t columns, bv_scale_shift_plan *plan) {
    *plan = plan_matrices(context, formula, rows * columns, rows * columns, columns);
}

void bv_plan_scale_channels(bevel_context *context, bv_scale_shift formula, bv_split_shape shape,
                            int64_t sets, int64_t *scratch, bv_scale_shift_plan *plan) {
    const int64_t period = shape.count * shape.inner, periods = shape.outer / sets;
    if (shape.inner > 1 && (shape.inner >= SHORTEST_PLANE || periods < 4)) {
        *plan = plan_matrices(context, formula, shape.outer * period, sets * period, shape.inner);
        return;
    }
    int64_t repeats = 1; /* as many as make whole vectors */
    while (period < LONG_ROW && period * repeats % WIDEST_VECTOR && repeats * 8 <= periods)
        repeats *= 2;
    *plan =
        plan_matrices(context, formula, shape.outer * period, periods * period, repeats * period);
    plan->shape = shape;
    plan->sets = sets;
    plan->repeats = repeats;
    plan->gains = bv_reserve(scratch, sets * plan->columns + BV_PADDING, sizeof(float));
    if (!formula.rectifies)
        plan->offsets = bv_reserve(scratch, sets * plan->columns + BV_PADDING, sizeof(float));
}

typedef struct scale_job {
    const bv_scale_shift_plan *plan;
    bv_gain_offset of_rows, of_columns;
    const uint8_t *x;
    uint8_t *out;
} scale_job;

static bv_gain_offset terms_from(bv_gain_offset terms, int64_t index) {
    return (bv_gain_offset){terms.gains ? terms.gains + index : NULL,
                            terms.offsets ? terms.offsets + index : NULL};
}

static void scale_block(void *argument, int64_t begin, int64_t end, int worker) {
    const scale_job *job = argument;
    const bv_scale_shift_plan *plan = job->plan;
    bv_scale_shift formula = plan->formula;
    while (begin < end) {
        const int64_t set = plan->repeats ? begin / plan->matrix_size : 0;
        const int64_t at = begin % plan->matrix_size, column = at % plan->columns;
        const int64_t left = bv_min(end - begin, plan->matrix_size - at);
        const int64_t columns = bv_min(plan->columns - column, left);
        const int64_t rows = columns < plan->columns ? 1 : left / columns;
        formula.of_rows = terms_from(job->of_rows, at / plan->columns);
        formula.of_columns = terms_from(job->of_columns, set * plan->columns + column);
        plan->kernels->scale(&formula, job->x + begin, rows, columns, job->out + begin);
        begin += rows * columns;
    }
}

void bv_run_scale_matrix(bevel_context *context, const bv_scale_shift_plan *plan,
                         bv_gain_offset of_rows, bv_gain_offset of_columns, const uint8_t *x,
                         uint8_t *out) {
    bv_parallel_blocks(context, plan->schedule, scale_block,
                       &(scale_job){plan, of_rows, of_columns, x, out});
}

static const float *expand(const bv_scale_shift_plan *plan, const float *terms, float *rows) {
    for (int64_t set = 0; set < plan->sets; set++)
        bv_repeat_channels(terms + set * plan->shape.count, plan->shape, plan->repeats,
                           rows + set * plan->columns);
    memset(rows + plan->sets * plan->columns, 0, BV_PADDING * sizeof(float));
    return rows;
}

void bv_run_scale_channels(bevel_context *context, const bv_scale_shift_plan *plan,
                           bv_gain_offset terms, const uint8_t *x, uint8_t *out, void *scratch) {
    const bv_gain_offset none = {0};
    if (!plan->repeats) {
        bv_run_scale_matrix(context, plan, terms, none, x, out);
        return;
    }
    terms.gains = expand(plan, terms.gains, bv_slot_at(scratch, plan->gains));
    if (!plan->formula.rectifies)
        terms.offsets = expand(plan, terms.offsets, bv_slot_at(scratch, plan->offsets));
    bv_run_scale_matrix(context, plan, none, terms, x, out);
}

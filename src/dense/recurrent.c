#include "dense/recurrent.h"

#include "core/context.h"
#include "dispatch/cell_kernels.h"

enum {
    FEWEST_PART_ROWS = 4, /* fewer would wait on the weights, which each part reads whole */
    MOST_PART_ROWS = 96,
    MOST_PART_WEIGHTS = 1 << 20, /* with more, meeting costs less than reading them apart */
    PRODUCTS_PER_WORKER = 64 << 10,
};

static bool resets_state(const bv_recurrent_cell *cell) {
    return cell->kind == BV_CELL_GRU && !cell->resets_product;
}

static void plan_parts(const bevel_context *context, int64_t weights, bv_recurrent_plan *plan) {
    const int64_t rows = bv_product(plan->directions * plan->batch, plan->steps);
    plan->workers = bv_workers(context, bv_product(rows, weights), PRODUCTS_PER_WORKER);
    const int64_t wanted = bv_round_up(bv_ceil_div(plan->batch, MOST_PART_ROWS),
                                       bv_ceil_div(plan->workers, plan->directions));
    const int64_t parts = bv_clamp(plan->batch / FEWEST_PART_ROWS, 1, wanted);
    const bool keeps_busy = plan->directions * parts >= plan->products->gemm.workers;
    plan->parts = keeps_busy && weights <= MOST_PART_WEIGHTS ? parts : 0;
}

void bv_plan_recurrent(const bevel_context *context, bv_recurrent_plan *plan) {
    const int64_t hidden = plan->cells->hidden, width = hidden * bv_gate_count(plan->cells->kind);
    const int64_t late = resets_state(plan->cells) ? hidden : 0;
    int64_t workspace = 0;
    for (int i = 0; i < (late ? 2 : 1); i++) {
        const bv_matmul product = {1,      plan->batch,   i == 0 ? width - late : late,
                                   hidden, .a = {hidden}, .c = {width}};
        bv_plan_matmul(context, &product, &plan->products[i]);
        workspace = bv_max(workspace, plan->products[i].scratch);
    }
    plan->kernels = bv_cell_kernels_for(context->tiers);
    plan_parts(context, hidden * width, plan);
    const int64_t rows = plan->directions * plan->batch;
    plan->scratch = 0;
    plan->gates = bv_reserve(&plan->scratch, bv_product(rows, width), sizeof(float));
    plan->reset_state = bv_reserve(&plan->scratch, rows * hidden, sizeof(float));
    plan->workspace = bv_reserve(&plan->scratch, workspace, 1);
}

typedef struct recurrent_job {
    bevel_context *context;
    const bv_recurrent_plan *plan;
    const bv_recurrent_operands *operands;
    float *gates, *reset_state;
    void *workspace;
} recurrent_job;

/* The row of the inputs and outputs that sequence n is at, and whether it has not yet ended. */
static bool find_row(const recurrent_job *job, int64_t direction, int64_t step, int64_t n,
                     int64_t *row) {
    const bv_recurrent_plan *plan = job->plan;
    const volatile int32_t *lengths = job->operands[direction].lengths;
    const int64_t length = lengths ? bv_min(lengths[n], plan->steps) : plan->steps;
    const bool is_reversed = plan->is_reversed || direction == 1;
    *row = (is_reversed && step < length ? length - 1 - step : step) * plan->batch + n;
    return step < length;
}

static void multiply(const recurrent_job *job, int pass, int64_t rows, bv_matmul_operands o) {
    const bv_matmul_plan *product = &job->plan->products[pass];
    const bv_matmul *m = &product->matmul;
    if (job->plan->parts)
        product->kernel->multiply(&(bv_matmul_block){.rows = rows,
                                                     .columns = m->columns,
                                                     .depth = m->depth,
                                                     .a = o.a,
                                                     .a_stride = m->a.row,
                                                     .b = o.b,
                                                     .panel_stride = m->depth * BV_PANEL,
                                                     .bias = o.bias,
                                                     .c = o.c,
                                                     .c_stride = m->c.row});
    else
        bv_run_matmul(job->context, product, o, job->workspace);
}

/* Takes the sequences in [begin, end) through all their steps. */
static void walk(const recurrent_job *job, int64_t direction, int64_t begin, int64_t end) {
    const bv_recurrent_plan *plan = job->plan;
    const bv_recurrent_operands *o = &job->operands[direction];
    const bv_recurrent_cell *cell = &plan->cells[direction];
    const int64_t hidden = cell->hidden, width = hidden * bv_gate_count(cell->kind);
    float *gates = job->gates + direction * plan->batch * width;
    float *reset_state = job->reset_state + direction * plan->batch * hidden;
    for (int64_t step = 0; step < plan->steps; step++)
        for (int pass = 0, last = resets_state(cell); pass <= last; pass++) {
            const int64_t column = pass * (width - hidden);
            multiply(job, pass, end - begin,
                     (bv_matmul_operands){(pass == 0 ? o->hidden : reset_state) + begin * hidden,
                                          o->panels[pass], o->bias ? o->bias + column : NULL,
                                          .c = gates + begin * width + column});
            for (int64_t n = begin, row; n < end; n++) {
                const bool goes_on = find_row(job, direction, step, n, &row);
                const bv_cell_operands sequence = {o->inputs + row * width, gates + n * width,
                                                   o->peepholes, o->hidden + n * hidden,
                                                   o->cell + n * hidden};
                float *out = o->out + row * plan->out_stride;
                if (pass < last) {
                    plan->kernels->reset(cell, &sequence, reset_state + n * hidden);
                } else if (goes_on) {
                    plan->kernels->advance(cell, &sequence);
                    memcpy(out, sequence.hidden, hidden * sizeof *out);
                } else {
                    memset(out, 0, hidden * sizeof *out);
                }
            }
        }
}

static void walk_part(void *argument, int64_t task, int worker) {
    const recurrent_job *job = argument;
    const int64_t batch = job->plan->batch, parts = job->plan->parts, part = task % parts;
    walk(job, task / parts, bv_part_begin(batch, parts, part),
         bv_part_begin(batch, parts, part + 1));
}

void bv_run_recurrent(bevel_context *context, const bv_recurrent_plan *plan,
                      const bv_recurrent_operands operands[], void *scratch) {
    recurrent_job job = {context,
                         plan,
                         operands,
                         bv_slot_at(scratch, plan->gates),
                         bv_slot_at(scratch, plan->reset_state),
                         bv_slot_at(scratch, plan->workspace)};
    bv_parallel(context, plan->workers, plan->directions * plan->parts, walk_part, &job);
    for (int direction = 0; direction < plan->directions && !plan->parts; direction++)
        walk(&job, direction, 0, plan->batch);
}

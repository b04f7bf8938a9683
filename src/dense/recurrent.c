#include "dense/recurrent.h"

#include "core/context.h"
#include "dispatch/cell_kernels.h"

static bool resets_state(const bv_cell *cell) {
    return cell->kind == BV_CELL_GRU && !cell->resets_product;
}

void bv_plan_recurrent(const bevel_context *context, bv_recurrent_plan *plan) {
    const int64_t hidden = plan->cell.hidden, width = hidden * bv_gate_count(plan->cell.kind);
    const int64_t late = resets_state(&plan->cell) ? hidden : 0;
    int64_t workspace = 0;
    for (int i = 0; i < (late ? 2 : 1); i++) {
        const bv_matmul product = {1,      plan->batch,   i == 0 ? width - late : late,
                                   hidden, .a = {hidden}, .c = {width}};
        bv_plan_matmul(context, &product, &plan->products[i]);
        workspace = bv_max(workspace, plan->products[i].scratch);
    }
    plan->kernels = bv_cell_kernels_for(context->tiers);
    plan->scratch = 0;
    plan->gates = bv_reserve(&plan->scratch, bv_product(plan->batch, width), sizeof(float));
    plan->reset_state = bv_reserve(&plan->scratch, plan->batch * late, sizeof(float));
    plan->workspace = bv_reserve(&plan->scratch, workspace, 1);
}

/* The row of the inputs and outputs that sequence n is at, and whether it has not yet ended. */
static bool find_row(const bv_recurrent_plan *plan, const int32_t *lengths, int64_t step, int64_t n,
                     int64_t *row) {
    const int64_t length =
        lengths ? bv_min(((const volatile int32_t *)lengths)[n], plan->steps) : plan->steps;
    *row = (plan->is_reversed && step < length ? length - 1 - step : step) * plan->batch + n;
    return step < length;
}

void bv_run_recurrent(bevel_context *context, const bv_recurrent_plan *plan,
                      const bv_recurrent_operands *o, void *scratch) {
    const int64_t hidden = plan->cell.hidden, width = hidden * bv_gate_count(plan->cell.kind);
    float *gates = bv_slot_at(scratch, plan->gates);
    float *reset_state = bv_slot_at(scratch, plan->reset_state);
    void *workspace = bv_slot_at(scratch, plan->workspace);
    for (int64_t step = 0; step < plan->steps; step++)
        for (int pass = 0, last = resets_state(&plan->cell); pass <= last; pass++) {
            const int64_t column = pass * (width - hidden);
            bv_run_matmul(context, &plan->products[pass],
                          (bv_matmul_operands){pass == 0 ? o->hidden : reset_state, o->panels[pass],
                                               o->bias ? o->bias + column : NULL,
                                               .c = gates + column},
                          workspace);
            for (int64_t n = 0, row; n < plan->batch; n++) {
                const bool goes_on = find_row(plan, o->lengths, step, n, &row);
                const bv_cell_operands sequence = {o->inputs + row * width, gates + n * width,
                                                   o->peepholes, o->hidden + n * hidden,
                                                   o->cell + n * hidden};
                float *out = o->out + row * plan->out_stride;
                if (pass < last) {
                    plan->kernels->reset(&plan->cell, &sequence, reset_state + n * hidden);
                } else if (goes_on) {
                    plan->kernels->advance(&plan->cell, &sequence);
                    memcpy(out, sequence.hidden, hidden * sizeof *out);
                } else {
                    memset(out, 0, hidden * sizeof *out);
                }
            }
        }
}

/* A recurrent layer, whose inputs have been multiplied by their weights. */
#pragma once

#include "core/scratch.h"
#include "dense/kernels/recurrent.h"
#include "dense/matmul.h"

typedef struct bv_recurrent_plan {
    int directions;
    bv_recurrent_cell cells[2];       /* which differ at most in their activations */
    int64_t steps, batch, out_stride; /* the last in floats, between rows */
    bool is_reversed;                 /* the second direction always is */
    /* bv_plan_recurrent sets the rest. */
    const bv_cell_kernels *kernels;
    /* With the state. The second has columns only in a GRU that resets its state: the candidate's.
     */
    bv_matmul_plan products[2];
    /* Workers walk these parts of the batch alone, in each direction. With none, they share out
     * each product instead, and so meet at every step. */
    int64_t parts;
    int workers;
    bv_slot gates, reset_state, workspace;
    int64_t scratch;
} bv_recurrent_plan;

/* Of one direction. */
typedef struct bv_recurrent_operands {
    const int32_t *lengths;        /* [batch], or NULL. Outputs past them are zero */
    const float *inputs;           /* [steps][batch][gates * hidden] */
    const float *panels[2];        /* of each product */
    const float *bias, *peepholes; /* or NULL */
    float *out;                    /* [steps][batch][hidden] */
    float *hidden, *cell;          /* [batch][hidden], from the first state to the last */
} bv_recurrent_operands;

/* No size is 0. */
void bv_plan_recurrent(const bevel_context *context, bv_recurrent_plan *plan);
void bv_run_recurrent(bevel_context *context, const bv_recurrent_plan *plan,
                      const bv_recurrent_operands operands[], void *scratch);

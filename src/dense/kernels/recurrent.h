/* One time step of one sequence, after its products. Gates lie side by side in ONNX's order: input,
 * output, forget and candidate for an LSTM; update, reset and candidate for a GRU. */
#pragma once

#include "core/base.h"
#include "dense/activation.h"

typedef enum bv_cell_kind { BV_CELL_RNN, BV_CELL_GRU, BV_CELL_LSTM } bv_cell_kind;

static inline int64_t bv_gate_count(bv_cell_kind kind) {
    return kind == BV_CELL_LSTM ? 4 : kind == BV_CELL_GRU ? 3 : 1;
}

typedef struct bv_recurrent_cell {
    bv_cell_kind kind;
    int64_t hidden;
    float clip;         /* of what a gate's activation gets */
    bool couples_gates; /* an LSTM forgets as much as it takes in */
    bool
        resets_product; /* a GRU resets the candidate's product, and not the state that enters it */
    bv_activation activations[3]; /* of the gates, of the candidate, and of an LSTM's cell */
} bv_recurrent_cell;

typedef struct bv_cell_operands {
    const float *from_input, *from_state; /* the two products, with their biases */
    const float *peepholes;               /* or NULL */
    float *hidden, *cell;
} bv_cell_operands;

typedef struct bv_cell_kernels {
    void (*advance)(const bv_recurrent_cell *cell, const bv_cell_operands *operands);
    /* A GRU's state times its reset gate. */
    void (*reset)(const bv_recurrent_cell *cell, const bv_cell_operands *operands, float *out);
} bv_cell_kernels;

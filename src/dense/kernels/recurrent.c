#include "dense/kernels/recurrent.h"

#include "dense/kernels/activate.h"

/* The vector at unit `at` of part `index`. */
BV_INLINE vf32 load(const bv_cell *cell, const float *parts, int64_t index, int64_t at) {
    return vf32_load_part(parts + index * cell->hidden + at, cell->hidden - at);
}

static vf32 activate(const bv_cell *cell, int which, vf32 x) {
    x = vf32_clamp(x, -cell->clip, cell->clip);
    activate_vectors(cell->activations[which], &x, 1);
    return x;
}

static vf32 gate_sum(const bv_cell *cell, const bv_cell_operands *o, int64_t gate, int64_t at) {
    return load(cell, o->from_input, gate, at) + load(cell, o->from_state, gate, at);
}

static vf32 lstm_gate(const bv_cell *cell, const bv_cell_operands *o, int64_t gate, int64_t at,
                      vf32 state) {
    const vf32 sum = gate_sum(cell, o, gate, at);
    return activate(cell, 0,
                    o->peepholes ? vf32_fma(load(cell, o->peepholes, gate, at), state, sum) : sum);
}

static vf32 advance_lstm(const bv_cell *cell, const bv_cell_operands *o, int64_t at) {
    enum { INPUT, OUTPUT, FORGET, CANDIDATE };
    vf32 state = load(cell, o->cell, 0, at);
    const vf32 input = lstm_gate(cell, o, INPUT, at, state);
    const vf32 forget = cell->couples_gates ? 1 - input : lstm_gate(cell, o, FORGET, at, state);
    state = vf32_fma(forget, state, input * activate(cell, 1, gate_sum(cell, o, CANDIDATE, at)));
    vf32_store_part(o->cell + at, state, cell->hidden - at);
    const vf32 output = lstm_gate(cell, o, OUTPUT, at, state);
    activate_vectors(cell->activations[2], &state, 1);
    return output * state;
}

enum { GRU_UPDATE, GRU_RESET, GRU_CANDIDATE };

static vf32 advance_gru(const bv_cell *cell, const bv_cell_operands *o, int64_t at) {
    const vf32 update = activate(cell, 0, gate_sum(cell, o, GRU_UPDATE, at));
    vf32 product = load(cell, o->from_state, GRU_CANDIDATE, at);
    if (cell->resets_product)
        product *= activate(cell, 0, gate_sum(cell, o, GRU_RESET, at));
    const vf32 candidate =
        activate(cell, 1, load(cell, o->from_input, GRU_CANDIDATE, at) + product);
    return vf32_fma(update, load(cell, o->hidden, 0, at), (1 - update) * candidate);
}

static void advance(const bv_cell *cell, const bv_cell_operands *o) {
    for (int64_t at = 0; at < cell->hidden; at += V_LANES) {
        const vf32 hidden = cell->kind == BV_CELL_LSTM ? advance_lstm(cell, o, at)
                            : cell->kind == BV_CELL_GRU
                                ? advance_gru(cell, o, at)
                                : activate(cell, 0, gate_sum(cell, o, 0, at));
        vf32_store_part(o->hidden + at, hidden, cell->hidden - at);
    }
}

static void reset(const bv_cell *cell, const bv_cell_operands *o, float *out) {
    for (int64_t at = 0; at < cell->hidden; at += V_LANES) {
        const vf32 gate = activate(cell, 0, gate_sum(cell, o, GRU_RESET, at));
        vf32_store_part(out + at, gate * load(cell, o->hidden, 0, at), cell->hidden - at);
    }
}

const bv_cell_kernels BV_TIERED(bv_cell_kernels) = {advance, reset};

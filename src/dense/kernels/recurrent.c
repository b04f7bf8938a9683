#include "dense/kernels/recurrent.h"

#include "dense/kernels/activate.h"

enum { MOST_VECTORS = V_LANES > 1 ? 16 : 2, MOST_UNITS = MOST_VECTORS * V_LANES };

/* The units that take each stage together, so that their activations overlap. */
typedef struct units {
    const bv_recurrent_cell *cell;
    const bv_cell_operands *o;
    int64_t first, vectors;
} units;

static units units_from(const bv_recurrent_cell *cell, const bv_cell_operands *o, int64_t first) {
    return (units){cell, o, first,
                   bv_min(MOST_VECTORS, bv_ceil_div(cell->hidden - first, V_LANES))};
}

/* Vector v of part `index`. */
BV_INLINE vf32 load(const units *u, const float *parts, int64_t index, int64_t v) {
    const int64_t at = u->first + v * V_LANES;
    return vf32_load_part(parts + index * u->cell->hidden + at, u->cell->hidden - at);
}

BV_INLINE void store(const units *u, float *to, int64_t v, vf32 x) {
    const int64_t at = u->first + v * V_LANES;
    vf32_store_part(to + at, x, u->cell->hidden - at);
}

static void activate(const units *u, int which, vf32 *x) {
    for (int64_t v = 0; v < u->vectors; v++)
        x[v] = vf32_clamp(x[v], -u->cell->clip, u->cell->clip);
    activate_vectors(u->cell->activations[which], x, u->vectors);
}

/* With `peepholes`, it also sees an LSTM's cell. */
static void compute_gate(const units *u, int64_t gate, int which, const float *peepholes, vf32 *x) {
    for (int64_t v = 0; v < u->vectors; v++) {
        x[v] = load(u, u->o->from_input, gate, v) + load(u, u->o->from_state, gate, v);
        if (peepholes)
            x[v] = vf32_fma(load(u, peepholes, gate, v), load(u, u->o->cell, 0, v), x[v]);
    }
    activate(u, which, x);
}

static void advance_lstm(const units *u, vf32 *hidden) {
    enum { INPUT, OUTPUT, FORGET, CANDIDATE };
    const bv_cell_operands *o = u->o;
    const bool is_coupled = u->cell->couples_gates;
    vf32 input[MOST_VECTORS], forget[MOST_VECTORS], state[MOST_VECTORS];
    compute_gate(u, INPUT, 0, o->peepholes, input);
    if (!is_coupled)
        compute_gate(u, FORGET, 0, o->peepholes, forget);
    compute_gate(u, CANDIDATE, 1, NULL, state);
    for (int64_t v = 0; v < u->vectors; v++) {
        state[v] = vf32_fma(is_coupled ? 1 - input[v] : forget[v], load(u, o->cell, 0, v),
                            input[v] * state[v]);
        store(u, o->cell, v, state[v]);
    }
    compute_gate(u, OUTPUT, 0, o->peepholes, hidden);
    activate_vectors(u->cell->activations[2], state, u->vectors);
    for (int64_t v = 0; v < u->vectors; v++)
        hidden[v] *= state[v];
}

enum { GRU_UPDATE, GRU_RESET, GRU_CANDIDATE };

static void advance_gru(const units *u, vf32 *hidden) {
    const bv_cell_operands *o = u->o;
    const bool resets = u->cell->resets_product;
    vf32 update[MOST_VECTORS], candidate[MOST_VECTORS];
    compute_gate(u, GRU_UPDATE, 0, NULL, update);
    if (resets)
        compute_gate(u, GRU_RESET, 0, NULL, candidate);
    for (int64_t v = 0; v < u->vectors; v++) {
        const vf32 product = load(u, o->from_state, GRU_CANDIDATE, v);
        candidate[v] =
            load(u, o->from_input, GRU_CANDIDATE, v) + (resets ? product * candidate[v] : product);
    }
    activate(u, 1, candidate);
    for (int64_t v = 0; v < u->vectors; v++)
        hidden[v] = vf32_fma(update[v], load(u, o->hidden, 0, v), (1 - update[v]) * candidate[v]);
}

static void advance(const bv_recurrent_cell *cell, const bv_cell_operands *o) {
    for (int64_t first = 0; first < cell->hidden; first += MOST_UNITS) {
        const units u = units_from(cell, o, first);
        vf32 hidden[MOST_VECTORS];
        if (cell->kind == BV_CELL_LSTM)
            advance_lstm(&u, hidden);
        else if (cell->kind == BV_CELL_GRU)
            advance_gru(&u, hidden);
        else
            compute_gate(&u, 0, 0, NULL, hidden);
        for (int64_t v = 0; v < u.vectors; v++)
            store(&u, o->hidden, v, hidden[v]);
    }
}

static void reset(const bv_recurrent_cell *cell, const bv_cell_operands *o, float *out) {
    for (int64_t first = 0; first < cell->hidden; first += MOST_UNITS) {
        const units u = units_from(cell, o, first);
        vf32 gate[MOST_VECTORS];
        compute_gate(&u, GRU_RESET, 0, NULL, gate);
        for (int64_t v = 0; v < u.vectors; v++)
            store(&u, out, v, gate[v] * load(&u, o->hidden, 0, v));
    }
}

const bv_cell_kernels BV_TIERED(bv_cell_kernels) = {advance, reset};

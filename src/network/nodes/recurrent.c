/* LSTM, GRU and RNN. One product takes all the inputs, and one step then walks the sequences.
 *
 * With `is_packed`, W and R keep their shapes, but hold each direction's transpose as the panels of
 * dense/panels.h. The hidden size is then a multiple of 16. */
#include "dense/recurrent.h"

#include <math.h>
#include <strings.h>

#include "network/nodes/indexing.h"

enum { DATA, WEIGHTS, RECURRENCE, BIAS, LENGTHS, FIRST_HIDDEN, FIRST_CELL, PEEPHOLES, INPUTS };
enum { FORWARD, REVERSE, BIDIRECTIONAL };

/* ---- Attributes ---- */

typedef struct activation_reader {
    const char *names; /* joined by commas */
    const bevel_attribute *parameters[2];
    int64_t taken[2];
} activation_reader;

static bevel_status next_activation(bevel_context *context, activation_reader *reader,
                                    bv_activation *activation) {
    static const struct {
        const char *name;
        int parameters;
        bv_activation activation;
    } known[] = {
        {"Sigmoid", 0, {BV_ACTIVATION_SIGMOID}},
        {"Tanh", 0, {BV_ACTIVATION_TANH}},
        {"Relu", 0, {BV_ACTIVATION_CLAMP, 0, INFINITY}},
        {"LeakyRelu", 1, {BV_ACTIVATION_LEAKY_RELU, 0.01F}},
        {"HardSigmoid", 2, {BV_ACTIVATION_HARD_SIGMOID, 0.2F, 0.5F}},
    };
    const char *name = reader->names;
    const size_t length = strcspn(name, ",");
    reader->names += length + (name[length] == ',');
    for (int i = 0; i < BV_COUNT(known); i++) {
        if (strlen(known[i].name) != length || strncasecmp(name, known[i].name, length) != 0)
            continue;
        *activation = known[i].activation;
        for (int k = 0; k < known[i].parameters; k++)
            if (reader->parameters[k] && reader->taken[k] < reader->parameters[k]->count)
                *(k == 0 ? &activation->alpha : &activation->beta) =
                    ((const float *)reader->parameters[k]->values)[reader->taken[k]++];
        return BEVEL_OK;
    }
    return BV_FAIL(context, BEVEL_ERROR_VALUE, "the activation '%.*s' is not supported",
                   (int)bv_min((int64_t)length, 40), name);
}

static bevel_status read_cells(bevel_context *context, const bv_node *node, int directions,
                               int64_t hidden, bv_recurrent_cell cells[2]) {
    static const char *const defaults[] = {
        [BV_CELL_RNN] = "Tanh,Tanh",
        [BV_CELL_GRU] = "Sigmoid,Tanh,Sigmoid,Tanh",
        [BV_CELL_LSTM] = "Sigmoid,Tanh,Tanh,Sigmoid,Tanh,Tanh",
    };
    const bv_cell_kind kind = (bv_cell_kind)node->kind->variant;
    activation_reader reader = {
        bv_text_attribute(node, "activations", defaults[kind]),
        {bv_find_attribute(node, "activation_alpha"), bv_find_attribute(node, "activation_beta")}};
    for (int d = 0; d < directions; d++) {
        cells[d] = (bv_recurrent_cell){kind, hidden, bv_float_attribute(node, "clip", INFINITY),
                                       bv_int_attribute(node, "input_forget", 0) != 0,
                                       bv_int_attribute(node, "linear_before_reset", 0) != 0};
        for (int i = 0; i < (kind == BV_CELL_LSTM ? 3 : kind == BV_CELL_GRU ? 2 : 1); i++)
            BV_TRY(next_activation(context, &reader, &cells[d].activations[i]));
    }
    return BEVEL_OK;
}

/* ---- Steps ---- */

enum { DIRECTION_OPERANDS = 8 };

/* The lengths come first, and then the operands of each direction. */
static bevel_status run_layer(bevel_context *context, const void *argument, const bv_view *operands,
                              void *scratch) {
    const bv_recurrent_plan *plan = argument;
    const bv_view *lengths = &operands[0];
    const int64_t steps = plan->steps;
    for (int64_t i = 0; i < lengths->count; i++) {
        const int64_t length = bv_load_index(BV_I32, lengths->data + 4 * i);
        if (length < 0 || length > steps)
            return BV_FAIL(context, BEVEL_ERROR_VALUE,
                           "'%.100s' holds %" PRId64 ", expected 0 to %" PRId64, lengths->name,
                           length, steps);
    }
    bv_recurrent_operands o[2];
    const bv_view *own = operands + 1;
    for (int d = 0; d < plan->directions; d++, own += DIRECTION_OPERANDS)
        o[d] = (bv_recurrent_operands){(const int32_t *)lengths->data,
                                       (const float *)own[0].data,
                                       {(const float *)own[1].data, (const float *)own[2].data},
                                       (const float *)own[3].data,
                                       (const float *)own[4].data,
                                       (float *)own[5].data,
                                       (float *)own[6].data,
                                       (float *)own[7].data};
    bv_run_recurrent(context, plan, o, scratch);
    return BEVEL_OK;
}

/* Of a value whose first axis is the direction, without that axis. */
static bevel_status of_direction(bv_planner *p, const bv_value *x, int direction, bv_value *out) {
    *out = *x;
    if (!bv_is_given(x))
        return BEVEL_OK;
    *out = bv_sliced(x, 0, direction, 1, 1);
    return bv_reshape(p, out, x->view.ndim - 1, x->view.shape + 1, out);
}

/* Rows of a [gates, depth] matrix, as the panels of its transpose. */
static bevel_status pack(bv_planner *p, bool is_packed, const bv_value *matrix, int64_t first,
                         int64_t count, bv_value *panels) {
    *panels = bv_sliced(matrix, 0, first, count, 1);
    if (is_packed) {
        BV_TRY(bv_in_order(p, panels, NULL, panels));
        return bv_reshape(p, panels, 3,
                          (int64_t[]){count / BV_PANEL, matrix->view.shape[1], BV_PANEL}, panels);
    }
    *panels = bv_permuted(panels, (int[]){1, 0});
    return bv_apply(p, &(bv_application){"PackMatrix", BV_OPERANDS(panels)}, panels);
}

/* `in` and `state` are time-major, and the latter's first axis is the direction. */
static bevel_status plan_direction(bv_planner *p, bool is_packed, const bv_value *in,
                                   const bv_value state[3], int direction,
                                   const bv_recurrent_plan *plan, bv_value *operands) {
    bv_value own[INPUTS], results[3], gates, panels[2], bias = {0};
    BV_TRY(of_direction(p, &in[WEIGHTS], direction, &own[WEIGHTS]));
    BV_TRY(of_direction(p, &in[RECURRENCE], direction, &own[RECURRENCE]));
    BV_TRY(of_direction(p, &in[BIAS], direction, &own[BIAS]));
    BV_TRY(of_direction(p, &in[PEEPHOLES], direction, &own[PEEPHOLES]));
    for (int i = 0; i < 3; i++)
        BV_TRY(of_direction(p, &state[i], direction, &results[i]));

    const int64_t width = own[WEIGHTS].view.shape[0], first = plan->products[0].matmul.columns;
    BV_TRY(pack(p, is_packed, &own[WEIGHTS], 0, width, &panels[0]));
    if (bv_is_given(&own[BIAS])) {
        BV_TRY(bv_in_order(p, &own[BIAS], NULL, &own[BIAS]));
        bias = bv_sliced(&own[BIAS], 0, 0, width, 1);
        own[BIAS] = bv_sliced(&own[BIAS], 0, width, width, 1);
    }
    BV_TRY(bv_apply(p,
                    &(bv_application){"Linear", BV_OPERANDS(&in[DATA], &panels[0], &bias),
                                      BV_ATTRIBUTES(BV_INT("columns", width))},
                    &gates));
    BV_TRY(bv_in_order(p, &gates, NULL, &gates));
    BV_TRY(pack(p, is_packed, &own[RECURRENCE], 0, first, &panels[0]));
    BV_TRY(pack(p, is_packed, &own[RECURRENCE], first, width - first, &panels[1]));
    if (bv_is_given(&own[PEEPHOLES]))
        BV_TRY(bv_in_order(p, &own[PEEPHOLES], NULL, &own[PEEPHOLES]));
    const bv_value all[DIRECTION_OPERANDS] = {gates,          panels[0],  panels[1],  own[BIAS],
                                              own[PEEPHOLES], results[0], results[1], results[2]};
    memcpy(operands, all, sizeof all);
    return BEVEL_OK;
}

static bevel_status emit_layer(bv_planner *p, bool is_packed, const bv_value *in,
                               const bv_value state[3], bv_recurrent_plan *plan) {
    bv_value values[1 + 2 * DIRECTION_OPERANDS] = {in[LENGTHS]}, *own = values + 1;
    const bv_value *operands[BV_COUNT(values)];
    bv_plan_recurrent(bv_context_of(p), plan);
    if (bv_is_given(values))
        BV_TRY(bv_in_order(p, values, NULL, values));
    for (int d = 0; d < plan->directions; d++, own += DIRECTION_OPERANDS)
        BV_TRY(plan_direction(p, is_packed, in, state, d, plan, own));
    for (int i = 0; i < BV_COUNT(values); i++)
        operands[i] = &values[i];
    return bv_emit(
        p, &(bv_step_spec){run_layer, BV_PLAN(*plan), plan->scratch, BV_COUNT(values), operands});
}

static bevel_status expect(bv_planner *p, const bv_value *x, bv_type type, int ndim,
                           const int64_t *shape, const char *meaning) {
    if (!bv_is_given(x))
        return BEVEL_OK;
    BV_TRY(bv_expect_type(p, x, type));
    return bv_expect_shape(bv_context_of(p), &x->view, ndim, shape, meaning);
}

static bevel_status check_inputs(bv_planner *p, const bv_value *in, int64_t directions,
                                 int64_t hidden, int64_t width) {
    const int64_t batch = in->view.shape[1], features = in->view.shape[2];
    BV_TRY(expect(p, &in[WEIGHTS], BV_F32, 3, (int64_t[]){directions, width, features},
                  "[directions, gates * hidden, features]"));
    BV_TRY(expect(p, &in[RECURRENCE], BV_F32, 3, (int64_t[]){directions, width, hidden},
                  "[directions, gates * hidden, hidden]"));
    BV_TRY(expect(p, &in[BIAS], BV_F32, 2, (int64_t[]){directions, bv_product(2, width)},
                  "[directions, 2 * gates * hidden]"));
    BV_TRY(expect(p, &in[LENGTHS], BV_I32, 1, &batch, "[N]"));
    for (int i = FIRST_HIDDEN; i <= FIRST_CELL; i++)
        BV_TRY(expect(p, &in[i], BV_F32, 3, (int64_t[]){directions, batch, hidden},
                      "[directions, N, hidden]"));
    return expect(p, &in[PEEPHOLES], BV_F32, 2, (int64_t[]){directions, 3 * hidden},
                  "[directions, 3 * hidden]");
}

static bevel_status plan_recurrent(bv_planner *p, const bv_node *node, const bv_value *given,
                                   bv_value *out) {
    static const char *const names[] = {"forward", "reverse", "bidirectional", NULL};
    static const int swapped[] = {1, 0, 2};
    bevel_context *context = bv_context_of(p);
    const bool is_batch_major = bv_int_attribute(node, "layout", 0) != 0;
    bv_value in[INPUTS] = {0}, state[3], zero;
    bv_recurrent_cell cells[2];
    int direction;
    memcpy(in, given, node->input_count * sizeof *in);
    BV_TRY(bv_choice_attribute(context, node, "direction", names, &direction));
    BV_TRY(bv_expect_type(p, in, BV_F32));
    for (int i = DATA; i <= RECURRENCE; i++)
        BV_TRY(bv_expect_dims(p, &in[i], 3, 3));
    for (int i = 0; i < INPUTS && is_batch_major; i++)
        if ((i == DATA || i == FIRST_HIDDEN || i == FIRST_CELL) && bv_is_given(&in[i]) &&
            in[i].view.ndim == 3)
            in[i] = bv_permuted(&in[i], swapped);
    const int directions = direction == BIDIRECTIONAL ? 2 : 1;
    const int64_t steps = in->view.shape[0], batch = in->view.shape[1];
    const int64_t hidden = in[RECURRENCE].view.shape[2];
    BV_TRY(read_cells(context, node, directions, hidden, cells));
    BV_TRY(check_inputs(p, in, directions, hidden, hidden * bv_gate_count(cells->kind)));
    const bool is_packed = bv_int_attribute(node, "is_packed", 0);
    if (is_packed && hidden % BV_PANEL != 0)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "its weights are packed, but the hidden size %" PRId64
                       " is not a multiple of 16",
                       hidden);

    /* The directions of a step lie side by side, as the next layer wants them. */
    const int64_t shape[] = {directions, batch, hidden};
    BV_TRY(bv_new_value(p, BV_F32, 4, (int64_t[]){directions, steps, batch, hidden},
                        (int[]){1, 2, 0, 3}, &state[0]));
    BV_TRY(bv_known_value(p, BV_F32, 0, NULL, &(float){0}, &zero));
    BV_TRY(bv_broadcast(p, &zero, 3, shape, &zero));
    for (int i = 1; i < 3; i++) {
        const bv_value *first = &in[FIRST_HIDDEN + i - 1];
        BV_TRY(bv_new_value(p, BV_F32, 3, shape, NULL, &state[i]));
        BV_TRY(bv_copy_into(p, bv_is_given(first) ? first : &zero, &state[i]));
    }
    bv_recurrent_plan plan = {
        directions,          {cells[0], cells[directions - 1]}, steps, batch, directions * hidden,
        direction == REVERSE};
    if (state->view.count > 0)
        BV_TRY(emit_layer(p, is_packed, in, state, &plan));
    out[0] = bv_permuted(state, is_batch_major ? (int[]){2, 1, 0, 3} : (int[]){1, 0, 2, 3});
    for (int i = 1; i < node->output_count; i++)
        out[i] = is_batch_major ? bv_permuted(&state[i], swapped) : state[i];
    return BEVEL_OK;
}

#define COMMON                                                                                     \
    "activation_alpha:floats activation_beta:floats activations:text clip:float direction:text "   \
    "hidden_size:int layout:int is_packed:int"

const bv_node_kind bv_recurrent_nodes[] = {
    {"GRU", plan_recurrent, 3, 6, 2, COMMON " linear_before_reset:int", BV_CELL_GRU},
    {"LSTM", plan_recurrent, 3, 8, 3, COMMON " input_forget:int", BV_CELL_LSTM},
    {"RNN", plan_recurrent, 3, 6, 2, COMMON, BV_CELL_RNN},
    {0},
};

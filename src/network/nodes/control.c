/* If and Loop. The branch that is taken, and each trip, is planned in place. A condition that comes
 * from the data is a guard, so the rest is planned again when it changes. */
#include "network/nodes/indexing.h"

enum { MOST_TRIPS = 10000, MOST_RESULTS = 1 << 20 /* of all the trips */ };

static bevel_status expect_ports(bv_planner *p, const bv_graph *graph, int64_t inputs,
                                 int64_t outputs) {
    if (graph->inputs.count == inputs && graph->outputs.count == outputs)
        return BEVEL_OK;
    return BV_FAIL(bv_context_of(p), BEVEL_ERROR_VALUE,
                   "a subgraph has %" PRId64 " inputs and %" PRId64 " outputs, expected %" PRId64
                   " and %" PRId64,
                   graph->inputs.count, graph->outputs.count, inputs, outputs);
}

static bevel_status read_condition(bv_planner *p, const bv_value *x, bool *holds) {
    double number = 0;
    BV_TRY(bv_expect_type(p, x, BV_BOOL));
    BV_TRY(bv_read_number(p, x, &number));
    *holds = number != 0;
    return BEVEL_OK;
}

static bevel_status plan_if(bv_planner *p, const bv_node *node, const bv_value *in, bv_value *out) {
    bool holds;
    BV_TRY(read_condition(p, in, &holds));
    const bv_graph *branch = bv_graph_attribute(node, holds ? "then_branch" : "else_branch");
    BV_TRY(expect_ports(p, branch, 0, node->output_count));
    return bv_apply_graph(p, branch, NULL, out);
}

/* ---- Loop ---- */

/* The scan outputs of one trip. */
typedef struct trip {
    struct trip *previous;
    bv_value slices[];
} trip;

/* Scan output `index` of all the trips. Without any, not even its type is known. */
static bevel_status stack(bv_planner *p, const trip *last, int64_t trips, int index,
                          bv_value *out) {
    bevel_shape shape = {.ndim = 1, .sizes = {trips}};
    if (!last)
        return bv_new_value(p, BV_F32, 1, shape.sizes, NULL, out);
    const bv_view *like = &last->slices[index].view;
    BV_TRY(bv_append_sizes(p, &shape, like->shape, like->ndim));
    BV_TRY(bv_new_value(p, like->type, shape.ndim, shape.sizes, NULL, out));
    for (const trip *t = last; t; t = t->previous) {
        const bv_value *slice = &t->slices[index];
        bv_value to = bv_sliced(out, 0, --trips, 1, 1);
        BV_TRY(bv_expect_type(p, slice, like->type));
        BV_TRY(bv_expect_shape(bv_context_of(p), &slice->view, like->ndim, like->shape,
                               "as in the last trip"));
        BV_TRY(bv_reshape(p, &to, like->ndim, like->shape, &to));
        BV_TRY(bv_copy_into(p, slice, &to));
    }
    return BEVEL_OK;
}

/* The body takes the trip's number, the condition and the carried values. It gives the condition,
 * the carried values and the scan outputs. */
static bevel_status plan_loop(bv_planner *p, const bv_node *node, const bv_value *in,
                              bv_value *out) {
    bevel_context *context = bv_context_of(p);
    const bv_graph *body = bv_graph_attribute(node, "body");
    const int carried = (int)bv_max(node->input_count - 2, 0);
    const int scans = (int)bv_max(body->outputs.count - 1 - carried, node->output_count - carried);
    BV_TRY(expect_ports(p, body, 2 + carried, 1 + carried + bv_max(scans, 0)));
    bv_value *state, *results;
    BV_TRY(bv_scratch_take_zeroed(context, 2 + carried, sizeof *state, &state));
    BV_TRY(bv_scratch_take(context, 1 + carried + scans, sizeof *results, &results));
    for (int i = 0; i < node->input_count; i++) {
        if (i >= 2 && !bv_is_given(&in[i]))
            return BV_FAIL(context, BEVEL_ERROR_VALUE, "its input %d is missing", i);
        state[i] = in[i];
    }
    int64_t limit = INT64_MAX, trips = 0;
    BV_TRY(bv_read_ints(p, &state[0], 1, &limit, &(int){0}));
    const bool has_condition = bv_is_given(&state[1]);
    if (!has_condition)
        BV_TRY(bv_known_value(p, BV_BOOL, 0, NULL, &(uint8_t){1}, &state[1]));

    const int64_t most = bv_min(MOST_TRIPS, MOST_RESULTS / body->outputs.count);
    trip *last = NULL, *next;
    for (bool goes_on = true; trips < limit; trips++) {
        if (has_condition)
            BV_TRY(read_condition(p, &state[1], &goes_on));
        if (!goes_on)
            break;
        if ((has_condition ? trips + 1 : limit) > most)
            return BV_FAIL(context, BEVEL_ERROR_OVERFLOW, "it takes more than %" PRId64 " trips",
                           most);
        BV_TRY(bv_known_value(p, BV_I64, 0, NULL, &trips, &state[0]));
        BV_TRY(bv_apply_graph(p, body, state, results));
        memcpy(state + 1, results, (1 + carried) * sizeof *state);
        BV_TRY(
            bv_scratch_take(context, 1, (int64_t)(sizeof *next + scans * sizeof *results), &next));
        next->previous = last;
        memcpy(next->slices, results + 1 + carried, scans * sizeof *results);
        last = next;
    }
    for (int i = 0; i < node->output_count; i++)
        if (i < carried)
            out[i] = state[2 + i];
        else
            BV_TRY(stack(p, last, trips, i - carried, &out[i]));
    return BEVEL_OK;
}

const bv_node_kind bv_control_nodes[] = {
    {"If", plan_if, 1, 1, BV_MANY, "else_branch:graph! then_branch:graph!"},
    {"Loop", plan_loop, 0, BV_MANY, BV_MANY, "body:graph!"},
    {0},
};

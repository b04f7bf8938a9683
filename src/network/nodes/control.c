/* If, Loop and Scan. The branch that is taken, and each trip, is planned in place. A condition that
 * comes from the data is a guard, so the rest is planned again when it changes. */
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

static bevel_status record_trip(bv_planner *p, const bv_value *slices, int count, trip **last) {
    trip *next;
    BV_TRY(bv_scratch_take(bv_context_of(p), 1, (int64_t)(sizeof *next + count * sizeof *slices),
                           &next));
    next->previous = *last;
    memcpy(next->slices, slices, count * sizeof *slices);
    *last = next;
    return BEVEL_OK;
}

static bevel_status check_trips(bv_planner *p, const bv_graph *body, int64_t trips) {
    const int64_t most = bv_min(MOST_TRIPS, MOST_RESULTS / bv_max(body->outputs.count, 1));
    return trips <= most ? BEVEL_OK
                         : BV_FAIL(bv_context_of(p), BEVEL_ERROR_OVERFLOW,
                                   "it takes more than %" PRId64 " trips", most);
}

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

    trip *last = NULL;
    for (bool goes_on = true; trips < limit; trips++) {
        if (has_condition)
            BV_TRY(read_condition(p, &state[1], &goes_on));
        if (!goes_on)
            break;
        BV_TRY(check_trips(p, body, has_condition ? trips + 1 : limit));
        BV_TRY(bv_known_value(p, BV_I64, 0, NULL, &trips, &state[0]));
        BV_TRY(bv_apply_graph(p, body, state, results));
        memcpy(state + 1, results, (1 + carried) * sizeof *state);
        BV_TRY(record_trip(p, results + 1 + carried, scans, &last));
    }
    for (int i = 0; i < node->output_count; i++)
        if (i < carried)
            out[i] = state[2 + i];
        else
            BV_TRY(stack(p, last, trips, i - carried, &out[i]));
    return BEVEL_OK;
}

/* ---- Scan ---- */

static int64_t entry_of(const bv_node *node, const char *name, int index) {
    const int64_t *values;
    return index < bv_ints_attribute(node, name, &values) ? values[index] : 0;
}

static bevel_status slice_input(bv_planner *p, const bv_node *node, int index, const bv_value *x,
                                int64_t trips, int64_t at, bv_value *slice) {
    int axis;
    BV_TRY(bv_read_axis(p, x->view.ndim, entry_of(node, "scan_input_axes", index), &axis));
    if (x->view.shape[axis] != trips)
        return BV_FAIL(bv_context_of(p), BEVEL_ERROR_VALUE,
                       "'%.100s' has %" PRId64 " steps, but the first scanned input has %" PRId64,
                       x->view.name, x->view.shape[axis], trips);
    const bool is_reversed = entry_of(node, "scan_input_directions", index);
    *slice = bv_sliced(x, axis, is_reversed ? trips - 1 - at : at, 1, 1);
    bv_drop_axes(&slice->view, 1U << axis);
    return BEVEL_OK;
}

/* From trips along the first axis. */
static bevel_status place_output(bv_planner *p, const bv_node *node, int index, bv_value *y) {
    int axis, axes[BEVEL_MAX_DIMS];
    BV_TRY(bv_read_axis(p, y->view.ndim, entry_of(node, "scan_output_axes", index), &axis));
    if (entry_of(node, "scan_output_directions", index))
        *y = bv_sliced(y, 0, y->view.shape[0] - 1, y->view.shape[0], -1);
    for (int d = 0; d < y->view.ndim; d++)
        axes[d] = d == axis ? 0 : d + (d < axis);
    *y = bv_permuted(y, axes);
    return BEVEL_OK;
}

/* The body takes the carried values and a slice of each other input. It gives the carried values
 * and the scan outputs. */
static bevel_status plan_scan(bv_planner *p, const bv_node *node, const bv_value *in,
                              bv_value *out) {
    bevel_context *context = bv_context_of(p);
    const bv_graph *body = bv_graph_attribute(node, "body");
    const int64_t scanned = bv_int_attribute(node, "num_scan_inputs", 0);
    if (scanned < 1 || scanned > node->input_count)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "num_scan_inputs is %" PRId64 ", of %d inputs",
                       scanned, node->input_count);
    const int carried = node->input_count - (int)scanned;
    const int scans = (int)bv_max(bv_max(body->outputs.count, node->output_count) - carried, 0);
    BV_TRY(expect_ports(p, body, node->input_count, carried + scans));
    int axis;
    BV_TRY(bv_read_axis(p, in[carried].view.ndim, entry_of(node, "scan_input_axes", 0), &axis));
    const int64_t trips = in[carried].view.shape[axis];
    BV_TRY(check_trips(p, body, trips));
    bv_value *state, *results;
    BV_TRY(bv_scratch_take(context, node->input_count, sizeof *state, &state));
    BV_TRY(bv_scratch_take(context, carried + scans, sizeof *results, &results));
    memcpy(state, in, carried * sizeof *state);
    trip *last = NULL;
    for (int64_t at = 0; at < trips; at++) {
        for (int i = carried; i < node->input_count; i++)
            BV_TRY(slice_input(p, node, i - carried, &in[i], trips, at, &state[i]));
        BV_TRY(bv_apply_graph(p, body, state, results));
        memcpy(state, results, carried * sizeof *state);
        BV_TRY(record_trip(p, results + carried, scans, &last));
    }
    memcpy(out, state, bv_min(carried, node->output_count) * sizeof *out);
    for (int i = carried; i < node->output_count; i++) {
        BV_TRY(stack(p, last, trips, i - carried, &out[i]));
        BV_TRY(place_output(p, node, i - carried, &out[i]));
    }
    return BEVEL_OK;
}

const bv_node_kind bv_control_nodes[] = {
    {"If", plan_if, 1, 1, BV_MANY, "else_branch:graph! then_branch:graph!"},
    {"Loop", plan_loop, 0, BV_MANY, BV_MANY, "body:graph!", .sequence_inputs = BV_MANY},
    {"Scan", plan_scan, 1, BV_MANY, BV_MANY,
     "body:graph! num_scan_inputs:int! scan_input_axes:ints scan_input_directions:ints "
     "scan_output_axes:ints scan_output_directions:ints"},
    {0},
};

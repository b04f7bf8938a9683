/* Walks the graph with the inputs' shapes, and lets each node emit its steps. */
#include "core/copy.h"
#include "network/plan.h"
#include "network/row_chain.h"

enum {
    /* What planning may compute itself, and so keep with each plan. The rest is left to the runs.
     */
    MOST_KNOWN_BYTES = 32 << 20,
    /* Folding may make this much, and FOLD_GROWTH times a node's inputs: packing pads and Winograd
     * widens them. */
    FREELY_FOLDED_BYTES = 4 << 20,
    FOLD_GROWTH = 16,
    /* Of nodes and steps in one plan, in which loops are unrolled. */
    MOST_PLANNED = 1 << 20,
    MOST_GUARD_BYTES = 16 << 20,
};

struct bv_planner {
    bevel_context *context; /* whose scratch is the plan's memory meanwhile */
    bv_scratch *temporary;
    const bevel_network *network;
    bv_value *values; /* by edge id */
    const bv_node *node;
    int64_t node_index, planned;
    const bv_graph *graph; /* that holds the node being planned; NULL within bv_apply */
    bv_padding_state padding;

    bool eager; /* the node's inputs are known, so its steps run at once */
    bool over_budget;
    int64_t budget;         /* of known bytes */
    bevel_network *folding; /* then known values get blobs */
    bv_storage *with_blobs;

    const bv_execution *run;
    bv_step **end, **pending; /* the links after the last step, and before those not laid out */
    bv_step *last;
    bool follows_layer; /* the steps before the last are a layer and others that work by rows */
    int64_t step_count;
    bv_arena_layout layout;
    const bv_step *stale, *failed; /* while retracing the steps of a plan that have already run */
};

bv_padding_state *bv_padding_of(bv_planner *p) { return &p->padding; }

const bevel_network *bv_network_of(const bv_planner *p) { return p->network; }

/* ---- Values ---- */

static bevel_status new_storage(bv_planner *p, bv_storage fields, bv_storage **storage) {
    BV_TRY(bv_scratch_take(p->context, 1, sizeof fields, storage));
    **storage = fields;
    (*storage)->last_node = p->node_index;
    return BEVEL_OK;
}

static bevel_status new_known_storage(bv_planner *p, int64_t bytes, bv_storage **made) {
    BV_TRY(new_storage(p, (bv_storage){.where = BV_KNOWN, .bytes = bytes}, made));
    bv_storage *storage = *made;
    if (!p->folding)
        return bv_scratch_take(p->context, bytes, 1, &storage->data);
    BV_TRY(bv_new_blob(p->context, p->folding, bytes, &storage->blob));
    storage->data = storage->blob->data;
    storage->next = p->with_blobs;
    p->with_blobs = storage;
    return BEVEL_OK;
}

/* The failure is never seen: the node is planned again, for the runs. */
static bevel_status spend(bv_planner *p, int64_t bytes) {
    p->over_budget = bytes > p->budget;
    p->budget -= p->over_budget ? 0 : bytes;
    return p->over_budget ? BEVEL_ERROR_MEMORY : BEVEL_OK;
}

bevel_status bv_new_value(bv_planner *p, bv_type type, int ndim, const int64_t *shape,
                          const int *order, bv_value *out) {
    bv_value value = {.offset = 0};
    BV_TRY(bv_view_of_shape(p->context, "a result", type, ndim, shape, &value.view));
    bv_set_dense_strides(&value.view, order);
    const int64_t bytes = value.view.count * bv_type_size(type);
    if (p->eager)
        BV_TRY(spend(p, bytes));
    else
        BV_TRY(bv_check_network_memory(p->context, p->network, 0,
                                       bytes > p->run->arena->bytes ? bytes : 0));
    if (p->eager || bytes == 0)
        BV_TRY(new_known_storage(p, bytes, &value.storage));
    else
        BV_TRY(new_storage(p, (bv_storage){.where = BV_IN_ARENA, .at = -1, .bytes = bytes},
                           &value.storage));
    *out = value;
    return BEVEL_OK;
}

bevel_status bv_known_value(bv_planner *p, bv_type type, int ndim, const int64_t *shape,
                            const void *elements, bv_value *out) {
    bv_value value = {.offset = 0};
    BV_TRY(bv_view_of_shape(p->context, "a result", type, ndim, shape, &value.view));
    BV_TRY(new_known_storage(p, value.view.count * bv_type_size(type), &value.storage));
    if (value.view.count > 0)
        memcpy(value.storage->data, elements, value.storage->bytes);
    *out = value;
    return BEVEL_OK;
}

bool bv_is_known(const bv_value *x) { return x->storage->where == BV_KNOWN; }

bevel_status bv_sequence_value(bv_planner *p, bv_sequence sequence, bv_value *out) {
    bv_sequence *kept;
    BV_TRY(bv_scratch_take(p->context, 1, sizeof *kept, &kept));
    *kept = sequence;
    *out = (bv_value){{.name = "a sequence", .type = BV_U8, .count = 1}};
    return new_storage(p, (bv_storage){.where = BV_SEQUENCE, .sequence = kept}, &out->storage);
}

const bv_sequence *bv_sequence_of(const bv_value *x) {
    return bv_is_given(x) ? x->storage->sequence : NULL;
}

static bevel_status expect_tensor(bv_planner *p, const bv_value *x) {
    if (!x || !bv_sequence_of(x))
        return BEVEL_OK;
    return BV_FAIL(p->context, BEVEL_ERROR_TYPE, "'%.100s' is a sequence, expected a tensor",
                   x->view.name);
}

bool bv_is_spent(const bv_planner *p, const bv_value *x) {
    const bv_storage *storage = x->storage;
    return p->graph == &p->network->graph && storage->where == BV_IN_ARENA &&
           storage->last_node <= p->node_index &&
           storage->bytes == x->view.count * bv_type_size(x->view.type);
}

static bevel_status value_of_constant(bv_planner *p, const bv_edge *edge, bv_value *value) {
    const struct bv_address_range range = bv_range_of(edge->constant);
    *value = (bv_value){*edge->constant};
    value->view.data = NULL;
    return new_storage(p,
                       (bv_storage){.where = BV_KNOWN,
                                    .data = edge->constant->data,
                                    .blob = edge->blob,
                                    .is_constant = true,
                                    .bytes = (int64_t)(range.end - range.begin)},
                       &value->storage);
}

/* ---- Steps ---- */

bevel_status bv_count_planned(bv_planner *p, int64_t count) {
    if ((p->planned += count) <= MOST_PLANNED)
        return BEVEL_OK;
    return BV_FAIL(p->context, BEVEL_ERROR_OVERFLOW,
                   "one run would take more than %d nodes and steps, with loops unrolled",
                   MOST_PLANNED);
}

static bevel_status run_now(bv_planner *p, const bv_step_spec *spec) {
    bv_view *views;
    void *scratch;
    const int64_t mark = p->temporary->in_use;
    BV_TRY(spend(p, spec->scratch > MOST_KNOWN_BYTES ? spec->scratch : 0));
    BV_TRY(bv_take_from(p->context, p->temporary, spec->operand_count, sizeof *views, &views));
    BV_TRY(bv_take_from(p->context, p->temporary, spec->scratch, 1, &scratch));
    for (int i = 0; i < spec->operand_count; i++) {
        const bv_value *x = spec->operands[i];
        views[i] = x && bv_is_given(x) ? x->view : (bv_view){.name = ""};
        if (x && bv_is_given(x)) {
            BV_ASSERT(bv_is_known(x));
            views[i].data = x->storage->data + x->offset;
        }
    }
    const bevel_status status = spec->run(p->context, spec->plan, views, scratch);
    bv_rewind_stack(p->temporary, mark);
    return status;
}

static bevel_status append_step(bv_planner *p, const bv_step_spec *spec, bv_step **made) {
    const int count = spec->operand_count;
    BV_TRY(bv_count_planned(p, 1));
    BV_TRY(bv_scratch_take(p->context, 1, sizeof **made, made));
    bv_step *step = *made;
    *step = (bv_step){.run = spec->run,
                      .plan = spec->plan,
                      .node = p->node,
                      .node_index = bv_min(p->node_index, bv_max(p->network->node_count - 1, 0)),
                      .operand_count = count,
                      .scratch = {.where = BV_IN_ARENA,
                                  .bytes = bv_min(spec->scratch, BV_MAX_BYTES),
                                  .last_step = p->step_count,
                                  .last_node = -1}};
    BV_TRY(bv_scratch_take(p->context, count, sizeof *step->operands, &step->operands));
    BV_TRY(bv_scratch_take(p->context, count, sizeof *step->places, &step->places));
    if (spec->plan_bytes > 0) {
        void *copy;
        BV_TRY(bv_scratch_take(p->context, spec->plan_bytes, 1, &copy));
        step->plan = memcpy(copy, spec->plan, spec->plan_bytes);
    }
    for (int i = 0; i < count; i++) {
        const bv_value *x = spec->operands[i];
        const bool is_given = x && bv_is_given(x);
        if (is_given && x->storage->padded)
            return BV_PADDING_IS_SEEN(p);
        BV_TRY(expect_tensor(p, x));
        step->operands[i] = is_given ? x->view : (bv_view){.name = ""};
        step->places[i] =
            is_given ? (struct bv_place){x->storage, x->offset} : (struct bv_place){0};
        if (is_given)
            x->storage->last_step = p->step_count;
    }
    const bv_row_work *before = p->last ? p->last->by_rows : NULL;
    p->follows_layer = before && (before->is_layer || p->follows_layer);
    p->last = step;
    p->step_count++;
    *p->end = step;
    p->end = &step->next;
    return BEVEL_OK;
}

bevel_status bv_emit(bv_planner *p, const bv_step_spec *spec) {
    bv_step *step;
    return p->eager ? run_now(p, spec) : append_step(p, spec, &step);
}

bevel_status bv_precompute(bv_planner *p, bv_type type, int ndim, const int64_t *shape,
                           const bv_step_spec *fill, bv_value *out) {
    bv_view view;
    BV_TRY(bv_view_of_shape(p->context, "a result", type, ndim, shape, &view));
    const bool was_eager = p->eager;
    p->eager |= view.count * bv_type_size(type) <= p->budget - fill->scratch;
    bevel_status status = bv_new_value(p, type, ndim, shape, NULL, out);
    if (status == BEVEL_OK)
        status = bv_emit(p, fill);
    p->eager = was_eager;
    return status;
}

bool bv_can_chain(const bv_planner *p, int64_t rows) {
    return !p->eager && rows >= (int64_t)BV_FEWEST_CHAINED_ROWS * p->context->threads;
}

bool bv_follows_layer(const bv_planner *p) { return !p->eager && p->follows_layer; }

bevel_status bv_offer_rows(bv_planner *p, const bv_row_work *work) {
    BV_ASSERT(bv_can_chain(p, work->rows) && p->last->operand_count <= BV_MOST_ROW_OPERANDS);
    bv_row_work *copy;
    void *plan;
    BV_TRY(bv_scratch_take(p->context, 1, sizeof *copy, &copy));
    BV_TRY(bv_scratch_take(p->context, work->plan_bytes, 1, &plan));
    *copy = *work;
    copy->plan = memcpy(plan, work->plan, work->plan_bytes);
    p->last->by_rows = copy;
    return BEVEL_OK;
}

/* Lays out the steps that are pending, and runs them unless the stale plan has. */
static bevel_status flush(bv_planner *p) {
    const bv_step *step = *p->pending;
    const int64_t kept = p->layout.bytes;
    bv_lay_out_arena(&p->layout, *p->pending, p->node_index);
    p->pending = p->end;
    if (p->stale)
        return BEVEL_OK;
    BV_TRY(bv_grow_arena(p->context, p->run, kept, p->layout.bytes));
    return bv_run_steps(p->context, p->run, &step);
}

static bevel_status take_snapshot(bevel_context *context, const void *plan, const bv_view *operands,
                                  void *scratch) {
    memcpy((void *)plan, operands->data, operands->count * bv_type_size(operands->type));
    return BEVEL_OK;
}

/* The stale plan's next guard has the answer, which the arena may no longer hold. */
static void retrace_guard(bv_planner *p, const bv_step *guard, void *snapshot) {
    while (p->stale->run)
        p->stale = p->stale->next;
    const bool has_failed = p->stale == p->failed;
    const bv_view *view = guard->operands;
    memcpy(snapshot, has_failed ? p->stale->operands->data : p->stale->plan,
           view->count * bv_type_size(view->type));
    p->stale = has_failed ? NULL : p->stale->next;
}

bevel_status bv_contents(bv_planner *p, const bv_value *x, void *pointer) {
    const int64_t bytes = x->view.count * bv_type_size(x->view.type);
    void *snapshot;
    if (bv_is_known(x) && bv_has_order(x, NULL)) {
        snapshot = x->storage->data + x->offset;
        memcpy(pointer, &snapshot, sizeof snapshot);
        return BEVEL_OK;
    }
    if (bytes > MOST_GUARD_BYTES)
        return BV_FAIL(p->context, BEVEL_ERROR_OVERFLOW,
                       "shapes depend on all %" PRId64 " elements of '%.100s', which is too many",
                       x->view.count, x->view.name);
    BV_TRY(bv_scratch_take(p->context, bytes, 1, &snapshot));
    memcpy(pointer, &snapshot, sizeof snapshot);
    if (bv_is_known(x) || bytes == 0) {
        bv_view from = x->view;
        from.data = bytes ? x->storage->data + x->offset : snapshot;
        const bv_view to = bv_dense_view(&from, from.type, snapshot);
        bv_copy(p->context, &from, &to);
        return BEVEL_OK;
    }
    bv_value dense;
    bv_step *guard;
    BV_TRY(bv_in_order(p, x, NULL, &dense));
    BV_TRY(append_step(p, &(bv_step_spec){take_snapshot, snapshot, BV_OPERANDS(&dense)}, &guard));
    BV_TRY(flush(p));
    guard->run = NULL;
    if (p->stale)
        retrace_guard(p, guard, snapshot);
    return BEVEL_OK;
}

/* ---- Nodes ---- */

/* A broadcast may stand for far more elements than it holds, and reading them takes time too. */
static bool is_cheaply_known(const bv_value *x) {
    return !bv_is_given(x) || (bv_is_known(x) && x->view.count <= FOLD_GROWTH * x->storage->bytes +
                                                                      FREELY_FOLDED_BYTES);
}

static bool can_run_now(const bv_node *node, const bv_value *in) {
    for (int i = 0; i < node->input_count; i++)
        if (!is_cheaply_known(&in[i]))
            return false;
    for (int i = 0; i < node->attribute_count; i++)
        if (bv_subgraph_at(node, i)) /* which may use any value around it */
            return false;
    return !node->kind->is_random;
}

static bevel_status plan_node(bv_planner *p, const bv_node *node, const bv_value *in,
                              bv_value *out) {
    const bool was_eager = p->eager;
    BV_TRY(bv_count_planned(p, 1));
    for (int i = node->kind->sequence_inputs; i < node->input_count; i++)
        BV_TRY(expect_tensor(p, &in[i]));
    p->eager = was_eager || can_run_now(node, in);
    bevel_status status =
        (p->padding.has_skipped ? bv_plan_on_live_rows : node->kind->plan)(p, node, in, out);
    if (status != BEVEL_OK && p->over_budget && !was_eager) {
        p->eager = p->over_budget = false;
        status = node->kind->plan(p, node, in, out);
    }
    p->eager = was_eager;
    return status;
}

/* Room for a node's inputs, which are all left out so far, and then its outputs. */
static bevel_status take_operands(bv_planner *p, const bv_node *node, bv_value **in,
                                  bv_value **out) {
    const int most = node->kind->most_inputs, inputs = most == BV_MANY ? node->input_count : most;
    BV_TRY(bv_take_from(p->context, p->temporary, inputs + node->output_count, sizeof **in, in));
    *out = *in + inputs;
    for (int i = 0; i < inputs + node->output_count; i++)
        (*in)[i].storage = NULL;
    return BEVEL_OK;
}

bevel_status bv_apply(bv_planner *p, const bv_application *a, bv_value *out) {
    const bv_node node = {.kind = bv_find_node_kind(a->kind),
                          .name = p->node->name,
                          .input_count = a->operand_count,
                          .output_count = a->output_count ? a->output_count : 1,
                          .attribute_count = a->attribute_count,
                          .attributes = (bevel_attribute *)a->attributes};
    BV_ASSERT(node.kind && node.input_count <= node.kind->most_inputs);
    BV_ASSERT(bv_check_attributes(p->context, node.kind, a->attributes, a->attribute_count) ==
              BEVEL_OK);
    const int64_t mark = p->temporary->in_use;
    bv_value *in, *results;
    BV_TRY(take_operands(p, &node, &in, &results));
    for (int i = 0; i < node.input_count; i++)
        if (a->operands[i] && bv_is_given(a->operands[i]))
            in[i] = *a->operands[i];
    const bv_graph *graph = p->graph;
    p->graph = NULL;
    const bevel_status status = plan_node(p, &node, in, results);
    p->graph = graph;
    BV_TRY(status);
    memcpy(out, results, node.output_count * sizeof *out);
    bv_rewind_stack(p->temporary, mark);
    return BEVEL_OK;
}

static bevel_status value_of(bv_planner *p, const bv_edge *edge, bv_value *value) {
    if (edge->constant)
        return value_of_constant(p, edge, value);
    *value = p->values[edge->id];
    return BEVEL_OK;
}

static void keep_until(const bv_value *value, int64_t node) {
    const bv_padded_rows *padded = value->storage->padded;
    bv_storage *storage = padded ? padded->rows.storage : value->storage;
    storage->last_node = bv_max(storage->last_node, node);
}

static bevel_status bind(bv_planner *p, const bv_edge *edge, const bv_value *value) {
    p->values[edge->id] = *value;
    if (*edge->name)
        p->values[edge->id].view.name = edge->name;
    const bv_sequence *sequence = bv_sequence_of(value);
    const int64_t items =
        sequence && edge->last_use > value->storage->last_node ? sequence->count : 0;
    for (int64_t i = 0; i < items; i++)
        keep_until(&sequence->items[i], edge->last_use);
    keep_until(value, edge->last_use);
    return bv_count_planned(p, items);
}

static bevel_status plan_graph_node(bv_planner *p, const bv_node *node) {
    const int64_t mark = p->temporary->in_use;
    bv_value *in, *out;
    BV_TRY(take_operands(p, node, &in, &out));
    for (int i = 0; i < node->input_count; i++)
        if (node->inputs[i])
            BV_TRY(value_of(p, node->inputs[i], &in[i]));
    p->node = node;
    BV_TRY(bv_blame(p->context, plan_node(p, node, in, out), node->kind->name, node->name));
    for (int i = 0; i < node->output_count; i++)
        BV_TRY(bind(p, node->outputs[i], &out[i]));
    bv_rewind_stack(p->temporary, mark);
    return BEVEL_OK;
}

bevel_status bv_apply_graph(bv_planner *p, const bv_graph *graph, const bv_value *in,
                            bv_value *out) {
    const bv_node *caller = p->node;
    BV_TRY(bv_count_planned(p, 1));
    for (int64_t i = 0; i < graph->inputs.count; i++)
        BV_TRY(bind(p, graph->inputs.edges[i], &in[i]));
    for (const bv_node *node = graph->first; node; node = node->next) {
        p->graph = graph;
        BV_TRY(plan_graph_node(p, node));
        p->node_index += graph == &p->network->graph;
    }
    for (int64_t i = 0; i < graph->outputs.count; i++)
        BV_TRY(value_of(p, graph->outputs.edges[i], &out[i]));
    p->node = caller ? caller : p->node;
    return BEVEL_OK;
}

/* ---- Whole plans ---- */

/* Dense, and in memory of the context's: an input's or the network's might go first. */
static bevel_status keep_output(bv_planner *p, bv_value *output) {
    BV_TRY(bv_restore_padding(p, output));
    if (output->storage->where != BV_IN_ARENA || !bv_has_order(output, NULL)) {
        const bv_value source = *output;
        BV_TRY(
            bv_new_value(p, source.view.type, source.view.ndim, source.view.shape, NULL, output));
        BV_TRY(bv_copy_into(p, &source, output));
    }
    output->storage->last_node = INT64_MAX;
    return BEVEL_OK;
}

/* Callers read an output as the type that its port declares. */
static bevel_status check_output(bv_planner *p, const bevel_port *port, const bv_value *output) {
    bv_type declared = output->view.type;
    if (port->dtype.bits)
        BV_TRY(bv_type_of(p->context, port->dtype, port->name, BV_ANY, &declared));
    if (declared == output->view.type)
        return BEVEL_OK;
    return BV_FAIL(p->context, BEVEL_ERROR_TYPE, "the output '%.100s' is declared as %s, but is %s",
                   port->name, bv_type_name(declared).letters,
                   bv_type_name(output->view.type).letters);
}

static bevel_status plan_network(bv_planner *p, bv_network_plan *plan) {
    const bv_graph *graph = &p->network->graph;
    bv_value *in;
    BV_TRY(bv_take_from(p->context, p->temporary, p->network->edge_count, sizeof *in, &p->values));
    BV_TRY(bv_take_from(p->context, p->temporary, graph->inputs.count, sizeof *in, &in));
    BV_TRY(bv_scratch_take(p->context, graph->inputs.count, sizeof(bv_view), &plan->inputs));
    BV_TRY(bv_scratch_take(p->context, graph->outputs.count, sizeof *in, &plan->outputs));
    BV_TRY(
        bv_scratch_take(p->context, graph->outputs.count, sizeof *plan->results, &plan->results));
    for (int64_t i = 0; i < graph->inputs.count; i++) {
        plan->inputs[i] = bv_dense_view(&p->run->inputs[i], p->run->inputs[i].type, NULL);
        in[i] = (bv_value){plan->inputs[i]};
        BV_TRY(new_storage(p, (bv_storage){.where = BV_OF_INPUT, .at = i}, &in[i].storage));
    }
    BV_TRY(bv_apply_graph(p, graph, in, plan->outputs));
    for (int64_t i = 0; i < graph->outputs.count; i++) {
        BV_TRY(check_output(p, &p->network->outputs[i], &plan->outputs[i]));
        BV_TRY(keep_output(p, &plan->outputs[i]));
    }
    p->node_index++;
    return flush(p);
}

static bevel_status attempt(bevel_context *context, const bv_execution *run,
                            const bv_network_plan *stale, const bv_step *failed,
                            bv_network_plan *plan, bv_padding_state *padding) {
    bv_scratch temporary = context->scratch;
    bv_planner planner = {.context = context,
                          .temporary = &temporary,
                          .network = run->network,
                          .padding = {plan->skipping, run->network->options.skip_padding},
                          .budget = MOST_KNOWN_BYTES,
                          .run = run,
                          .layout.threads = context->threads,
                          .end = &plan->steps,
                          .pending = &plan->steps,
                          .stale = stale ? stale->steps : NULL,
                          .failed = failed};
    bv_rewind_stack(&plan->memory, 0);
    bv_settle_stack(&plan->memory);
    plan->steps = NULL;
    context->scratch = plan->memory;
    const bevel_status status = plan_network(&planner, plan);
    plan->memory = context->scratch;
    context->scratch = temporary;
    *padding = planner.padding;
    return status;
}

bevel_status bv_plan_and_run(bevel_context *context, const bv_execution *run,
                             const bv_network_plan *stale, const bv_step *failed,
                             bv_network_plan *plan) {
    bv_padding_state padding;
    bool is_kept = true;
    plan->skipping = stale ? stale->skipping : BV_SKIP_BOTH_ENDS;
    bevel_status status = attempt(context, run, stale, failed, plan, &padding);
    while (status != BEVEL_OK && status != BEVEL_ERROR_INTERRUPTED &&
           status != BEVEL_ERROR_MEMORY && padding.has_skipped) {
        /* One odd mask must not decide which outputs are zero for later ones. */
        is_kept &= !(padding.is_asked && padding.failed_a_check);
        plan->skipping = padding.has_skipped_first ? BV_SKIP_TRAILING : BV_SKIP_NOTHING;
        status = attempt(context, run, NULL, NULL, plan, &padding);
    }
    plan->network_id = status == BEVEL_OK && is_kept ? run->network->id : 0;
    return status;
}

/* ---- Folding ---- */

static bevel_status fold(bv_planner *p, const bv_node *node, bool *folded) {
    bv_value *in, *out;
    BV_TRY(take_operands(p, node, &in, &out));
    for (int i = 0; i < node->input_count; i++)
        if (node->inputs[i]) {
            BV_TRY(value_of_constant(p, node->inputs[i], &in[i]));
            p->budget += FOLD_GROWTH * in[i].storage->bytes;
        }
    if (!can_run_now(node, in))
        return BEVEL_OK;
    const bevel_status status = plan_node(p, node, in, out);
    if (status != BEVEL_OK)
        return p->over_budget ? BEVEL_OK
                              : bv_blame(p->context, status, node->kind->name, node->name);
    if (bv_sequence_of(out))
        return BEVEL_OK;
    for (int i = 0; i < node->output_count; i++) {
        out[i].view.data = out[i].storage->data + out[i].offset;
        BV_TRY(bv_set_constant(p->context, p->folding, node->outputs[i], &out[i].view,
                               out[i].storage->blob));
    }
    *folded = true;
    return BEVEL_OK;
}

bevel_status bv_fold_node(bevel_context *context, bevel_network *network, const bv_node *node,
                          bool *folded) {
    bv_scratch temporary = {.allocator = context->allocator};
    bv_planner planner = {.context = context,
                          .temporary = &temporary,
                          .network = network,
                          .node = node,
                          .eager = true,
                          .budget = FREELY_FOLDED_BYTES,
                          .folding = network};
    const int64_t mark = bv_scratch_mark(context);
    *folded = false;
    const bevel_status status = fold(&planner, node, folded);
    for (const bv_storage *storage = planner.with_blobs; storage; storage = storage->next)
        bv_release_blob(network, storage->blob);
    bv_free_stack(&temporary);
    bv_scratch_rewind(context, mark);
    return status;
}

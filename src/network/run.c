/* bevel_network_run: checks the inputs, finds or makes their plan, and runs it. */
#include "network/run.h"

#include <stdio.h>

#include "core/allocator.h"
#include "core/copy.h"
#include "core/numbers.h"
#include "network/plan.h"

/* Inner networks are recommenders'. Their plans are small, and their shapes follow each history. */
enum { OUTER_PLANS = 16, INNER_PLANS = 64 };

/* A context's plans, of any networks, and their one arena. */
typedef struct runner {
    bv_cache cache;
    struct bv_arena arena;
    uint64_t runs;
    /* Another runner, or NULL, for the networks that the library runs as a part of other calls. So
     * the caller's outputs stay, and may be the inputs of such a call. */
    bv_cache *inner;
    bevel_context **subcontexts; /* or NULL */
    int subcontext_count;
    int plan_count;
    bv_network_plan plans[];
} runner;

static void destroy_runner(bevel_context *context, bv_cache *cache) {
    runner *r = (runner *)cache;
    if (r->inner)
        r->inner->destroy(context, r->inner);
    for (int i = 0; i < r->subcontext_count; i++) {
        bevel_context_trim(r->subcontexts[i]);
        context->allocator.release(context->allocator.user, r->subcontexts[i]);
    }
    if (r->subcontexts)
        context->allocator.release(context->allocator.user, (void *)r->subcontexts);
    for (int i = 0; i < r->plan_count; i++)
        bv_free_stack(&r->plans[i].memory);
    if (r->arena.data) {
        ASAN_UNPOISON_MEMORY_REGION(r->arena.data, r->arena.bytes);
        context->allocator.release(context->allocator.user, r->arena.data);
    }
    context->allocator.release(context->allocator.user, r);
}

static bevel_status runner_in(bevel_context *context, bv_cache **cache, int plans, runner **r) {
    if (!*cache) {
        BV_TRY(bv_allocate(context, (int64_t)(sizeof **r + plans * sizeof(bv_network_plan)), r));
        **r = (runner){.cache = {destroy_runner}, .plan_count = plans};
        for (int i = 0; i < plans; i++)
            (*r)->plans[i] = (bv_network_plan){.memory.allocator = context->allocator};
        *cache = &(*r)->cache;
    }
    *r = (runner *)*cache;
    return BEVEL_OK;
}

/* ---- Inputs ---- */

static bevel_status refuse_name(bevel_context *context, const bevel_network *network,
                                const char *name, const char *fault) {
    char list[BV_MESSAGE_SIZE / 2] = "";
    for (int64_t i = 0; i < network->graph.inputs.count; i++)
        snprintf(list + strlen(list), sizeof list - strlen(list), "%s'%s'", i ? ", " : "",
                 network->inputs[i].name);
    return BV_FAIL(context, BEVEL_ERROR_VALUE, "the input '%.100s' is %s: the network takes %s",
                   name, fault, *list ? list : "none");
}

static bevel_status check_shape(bevel_context *context, const bevel_port *port,
                                const bv_view *view) {
    bool fits = port->ndim < 0 || port->ndim == view->ndim;
    for (int d = 0; d < port->ndim && fits; d++)
        fits = port->shape[d] < 0 || port->shape[d] == view->shape[d];
    if (fits)
        return BEVEL_OK;
    char expected[BV_MESSAGE_SIZE / 2];
    bv_describe_shape(port, expected, sizeof expected);
    return BV_FAIL(context, BEVEL_ERROR_VALUE, "the input '%.100s' has shape %s, expected %s",
                   port->name, bv_shape_text(view->ndim, view->shape).letters, expected);
}

static bevel_status convert_integers(bevel_context *context, const bv_view *from,
                                     const bv_view *to) {
    const char *data;
    BV_TRY(bv_read(context, from, from->type, &data));
    const int64_t from_size = bv_type_size(from->type), to_size = bv_type_size(to->type);
    for (int64_t i = 0; i < from->count; i++) {
        const int64_t value = bv_load_integer(from->type, data + i * from_size);
        bv_store_integer(to->type, to->data + i * to_size, value);
        if (bv_load_integer(to->type, to->data + i * to_size) != value ||
            (value < 0 && (from->type | to->type) & BV_U64))
            return BV_FAIL(context, BEVEL_ERROR_OVERFLOW,
                           "element %" PRId64 " of the input '%.100s' does not fit its type, %s", i,
                           from->name, bv_type_name(to->type).letters);
    }
    return BEVEL_OK;
}

/* Makes it dense, of the port's type, and apart from the arena, which may hold the last outputs. */
static bevel_status read_input(bevel_context *context, const runner *r, const bevel_port *port,
                               const bevel_tensor *tensor, bv_view *input) {
    bv_type type;
    bv_view given;
    BV_TRY(bv_type_of(context, port->dtype, port->name, BV_ANY, &type));
    BV_TRY(bv_view_of(context, tensor, port->name, BV_ANY, &given));
    if (!(given.type & BV_FLOATS) != !(type & BV_FLOATS))
        return BV_FAIL(context, BEVEL_ERROR_TYPE, "the input '%.100s' has type %s, expected %s",
                       port->name, bv_type_name(given.type).letters, bv_type_name(type).letters);
    BV_TRY(check_shape(context, port, &given));
    const struct bv_address_range range = bv_range_of(&given);
    const uintptr_t arena = (uintptr_t)r->arena.data;
    const bool is_apart = range.end <= arena || range.begin >= arena + r->arena.bytes;
    *input = bv_dense_view(&given, type, given.data);
    if (given.type == type && bv_is_dense(&given) && is_apart)
        return BEVEL_OK;
    BV_TRY(bv_scratch_take(context, given.count, bv_type_size(type), &input->data));
    if (given.type != type && !(type & BV_FLOATS))
        return convert_integers(context, &given, input);
    if (given.type != type && !((given.type | type) & BV_F32)) { /* by way of float32 */
        void *floats;
        BV_TRY(bv_read(context, &given, BV_F32, &floats));
        given = bv_dense_view(&given, BV_F32, floats);
    }
    bv_copy(context, &given, input);
    return BEVEL_OK;
}

bevel_status bv_read_network_inputs(bevel_context *context, const bevel_network *network,
                                    const bevel_named_tensor *given, int64_t count,
                                    bv_view **inputs) {
    const int64_t expected = network->graph.inputs.count;
    runner *r;
    BV_TRY(runner_in(context, &context->networks, OUTER_PLANS, &r));
    BV_TRY(bv_check_list(context, given, count, BV_MOST_EDGES, "inputs"));
    BV_TRY(bv_scratch_take_zeroed(context, expected, sizeof **inputs, inputs));
    for (int64_t i = 0; i < count; i++) {
        const char *name = given[i].name;
        BV_TRY(bv_require(context, name, "an input's name"));
        const bevel_port *port = bv_named_item(&network->input_ports, name, (int64_t)strlen(name));
        bv_view *input = port ? &(*inputs)[port - network->inputs] : NULL;
        if (!input || input->name)
            return refuse_name(context, network, name, input ? "given twice" : "unknown");
        BV_TRY(read_input(context, r, port, &given[i].tensor, input));
    }
    for (int64_t i = 0; i < expected; i++)
        if (!(*inputs)[i].name)
            return refuse_name(context, network, network->inputs[i].name, "missing");
    return BEVEL_OK;
}

/* ---- Plans ---- */

enum { MOST_MENTIONED_INPUTS = 4 };

static bv_network_plan *find_plan(runner *r, const bv_execution *run) {
    for (bv_network_plan *plan = r->plans; plan < r->plans + r->plan_count; plan++) {
        bool fits = plan->network_id == run->network->id;
        for (int64_t i = 0; fits && i < run->network->graph.inputs.count; i++) {
            const bv_view *a = &plan->inputs[i], *b = &run->inputs[i];
            fits =
                a->ndim == b->ndim && memcmp(a->shape, b->shape, a->ndim * sizeof *a->shape) == 0;
        }
        if (fits)
            return plan;
    }
    return NULL;
}

static bv_network_plan *least_recently_run(runner *r) {
    bv_network_plan *oldest = r->plans;
    for (bv_network_plan *plan = r->plans; plan < r->plans + r->plan_count; plan++)
        if (plan->last_run < oldest->last_run ||
            (plan->last_run == oldest->last_run && plan->memory.blocks))
            oldest = plan;
    return oldest;
}

/* A node deep inside refuses sizes that follow from these, such as more tokens than positions. */
static bevel_status mention_inputs(bevel_context *context, const bv_execution *run,
                                   bevel_status status) {
    const int64_t count = bv_min(run->network->graph.inputs.count, MOST_MENTIONED_INPUTS);
    for (int64_t i = 0; i < count && status == BEVEL_ERROR_VALUE; i++) {
        const bv_view *x = &run->inputs[i];
        status = BV_FAIL(context, status, "%s%s '%.100s' of shape %s", context->message,
                         i == 0 ? "; given" : ",", run->network->inputs[i].name,
                         bv_shape_text(x->ndim, x->shape).letters);
    }
    return status;
}

static bevel_status run_planned(bevel_context *context, runner *r, const bv_execution *run,
                                bv_network_plan **ran) {
    bv_network_plan *found = *ran = find_plan(r, run);
    const bv_step *step = found ? found->steps : NULL;
    if (found) {
        found->last_run = ++r->runs;
        BV_TRY(bv_run_steps(context, run, &step));
        if (!step)
            return BEVEL_OK;
    }
    *ran = least_recently_run(r);
    (*ran)->last_run = 0;
    BV_TRY(mention_inputs(context, run, bv_plan_and_run(context, run, found, step, *ran)));
    context->message[0] = '\0'; /* of an attempt that was given up */
    (*ran)->last_run = ++r->runs;
    if (found) /* its memory serves the next failed guard */
        found->network_id = found->last_run = 0;
    return BEVEL_OK;
}

static bevel_status run_on(bevel_context *context, runner *r, const bevel_network *network,
                           const bv_view *inputs, const bevel_named_tensor **outputs,
                           double *seconds) {
    bv_network_plan *plan;
    const bv_execution run = {network, inputs, &r->arena, seconds};
    BV_TRY(run_planned(context, r, &run, &plan));
    for (int64_t i = 0; i < network->graph.outputs.count; i++) {
        const bv_value *value = &plan->outputs[i];
        const bv_view *view = &value->view;
        char *data = bv_address_of(&run, value->storage, value->offset);
        ASAN_UNPOISON_MEMORY_REGION(data, view->count * bv_type_size(view->type));
        plan->results[i] = (bevel_named_tensor){
            network->outputs[i].name,
            bevel_dense(data, bv_dtype_of(view->type), view->ndim, view->shape)};
    }
    *outputs = plan->results;
    return BEVEL_OK;
}

bevel_status bv_run_inner_network(bevel_context *context, const bevel_network *network,
                                  const bv_view *inputs, const bevel_named_tensor **outputs) {
    runner *r;
    BV_TRY(runner_in(context, &context->networks, OUTER_PLANS, &r));
    BV_TRY(runner_in(context, &r->inner, INNER_PLANS, &r));
    return run_on(context, r, network, inputs, outputs, NULL);
}

bool bv_can_use_subcontexts(const bevel_context *context, const bevel_network *network) {
    return bv_is_own_allocator(context->allocator) &&
           bv_is_own_allocator(network->memory.allocator);
}

bevel_status bv_subcontexts_of(bevel_context *context, bevel_context *const **subcontexts) {
    runner *r;
    BV_TRY(runner_in(context, &context->networks, OUTER_PLANS, &r));
    if (!r->subcontexts)
        BV_TRY(bv_allocate(context, context->threads * (int64_t)sizeof(void *), &r->subcontexts));
    for (; r->subcontext_count < context->threads; r->subcontext_count++) {
        bevel_context **made = &r->subcontexts[r->subcontext_count];
        BV_TRY(bv_allocate(context, sizeof **made + sizeof(bv_task_queue), made));
        **made = (bevel_context){.tiers = context->tiers,
                                 .threads = 1,
                                 .allocator = context->allocator,
                                 .scratch.allocator = context->allocator};
    }
    *subcontexts = r->subcontexts;
    return BEVEL_OK;
}

static bevel_status run_network(bevel_context *context, const bevel_network *network,
                                const bevel_named_tensor *given, int64_t count,
                                const bevel_named_tensor **outputs, double *seconds) {
    if (outputs)
        *outputs = NULL;
    runner *r;
    bv_view *inputs;
    BV_CALL(context);
    BV_TRY(bv_require(context, network, "network"));
    BV_TRY(bv_require(context, outputs, "outputs"));
    BV_TRY(runner_in(context, &context->networks, OUTER_PLANS, &r));
    BV_TRY(bv_read_network_inputs(context, network, given, count, &inputs));
    return run_on(context, r, network, inputs, outputs, seconds);
}

bevel_status bevel_network_run(bevel_context *context, const bevel_network *network,
                               const bevel_named_tensor *inputs, int64_t input_count,
                               const bevel_named_tensor **outputs) {
    return run_network(context, network, inputs, input_count, outputs, NULL);
}

bevel_status bevel_network_profile(bevel_context *context, const bevel_network *network,
                                   const bevel_named_tensor *inputs, int64_t input_count,
                                   const bevel_named_tensor **outputs, double *seconds) {
    BV_TRY(bv_require(context, seconds, "seconds"));
    return run_network(context, network, inputs, input_count, outputs,
                       network && network->node_count > 0 ? seconds : NULL);
}

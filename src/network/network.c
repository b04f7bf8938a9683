/* A network's memory, ports and life. */
#include <errno.h>
#include <stdio.h>

#include "memory/prefault.h"
#include "network/packing.h"

enum { SMALL_BYTES = 16 << 20 }; /* not worth asking the system about */

bevel_status bv_network_create(bevel_context *context, const bevel_network_options *given,
                               bevel_network **network) {
    bevel_network_options options = bevel_network_defaults();
    BV_TRY(bv_read_options(context, given, "options", &options));
    if (options.memory_limit < 0)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "memory_limit is %" PRId64 ", expected 0 or more", options.memory_limit);
    BV_TRY(bv_allocate(context, sizeof **network, network));
    **network = (bevel_network){.memory.allocator = context->allocator, .options = options};
    return BEVEL_OK;
}

void bevel_network_close(bevel_network *network) {
    if (!network)
        return;
    const int cause = errno;
    const bevel_allocator allocator = network->memory.allocator;
    bv_free_packed_weights(network);
    for (bv_blob *blob; (blob = network->blobs);) {
        network->blobs = blob->next;
        allocator.release(allocator.user, blob);
    }
    bevel_file_close(network->file);
    bv_free_stack(&network->memory);
    allocator.release(allocator.user, network);
    errno = cause;
}

bevel_status bv_check_network_memory(bevel_context *context, const bevel_network *network,
                                     int64_t held, int64_t more) {
    const int64_t limit = network->options.memory_limit;
    if (limit > 0 && more > limit - held)
        return BV_FAIL(context, BEVEL_ERROR_MEMORY,
                       "it takes %" PRId64 " bytes, past the memory_limit of %" PRId64,
                       held + bv_min(more, BV_MAX_BYTES), limit);
    const bool is_notable = more >= SMALL_BYTES || (held + more) / SMALL_BYTES > held / SMALL_BYTES;
    return is_notable ? bv_check_memory(context, bv_max(more, SMALL_BYTES), "") : BEVEL_OK;
}

bevel_status bv_network_take(bevel_context *context, bevel_network *network, int64_t count,
                             int64_t item_size, void *pointer) {
    void *memory;
    BV_TRY(bv_check_network_memory(context, network, network->memory.in_use,
                                   bv_product(count, item_size)));
    BV_TRY(bv_take_from(context, &network->memory, count, item_size, &memory));
    memset(memory, 0, count * item_size);
    memcpy(pointer, &memory, sizeof memory);
    return BEVEL_OK;
}

bevel_status bv_network_grow(bevel_context *context, bevel_network *network, int64_t count,
                             int64_t item_size, void *pointer) {
    if (count & (count - 1))
        return BEVEL_OK;
    void *old, *larger;
    memcpy(&old, pointer, sizeof old);
    BV_TRY(bv_network_take(context, network, bv_max(2 * count, 1), item_size, &larger));
    if (count > 0)
        memcpy(larger, old, count * item_size);
    memcpy(pointer, &larger, sizeof larger);
    return BEVEL_OK;
}

bevel_status bv_network_text(bevel_context *context, bevel_network *network, const char *text,
                             int64_t length, const char **copy) {
    char *letters;
    BV_TRY(bv_network_take(context, network, length + 1, 1, &letters));
    *copy = length > 0 ? memcpy(letters, text, length) : letters;
    return BEVEL_OK;
}

/* ---- Ports ---- */

static bevel_status copy_port(bevel_context *context, bevel_network *network,
                              const bevel_port *from, bool needs_type, bevel_port *to) {
    bv_type type;
    if (needs_type || from->dtype.bits)
        BV_TRY(bv_type_of(context, from->dtype, from->name, BV_ANY, &type));
    if (from->ndim < -1 || from->ndim > BEVEL_MAX_DIMS)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "'%.100s' has %d dimensions, expected up to %d",
                       from->name, from->ndim, BEVEL_MAX_DIMS);
    if (from->ndim > 0)
        BV_TRY(bv_require(context, from->shape, "a port's shape"));
    int64_t *shape;
    const char **names;
    BV_TRY(bv_network_take(context, network, bv_max(from->ndim, 0), sizeof *shape, &shape));
    BV_TRY(bv_network_take(context, network, bv_max(from->ndim, 0), sizeof *names, &names));
    *to = (bevel_port){NULL, from->dtype, from->ndim, shape, names};
    for (int d = 0; d < from->ndim; d++) {
        const char *name = from->size_names ? from->size_names[d] : NULL;
        shape[d] = bv_max(from->shape[d], -1);
        if (name)
            BV_TRY(bv_network_text(context, network, name, (int64_t)strlen(name), &names[d]));
    }
    return bv_network_text(context, network, from->name, (int64_t)strlen(from->name), &to->name);
}

bevel_status bv_add_input(bevel_context *context, bevel_network *network, const bevel_port *port,
                          bv_edge **edge) {
    const int64_t count = network->graph.inputs.count;
    BV_TRY(bv_network_grow(context, network, count, sizeof *port, &network->inputs));
    BV_TRY(copy_port(context, network, port, true, &network->inputs[count]));
    BV_TRY(bv_new_edge(context, network, port->name, edge));
    return bv_append_input(context, network, &network->graph, *edge);
}

bevel_status bv_add_output(bevel_context *context, bevel_network *network, const bevel_port *port,
                           bv_edge *edge) {
    const int64_t count = network->graph.outputs.count;
    BV_TRY(bv_network_grow(context, network, count, sizeof *port, &network->outputs));
    BV_TRY(copy_port(context, network, port, false, &network->outputs[count]));
    return bv_append_output(context, network, &network->graph, edge);
}

void bv_describe_shape(const bevel_port *port, char *text, size_t size) {
    snprintf(text, size, port->ndim < 0 ? "any shape" : port->ndim == 0 ? "[]" : "[");
    for (int d = 0; d < port->ndim; d++) {
        const size_t used = strlen(text);
        const char *name = port->size_names[d], *end = d + 1 < port->ndim ? ", " : "]";
        if (port->shape[d] >= 0)
            snprintf(text + used, size - used, "%" PRId64 "%s", port->shape[d], end);
        else
            snprintf(text + used, size - used, "%.40s%s", name ? name : "?", end);
    }
}

const bevel_port *bevel_network_inputs(const bevel_network *network, int64_t *count) {
    if (count)
        *count = network ? network->graph.inputs.count : 0;
    return network ? network->inputs : NULL;
}

const bevel_port *bevel_network_outputs(const bevel_network *network, int64_t *count) {
    if (count)
        *count = network ? network->graph.outputs.count : 0;
    return network ? network->outputs : NULL;
}

const bevel_network_node *bevel_network_nodes(const bevel_network *network, int64_t *count) {
    if (count)
        *count = network ? network->node_count : 0;
    return network ? network->nodes : NULL;
}

/* ---- Finishing ---- */

// NOLINTNEXTLINE(misc-no-recursion): subgraphs nest at most BV_MOST_NESTING deep
static void mark_uses(const bv_node *node, int64_t index) {
    for (int i = 0; i < node->input_count; i++)
        if (node->inputs[i])
            node->inputs[i]->last_use = index;
    for (int i = 0; i < node->attribute_count; i++) {
        const bv_graph *body = bv_subgraph_at(node, i);
        for (const bv_node *inner = body ? body->first : NULL; inner; inner = inner->next)
            mark_uses(inner, index);
        for (int64_t output = 0; body && output < body->outputs.count; output++)
            body->outputs.edges[output]->last_use = index;
    }
}

bevel_status bv_network_finish(bevel_context *context, bevel_network *network) {
    static _Atomic uint64_t last_id;
    const bv_graph *graph = &network->graph;
    if (graph->outputs.count == 0)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "the graph has no outputs");
    for (int64_t i = 0; i < graph->inputs.count; i++) {
        bevel_port *port = &network->inputs[i];
        BV_TRY(bv_set_named_item(context, &network->memory, &network->input_ports, port->name,
                                 (int64_t)strlen(port->name), port));
        if (network->input_ports.count == i)
            return BV_FAIL(context, BEVEL_ERROR_VALUE, "two inputs are called '%.100s'",
                           port->name);
    }
    for (const bv_node *node = graph->first; node; node = node->next) {
        BV_TRY(bv_network_grow(context, network, network->node_count, sizeof *network->nodes,
                               &network->nodes));
        network->nodes[network->node_count] = (bevel_network_node){node->name, node->kind->name};
        mark_uses(node, network->node_count++);
    }
    for (int64_t i = 0; i < graph->outputs.count; i++)
        graph->outputs.edges[i]->last_use = INT64_MAX;
    BV_TRY(bv_network_take(context, network, 1, sizeof *network->packed, &network->packed));
    BV_TRY(bv_network_take(context, network, 1, sizeof *network->draws, &network->draws));
    network->id = ++last_id;
    return BEVEL_OK;
}

/* The bindings of the graph builder. One thread at a time may use a graph. */
#include "extension.h"

#include <stdlib.h>

static void destroy_builder(void *handle) {
    bevel_graph **graph = handle;
    bevel_graph_destroy(graph ? *graph : NULL);
    free(handle);
}

/* It holds a pointer to the graph, which finishing clears. */
static const handle_kind builder_kind = {"bevel.graph", destroy_builder};

READER("Handle")
graph_builder call_graph(call *c, PyObject *object, const char *name) {
    bevel_graph **graph = call_handle(c, object, &builder_kind);
    if (graph && !*graph)
        call_fail(c, PyExc_ValueError, "the graph is finished");
    return graph;
}

BINDING("Handle")
void py_graph_create(call *c, bool skip_padding) {
    bevel_network_options options = bevel_network_defaults();
    options.skip_padding = skip_padding;
    graph_builder graph = (graph_builder)calloc(1, sizeof(bevel_graph *));
    if (!graph)
        call_fail(c, PyExc_MemoryError, "cannot allocate a graph");
    CALL_QUERY(c, bevel_graph_create(c->context, &options, graph));
    if (c->failed)
        free((void *)graph);
    else
        call_add_handle(c, &builder_kind, (void *)graph);
}

/* A size of -1 may have a name, and otherwise has "". */
BINDING("None")
void py_graph_add_port(call *c, graph_builder graph, bool is_input, const char *name,
                       OPTIONAL const bevel_dtype *dtype, OPTIONAL const bevel_shape *shape,
                       const char **size_names, int64_t size_names_count) {
    const char *names[BEVEL_MAX_DIMS] = {0};
    for (int64_t d = 0; d < size_names_count && d < BEVEL_MAX_DIMS; d++)
        names[d] = *size_names[d] ? size_names[d] : NULL;
    const bevel_port port = {name, dtype ? *dtype : (bevel_dtype){0}, shape ? shape->ndim : -1,
                             shape ? shape->sizes : NULL, names};
    CALL_QUERY(c, is_input ? bevel_graph_add_input(c->context, *graph, &port)
                           : bevel_graph_add_output(c->context, *graph, &port));
}

BINDING("None")
void py_graph_add_constant(call *c, graph_builder graph, const char *name,
                           NAMED("the constant") const bevel_tensor *array) {
    CALL_RUN(c, bevel_graph_add_constant(c->context, *graph, name, array));
}

/* `values` are packed int64 or float32, or text. Python's bytes are aligned, and end in a NUL. */
GROUP("Attribute")
bevel_attribute group_attribute(call *c, NAMED("an attribute's name") const char *name,
                                int32_t type, byte_string values) {
    const size_t size = type == BEVEL_ATTRIBUTE_INTS ? sizeof(int64_t) : sizeof(float);
    const size_t count = type == BEVEL_ATTRIBUTE_TEXT ? 1 : values.size / size;
    return (bevel_attribute){name, type, (int64_t)count, values.data};
}

BINDING("None")
void py_graph_add_node(call *c, graph_builder graph, const char *kind, const char *name,
                       const char **inputs, int64_t inputs_count, const char **outputs,
                       int64_t outputs_count, const bevel_attribute *attributes,
                       int64_t attributes_count) {
    bevel_node node = bevel_node_of(kind, inputs, inputs_count, outputs, outputs_count);
    node.name = *name ? name : NULL;
    node.attributes = attributes;
    node.attribute_count = attributes_count;
    CALL_QUERY(c, bevel_graph_add_node(c->context, *graph, &node));
}

BINDING("NetworkParts")
void py_graph_finish(call *c, graph_builder graph) {
    if (!call_ready(c))
        return;
    bevel_graph *taken = *graph;
    bevel_network *network = NULL;
    *graph = NULL;
    CALL_RUN(c, bevel_graph_finish(c->context, taken, &network));
    call_add_network(c, network);
}

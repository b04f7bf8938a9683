/* The public builder. A bevel_graph is a network that is not finished. */
#include "core/copy.h"
#include "network/passes/passes.h"

struct bevel_graph {
    bevel_network *network;
    bv_names edges;
};

bevel_status bevel_graph_create(bevel_context *context, const bevel_network_options *options,
                                bevel_graph **graph) {
    if (graph)
        *graph = NULL;
    bevel_network *network;
    BV_CALL(context);
    BV_TRY(bv_require(context, graph, "graph"));
    BV_TRY(bv_network_create(context, options, &network));
    const bevel_status status = bv_network_take(context, network, 1, sizeof **graph, graph);
    if (status == BEVEL_OK)
        (*graph)->network = network;
    else
        bevel_network_close(network);
    return status;
}

void bevel_graph_destroy(bevel_graph *graph) { bevel_network_close(graph ? graph->network : NULL); }

static bevel_status find(bevel_context *context, const bevel_graph *graph, const char *name,
                         bv_edge **edge) {
    *edge = bv_named_item(&graph->edges, name, (int64_t)strlen(name));
    return *edge ? BEVEL_OK : BV_FAIL(context, BEVEL_ERROR_VALUE, "'%.100s' is not defined", name);
}

static bevel_status check_new(bevel_context *context, const bevel_graph *graph, const char *name) {
    BV_TRY(bv_require(context, graph, "graph"));
    BV_TRY(bv_require(context, name, "a value's name"));
    if (bv_named_item(&graph->edges, name, (int64_t)strlen(name)))
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "'%.100s' is defined twice", name);
    return BEVEL_OK;
}

static bevel_status define(bevel_context *context, bevel_graph *graph, bv_edge *edge) {
    return bv_set_named_item(context, &graph->network->memory, &graph->edges, edge->name,
                             (int64_t)strlen(edge->name), edge);
}

bevel_status bevel_graph_add_input(bevel_context *context, bevel_graph *graph,
                                   const bevel_port *input) {
    bv_edge *edge;
    BV_CALL(context);
    BV_TRY(bv_require(context, input, "input"));
    BV_TRY(check_new(context, graph, input->name));
    BV_TRY(bv_add_input(context, graph->network, input, &edge));
    return define(context, graph, edge);
}

bevel_status bevel_graph_add_constant(bevel_context *context, bevel_graph *graph, const char *name,
                                      const bevel_tensor *tensor) {
    bv_view view;
    bv_edge *edge;
    BV_CALL(context);
    BV_TRY(check_new(context, graph, name));
    BV_TRY(bv_view_of(context, tensor, name, BV_ANY, &view));
    BV_TRY(bv_new_constant(context, graph->network, name, view.type, view.ndim, view.shape, &edge));
    bv_copy(context, &view, edge->constant);
    return define(context, graph, edge);
}

static bevel_status check_attribute(bevel_context *context, const bevel_attribute *attribute) {
    BV_TRY(bv_require(context, attribute->name, "an attribute's name"));
    if ((unsigned)attribute->type > BEVEL_ATTRIBUTE_TEXT)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "the attribute '%.100s' has type %d, expected a bevel_attribute_type",
                       attribute->name, attribute->type);
    return bv_check_list(context, attribute->values,
                         attribute->type == BEVEL_ATTRIBUTE_TEXT ? 1 : attribute->count, INT32_MAX,
                         attribute->name);
}

static bevel_status check_lists(bevel_context *context, const bevel_graph *graph,
                                const bevel_node *node) {
    BV_TRY(bv_require(context, node->kind, "the node's kind"));
    BV_TRY(bv_check_list(context, node->inputs, node->input_count, BV_MANY, "inputs"));
    BV_TRY(bv_check_list(context, node->outputs, node->output_count, BV_MANY, "outputs"));
    BV_TRY(bv_check_list(context, node->attributes, node->attribute_count, BV_MANY, "attributes"));
    if (node->output_count == 0)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "the node has no outputs");
    for (int64_t i = 0; i < node->output_count; i++)
        BV_TRY(check_new(context, graph, node->outputs[i]));
    for (int64_t i = 0; i < node->attribute_count; i++)
        BV_TRY(check_attribute(context, &node->attributes[i]));
    return BEVEL_OK;
}

bevel_status bevel_graph_add_node(bevel_context *context, bevel_graph *graph,
                                  const bevel_node *given) {
    bevel_node n = bevel_node_of(NULL, NULL, 0, NULL, 0);
    bv_edge **inputs;
    bv_node *node;
    BV_CALL(context);
    BV_TRY(bv_require(context, given, "node"));
    BV_TRY(bv_read_options(context, given, "node", &n));
    BV_TRY(check_lists(context, graph, &n));
    BV_TRY(bv_scratch_take_zeroed(context, n.input_count, sizeof(bv_edge *), &inputs));
    for (int64_t i = 0; i < n.input_count; i++)
        if (n.inputs[i] && *n.inputs[i])
            BV_TRY(find(context, graph, n.inputs[i], &inputs[i]));
    const bv_node_spec spec = {n.kind,
                               n.name ? n.name : n.outputs[0],
                               (int)n.input_count,
                               inputs,
                               (int)n.attribute_count,
                               n.attributes,
                               (int)n.output_count};
    BV_TRY(bv_insert_node(context, graph->network, &graph->network->graph, NULL, &spec, &node));
    for (int i = 0; i < node->output_count; i++) {
        if (!*n.outputs[i])
            continue;
        BV_TRY(check_new(context, graph, n.outputs[i]));
        BV_TRY(bv_network_text(context, graph->network, n.outputs[i], (int64_t)strlen(n.outputs[i]),
                               &node->outputs[i]->name));
        BV_TRY(define(context, graph, node->outputs[i]));
    }
    return BEVEL_OK;
}

bevel_status bevel_graph_add_output(bevel_context *context, bevel_graph *graph,
                                    const bevel_port *output) {
    bv_edge *edge;
    BV_CALL(context);
    BV_TRY(bv_require(context, graph, "graph"));
    BV_TRY(bv_require(context, output, "output"));
    BV_TRY(bv_require(context, output->name, "the output's name"));
    BV_TRY(find(context, graph, output->name, &edge));
    return bv_add_output(context, graph->network, output, edge);
}

static bevel_status finish(bevel_context *context, bevel_graph *graph, bevel_network **network) {
    BV_CALL(context);
    BV_TRY(bv_require(context, graph, "graph"));
    BV_TRY(bv_require(context, network, "network"));
    BV_TRY(bv_optimize(context, graph->network));
    return bv_network_finish(context, graph->network);
}

bevel_status bevel_graph_finish(bevel_context *context, bevel_graph *graph,
                                bevel_network **network) {
    const bevel_status status = finish(context, graph, network);
    if (network)
        *network = status == BEVEL_OK ? graph->network : NULL;
    if (status != BEVEL_OK)
        bevel_graph_destroy(graph);
    return status;
}

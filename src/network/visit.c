/* bevel_network_visit: a finished network, in the builder's terms. */
#include <stdio.h>

#include "network/file.h"
#include "network/kind.h"

enum { NUMBER_SIZE = 24 };

/* Edges' own names need not be unique. Each is named by its id, after more '%' than any port's name
 * begins with. */
static bevel_status name_edges(bevel_context *context, const bevel_network *network,
                               const char ***names) {
    const bv_graph *graph = &network->graph;
    int64_t marks = 1;
    for (int64_t i = 0; i < graph->inputs.count; i++)
        marks = bv_max(marks, 1 + (int64_t)strspn(network->inputs[i].name, "%"));
    for (int64_t i = 0; i < graph->outputs.count; i++)
        marks = bv_max(marks, 1 + (int64_t)strspn(network->outputs[i].name, "%"));
    char *text;
    BV_TRY(bv_scratch_take(context, network->edge_count, marks + NUMBER_SIZE, &text));
    BV_TRY(bv_scratch_take(context, network->edge_count, sizeof **names, names));
    for (int64_t id = 0; id < network->edge_count; id++, text += marks + NUMBER_SIZE) {
        memset(text, '%', marks);
        snprintf(text + marks, NUMBER_SIZE, "%" PRId64, id);
        (*names)[id] = text;
    }
    for (int64_t i = 0; i < graph->outputs.count; i++)
        (*names)[graph->outputs.edges[i]->id] = network->outputs[i].name;
    for (int64_t i = 0; i < graph->inputs.count; i++)
        (*names)[graph->inputs.edges[i]->id] = network->inputs[i].name;
    return BEVEL_OK;
}

static bevel_status show_constant(const bv_view *view, const char *name,
                                  bevel_constant_visitor *visit, void *user) {
    int64_t strides[BEVEL_MAX_DIMS];
    for (int d = 0; d < view->ndim; d++)
        strides[d] = view->strides[d] / bv_type_size(view->type);
    bevel_named_tensor constant = {
        name, bevel_dense(view->data, bv_dtype_of(view->type), view->ndim, view->shape)};
    constant.tensor.strides = strides;
    return visit(user, &constant);
}

static bevel_status show_node(bevel_context *context, const bv_node *node, const char *const *names,
                              bevel_node_visitor *visit, void *user) {
    const int inputs = node->input_count, outputs = node->output_count;
    for (int i = 0; i < node->attribute_count; i++)
        if (bv_subgraph_at(node, i))
            return BV_FAIL(context, BEVEL_ERROR_VALUE, "the node '%.100s' has a subgraph",
                           node->name);
    const char **operands;
    BV_TRY(bv_scratch_take(context, inputs + outputs, sizeof *operands, &operands));
    for (int i = 0; i < inputs; i++)
        operands[i] = node->inputs[i] ? names[node->inputs[i]->id] : "";
    for (int i = 0; i < outputs; i++)
        operands[inputs + i] = names[node->outputs[i]->id];
    bevel_node shown =
        bevel_node_of(node->kind->name, operands, inputs, operands + inputs, outputs);
    shown.name = node->name;
    shown.attributes = node->attributes;
    shown.attribute_count = node->attribute_count;
    return visit(user, &shown);
}

bevel_status bevel_network_visit(bevel_context *context, const bevel_network *network,
                                 bevel_constant_visitor *visit_constant,
                                 bevel_node_visitor *visit_node, void *user) {
    const char **names;
    bv_constant_list constants;
    BV_CALL(context);
    BV_TRY(bv_require(context, network, "network"));
    if (!visit_constant || !visit_node)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "a visitor is NULL");
    BV_TRY(name_edges(context, network, &names));
    BV_TRY(bv_list_constants(context, network, &constants));
    for (int64_t i = 0; i < constants.count; i++) {
        const bv_edge *edge = constants.edges[i];
        BV_TRY(show_constant(edge->constant, names[edge->id], visit_constant, user));
    }
    for (const bv_node *node = network->graph.first; node; node = node->next)
        BV_TRY(show_node(context, node, names, visit_node, user));

    /* An edge may be several ports, and has the name of only one. */
    for (int64_t i = 0; i < network->graph.outputs.count; i++) {
        const char *const *from = &names[network->graph.outputs.edges[i]->id];
        const char *const *to = &network->outputs[i].name;
        const bevel_node alias = bevel_node_of("Identity", from, 1, to, 1);
        if (strcmp(*from, *to) != 0)
            BV_TRY(visit_node(user, &alias));
    }
    return BEVEL_OK;
}

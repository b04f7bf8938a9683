#include "network/kind.h"

/* ---- Edges ---- */

bevel_status bv_new_edge(bevel_context *context, bevel_network *network, const char *name,
                         bv_edge **edge) {
    if (network->edge_count == BV_MOST_EDGES)
        return BV_FAIL(context, BEVEL_ERROR_OVERFLOW, "the graph has more than %d values",
                       BV_MOST_EDGES);
    BV_TRY(bv_network_take(context, network, 1, sizeof **edge, edge));
    **edge = (bv_edge){.name = "", .id = network->edge_count++};
    return name ? bv_network_text(context, network, name, (int64_t)strlen(name), &(*edge)->name)
                : BEVEL_OK;
}

bevel_status bv_new_blob(bevel_context *context, bevel_network *network, int64_t bytes,
                         bv_blob **made) {
    BV_TRY(bv_check_network_memory(context, network, network->blob_bytes, bytes));
    const bevel_allocator *allocator = &network->memory.allocator;
    bv_blob *blob = allocator->allocate(allocator->user, sizeof *blob + bytes);
    if (!blob)
        return BV_FAIL(context, BEVEL_ERROR_MEMORY, "cannot allocate %" PRId64 " bytes", bytes);
    *blob = (bv_blob){.next = network->blobs, .link = &network->blobs, .users = 1, .bytes = bytes};
    if (blob->next)
        blob->next->link = &blob->next;
    *made = network->blobs = blob;
    network->blob_bytes += bytes;
    return BEVEL_OK;
}

void bv_release_blob(bevel_network *network, bv_blob *blob) {
    if (!blob || --blob->users > 0)
        return;
    *blob->link = blob->next;
    if (blob->next)
        blob->next->link = blob->link;
    network->blob_bytes -= blob->bytes;
    network->memory.allocator.release(network->memory.allocator.user, blob);
}

bevel_status bv_set_constant(bevel_context *context, bevel_network *network, bv_edge *edge,
                             const bv_view *view, bv_blob *blob) {
    BV_TRY(bv_network_take(context, network, 1, sizeof *view, &edge->constant));
    *edge->constant = *view;
    edge->constant->name = edge->name;
    edge->producer = NULL;
    edge->blob = blob;
    if (blob)
        blob->users++;
    return BEVEL_OK;
}

bevel_status bv_new_constant(bevel_context *context, bevel_network *network, const char *name,
                             bv_type type, int ndim, const int64_t *shape, bv_edge **edge) {
    bv_view view;
    bv_blob *blob;
    BV_TRY(bv_new_edge(context, network, name, edge));
    BV_TRY(bv_view_of_shape(context, (*edge)->name, type, ndim, shape, &view));
    BV_TRY(bv_new_blob(context, network, view.count * bv_type_size(type), &blob));
    view.data = blob->data;
    const bevel_status status = bv_set_constant(context, network, *edge, &view, blob);
    bv_release_blob(network, blob);
    return status;
}

void bv_release_if_unused(bevel_network *network, bv_edge *edge) {
    if (edge->uses > 0 || !edge->blob)
        return;
    bv_release_blob(network, edge->blob);
    edge->blob = NULL;
    edge->constant = NULL;
}

void bv_redirect(bevel_network *network, bv_edge **use, bv_edge *edge) {
    bv_edge *old = *use;
    *use = edge;
    if (edge)
        edge->uses++;
    if (old) {
        old->uses--;
        bv_release_if_unused(network, old);
    }
}

static bevel_status append(bevel_context *context, bevel_network *network, bv_edge_list *list,
                           bv_edge *edge) {
    BV_TRY(bv_network_grow(context, network, list->count, sizeof(bv_edge *), &list->edges));
    list->edges[list->count++] = edge;
    return BEVEL_OK;
}

bevel_status bv_append_input(bevel_context *context, bevel_network *network, bv_graph *graph,
                             bv_edge *edge) {
    return append(context, network, &graph->inputs, edge);
}

bevel_status bv_append_output(bevel_context *context, bevel_network *network, bv_graph *graph,
                              bv_edge *edge) {
    BV_TRY(append(context, network, &graph->outputs, edge));
    edge->uses++;
    return BEVEL_OK;
}

/* ---- Nodes ---- */

static bevel_status check_node(bevel_context *context, const bv_node_spec *spec, int outputs,
                               const bv_node_kind **found) {
    const bv_node_kind *kind = *found = bv_find_node_kind(spec->kind);
    if (!kind)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "this operator is not supported");
    if (spec->input_count < kind->fewest_inputs || spec->input_count > kind->most_inputs)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "it has %d inputs, expected %d to %d",
                       spec->input_count, kind->fewest_inputs, kind->most_inputs);
    const bool all = kind->most_inputs == BV_MANY && kind->fewest_inputs > 0;
    for (int i = 0; i < (all ? spec->input_count : kind->fewest_inputs); i++)
        if (!spec->inputs[i])
            return BV_FAIL(context, BEVEL_ERROR_VALUE, "its input %d is missing", i);
    if (outputs > kind->most_outputs)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "it has %d outputs, and only %d are supported",
                       outputs, kind->most_outputs);
    return bv_check_attributes(context, kind, spec->attributes, spec->attribute_count);
}

static bevel_status copy_attribute(bevel_context *context, bevel_network *network,
                                   const bevel_attribute *from, bevel_attribute *to) {
    *to = *from;
    BV_TRY(bv_network_text(context, network, from->name, (int64_t)strlen(from->name), &to->name));
    if (from->type == BV_ATTRIBUTE_GRAPH)
        return BEVEL_OK;
    const int64_t bytes = from->type == BEVEL_ATTRIBUTE_TEXT
                              ? (int64_t)strlen(from->values) + 1
                              : bv_product(from->count, from->type == BEVEL_ATTRIBUTE_INTS ? 8 : 4);
    void *values;
    BV_TRY(bv_network_take(context, network, bytes, 1, &values));
    to->values = bytes > 0 ? memcpy(values, from->values, bytes) : values;
    return BEVEL_OK;
}

/* Changes nothing unless it succeeds. */
static bevel_status define(bevel_context *context, bevel_network *network, bv_node *node,
                           const bv_node_spec *spec) {
    bv_node next = *node;
    next.input_count = spec->input_count;
    next.attribute_count = spec->attribute_count;
    BV_TRY(bv_blame(context, check_node(context, spec, node->output_count, &next.kind), spec->kind,
                    spec->name ? spec->name : node->name));
    if (spec->name)
        BV_TRY(
            bv_network_text(context, network, spec->name, (int64_t)strlen(spec->name), &next.name));
    BV_TRY(bv_network_take(context, network, next.input_count, sizeof(bv_edge *), &next.inputs));
    BV_TRY(bv_network_take(context, network, next.attribute_count, sizeof *next.attributes,
                           &next.attributes));
    for (int i = 0; i < next.attribute_count; i++)
        BV_TRY(copy_attribute(context, network, &spec->attributes[i], &next.attributes[i]));
    for (int i = 0; i < next.input_count; i++)
        bv_redirect(network, &next.inputs[i], spec->inputs[i]);
    for (int i = 0; i < node->input_count; i++)
        bv_redirect(network, &node->inputs[i], NULL);
    *node = next;
    return BEVEL_OK;
}

bevel_status bv_rewrite_node(bevel_context *context, bevel_network *network, bv_node *node,
                             const bv_node_spec *spec) {
    return define(context, network, node, spec);
}

bevel_status bv_insert_node(bevel_context *context, bevel_network *network, bv_graph *graph,
                            bv_node *before, const bv_node_spec *spec, bv_node **inserted) {
    bv_node *node;
    BV_TRY(bv_network_take(context, network, 1, sizeof *node, &node));
    *node = (bv_node){.name = before ? before->name : "",
                      .output_count = spec->output_count ? spec->output_count : 1};
    BV_TRY(
        bv_network_take(context, network, node->output_count, sizeof(bv_edge *), &node->outputs));
    for (int i = 0; i < node->output_count; i++) {
        BV_TRY(bv_new_edge(context, network, NULL, &node->outputs[i]));
        node->outputs[i]->producer = node;
    }
    BV_TRY(define(context, network, node, spec));
    node->next = before;
    node->previous = before ? before->previous : graph->last;
    *(node->previous ? &node->previous->next : &graph->first) = node;
    *(node->next ? &node->next->previous : &graph->last) = node;
    *inserted = node;
    return BEVEL_OK;
}

// NOLINTNEXTLINE(misc-no-recursion): subgraphs nest at most BV_MOST_NESTING deep
void bv_remove_node(bevel_network *network, bv_graph *graph, bv_node *node) {
    *(node->previous ? &node->previous->next : &graph->first) = node->next;
    *(node->next ? &node->next->previous : &graph->last) = node->previous;
    for (int i = 0; i < node->input_count; i++)
        bv_redirect(network, &node->inputs[i], NULL);
    for (int i = 0; i < node->attribute_count; i++) {
        bv_graph *body = bv_subgraph_at(node, i);
        for (int64_t output = 0; body && output < body->outputs.count; output++)
            bv_redirect(network, &body->outputs.edges[output], NULL);
        while (body && body->last)
            bv_remove_node(network, body, body->last);
    }
}

void bv_prune(bevel_network *network, bv_graph *graph) {
    for (bv_node *node = graph->last, *previous; node; node = previous) {
        previous = node->previous;
        int64_t uses = 0;
        for (int i = 0; i < node->output_count; i++)
            uses += node->outputs[i]->uses;
        if (uses == 0)
            bv_remove_node(network, graph, node);
    }
}

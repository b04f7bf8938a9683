#include "network/int8/variant.h"

#include "io/checksum.h"
#include "network/file.h"

/* ---- Copying ---- */

static void pair_edges(bv_copier *c, const bv_edge *original, bv_edge *copy) {
    c->edges[original->id] = copy;
    if (c->keeps_ids)
        copy->id = original->id;
}

/* Only constants are met before they have a copy. */
static bevel_status copy_of(bv_copier *c, const bv_edge *edge, bv_edge **copy) {
    *copy = edge ? c->edges[edge->id] : NULL;
    if (!edge || *copy)
        return BEVEL_OK;
    BV_TRY(bv_new_edge(c->context, c->network, edge->name, copy));
    pair_edges(c, edge, *copy);
    return bv_set_constant(c->context, c->network, *copy, edge->constant, NULL);
}

static bevel_status copy_nodes(bv_copier *c, const bv_graph *graph) {
    c->original = graph;
    for (const bv_node *node = graph->first; node; node = node->next) {
        const int64_t mark = bv_scratch_mark(c->context);
        BV_TRY(c->copy_node(c, node));
        bv_scratch_rewind(c->context, mark);
    }
    return BEVEL_OK;
}

static bevel_status copy_subgraph(const bv_copier *outer, const bv_graph *body, const void **copy) {
    bv_copier c = *outer;
    bv_edge *edge;
    BV_TRY(bv_network_take(c.context, c.network, 1, sizeof *c.graph, &c.graph));
    c.graph->depth = body->depth;
    *copy = c.graph;
    for (int64_t i = 0; i < body->inputs.count; i++) {
        BV_TRY(bv_new_edge(c.context, c.network, body->inputs.edges[i]->name, &edge));
        BV_TRY(bv_append_input(c.context, c.network, c.graph, edge));
        pair_edges(&c, body->inputs.edges[i], edge);
    }
    BV_TRY(copy_nodes(&c, body));
    for (int64_t i = 0; i < body->outputs.count; i++) {
        BV_TRY(copy_of(&c, body->outputs.edges[i], &edge));
        BV_TRY(bv_append_output(c.context, c.network, c.graph, edge));
    }
    return BEVEL_OK;
}

bevel_status bv_copy_node(bv_copier *c, const bv_node *node) {
    bv_edge **inputs;
    bevel_attribute *attributes;
    bv_node *copy;
    BV_TRY(bv_scratch_take(c->context, node->input_count, sizeof(bv_edge *), &inputs));
    BV_TRY(bv_scratch_take(c->context, node->attribute_count, sizeof *attributes, &attributes));
    for (int i = 0; i < node->input_count; i++)
        BV_TRY(copy_of(c, node->inputs[i], &inputs[i]));
    for (int i = 0; i < node->attribute_count; i++) {
        attributes[i] = node->attributes[i];
        if (bv_subgraph_at(node, i))
            BV_TRY(copy_subgraph(c, bv_subgraph_at(node, i), &attributes[i].values));
    }
    const bv_node_spec spec = {node->kind->name,      node->name, node->input_count, inputs,
                               node->attribute_count, attributes, node->output_count};
    BV_TRY(bv_insert_node(c->context, c->network, c->graph, NULL, &spec, &copy));
    for (int i = 0; i < node->output_count; i++) {
        const char *name = node->outputs[i]->name;
        BV_TRY(bv_network_text(c->context, c->network, name, (int64_t)strlen(name),
                               &copy->outputs[i]->name));
        pair_edges(c, node->outputs[i], copy->outputs[i]);
    }
    return BEVEL_OK;
}

/* The caller clears the entries of c->edges that it will meet. */
static bevel_status begin_copy(bv_copier *c, const bevel_network *original, bevel_network **copy) {
    *copy = NULL;
    BV_TRY(bv_network_create(c->context, &original->options, copy));
    c->network = *copy;
    c->network->is_trial = true;
    c->graph = &c->network->graph;
    return bv_scratch_take(c->context, original->edge_count, sizeof(bv_edge *), &c->edges);
}

bevel_status bv_copy_network(bevel_context *context, const bevel_network *original,
                             bv_node_copier copy_node, void *user, const bv_edge_list *more_outputs,
                             bevel_network **copy) {
    const bv_graph *graph = &original->graph;
    bv_copier c = {context, .keeps_ids = true, .copy_node = copy_node, .user = user};
    bv_edge *edge;
    BV_CALL(context);
    BV_TRY(begin_copy(&c, original, copy));
    memset(c.edges, 0, original->edge_count * sizeof(bv_edge *));
    c.network->edge_count = original->edge_count; /* new edges come after */
    for (int64_t i = 0; i < graph->inputs.count; i++) {
        BV_TRY(bv_add_input(context, c.network, &original->inputs[i], &edge));
        pair_edges(&c, graph->inputs.edges[i], edge);
    }
    BV_TRY(copy_nodes(&c, graph));
    for (int64_t i = 0; i < graph->outputs.count; i++) {
        BV_TRY(copy_of(&c, graph->outputs.edges[i], &edge));
        BV_TRY(bv_add_output(context, c.network, &original->outputs[i], edge));
    }
    for (int64_t i = 0; more_outputs && i < more_outputs->count; i++) {
        BV_TRY(copy_of(&c, more_outputs->edges[i], &edge));
        BV_TRY(bv_add_output(context, c.network, &(bevel_port){"", .ndim = -1}, edge));
    }
    return BEVEL_OK;
}

/* ---- Owning constants ---- */

typedef struct owned_span {
    uint64_t checksum;
    bv_blob *blob;
} owned_span;

static bevel_status own_span(bevel_context *context, bevel_network *network, bv_names *by_checksum,
                             bv_weights_span span, owned_span *owned) {
    const int64_t bytes = span.end - span.begin;
    const char *key = (const char *)&owned->checksum;
    BV_TRY(bv_note_work(context, bytes));
    owned->checksum = bv_checksum(context, span.begin, 0, bytes);
    owned->blob = bv_named_item(by_checksum, key, sizeof owned->checksum);
    if (owned->blob && owned->blob->bytes == bytes &&
        (bytes == 0 || memcmp(owned->blob->data, span.begin, bytes) == 0)) {
        owned->blob->users++;
        return BEVEL_OK;
    }
    BV_TRY(bv_new_blob(context, network, bytes, &owned->blob));
    if (bytes > 0)
        memcpy(owned->blob->data, span.begin, bytes);
    return bv_set_named_item(context, &context->scratch, by_checksum, key, sizeof owned->checksum,
                             owned->blob);
}

bevel_status bv_own_constants(bevel_context *context, bevel_network *network) {
    bv_constant_list list;
    bv_names by_checksum = {0};
    owned_span *owned;
    BV_CALL(context);
    BV_TRY(bv_list_constants(context, network, &list));
    BV_TRY(bv_scratch_take(context, list.span_count, sizeof *owned, &owned));
    for (int64_t i = 0; i < list.span_count; i++)
        BV_TRY(own_span(context, network, &by_checksum, list.spans[i], &owned[i]));
    for (int64_t i = 0; i < list.count; i++) {
        bv_edge *edge = (bv_edge *)list.edges[i];
        const int64_t span = list.span_of_edge[edge->id];
        bv_blob *blob = owned[span].blob;
        edge->constant->data = blob->data + (edge->constant->data - list.spans[span].begin);
        bv_release_blob(network, edge->blob);
        edge->blob = blob;
        blob->users++;
    }
    for (int64_t i = 0; i < list.span_count; i++)
        bv_release_blob(network, owned[i].blob);
    network->is_trial = false;
    return BEVEL_OK;
}

/* ---- Fragments ---- */

bevel_status bv_cut_fragment(bevel_context *context, const bevel_network *original,
                             const bv_node *node, bevel_network **fragment) {
    bv_copier c = {context, .copy_node = bv_copy_node};
    BV_CALL(context);
    BV_TRY(begin_copy(&c, original, fragment));
    for (int i = 0; i < node->input_count; i++) {
        const bv_edge *input = node->inputs[i];
        if (input)
            c.edges[input->id] = NULL;
        if (!input || input->constant)
            continue;
        BV_TRY(bv_new_edge(context, c.network, input->name, &c.edges[input->id]));
        BV_TRY(bv_append_input(context, c.network, c.graph, c.edges[input->id]));
    }
    BV_TRY(bv_copy_node(&c, node));
    return bv_append_output(context, c.network, c.graph, c.edges[node->outputs[0]->id]);
}

bevel_status bv_splice_fragment(bv_copier *outer, const bv_node *node,
                                const bevel_network *fragment, bv_edge **output) {
    const bv_graph *graph = &fragment->graph;
    bv_copier c = {outer->context, outer->network, outer->graph, .copy_node = bv_copy_node};
    BV_TRY(bv_scratch_take_zeroed(c.context, fragment->edge_count, sizeof(bv_edge *), &c.edges));
    for (int i = 0, place = 0; i < node->input_count; i++)
        if (node->inputs[i] && !node->inputs[i]->constant)
            c.edges[graph->inputs.edges[place++]->id] = outer->edges[node->inputs[i]->id];
    BV_TRY(copy_nodes(&c, graph));
    return copy_of(&c, graph->outputs.edges[0], output);
}

/* ---- Watchers ---- */

static bevel_status plan_watcher(bv_planner *p, const bv_node *node, const bv_value *in,
                                 bv_value *out) {
    const bv_watcher *watcher = (const bv_watcher *)node->kind;
    const int ndim = in->view.ndim;
    int order[BEVEL_MAX_DIMS];
    bv_value shown[2] = {in[0], in[1]};
    *out = *in;
    if (in->view.type != BV_F32 || in->view.count == 0)
        return BEVEL_OK;
    bv_order_of(in, order);
    if (watcher->channel_axis == 1 && ndim > 2)
        bv_channels_last_order(ndim, order);
    else if (watcher->channel_axis != 0)
        for (int d = 0; d < ndim; d++)
            order[d] = d;
    for (int i = 0; i < node->input_count; i++) {
        shown[i] = bv_permuted(&shown[i], order);
        BV_TRY(bv_in_order(p, &shown[i], NULL, &shown[i]));
    }
    return bv_emit(p, &(bv_step_spec){watcher->watch, watcher, BV_OPERANDS(&shown[0], &shown[1])});
}

bevel_status bv_add_watcher(bv_copier *c, bv_watcher *watcher, bv_edge *x, bv_edge *y) {
    bv_edge *const inputs[] = {x, y};
    const char *name = x->producer && *x->producer->name ? x->producer->name : x->name;
    bv_node *node;
    BV_TRY(bv_insert_node(c->context, c->network, c->graph, NULL,
                          &(bv_node_spec){"Sum", name, y ? 2 : 1, inputs}, &node));
    watcher->kind = (bv_node_kind){"the value of", plan_watcher, 1, 2, 1};
    node->kind = &watcher->kind;
    return BEVEL_OK;
}

bevel_status bv_copy_node_for_watchers(bv_copier *c, const bv_node *node) {
    if (!bv_is_kind(node, "SkipPadding"))
        return bv_copy_node(c, node);
    return copy_of(c, node->inputs[0], &c->edges[node->outputs[0]->id]);
}

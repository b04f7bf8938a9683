/* Joins elementwise nodes whose results only one another use into an Elementwise node, and gives
 * the norms that work by channel the activation after them. */
#include <stdio.h>

#include "network/activation.h"
#include "network/nodes/elementwise.h"
#include "network/passes/passes.h"

/* A tree of so many links with two sources each has no more leaves than a program has inputs. */
enum { MOST_LINKS = BV_MOST_PROGRAM_INPUTS - 1 };

typedef struct chain {
    int claimed, link_count, input_count;
    bv_node *links[MOST_LINKS];
    bv_edge *inputs[BV_MOST_PROGRAM_INPUTS];
    char kinds[MOST_LINKS * 20];
    int64_t sources[MOST_LINKS][BV_MOST_SOURCES];
    float parameters[MOST_LINKS][2];
} chain;

/* A constant of another type shows shape arithmetic, which gains nothing. */
static bool is_link(const bv_node *node) {
    int count;
    float parameters[2];
    bool is_so = node && bv_chain_link(node, &count, parameters);
    for (int i = 0; is_so && i < count; i++)
        is_so = !node->inputs[i]->constant || node->inputs[i]->constant->type == BV_F32;
    return is_so;
}

static int add_input(chain *c, bv_edge *edge) {
    int index = 0;
    while (index < c->input_count && c->inputs[index] != edge)
        index++;
    c->inputs[index] = edge;
    c->input_count += index == c->input_count;
    return index;
}

/* Adds the node after the links that feed it. Returns its result as a source. */
// NOLINTNEXTLINE(misc-no-recursion): at most MOST_LINKS deep
static int add_link(chain *c, bv_node *node) {
    int count, sources[2] = {0};
    float parameters[2];
    const char *kind = bv_chain_link(node, &count, parameters);
    const bool is_twice = count == 2 && node->inputs[0] == node->inputs[1];
    c->claimed++;
    for (int i = 0; i < count - is_twice; i++) {
        bv_edge *edge = node->inputs[i];
        const bool joins =
            c->claimed < MOST_LINKS && edge->uses == 1 + is_twice && is_link(edge->producer);
        sources[i] = joins ? add_link(c, edge->producer) : add_input(c, edge);
    }
    const int index = c->link_count++;
    const size_t length = strlen(c->kinds);
    c->links[index] = node;
    snprintf(c->kinds + length, sizeof c->kinds - length, "%s ", kind);
    c->sources[index][0] = sources[0];
    c->sources[index][1] = sources[!is_twice];
    memcpy(c->parameters[index], parameters, sizeof parameters);
    return BV_MOST_PROGRAM_INPUTS + index;
}

static bevel_status join_chain(bevel_context *context, bevel_network *network, bv_graph *graph,
                               bv_node *last) {
    chain c = {0};
    add_link(&c, last);
    const int64_t count = c.link_count;
    if (count == 1)
        return BEVEL_OK;
    BV_TRY(bv_rewrite_node(
        context, network, last,
        &(bv_node_spec){
            "Elementwise", NULL, c.input_count, c.inputs,
            BV_ATTRIBUTES(BV_TEXT("kinds", c.kinds),
                          {"sources", BEVEL_ATTRIBUTE_INTS, count * BV_MOST_SOURCES, c.sources},
                          {"parameters", BEVEL_ATTRIBUTE_FLOATS, count * 2, c.parameters})}));
    for (int64_t i = count - 2; i >= 0; i--)
        bv_remove_node(network, graph, c.links[i]);
    return BEVEL_OK;
}

static bevel_status activate_norm(bevel_context *context, bevel_network *network, bv_graph *graph,
                                  bv_node *node) {
    bv_activation activation;
    bv_node *norm = bv_is_activation(node, &activation) ? node->inputs[0]->producer : NULL;
    bevel_attribute attributes[8] = {BV_ACTIVATION(norm ? activation : (bv_activation){0})};
    const bool is_by_channel =
        bv_is_kind(norm, "BatchNormalization") || bv_is_kind(norm, "InstanceNormalization") ||
        bv_is_kind(norm, "GroupNormalization") || bv_is_kind(norm, "NormalizeGroups");
    if (!is_by_channel || norm->output_count > 1 || norm->outputs[0]->uses > 1 ||
        bv_find_attribute(norm, attributes[0].name) || bv_find_attribute(norm, attributes[1].name))
        return BEVEL_OK;
    for (int i = 0; i < norm->attribute_count; i++)
        attributes[2 + i] = norm->attributes[i];
    BV_TRY(bv_rewrite_node(context, network, node,
                           &(bv_node_spec){norm->kind->name, norm->name, norm->input_count,
                                           norm->inputs, 2 + norm->attribute_count, attributes}));
    bv_remove_node(network, graph, norm);
    return BEVEL_OK;
}

/* Not in subgraphs, where a chain could pull a node from outside into a loop. */
bevel_status bv_fuse_chains(bevel_context *context, bevel_network *network, bv_graph *graph) {
    if (graph->depth > 0)
        return BEVEL_OK;
    for (bv_node *node = graph->first; node; node = node->next)
        BV_TRY(activate_norm(context, network, graph, node));
    for (bv_node *node = graph->last; node; node = node->previous)
        if (is_link(node))
            BV_TRY(join_chain(context, network, graph, node));
    return BEVEL_OK;
}

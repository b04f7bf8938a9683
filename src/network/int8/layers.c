/* The layers of a float network, the forms that each may take, and the variant for a choice. */
#include <math.h>

#include "network/int8/conversion.h"

const bv_layer_family *bv_family_of(const bv_node *node) {
    const bv_layer_family *const *family = bv_layer_families;
    while (*family && !(node->output_count == 1 && (*family)->has_layer(node)))
        family++;
    return *family;
}

const char *bv_name_of_layer(const bv_node *node) {
    return *node->name ? node->name : node->outputs[0]->name;
}

static bool is_layer(const bv_node *node) { return bv_family_of(node); }
static bool draws_noise(const bv_node *node) { return node->kind->is_random; }

// NOLINTBEGIN(misc-no-recursion): subgraphs nest at most BV_MOST_NESTING deep
static int64_t count_nodes(const bv_graph *graph, bool (*counts)(const bv_node *)) {
    int64_t count = 0;
    for (const bv_node *node = graph->first; node; node = node->next) {
        count += counts(node);
        for (int i = 0; i < node->attribute_count; i++)
            count += bv_subgraph_at(node, i) ? count_nodes(bv_subgraph_at(node, i), counts) : 0;
    }
    return count;
}

bevel_status bv_check_convertible(bevel_context *context, const bevel_network *network) {
    if (network->layer_count > 0)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "the network was converted to int8 already: convert the float one");
    if (count_nodes(&network->graph, draws_noise) > 0)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "the network draws random numbers, so no error could be measured: export "
                       "it with the noise as an input");
    if (count_nodes(&network->graph, is_layer) == 0)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "the network has nothing to convert: no matrix product, convolution or "
                       "embedding table with constant float weights");
    return BEVEL_OK;
}

/* ---- Where a layer lies ---- */

/* What an edge is made of. A mixture is the greater. */
enum { OF_CONSTANTS, RAW, OF_LAYERS };

static bool evens_out_scales(const bv_node *node) {
    const char *kind = node->kind->name;
    return bv_family_of(node) || strstr(kind, "Norm") || strstr(kind, "Conv") ||
           bv_is_kind(node, "LSTM") || bv_is_kind(node, "GRU") || bv_is_kind(node, "RNN");
}

static uint8_t source_of_inputs(const bv_node *node, const uint8_t *sources) {
    int source = OF_CONSTANTS;
    for (int i = 0; i < node->input_count; i++) {
        const int next = node->inputs[i] ? sources[node->inputs[i]->id] : OF_CONSTANTS;
        if (next == RAW && bv_is_kind(node, "Concat")) /* its columns stay as they are */
            return RAW;
        source = next > source ? next : source;
    }
    return (uint8_t)source;
}

static void list_layers(bv_conversion *c, const bv_graph *graph, uint8_t input_source,
                        uint8_t *sources) {
    for (int64_t i = 0; i < graph->inputs.count; i++)
        sources[graph->inputs.edges[i]->id] = input_source;
    for (const bv_node *node = graph->first; node; node = node->next) {
        uint8_t source = source_of_inputs(node, sources);
        for (int i = 0; i < node->attribute_count; i++) {
            const bv_graph *body = bv_subgraph_at(node, i);
            if (!body)
                continue;
            list_layers(c, body, source, sources);
            for (int64_t output = 0; output < body->outputs.count; output++)
                source = (uint8_t)bv_max(source, sources[body->outputs.edges[output]->id]);
        }
        if (bv_family_of(node)) {
            bv_convertible_layer *layer = &c->layers[c->layer_count++];
            *layer = (bv_convertible_layer){{node, sources[node->inputs[0]->id] == RAW},
                                            bv_family_of(node)};
            c->layer_of_edge[node->outputs[0]->id] = layer;
        }
        for (int i = 0; i < node->output_count; i++)
            sources[node->outputs[i]->id] = evens_out_scales(node)      ? OF_LAYERS
                                            : bv_is_kind(node, "Shape") ? OF_CONSTANTS
                                                                        : source;
    }
}

static void mark_last_layers(bv_conversion *c, const bv_graph *graph, uint8_t *is_shown) {
    for (int64_t i = 0; i < graph->outputs.count; i++)
        is_shown[graph->outputs.edges[i]->id] = true;
    for (const bv_node *node = graph->last; node; node = node->previous) {
        bool reaches_output = false;
        for (int i = 0; i < node->output_count; i++)
            reaches_output |= is_shown[node->outputs[i]->id];
        bv_convertible_layer *layer = c->layer_of_edge[node->outputs[0]->id];
        if (layer)
            layer->facts.is_last = reaches_output;
        if (layer || !reaches_output || bv_is_kind(node, "Shape"))
            continue;
        for (int i = 0; i < node->input_count; i++)
            if (node->inputs[i])
                is_shown[node->inputs[i]->id] = true;
        for (int i = 0; i < node->attribute_count; i++)
            if (bv_subgraph_at(node, i))
                mark_last_layers(c, bv_subgraph_at(node, i), is_shown);
    }
}
// NOLINTEND(misc-no-recursion)

/* ---- Ladders ---- */

static bool is_in_word(char letter) {
    return (letter >= '0' && letter <= '9') || ((letter | 32) >= 'a' && (letter | 32) <= 'z') ||
           letter == '_';
}

/* A prefix ends between words, so "layer1" does not take "layer10". */
static bool is_skipped(const bevel_quantize_options *options, const char *name) {
    for (int64_t i = 0; i < options->skip_count; i++) {
        const size_t length = strlen(options->skip[i]);
        if (length > 0 && strncmp(name, options->skip[i], length) == 0 &&
            !(is_in_word(name[length - 1]) && is_in_word(name[length])))
            return true;
    }
    return false;
}

/* Whether samples reached it, with finite values. */
static bool find_statistics(const bv_observations *seen, bv_convertible_layer *layer) {
    bv_float_layer *facts = &layer->facts;
    facts->output = bv_statistics_of(seen, facts->node->outputs[0]);
    if (layer->family->channel_axis == 0)
        return facts->output;
    facts->input = bv_statistics_of(seen, facts->node->inputs[0]);
    facts->channels =
        bv_statistics_along(seen, facts->node->inputs[0], layer->family->channel_axis);
    return facts->output && facts->input && facts->channels;
}

static bool is_safe(const bv_form *form) { return form->is_safe && !form->is_calibrated; }

static void keep_forms(bv_ladder *ladder, const bool *keeps, const char *reason) {
    const int listed = ladder->count;
    ladder->count = 0;
    for (int i = 0; i < listed; i++)
        if (keeps[i])
            ladder->forms[ladder->count++] = ladder->forms[i];
    if (listed > 0 && ladder->count == 0)
        ladder->reason = reason;
}

/* Where that would convert nothing, a form that is measured may do without being safe. */
static void keep_safe_forms(bv_conversion *c) {
    bool must_be_safe = !c->seen || c->is_generated;
    for (const bv_convertible_layer *l = c->layers; l < c->layers + c->layer_count; l++)
        for (int i = 0; i < l->ladder.count; i++)
            must_be_safe |= is_safe(&l->ladder.forms[i]);
    for (bv_convertible_layer *l = c->layers; l < c->layers + c->layer_count; l++) {
        bv_ladder *ladder = &l->ladder;
        bool keeps[BV_MOST_FORMS];
        for (int i = 0; i < ladder->count; i++)
            keeps[i] = must_be_safe ? is_safe(&ladder->forms[i]) : !ladder->forms[i].is_calibrated;
        keep_forms(ladder, keeps, ladder->reason ? ladder->reason : "it needs more samples");
    }
}

/* A network that is too small for its time to matter, or that no form would speed up, still gains
 * smaller weights. So there, float counts as slower than any form. */
static void keep_faster_forms(bv_conversion *c) {
    static const double tiny_cost = 1e5;
    bool gains_time = false;
    for (const bv_convertible_layer *l = c->layers; l < c->layers + c->layer_count; l++)
        for (int i = 0; i < l->ladder.count; i++)
            gains_time |= l->ladder.forms[i].cost < l->ladder.float_cost;
    for (bv_convertible_layer *l = c->layers; l < c->layers + c->layer_count; l++) {
        bv_ladder *ladder = &l->ladder;
        bool keeps[BV_MOST_FORMS];
        for (int i = 0; i < ladder->count && (c->float_cost < tiny_cost || !gains_time); i++)
            ladder->float_cost = fmax(ladder->float_cost, 1.25 * ladder->forms[i].cost + 1);
        for (int i = 0; i < ladder->count; i++)
            keeps[i] = ladder->forms[i].cost < ladder->float_cost;
        keep_forms(ladder, keeps, "int8 is no faster");
    }
}

static bevel_status list_forms(bv_conversion *c, bv_convertible_layer *layer) {
    bv_ladder *ladder = &layer->ladder;
    for (int form = 0; form < BV_MOST_FORMS; form++)
        layer->local_errors[form] = layer->probed_errors[form] = layer->errors[form] = NAN;
    if (c->seen && !find_statistics(c->seen, layer)) {
        ladder->reason = "no sample gave it finite values";
        return BEVEL_OK;
    }
    if (c->options.only_safe)
        layer->facts.channels = NULL;
    BV_CALL(c->context);
    BV_TRY(layer->family->list_forms(c->context, &layer->facts, ladder));
    c->float_cost += ladder->float_cost;
    if (is_skipped(&c->options, bv_name_of_layer(layer->facts.node)))
        *ladder = (bv_ladder){.reason = "it is among those to skip"};
    return BEVEL_OK;
}

bevel_status bv_find_layers(bv_conversion *c) {
    const bv_graph *graph = &c->network->graph;
    const int64_t edges = c->network->edge_count;
    uint8_t *flags;
    BV_TRY(bv_take_from(c->context, &c->memory, count_nodes(graph, is_layer), sizeof *c->layers,
                        &c->layers));
    BV_TRY(bv_take_from(c->context, &c->memory, edges, sizeof(void *), &c->layer_of_edge));
    BV_TRY(bv_take_from(c->context, &c->memory, edges, 1, &flags));
    memset(c->layer_of_edge, 0, edges * sizeof(void *));
    list_layers(c, graph, RAW, memset(flags, 0, edges));
    mark_last_layers(c, graph, memset(flags, 0, edges));
    for (int64_t i = 0; i < c->layer_count; i++) {
        c->layers[i].facts.last_layer = c->layers[c->layer_count - 1].facts.node;
        BV_TRY(list_forms(c, &c->layers[i]));
    }
    if (c->options.only_safe)
        keep_safe_forms(c);
    if (c->seen)
        keep_faster_forms(c);
    return BEVEL_OK;
}

void bv_free_layers(bv_conversion *c) {
    for (int64_t i = 0; i < c->layer_count; i++)
        bevel_network_close(c->layers[i].fragment);
    c->layer_count = 0;
    c->float_cost = 0;
}

/* ---- Variants ---- */

static bevel_status build_fragment(bv_conversion *c, bv_convertible_layer *layer, int form) {
    const bv_node *node = layer->facts.node;
    BV_CLOSED_ON_RETURN bevel_network *fragment = NULL;
    BV_CALL(c->context);
    BV_TRY(bv_poll_interrupt(c->context));
    bevel_network_close(layer->fragment);
    layer->fragment = NULL;
    BV_TRY(bv_cut_fragment(c->context, c->network, node, &fragment));
    const bv_rewriter r = {c->context, fragment, &fragment->graph};
    BV_TRY(bv_blame(
        c->context,
        layer->family->rewrite(&r, &layer->facts, &layer->ladder.forms[form], r.graph->last),
        node->kind->name, node->name));
    bv_prune(fragment, r.graph);
    layer->fragment = fragment;
    layer->fragment_form = form;
    fragment = NULL;
    return BEVEL_OK;
}

bevel_status bv_splice_form(bv_conversion *c, bv_copier *copier, bv_convertible_layer *layer,
                            int form, bv_edge **output) {
    if (!layer->fragment || layer->fragment_form != form)
        BV_TRY(build_fragment(c, layer, form));
    return bv_splice_fragment(copier, layer->facts.node, layer->fragment, output);
}

static bevel_status copy_in_form(bv_copier *copier, const bv_node *node) {
    bv_conversion *c = copier->user;
    const int64_t id = node->outputs[0]->id;
    bv_convertible_layer *layer = c->layer_of_edge[id];
    if (!layer || layer->form == layer->ladder.count)
        return bv_copy_node(copier, node);
    BV_TRY(bv_splice_form(c, copier, layer, layer->form, &copier->edges[id]));
    copier->edges[id]->id = id; /* by which handovers find its statistics */
    return BEVEL_OK;
}

// NOLINTNEXTLINE(misc-no-recursion): subgraphs nest at most BV_MOST_NESTING deep
static bevel_status hand_over(const bv_conversion *c, bevel_network *variant, bv_graph *graph) {
    for (const bv_node *node = graph->first; node; node = node->next)
        for (int i = 0; i < node->attribute_count; i++)
            if (bv_subgraph_at(node, i))
                BV_TRY(hand_over(c, variant, bv_subgraph_at(node, i)));
    for (const bv_layer_family *const *family = bv_layer_families; *family; family++) {
        BV_CALL(c->context);
        if ((*family)->hand_over)
            BV_TRY((*family)->hand_over(&(bv_rewriter){c->context, variant, graph},
                                        c->options.only_safe ? NULL : c->seen));
        bv_prune(variant, graph);
    }
    return BEVEL_OK;
}

bevel_status bv_build_variant(bv_conversion *c, const bv_edge_list *more_outputs,
                              bevel_network **variant) {
    BV_TRY(bv_copy_network(c->context, c->network, copy_in_form, c, more_outputs, variant));
    return hand_over(c, *variant, &(*variant)->graph);
}

/* Puts a SkipPadding node before the projections of the first masked attention. That node is the
 * identity, and network/padding.h decides what it skips. So this pass only guesses, and does not
 * depend on the option skip_padding. */
#include "network/fused_attention.h"
#include "network/linear_rows.h"
#include "network/passes/passes.h"

enum {
    MOST_HOPS = 12, /* from an attention back to a projection */
    REACH = 512,    /* the nodes between them, which keeps the pass linear */
};

/* Of an edge. */
enum {
    FROM_DATA = 1,     /* it depends on more than the inputs' shapes */
    FROM_SKIPPING = 2, /* and on a SkipPadding node */
    HAS_EVERY_TOKEN = 4,
    MAKES_THE_MASK = 8,
};

static bool is_attention(const bv_node *node) {
    return bv_is_kind(node, "Attention") || bv_is_kind(node, "FusedAttention");
}

static bool keeps_every_token(const bv_node *node) {
    return bv_is_linear(node) || bv_is_kind(node, "LayerNormalization") ||
           bv_is_kind(node, "RMSNormalization") || bv_is_kind(node, "Normalize") ||
           bv_is_kind(node, "Add") || bv_is_kind(node, "Reshape") || bv_is_kind(node, "Transpose");
}

static void pass_flags_on(const bv_node *node, uint8_t *flags) {
    int all = 0;
    for (int i = 0; i < node->input_count; i++)
        all |= node->inputs[i] ? flags[node->inputs[i]->id] : 0;
    all &= FROM_DATA | FROM_SKIPPING | (keeps_every_token(node) ? HAS_EVERY_TOKEN : 0);
    all |= is_attention(node) ? HAS_EVERY_TOKEN : 0;
    for (int i = 0; i < node->output_count; i++)
        flags[node->outputs[i]->id] = bv_is_kind(node, "Shape") ? 0 : all;
}

/* NULL if it has none that depends on the data. */
static bv_edge *mask_of(const bv_node *node, const uint8_t *flags, bool *hides) {
    const int64_t *steps = NULL;
    const int64_t count =
        bv_is_kind(node, "Attention") ? 1 : bv_ints_attribute(node, "steps", &steps);
    for (int64_t i = 0, input = 3; i < count && input < node->input_count; i++) {
        const int64_t step = steps ? steps[i] : BV_ADD_TO_SCORES;
        bv_edge *mask = node->inputs[input];
        *hides = step == BV_FILL_WHERE_TRUE;
        input += bv_score_step_operands(step);
        if (step < BV_ADD_TO_SCORES || step > BV_FILL_WHERE_FALSE || !mask ||
            !(flags[mask->id] & FROM_DATA))
            continue;
        /* The shape that it is expanded to may be the scores' own, which comes too late. */
        const bv_node *expand = mask->producer;
        if (bv_is_kind(expand, "Cast") && step != BV_ADD_TO_SCORES)
            expand = expand->inputs[0]->producer;
        return bv_is_kind(expand, "Expand") ? expand->inputs[0] : mask;
    }
    return NULL;
}

static bv_node *projection_of(const bv_edge *edge) {
    for (int hop = 0; hop < MOST_HOPS && edge && edge->producer; hop++) {
        bv_node *node = edge->producer;
        if (bv_is_linear(node))
            return node;
        edge = bv_input_or_null(node, 0);
    }
    return NULL;
}

/* The first node that projects x, or NULL. */
static bv_node *first_projection(const bv_node *attention, const bv_edge *x) {
    bv_node *first = NULL, *node = attention->previous;
    for (int seen = 0; node && node != x->producer && seen < REACH; node = node->previous, seen++)
        if (bv_is_linear(node) && node->inputs[0] == x)
            first = node;
    return first;
}

static bool makes_the_mask(const bv_node *node, const uint8_t *flags) {
    for (int i = 0; i < node->output_count; i++)
        if (flags[node->outputs[i]->id] & MAKES_THE_MASK)
            return true;
    return false;
}

/* Flags what the mask is made of, and says whether all that can come before `first`. */
static bool can_hoist(const bv_node *attention, const bv_node *first, uint8_t *flags) {
    for (const bv_node *node = attention->previous; node != first; node = node->previous) {
        if (!makes_the_mask(node, flags))
            continue;
        for (int i = 0; i < node->attribute_count; i++)
            if (bv_subgraph_at(node, i))
                return false;
        for (int i = 0; i < node->input_count; i++)
            if (node->inputs[i])
                flags[node->inputs[i]->id] |= MAKES_THE_MASK;
    }
    return !makes_the_mask(first, flags);
}

/* The node comes later than `before`, and is not the last. */
static void move_node(bv_graph *graph, bv_node *node, bv_node *before) {
    node->previous->next = node->next;
    node->next->previous = node->previous;
    node->previous = before->previous;
    node->next = before;
    *(node->previous ? &node->previous->next : &graph->first) = node;
    before->previous = node;
}

/* Moves the nodes that make the mask ahead of `first`, if they can go there. */
static bool hoist(bv_graph *graph, const bv_node *attention, bv_node *first, const bv_edge *mask,
                  uint8_t *flags) {
    for (const bv_node *node = first; node != attention; node = node->next)
        for (int i = 0; i < node->output_count; i++)
            flags[node->outputs[i]->id] &= ~MAKES_THE_MASK;
    flags[mask->id] |= MAKES_THE_MASK;
    if (!can_hoist(attention, first, flags))
        return false;
    for (bv_node *node = first->next, *next; node != attention; node = next) {
        next = node->next;
        if (makes_the_mask(node, flags))
            move_node(graph, node, first);
    }
    return true;
}

/* A mask that comes too late for its own layer's projections may serve the next layer's. */
typedef struct guess {
    bv_edge *mask;
    bool hides;
} guess;

static bevel_status skip_before(bevel_context *context, bevel_network *network, bv_graph *graph,
                                const bv_node *attention, uint8_t *flags, bool is_seen,
                                guess *late) {
    bool hides = false;
    bv_edge *mask = mask_of(attention, flags, &hides);
    const bv_node *keys = projection_of(attention->inputs[1]);
    if (!mask || !keys || flags[attention->inputs[1]->id] & FROM_SKIPPING)
        return BEVEL_OK;
    bv_edge *x = keys->inputs[0];
    bv_node *first = first_projection(attention, x), *skip;
    if (!first)
        return BEVEL_OK;
    if (!hoist(graph, attention, first, mask, flags)) {
        const guess earlier = *late;
        *late = (guess){mask, hides};
        mask = earlier.mask;
        hides = earlier.hides;
        if (!mask || !hoist(graph, attention, first, mask, flags))
            return BEVEL_OK;
    }
    BV_TRY(bv_insert_node(
        context, network, graph, first,
        &(bv_node_spec){"SkipPadding", BV_INPUTS(x, mask),
                        BV_ATTRIBUTES(BV_INT("hides", hides), BV_INT("is_seen", is_seen))},
        &skip));
    flags[skip->outputs[0]->id] = flags[x->id] | FROM_SKIPPING;
    for (bv_node *node = first; node != attention; node = node->next) {
        if (bv_is_linear(node) && node->inputs[0] == x)
            bv_redirect(network, &node->inputs[0], skip->outputs[0]);
        pass_flags_on(node, flags);
    }
    return BEVEL_OK;
}

bevel_status bv_mark_padding(bevel_context *context, bevel_network *network, bv_graph *graph) {
    if (graph->depth > 0)
        return BEVEL_OK;
    const int64_t mark = bv_scratch_mark(context);
    uint8_t *flags; /* with room for a new edge for each attention */
    BV_TRY(bv_scratch_take_zeroed(context, 2 * network->edge_count, 1, &flags));
    for (int64_t i = 0; i < graph->inputs.count; i++)
        flags[graph->inputs.edges[i]->id] = FROM_DATA;
    for (const bv_node *node = graph->first; node; node = node->next)
        pass_flags_on(node, flags);
    bool is_seen = false;
    guess late = {0};
    for (int64_t i = 0; i < graph->outputs.count; i++)
        is_seen |= (flags[graph->outputs.edges[i]->id] & HAS_EVERY_TOKEN) != 0;
    for (const bv_node *node = graph->first; node; node = node->next) {
        if (is_attention(node))
            BV_TRY(skip_before(context, network, graph, node, flags, is_seen, &late));
        pass_flags_on(node, flags);
    }
    bv_scratch_rewind(context, mark);
    return BEVEL_OK;
}

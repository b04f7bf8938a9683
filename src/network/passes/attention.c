/* Makes FusedAttention of MatMul(Softmax(... MatMul(q, kT) ...), v). The graph has no shapes, so
 * its plan decides which operands are scales and masks. */
#include "network/fused_attention.h"
#include "network/passes/passes.h"

enum { MOST_SCORE_STEPS = 8, MOST_STEPS = MOST_SCORE_STEPS + 2, ONNX_FLOAT = 1 };

/* Both lists grow backwards from their ends, as the walk goes up the graph. */
typedef struct pattern {
    bv_node *product;
    int64_t axis;
    bool flattens, zeroes_nan;
    int64_t steps[MOST_STEPS];
    bv_edge *inputs[3 + 2 * MOST_STEPS];
    int first_step, first_input;
} pattern;

/* NULL unless the edge comes from such a node, and has so many uses. */
static bv_node *made_by(const bv_edge *edge, const char *kind, int64_t uses) {
    return edge->uses == uses && bv_is_kind(edge->producer, kind) ? edge->producer : NULL;
}

static void prepend(pattern *m, bv_score_step step, bv_edge *operand, bv_edge *second) {
    m->steps[--m->first_step] = step;
    if (second)
        m->inputs[--m->first_input] = second;
    m->inputs[--m->first_input] = operand;
}

/* The step that a node is, if the scores are that input of it. */
static bool take_step(pattern *m, const bv_node *node, int input) {
    bv_edge *const *in = node->inputs;
    if (bv_is_kind(node, "Add") || bv_is_kind(node, "Mul"))
        prepend(m, bv_is_kind(node, "Add") ? BV_ADD_TO_SCORES : BV_MULTIPLY_SCORES, in[!input],
                NULL);
    else if (bv_is_kind(node, "Div") && input == 0)
        prepend(m, BV_DIVIDE_SCORES, in[1], NULL);
    else if (bv_is_kind(node, "Where") && input > 0)
        prepend(m, input == 2 ? BV_FILL_WHERE_TRUE : BV_FILL_WHERE_FALSE, in[0], in[3 - input]);
    else if (bv_is_kind(node, "Reshape") && input == 0)
        prepend(m,
                bv_int_attribute(node, "allowzero", 0) ? BV_RESHAPE_SCORES_ALLOWING_ZERO
                                                       : BV_RESHAPE_SCORES,
                in[1], NULL);
    else
        return false;
    return true;
}

/* A product with weights is better off packed once, as a Linear. */
static bool is_product(const bv_node *node) {
    return bv_is_kind(node, "MatMul") && !node->inputs[1]->constant;
}

/* `shapes` counts, for each product, the Shape nodes that read it. */
// NOLINTNEXTLINE(misc-no-recursion): at most MOST_SCORE_STEPS deep
static bool find_scores(pattern *m, const bv_edge *edge, int64_t uses, const int32_t *shapes) {
    bv_node *node = edge->producer;
    if (is_product(node) && edge->uses == 1 + shapes[edge->id]) {
        m->product = node;
        return true;
    }
    if (!node || edge->uses != uses || m->first_step == MOST_STEPS - MOST_SCORE_STEPS)
        return false;
    const int step = m->first_step, input = m->first_input;
    for (int i = 0; i < node->input_count && i < 3; i++) {
        if (take_step(m, node, i) && find_scores(m, node->inputs[i], 1, shapes))
            return true;
        m->first_step = step;
        m->first_input = input;
    }
    return false;
}

/* Returns what is scaled. */
static bv_edge *take_scale(pattern *m, bv_edge *edge, bv_score_step multiply) {
    const bv_node *product = made_by(edge, "Mul", 1), *quotient = made_by(edge, "Div", 1);
    const bv_node *node = product ? product : quotient;
    if (!node)
        return edge;
    const int scaled = product && node->inputs[0]->constant;
    prepend(m, product ? multiply : multiply + 1, node->inputs[!scaled], NULL);
    return node->inputs[scaled];
}

static bool is_zero(const bv_edge *edge) {
    const bv_view *v = edge->constant;
    return v && v->type == BV_F32 && v->count == 1 && v->ndim <= 1 && *(const float *)v->data == 0;
}

/* Returns the scores, or NULL. */
static const bv_edge *take_softmax(pattern *m, const bv_edge *weights) {
    const bv_node *cast;
    for (int casts = 0; casts < 2 && (cast = made_by(weights, "Cast", 1)); casts++)
        weights = bv_int_attribute(cast, "to", 0) == ONNX_FLOAT ? cast->inputs[0] : weights;
    const bv_node *where = made_by(weights, "Where", 1);
    const bv_node *is_nan = where ? made_by(where->inputs[0], "IsNaN", 1) : NULL;
    m->zeroes_nan = is_nan && is_zero(where->inputs[1]) && is_nan->inputs[0] == where->inputs[2];
    weights = m->zeroes_nan ? where->inputs[2] : weights;
    const bv_node *reshape = made_by(weights, "Reshape", 1 + m->zeroes_nan);
    const bv_node *softmax = reshape ? made_by(reshape->inputs[0], "Softmax", 1)
                                     : made_by(weights, "Softmax", 1 + m->zeroes_nan);
    if (!softmax)
        return NULL;
    m->axis = bv_int_attribute(softmax, "axis", -1);
    if (!reshape)
        return softmax->inputs[0];

    /* As the reader spells the Softmax of opset 12 and before. */
    const bv_node *flatten = made_by(softmax->inputs[0], "Flatten", 1);
    const bv_node *shape = reshape->inputs[1]->producer;
    m->flattens = flatten && m->axis == -1 && bv_is_kind(shape, "Shape") &&
                  shape->attribute_count == 0 && shape->inputs[0] == flatten->inputs[0];
    if (!m->flattens)
        return NULL;
    m->axis = bv_int_attribute(flatten, "axis", 1);
    return flatten->inputs[0];
}

/* As torch's exporter spells the keys' transposition in scaled_dot_product_attention. */
static bevel_status fuse_transposition(bevel_context *context, bevel_network *network,
                                       const bv_edge *keys) {
    bv_node *last = keys->producer;
    const bv_node *middle =
        bv_is_kind(last, "Reshape") ? made_by(last->inputs[0], "Transpose", 1) : NULL;
    const bv_node *first = middle ? made_by(middle->inputs[0], "Reshape", 1) : NULL;
    const int64_t *perm;
    if (!first || bv_ints_attribute(middle, "perm", &perm) != 3 || perm[0] != 0 || perm[1] != 2 ||
        perm[2] != 1 || bv_int_attribute(first, "allowzero", 0) ||
        bv_int_attribute(last, "allowzero", 0))
        return BEVEL_OK;
    return bv_rewrite_node(
        context, network, last,
        &(bv_node_spec){"TransposeMatrices",
                        BV_INPUTS(first->inputs[0], first->inputs[1], last->inputs[1])});
}

static bevel_status fuse(bevel_context *context, bevel_network *network, bv_node *node,
                         const int32_t *shapes) {
    pattern m = {.first_step = MOST_STEPS, .first_input = BV_COUNT(m.inputs)};
    const bv_edge *scores = take_softmax(&m, node->inputs[0]);
    if (!scores || !find_scores(&m, scores, 1 + m.flattens, shapes))
        return BEVEL_OK;
    bv_edge *k = take_scale(&m, m.product->inputs[1], BV_MULTIPLY_KEYS);
    bv_edge *q = take_scale(&m, m.product->inputs[0], BV_MULTIPLY_QUERIES);
    m.inputs[--m.first_input] = node->inputs[1];
    m.inputs[--m.first_input] = k;
    m.inputs[--m.first_input] = q;
    BV_TRY(fuse_transposition(context, network, k));
    const int steps = MOST_STEPS - m.first_step;
    const bevel_attribute attributes[] = {
        BV_INT("axis", m.axis),
        BV_INT("flattens", m.flattens),
        BV_INT("zero_nan", m.zeroes_nan),
        {"steps", BEVEL_ATTRIBUTE_INTS, steps, m.steps + m.first_step}};
    BV_TRY(
        bv_rewrite_node(context, network, node,
                        &(bv_node_spec){"FusedAttention", NULL, BV_COUNT(m.inputs) - m.first_input,
                                        m.inputs + m.first_input, steps ? 4 : 3, attributes}));
    /* Its shape is still read, as by mask.expand_as(scores). */
    if (shapes[m.product->outputs[0]->id] > 0)
        return bv_rewrite_node(
            context, network, m.product,
            &(bv_node_spec){"ZeroProduct", BV_INPUTS(m.product->inputs[0], m.product->inputs[1])});
    return BEVEL_OK;
}

// NOLINTNEXTLINE(misc-no-recursion): subgraphs nest at most BV_MOST_NESTING deep
static bevel_status fuse_all(bevel_context *context, bevel_network *network, const bv_graph *graph,
                             int32_t *shapes) {
    for (bv_node *node = graph->first; node; node = node->next) {
        if (bv_is_kind(node, "Shape"))
            shapes[node->inputs[0]->id]++;
        if (bv_is_kind(node, "MatMul"))
            BV_TRY(fuse(context, network, node, shapes));
        for (int i = 0; i < node->attribute_count; i++)
            if (bv_subgraph_at(node, i))
                BV_TRY(fuse_all(context, network, bv_subgraph_at(node, i), shapes));
    }
    return BEVEL_OK;
}

/* One walk takes in the subgraphs, since a table for each would take quadratic time. */
bevel_status bv_fuse_attention(bevel_context *context, bevel_network *network, bv_graph *graph) {
    if (graph->depth > 0)
        return BEVEL_OK;
    int32_t *shapes;
    BV_CALL(context);
    BV_TRY(bv_scratch_take_zeroed(context, network->edge_count, sizeof *shapes, &shapes));
    return fuse_all(context, network, graph, shapes);
}

/* Finds activations that are spelled out. Each is a polynomial in its input x and in one gate, such
 * as Erf or Sigmoid, of another polynomial in x. Expanding both recognises any order of factors. */
#include <math.h>

#include "network/passes/passes.h"
#include "network/passes/scalars.h"

enum { TERMS = 4, GATE_DEPTH = 3, ARGUMENT_DEPTH = 6 };

/* The coefficients of x^i, and of x^i times the gate. */
typedef struct polynomial {
    double terms[2][TERMS];
} polynomial;

static bool is_arithmetic(const bv_node *node) {
    return bv_is_kind(node, "Mul") || bv_is_kind(node, "Add") || bv_is_kind(node, "Div") ||
           bv_is_kind(node, "Pow");
}

static bool multiply(const polynomial *a, const polynomial *b, polynomial *out) {
    polynomial product = {0};
    for (int i = 0; i < 2 * TERMS; i++)
        for (int k = 0; k < 2 * TERMS; k++) {
            const double term = a->terms[i / TERMS][i % TERMS] * b->terms[k / TERMS][k % TERMS];
            const int gates = i / TERMS + k / TERMS, degree = i % TERMS + k % TERMS;
            if (term != 0 && (gates > 1 || degree >= TERMS))
                return false;
            if (term != 0)
                product.terms[gates][degree] += term;
        }
    *out = product;
    return true;
}

// NOLINTNEXTLINE(misc-no-recursion): at most `depth` deep
static bool expand(const bv_edge *edge, const bv_edge *x, const bv_edge *gate, int depth,
                   polynomial *out) {
    const bv_node *node = edge->producer;
    float number;
    *out = (polynomial){.terms = {{0, edge == x}, {edge == gate}}};
    if (edge == x || edge == gate)
        return true;
    if (bv_is_float_scalar(edge, &number)) {
        out->terms[0][0] = number;
        return number != 0;
    }
    polynomial a, b;
    if (depth == 0 || !is_arithmetic(node) || !expand(node->inputs[0], x, gate, depth - 1, &a))
        return false;
    if (bv_is_kind(node, "Pow")) {
        const bool is_cube = bv_is_scalar_of(node->inputs[1], 3);
        return (is_cube || bv_is_scalar_of(node->inputs[1], 2)) && multiply(&a, &a, out) &&
               (!is_cube || multiply(&a, out, out));
    }
    if (bv_is_kind(node, "Div"))
        return bv_is_float_scalar(node->inputs[1], &number) &&
               multiply(&a, &(polynomial){{{1.0 / number}}}, out);
    if (!expand(node->inputs[1], x, gate, depth - 1, &b))
        return false;
    if (bv_is_kind(node, "Mul"))
        return multiply(&a, &b, out);
    for (int i = 0; i < 2 * TERMS; i++)
        out->terms[i / TERMS][i % TERMS] =
            a.terms[i / TERMS][i % TERMS] + b.terms[i / TERMS][i % TERMS];
    return true;
}

/* Sources write such constants to about six digits. */
static bool is_near(const polynomial *p, polynomial expected) {
    for (int i = 0; i < 2 * TERMS; i++) {
        const double wanted = expected.terms[i / TERMS][i % TERMS];
        if (!(fabs(p->terms[i / TERMS][i % TERMS] - wanted) <= 4e-6 * fabs(wanted)))
            return false;
    }
    return true;
}

/* Sets the kind and attribute of the one node that gives `result`, if there is one. */
static const char *recognise(const bv_node *gate, const polynomial *argument,
                             const polynomial *result, bevel_attribute *attribute, float *alpha) {
    const bool is_gelu = is_near(result, (polynomial){{{0, 0.5}, {0, 0.5}}});
    const bool is_gated = is_near(result, (polynomial){{{0}, {0, 1}}});
    if (bv_is_kind(gate, "Erf"))
        return is_gelu && is_near(argument, (polynomial){{{0, 0.70710678}}}) ? "Gelu" : NULL;
    if (bv_is_kind(gate, "Tanh")) {
        *attribute = (bevel_attribute)BV_TEXT("approximate", "tanh");
        return is_gelu &&
                       is_near(argument, (polynomial){{{0, 0.79788456, 0, 0.79788456 * 0.044715}}})
                   ? "Gelu"
                   : NULL;
    }
    if (bv_is_kind(gate, "Sigmoid")) {
        *alpha = (float)argument->terms[0][1];
        *attribute = (bevel_attribute){"alpha", BEVEL_ATTRIBUTE_FLOATS, 1, alpha};
        return is_gated && is_near(argument, (polynomial){{{0, *alpha}}}) ? "Swish" : NULL;
    }
    if (bv_is_kind(gate, "HardSigmoid")) {
        const polynomial line = {
            {{bv_float_attribute(gate, "beta", 0.5F), bv_float_attribute(gate, "alpha", 0.2F)}}};
        return is_gated && is_near(argument, (polynomial){{{0, 1}}}) &&
                       is_near(&line, (polynomial){{{0.5, 1.0 / 6}}})
                   ? "HardSwish"
                   : NULL;
    }
    if (gate->input_count < 3 || !bv_is_scalar_of(gate->inputs[1], 0) ||
        !bv_is_scalar_of(gate->inputs[2], 6) || !is_near(argument, (polynomial){{{3, 1}}}))
        return NULL;
    if (is_near(result, (polynomial){{{0}, {0, 1.0 / 6}}}))
        return "HardSwish";
    *alpha = 1.F / 6;
    *attribute = (bevel_attribute){"alpha", BEVEL_ATTRIBUTE_FLOATS, 1, alpha};
    return is_near(result, (polynomial){{{0}, {1.0 / 6}}}) ? "HardSigmoid" : NULL;
}

/* x is the gate's argument, or lies a few steps before it. */
static bevel_status try_gate(bevel_context *context, bevel_network *network, bv_node *root,
                             const bv_node *gate) {
    bv_edge *x = gate->inputs[0];
    for (int depth = 0; depth <= ARGUMENT_DEPTH; depth++) {
        polynomial argument, result;
        bevel_attribute attribute = {0};
        float alpha;
        const char *kind = expand(root->outputs[0], x, gate->outputs[0], GATE_DEPTH + 1, &result) &&
                                   expand(gate->inputs[0], x, NULL, ARGUMENT_DEPTH, &argument)
                               ? recognise(gate, &argument, &result, &attribute, &alpha)
                               : NULL;
        if (kind)
            return bv_rewrite_node(
                context, network, root,
                &(bv_node_spec){kind, BV_INPUTS(x), attribute.name != NULL, &attribute});
        if (!is_arithmetic(x->producer))
            break;
        x = x->producer->inputs[x->producer->inputs[0]->constant != NULL];
    }
    return BEVEL_OK;
}

/* Looks under `node`, until the root has been rewritten. */
// NOLINTNEXTLINE(misc-no-recursion): at most `depth` deep
static bevel_status find_gates(bevel_context *context, bevel_network *network, bv_node *root,
                               const bv_node *node, int depth) {
    for (int i = 0; i < 2 && is_arithmetic(root); i++) {
        const bv_node *source = node->inputs[i]->producer;
        if (node->inputs[i]->uses > 1)
            continue;
        if (is_arithmetic(source) && depth > 1)
            BV_TRY(find_gates(context, network, root, source, depth - 1));
        else if (bv_is_kind(source, "Erf") || bv_is_kind(source, "Tanh") ||
                 bv_is_kind(source, "Sigmoid") || bv_is_kind(source, "HardSigmoid") ||
                 bv_is_kind(source, "Clip"))
            BV_TRY(try_gate(context, network, root, source));
    }
    return BEVEL_OK;
}

bevel_status bv_fuse_activations(bevel_context *context, bevel_network *network, bv_graph *graph) {
    /* From the end, so that the longest spelling is found before any part of it. */
    for (bv_node *node = graph->last, *previous; node; node = previous) {
        previous = node->previous;
        if (is_arithmetic(node) && node->outputs[0]->uses == 0)
            bv_remove_node(network, graph, node);
        else if (is_arithmetic(node))
            BV_TRY(find_gates(context, network, node, node, GATE_DEPTH));
    }
    return BEVEL_OK;
}

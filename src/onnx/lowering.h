/* Lowering: a node of the file becomes nodes of the graph, which have the meanings of the latest
 * opset. After a step fails the later ones do nothing and give NULL, so they nest as formulas. */
#pragma once

#include "onnx/reader.h"

enum {
    BV_ATTRIBUTE_TENSOR = BV_ATTRIBUTE_GRAPH + 1, /* only here. `values` is a constant's bv_edge */
    BV_LOWERING_OPERANDS = 18,
};

typedef struct bv_lowering {
    bv_onnx_reader *reader;
    bv_graph *graph;
    bevel_status status;
    int64_t opset;
    const char *kind;
    /* The file's node, which a rule may change. Its lists of edges have room for at least
     * BV_LOWERING_OPERANDS, its attributes for two more, and it sets the outputs that it supports.
     */
    bv_node node;
    bool is_blamed; /* the message names the node already */
} bv_lowering;

/* For an operator whose meaning was not that of the graph's kind before the opset `until`. */
typedef struct bv_lowering_rule {
    const char *op_type;
    int64_t until;
    void (*lower)(bv_lowering *l);
    int fewest_inputs, most_outputs; /* if it does not leave those checks to the kind */
} bv_lowering_rule;

#define BV_ANY_OPSET INT64_MAX

/* Each ends with an empty one. */
extern const bv_lowering_rule bv_standard_rules[], bv_microsoft_rules[],
    bv_microsoft_quantized_rules[];

/* These give NULL if there is none. */
const bv_lowering_rule *bv_find_rule(const bv_lowering_rule *rules, const char *op_type,
                                     int64_t opset);
const bv_lowering_rule *bv_find_lowering(const bv_onnx_node *node, int64_t opset);

/* Lowers by the rule, or without one keeps the node as it is. */
bevel_status bv_lower(bv_lowering *l, const bv_lowering_rule *rule);

/* ---- For rules ---- */

#define BV_LOWERING_FAIL(l, ...)                                                                   \
    ((l)->status == BEVEL_OK                                                                       \
         ? (void)((l)->status = BV_FAIL((l)->reader->context, BEVEL_ERROR_VALUE, __VA_ARGS__))     \
         : (void)0)

/* Adds l->node as it now is, but of that kind and with at most so many of its inputs. */
void bv_lower_as(bv_lowering *l, const char *kind, int most_inputs);

static inline void bv_lower_as_is(bv_lowering *l) { bv_lower_as(l, l->kind, BV_MANY); }

/* Adds a node, and gives its first output. */
bv_edge *bv_lower_node(bv_lowering *l, const bv_node_spec *spec);
#define BV_LOWER(l, ...) bv_lower_node(l, &(bv_node_spec){__VA_ARGS__})

/* A scalar if `count` is -1, and otherwise a list. */
bv_edge *bv_lower_constant(bv_lowering *l, bv_type type, int64_t count, const void *elements);
#define BV_LOWER_INTS(l, ...)                                                                      \
    bv_lower_constant(l, BV_I64, BV_COUNT(((int64_t[]){__VA_ARGS__})), (int64_t[]){__VA_ARGS__})

static inline bv_edge *bv_lower_float(bv_lowering *l, float x) {
    return bv_lower_constant(l, BV_F32, -1, &x);
}

/* These remove an attribute, and check its type. Without it, the first has no `name`. */
bevel_attribute bv_take_attribute(bv_lowering *l, const char *name, int32_t type);
int64_t bv_take_int(bv_lowering *l, const char *name, int64_t otherwise);
float bv_take_float(bv_lowering *l, const char *name, float otherwise);
const char *bv_take_text(bv_lowering *l, const char *name, const char *otherwise);

/* Its values must outlive the lowering. */
static inline void bv_give_attribute(bv_lowering *l, bevel_attribute attribute) {
    l->node.attributes[l->node.attribute_count++] = attribute;
}

static inline void bv_give_input(bv_lowering *l, int index, bv_edge *edge) {
    l->node.inputs[index] = edge;
    l->node.input_count = (int)bv_max(l->node.input_count, edge ? index + 1 : 0);
}

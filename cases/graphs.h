/* Small networks for cases, through the public builder. Values are known by generated names. */
#pragma once

#include "case.h"

enum { MOST_GRAPH_INPUTS = 12 };

typedef const char *value; /* NULL for an input that is left out */

typedef struct graph {
    trial *t;
    bevel_graph *built;
    bevel_network_options options;
    int64_t extremes; /* for the floats of its inputs, as in `contents` */
    int values, input_count;
    bevel_named_tensor inputs[MOST_GRAPH_INPUTS];
} graph;

graph begin_graph(trial *t, bool skips_padding);
/* Runs it. Its one output is a tensor of the trial, which every tier must give bit for bit. */
void run_graph(graph *g, value result);

value feed(graph *g, bevel_dtype type, bevel_shape shape, contents c);
/* An input of float32 within `reach` of 0. */
value feed_floats(graph *g, bevel_shape shape, double reach);
/* Likewise [N, C, ...], which is channels-last in memory as a rule. */
value feed_image(graph *g, bevel_shape shape);

/* Constants. */
value add_constant(graph *g, const bevel_tensor *given);
value weights(graph *g, bevel_shape shape);
value scalar(graph *g, float number);
value constant_list(graph *g, const int64_t *list, int count);
#define SIZES(g, ...) constant_list(g, LIST(int64_t, __VA_ARGS__))

/* Attributes. */
bevel_attribute int_list(graph *g, const char *name, const int64_t *list, int count);
#define INTS(g, name, ...) int_list(g, name, LIST(int64_t, __VA_ARGS__))
#define WORD(name, text) ((bevel_attribute){name, BEVEL_ATTRIBUTE_TEXT, 1, text})
#define ONE_WORD(t, ...) one_word(t, LIST(const char *, __VA_ARGS__))
const char *one_word(trial *t, const char *const *words, int count);

value add_node(graph *g, const char *kind, const value *inputs, int input_count,
               const bevel_attribute *attributes, int attribute_count);
#define OF(...) LIST(value, __VA_ARGS__)
#define WITH(...) (bevel_attribute[]){__VA_ARGS__}, COUNT(((bevel_attribute[]){__VA_ARGS__}))
/* Without attributes. Otherwise: add_node(g, "Softmax", OF(x), WITH(INTS(g, "axis", 1))). */
#define NODE(g, kind, ...) add_node(g, kind, OF(__VA_ARGS__), NULL, 0)

/* A kind of node. Each file in nodes/ defines a table of them, `bv_FILE_nodes`, which ends with an
 * empty one. The build lists those tables. */
#ifndef BEVEL_NETWORK_KIND_H
#define BEVEL_NETWORK_KIND_H

#include "network/graph.h"

typedef struct bv_planner bv_planner;
typedef struct bv_value bv_value;

enum { BV_MANY = BV_MOST_NODE_OPERANDS };

// NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): tables give the fields in this order
struct bv_node_kind {
    const char *name; /* ONNX's, with the meaning of its latest opset; or Bevel's own */
    /* Checks the inputs, sets every output of the node, and emits the steps that compute them.
     * `in` has at least most_inputs entries, unless that is BV_MANY. */
    bevel_status (*plan)(bv_planner *planner, const bv_node *node, const bv_value *in,
                         bv_value *out);
    int fewest_inputs, most_inputs; /* the first few must be given; with BV_MANY, all */
    int most_outputs;
    /* Those that it understands, as in "axis:int perm:ints mode:text alpha:float scales:floats
     * body:graph"; or NULL. One that must be given ends with '!'. */
    const char *attributes;
    int variant;         /* for kinds that share a `plan` */
    int sequence_inputs; /* how many of the first may be sequences */
    bool is_random;      /* so it is never folded, or merged with its like */
};

/* NULL if there is none. */
const bv_node_kind *bv_find_node_kind(const char *name);

static inline bool bv_is_kind(const bv_node *node, const char *name) {
    return node && strcmp(node->kind->name, name) == 0;
}

#endif

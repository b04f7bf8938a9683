/* The graph: nodes in topological order, joined by edges that are each defined once. Front ends
 * build it, passes rewrite it, and the planner reads it. It holds no shapes but those of constants.
 */
#ifndef BEVEL_NETWORK_GRAPH_H
#define BEVEL_NETWORK_GRAPH_H

#include "bevel/network.h"
#include "core/context.h"
#include "network/names.h"

enum {
    BV_MOST_EDGES = 1 << 20,
    BV_MOST_NODE_OPERANDS = 1 << 16,
    BV_MOST_NESTING = 32, /* of subgraphs */
};

typedef struct bv_node bv_node;
typedef struct bv_graph bv_graph;
typedef struct bv_node_kind bv_node_kind;

/* The memory of some constants, which is freed with the last of them. */
typedef struct bv_blob {
    struct bv_blob *next, **link;
    int64_t users, bytes;
    _Alignas(BV_CACHE_LINE) char data[];
} bv_blob;

typedef struct bv_edge {
    const char *name;  /* may be "" */
    bv_node *producer; /* NULL for an input or a constant */
    bv_view *constant; /* or NULL. It is aligned to its element, and may have any strides */
    bv_blob *blob;     /* the constant's, unless that is mapped from a file */
    int64_t uses;      /* as a node's input or a graph's output */
    int64_t id;        /* below network->edge_count */
    int64_t last_use;  /* once finished: the index of that node of the main graph */
} bv_edge;

enum { BV_ATTRIBUTE_GRAPH = BEVEL_ATTRIBUTE_TEXT + 1 }; /* `values` is the bv_graph */

struct bv_node {
    const bv_node_kind *kind;
    const char *name;
    int input_count, output_count, attribute_count;
    bv_edge **inputs; /* NULL where one is left out */
    bv_edge **outputs;
    bevel_attribute *attributes;
    bv_node *previous, *next;
};

typedef struct bv_edge_list {
    bv_edge **edges;
    int64_t count;
} bv_edge_list;

/* A subgraph uses the edges of the graphs around it directly. */
struct bv_graph {
    bv_node *first, *last;
    bv_edge_list inputs, outputs;
    int depth; /* 0 for the main graph */
};

/* See packing.h. It and `draws` are all of a finished network that changes. */
enum { BV_PACKED_BUCKETS = 256 };
typedef struct bv_packed_weights bv_packed_weights;
typedef struct bv_packed_cache {
    _Atomic(bv_packed_weights *) buckets[BV_PACKED_BUCKETS];
    _Atomic int64_t bytes;
} bv_packed_cache;

struct bevel_network {
    bv_scratch memory; /* of everything but the blobs */
    bevel_network_options options;
    bv_graph graph;
    bevel_port *inputs, *outputs; /* one for each of the graph's */
    int64_t edge_count;
    bv_blob *blobs;
    int64_t blob_bytes;
    bevel_file *file; /* from which constants are mapped; or NULL */
    bool is_trial;    /* it runs only a few times, so weights are packed in the quickest way */
    /* What conversion to int8 reported: `errors` has one for each output, or is NULL. */
    bevel_network_layer *layers;
    int64_t layer_count;
    float *errors;
    /* Once finished. No other network has this `id`, so plans cannot outlive it unnoticed. */
    uint64_t id;
    bv_names input_ports;
    bevel_network_node *nodes;
    int64_t node_count;
    bv_packed_cache *packed;
    _Atomic uint64_t *draws; /* how many its random nodes have made */
};

/* ---- network.c ---- */

bevel_status bv_network_create(bevel_context *context, const bevel_network_options *options,
                               bevel_network **network);

/* Makes it ready to run, after which it may not change. */
bevel_status bv_network_finish(bevel_context *context, bevel_network *network);

/* Zeroed memory that lasts as long as the network. `pointer` is the address of any object pointer.
 */
bevel_status bv_network_take(bevel_context *context, bevel_network *network, int64_t count,
                             int64_t item_size, void *pointer);
/* Makes room for one more item in such an array, which has `count`. */
bevel_status bv_network_grow(bevel_context *context, bevel_network *network, int64_t count,
                             int64_t item_size, void *pointer);
bevel_status bv_network_text(bevel_context *context, bevel_network *network, const char *text,
                             int64_t length, const char **copy);

/* Refuses `more` bytes beyond those `held`, if the limit or the machine does not allow them. */
bevel_status bv_check_network_memory(bevel_context *context, const bevel_network *network,
                                     int64_t held, int64_t more);

/* Copies the port. An input's edge is new. */
bevel_status bv_add_input(bevel_context *context, bevel_network *network, const bevel_port *port,
                          bv_edge **edge);
bevel_status bv_add_output(bevel_context *context, bevel_network *network, const bevel_port *port,
                           bv_edge *edge);

/* Such as "[batch, 3, ?, ?]". */
void bv_describe_shape(const bevel_port *port, char *text, size_t size);

/* ---- graph.c: edges ---- */

/* `name` is copied, and may be NULL. */
bevel_status bv_new_edge(bevel_context *context, bevel_network *network, const char *name,
                         bv_edge **edge);

/* A dense constant, whose data the caller fills in. */
bevel_status bv_new_constant(bevel_context *context, bevel_network *network, const char *name,
                             bv_type type, int ndim, const int64_t *shape, bv_edge **edge);

/* Makes an edge the constant `view`, of memory in `blob`. Without a blob, it must outlive the
 * network. */
bevel_status bv_set_constant(bevel_context *context, bevel_network *network, bv_edge *edge,
                             const bv_view *view, bv_blob *blob);

/* With one user: the caller, who must release it. */
bevel_status bv_new_blob(bevel_context *context, bevel_network *network, int64_t bytes,
                         bv_blob **blob);
void bv_release_blob(bevel_network *network, bv_blob *blob);

/* Frees a constant that nothing uses. That happens by itself when its last use goes. */
void bv_release_if_unused(bevel_network *network, bv_edge *edge);

/* For a graph's inputs, and its outputs, which count as uses. */
bevel_status bv_append_input(bevel_context *context, bevel_network *network, bv_graph *graph,
                             bv_edge *edge);
bevel_status bv_append_output(bevel_context *context, bevel_network *network, bv_graph *graph,
                              bv_edge *edge);

/* ---- graph.c: nodes ---- */

static inline bv_edge *bv_input_or_null(const bv_node *node, int index) {
    return index < node->input_count ? node->inputs[index] : NULL;
}

/* All of it is copied, but subgraphs. */
typedef struct bv_node_spec {
    const char *kind, *name;
    int input_count;
    bv_edge *const *inputs;
    int attribute_count;
    const bevel_attribute *attributes;
    int output_count; /* 0 means 1 */
} bv_node_spec;

/* For a bv_node_spec: {"Clip", BV_INPUTS(x, NULL, high)}. */
#define BV_INPUTS(...)                                                                             \
    .input_count = BV_COUNT(((bv_edge *[]){__VA_ARGS__})), .inputs = (bv_edge *[]) { __VA_ARGS__ }
#define BV_ATTRIBUTES(...)                                                                         \
    .attribute_count = BV_COUNT(((bevel_attribute[]){__VA_ARGS__})),                               \
    .attributes = (bevel_attribute[]) {                                                            \
        __VA_ARGS__                                                                                \
    }

#define BV_INT(name, x)                                                                            \
    {                                                                                              \
        name, BEVEL_ATTRIBUTE_INTS, 1, &(int64_t) { x }                                            \
    }
#define BV_FLOAT(name, x)                                                                          \
    {                                                                                              \
        name, BEVEL_ATTRIBUTE_FLOATS, 1, &(float) { x }                                            \
    }
#define BV_TEXT(name, text)                                                                        \
    { name, BEVEL_ATTRIBUTE_TEXT, 1, text }

/* Checks the node against its kind, gives it new output edges, and puts it ahead of `before`, or
 * with NULL at the end. */
bevel_status bv_insert_node(bevel_context *context, bevel_network *network, bv_graph *graph,
                            bv_node *before, const bv_node_spec *spec, bv_node **node);

/* Gives a node another kind, inputs and attributes. It keeps its outputs, and without a new name
 * its own. What only it used is left for bv_prune. */
bevel_status bv_rewrite_node(bevel_context *context, bevel_network *network, bv_node *node,
                             const bv_node_spec *spec);

/* Replaces a node's input or a graph's output. `edge` may be NULL. */
void bv_redirect(bevel_network *network, bv_edge **use, bv_edge *edge);

/* Nothing may use its outputs, unless they have become constants. */
void bv_remove_node(bevel_network *network, bv_graph *graph, bv_node *node);

/* Removes the nodes whose outputs nothing uses. */
void bv_prune(bevel_network *network, bv_graph *graph);

/* ---- attributes.c. A node's attributes have been checked against its kind. ---- */

/* NULL if it has none of that name. */
const bevel_attribute *bv_find_attribute(const bv_node *node, const char *name);

int64_t bv_int_attribute(const bv_node *node, const char *name, int64_t otherwise);
float bv_float_attribute(const bv_node *node, const char *name, float otherwise);
const char *bv_text_attribute(const bv_node *node, const char *name, const char *otherwise);
/* Returns how many there are: 0 without the attribute. */
int64_t bv_ints_attribute(const bv_node *node, const char *name, const int64_t **values);
/* NULL without the attribute. */
bv_graph *bv_graph_attribute(const bv_node *node, const char *name);

/* NULL unless that attribute is a subgraph. */
static inline bv_graph *bv_subgraph_at(const bv_node *node, int index) {
    const bevel_attribute *attribute = &node->attributes[index];
    return attribute->type == BV_ATTRIBUTE_GRAPH ? (bv_graph *)attribute->values : NULL;
}

/* The index of its text in `choices`, which ends with NULL; 0 without the attribute. */
bevel_status bv_choice_attribute(bevel_context *context, const bv_node *node, const char *name,
                                 const char *const *choices, int *index);

bevel_status bv_check_attributes(bevel_context *context, const bv_node_kind *kind,
                                 const bevel_attribute *attributes, int count);

#endif

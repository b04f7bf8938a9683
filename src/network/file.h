/* Bevel's own file of a network: a safetensors file that holds the graph after the passes, so that
 * opening it neither fuses nor packs. Its metadata "bevel.network" is the version.
 *
 * The tensors "network.weights.0", "network.weights.1" and so on are bytes, each a multiple of 64
 * and so aligned to that. Constants are strided views of them, and may share elements. The tensor
 * "network.graph" is the description, and then zeros up to a multiple of 64. Its numbers are zigzag
 * varints, as protobuf's sint64 are, its texts end with NUL, and a list is its length and then its
 * items:
 *
 *     description  the number of weights tensors; lists of the kinds' names, of constants and of
 *                  input ports; a list of nodes; a list of outputs, each a port and an edge; and
 *                  after conversion to int8 a list of layers, and one of the outputs' errors
 *     layer        the texts and errors of a bevel_network_layer. An error is float32's bits
 *     constant     name, type, weights tensor, offset in bytes, a list of sizes, and a stride in
 *                  elements for each
 *     type         DLPack's code and bits
 *     port         name, type, number of dimensions or -1, and for each its size or -1 and its name
 *     node         index of its kind, name, and lists of edges, attributes and its outputs' names
 *     attribute    name, bevel_attribute_type or 3, and a list of numbers, a list of float32's
 *                  bits, a text or a subgraph
 *     subgraph     lists of its inputs' names, of nodes, and of the edges that are its outputs
 *     edge         its place on the stack of edges, or -1 for an input that is left out
 *
 * Each constant, input and node's output is pushed on that stack, and the end of a subgraph pops
 * its own. So a file can describe no cycle, and no use of an edge outside its scope. */
#pragma once

#include "io/file.h"
#include "io/format.h"
#include "io/save.h"
#include "network/graph.h"

#define BV_NETWORK_VERSION "1"
#define BV_NETWORK_TENSORS "network."
#define BV_DESCRIPTION_TENSOR BV_NETWORK_TENSORS "graph"
#define BV_WEIGHTS_TENSOR BV_NETWORK_TENSORS "weights.%" PRId64

enum { BV_WEIGHTS_NAME_SIZE = 40 };

static inline bool bv_is_network_tensor(const char *name) {
    return strcmp(name, BV_DESCRIPTION_TENSOR) == 0 ||
           bv_starts_with(name, BV_NETWORK_TENSORS "weights.");
}

/* Fills an empty network, and finishes it. */
bevel_status bv_load_network(bevel_context *context, const char *path, bevel_network *network);

/* For a network among the tensors of another kind of file, which says what version it has. This
 * copies the weights, and counts their bytes as progress. */
bevel_status bv_read_network(bevel_context *context, const bevel_file *file,
                             bv_read_progress *progress, bevel_network *network);
/* Its tensors, in the context's scratch, and no metadata. They borrow the network's weights. */
bevel_status bv_network_contents(bevel_context *context, const bevel_network *network,
                                 bv_file_contents *contents);

/* ---- constants.c ---- */

/* Memory that holds some constants. */
typedef struct bv_weights_span {
    const char *begin, *end;
} bv_weights_span;

typedef struct bv_constant_list {
    int64_t count, span_count;
    const bv_edge **edges;  /* in the order of their first use */
    bv_weights_span *spans; /* likewise. They do not overlap */
    int64_t *span_of_edge;  /* by an edge's id */
} bv_constant_list;

/* Those that the network uses, in the context's scratch. */
bevel_status bv_list_constants(bevel_context *context, const bevel_network *network,
                               bv_constant_list *list);

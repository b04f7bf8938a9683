/* Variants of a network: copies of its graph, with some nodes replaced or watched, that borrow its
 * constants. Conversion measures many of them, and keeps one. */
#pragma once

#include "network/value.h"

static inline void bv_close_variant(bevel_network **network) { bevel_network_close(*network); }

/* For a local network that every return closes. Set it to NULL to keep the network. */
#define BV_CLOSED_ON_RETURN __attribute__((cleanup(bv_close_variant)))

typedef struct bv_copier bv_copier;

/* Appends what stands for `node` to the copy, and sets its outputs' entries in `edges`. */
typedef bevel_status (*bv_node_copier)(bv_copier *copier, const bv_node *node);

struct bv_copier {
    bevel_context *context;
    bevel_network *network; /* the copy, and the graph of it that is being filled */
    bv_graph *graph;
    const bv_graph *original; /* of that graph */
    bv_edge **edges;          /* the copy of each edge, by the original's id */
    bool keeps_ids;           /* then the copy has that id too */
    bv_node_copier copy_node;
    void *user;
};

/* The copy is not finished, and must be closed even after a failure. The edges in `more_outputs`,
 * which may be NULL, follow its own outputs. */
bevel_status bv_copy_network(bevel_context *context, const bevel_network *original,
                             bv_node_copier copy_node, void *user, const bv_edge_list *more_outputs,
                             bevel_network **copy);

/* The plain bv_node_copier. */
bevel_status bv_copy_node(bv_copier *copier, const bv_node *node);

/* Makes a variant one to keep, independent of what it borrows from. Equal constants get one memory.
 */
bevel_status bv_own_constants(bevel_context *context, bevel_network *network);

/* ---- Fragments: one layer as a network, to be rewritten once and spliced into many ---- */

/* The node has one output. The fragment must be closed even after a failure. */
bevel_status bv_cut_fragment(bevel_context *context, const bevel_network *original,
                             const bv_node *node, bevel_network **fragment);

/* Appends the fragment that was cut from `node`, on the copies of that node's inputs. */
bevel_status bv_splice_fragment(bv_copier *copier, const bv_node *node,
                                const bevel_network *fragment, bv_edge **output);

/* ---- Watchers: nodes that show values to C code. No file can name one. ---- */

typedef struct bv_watcher {
    bv_node_kind kind;
    /* Its plan is the watcher. It gets dense values in one order, and only if they are float32. */
    bv_step_function watch;
    int channel_axis; /* which it gets last; or 0 for any order */
} bv_watcher;

/* Appends a node that watches `x` and, unless that is NULL, `y`. Both are edges of the copy. */
bevel_status bv_add_watcher(bv_copier *copier, bv_watcher *watcher, bv_edge *x, bv_edge *y);

/* As bv_copy_node, but no padded tokens are skipped, which would hide values from watchers. */
bevel_status bv_copy_node_for_watchers(bv_copier *copier, const bv_node *node);

/* What the passes that fuse layers share: finding what follows a product with constant weights. */
#pragma once

#include "network/activation.h"

enum {
    BV_PATTERN_REACH =
        128, /* how many nodes ahead a pattern may go on, which keeps passes linear */
    BV_REMEMBERED_WEIGHTS = 256,
};

typedef struct bv_rewriter {
    bevel_context *context;
    bevel_network *network;
    bv_graph *graph;
} bv_rewriter;

/* The nodes from a product up to `last` compute activation(scales * product + bias). Those before
 * `last` are left for bv_prune. */
typedef struct bv_layer_tail {
    bv_node *last;
    int64_t channels;
    int inner_axes;       /* that follow the channels' */
    int ndim;             /* of the product, or 0 if that depends on the inputs */
    float *scales, *bias; /* for each channel */
    bool has_scales;
    int bias_ndim; /* broadcasting gives the result at least so many */
    bv_activation activation;
} bv_layer_tail;

static inline bool bv_is_float_constant(const bv_edge *edge) {
    return edge && edge->constant && edge->constant->type == BV_F32;
}

/* Evaluates a node of constants. *edge is NULL if that would take too much. */
bevel_status bv_evaluate(const bv_rewriter *r, const bv_node_spec *spec, bv_edge **edge);

/* The node of this graph that alone uses the result, or NULL. */
bv_node *bv_only_user(const bv_node *producer);

/* Of a node with two inputs, of which one is the tail's result. */
bv_edge *bv_other_input(const bv_layer_tail *tail, const bv_node *node);

/* Far from 1, a factor could overflow or flush weights whose products would not. */
bool bv_is_foldable(float factor);

/* A constant that broadcasts as one value, or as one for each channel. */
bool bv_is_per_channel(const bv_layer_tail *tail, const bv_edge *edge);

/* Takes the scales and the bias from scratch. `addend` is NULL, or has one value or one for each
 * channel. They start as `scale`, and as `factor` times the addend. */
bevel_status bv_begin_tail(bevel_context *context, bv_layer_tail *tail, float scale,
                           const bv_edge *addend, float factor);

/* Takes in scales and shifts of the channels, and then an activation. Weights that others use too
 * should not be scaled, so that they are packed once. */
void bv_extend_tail(bv_layer_tail *tail, bool may_scale);

/* Takes in the next node if it is an activation. */
void bv_take_activation(bv_layer_tail *tail, bv_activation *activation);

/* Whether it comes from a ReLU, and so is likely to be largely zeros. */
bool bv_is_rectified(bevel_context *context, const bv_edge *edge);

/* For one that is dense. */
bool bv_is_finite_constant(const bv_edge *edge);

/* The family of convolutions, plain and deformable. */
#pragma once

#include "dense/conv_weights.h"
#include "dense/kernels/conv.h"
#include "network/int8/forms.h"

extern const bv_layer_family bv_conv_family;

/* A form's variant is a set of these. Without the first, ranges are each pixel's or sample's own.
 */
enum { BV_STATIC_CONV = 1, BV_SMALL_CONV_CODES = 2, BV_CONV_POINTS = 4 };

/* Inputs of the float kinds. */
enum { BV_CONV_X, BV_CONV_PACKED, BV_CONV_BIAS, BV_CONV_RESIDUAL, BV_CONV_OFFSETS, BV_CONV_MASK };

/* What a float node's attributes say. */
typedef struct bv_conv_layer {
    bool is_deformable, reads_single_pixels, has_wide_padding;
    bool follows_expansion; /* it would join the layer before it, once that is int8 */
    bool reads_expansion;   /* the layer before it is one of those. Only ladders set this */
    int axes;
    bv_float_conv conv;
    bv_conv_packing packing;
} bv_conv_layer;

/* Of the layers that are Winograd in float, int8 has kernels for the plain 3x3 ones. */
static inline bool bv_suits_int8_winograd(const bv_float_conv *c) {
    return c->tile && c->groups == 1 && c->kernel[0] == 3 && c->dilation[0] == 1;
}

/* False for a node that its plan would refuse, or that has no weights. */
bool bv_read_conv_layer(bevel_context *context, const bv_node *node, bv_conv_layer *layer);

/* ---- conv_costs.c: as in bv_form, and 0 without samples ---- */

double bv_float_conv_cost(const bv_conv_layer *conv, const bv_float_layer *layer);
double bv_int8_conv_cost(const bv_conv_layer *conv, const bv_float_layer *layer, int variant);

/* ---- conv_expansions.c ---- */

/* For bv_read_conv_layer, which has filled in the rest. */
bool bv_follows_expansion(const bv_node *node, const bv_conv_layer *layer);
bevel_status bv_join_expansions(const bv_rewriter *r);
/* Lets the pooling of an expansion's floats start from the means of their rows. */
bevel_status bv_pool_row_means(const bv_rewriter *r);

/* ---- conv_handover.c ---- */

/* Appends an output to the node. */
bevel_status bv_add_node_output(const bv_rewriter *r, bv_node *node, bv_edge **output);

/* Whether it is as a form made it, and not from a file: floats in, floats out. It may be NULL. */
bool bv_is_converted_conv(const bv_node *node);

/* A smaller residual stays in L2 as floats, so rounding it would cost accuracy for no gain. */
enum { BV_FEWEST_ROUNDED_RESIDUALS = 96 << 10 };

bevel_status bv_hand_over_images(const bv_rewriter *r, const bv_observations *seen);

/* The family of convolutions, plain and deformable. */
#pragma once

#include "dense/conv_weights.h"
#include "dense/kernels/conv.h"
#include "network/int8/forms.h"

extern const bv_layer_family bv_conv_family;

/* A form's variant is a set of these. Without the first, ranges are each pixel's or sample's own.
 */
enum { BV_STATIC_CONV = 1, BV_SMALL_CONV_CODES = 2 };

/* What a float node's attributes say. */
typedef struct bv_conv_layer {
    bool is_deformable, reads_single_pixels;
    int axes;
    bv_float_conv conv;
    bv_conv_packing packing;
} bv_conv_layer;

/* ---- conv_costs.c: as in bv_form, and 0 without samples ---- */

double bv_float_conv_cost(const bv_conv_layer *conv, const bv_float_layer *layer);
double bv_int8_conv_cost(const bv_conv_layer *conv, const bv_float_layer *layer, int variant);

/* ---- conv_handover.c ---- */

/* A smaller residual stays in L2 as floats, so rounding it would cost accuracy for no gain. */
enum { BV_FEWEST_ROUNDED_RESIDUALS = 96 << 10 };

bevel_status bv_hand_over_images(const bv_rewriter *r, const bv_observations *seen);

/* The weights of Int8Conv and Int8DeformConv, packed once for a network. */
#pragma once

#include "network/window.h"
#include "quantized/layers/conv.h"

/* Refuses x unless it is left out, or has one of the types and one value or `count`. */
bevel_status bv_expect_one_or_each(bv_planner *planner, const bv_value *x, unsigned types,
                                   int64_t count);

/* A form is a set of these. */
enum { BV_PACK_DEFORMABLE = 1, BV_PACK_SMALL_CODES = 2, BV_PACK_POINTS = 4 };

/* `in` is the node's inputs, and `conv` has its geometry. The result has no padding in its window.
 * Zero points for x's channels end up in its bias. A deformable layer has only a matrix. */
bevel_status bv_pack_int8_conv(bv_planner *planner, const bv_value *in, const bv_float_conv *conv,
                               int form, const bevel_conv **packed);

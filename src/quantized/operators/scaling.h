/* Codes to codes through a gain and an offset that vary with the position: the second half of every
 * norm. */
#ifndef BEVEL_QUANTIZED_OPERATORS_SCALING_H
#define BEVEL_QUANTIZED_OPERATORS_SCALING_H

#include "quantized/operators/operands.h"
#include "quantized/parameters.h"

/* Dense codes, which are not empty, as [outer][count][inner]. */
typedef struct bv_scaled {
    bv_scaling scaling;
    bv_channels shape;
    const uint8_t *x;
    uint8_t *out;
} bv_scaled;

/* Reads `x`, which is [N, C, ...], and prepares to write `out`, in the layout that `x` has. The
 * channels are the middle of the shape. */
bevel_status bv_take_channels(bevel_context *context, bv_codes *x, bv_codes *out,
                              bv_scaled *scaled);

/* `terms` is [sets][channels], and each set serves an equal share of the outer dimension. */
bevel_status bv_scale_channels(bevel_context *context, const bv_scaled *scaled, bv_terms terms,
                               int64_t sets);

/* For [outer][count] codes, with the terms that the scaling has. */
void bv_scale_matrix(bevel_context *context, const bv_scaled *scaled);

#endif

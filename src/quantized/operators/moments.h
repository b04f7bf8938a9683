/* Exact sums along an axis, for means, global pooling and norms. */
#ifndef BEVEL_QUANTIZED_OPERATORS_MOMENTS_H
#define BEVEL_QUANTIZED_OPERATORS_MOMENTS_H

#include "quantized/operators/operands.h"
#include "quantized/parameters.h"

/* Sums dense codes of [outer][count][inner], which are not empty, to [outer][inner] in scratch. */
bevel_status bv_find_moments(bevel_context *context, const uint8_t *codes, bv_channels shape,
                             uint8_t flip, bool with_squares, bv_moments *moments);

/* Likewise, to the codes of float(sum of steps) * factor steps. */
bevel_status bv_average(bevel_context *context, const uint8_t *codes, bv_channels shape,
                        bv_coding x, float factor, bv_coding to, uint8_t *out);

/* `count` times the sum of the squared deviations. It is exact up to a count of 370,000. */
static inline double bv_spread(int64_t count, int64_t sum, int64_t squares) {
    const double spread = (double)count * (double)squares - (double)sum * (double)sum;
    return spread > 0 ? spread : 0;
}

#endif

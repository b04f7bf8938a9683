/* Exact sums of codes and of their squares along an axis: the first half of means, global pooling
 * and norms. */
#pragma once

#include "core/axes.h"
#include "core/context.h"
#include "quantized/kernels/moments.h"

/* The summed axis is cut into `parts`. Narrow rows are taken `fold` at a time, as one. So the
 * kernels give [outer][parts * fold][inner], which is summed once more. */
typedef struct bv_moments_plan {
    const bv_moments_kernels *kernels;
    bv_split_shape shape;
    uint8_t flip;
    bool with_squares;
    int64_t parts, fold, strips;
    bv_schedule schedule;
    bv_slot sums, squares;
} bv_moments_plan;

/* From [outer][count][inner], which is not empty, to [outer][inner]. Its slots are reserved in
 * `scratch`, which is that of the operator's plan. */
void bv_plan_moments(bevel_context *context, bv_split_shape shape, uint8_t flip, bool with_squares,
                     int64_t *scratch, bv_moments_plan *plan);
bv_moments bv_run_moments(bevel_context *context, const bv_moments_plan *plan, const uint8_t *x,
                          void *scratch);

/* `count` times the sum of the squared deviations. It is exact up to a count of 370,000. */
static inline double bv_spread(int64_t count, int64_t sum, int64_t squares) {
    const double spread = (double)count * (double)squares - (double)sum * (double)sum;
    return spread > 0 ? spread : 0;
}

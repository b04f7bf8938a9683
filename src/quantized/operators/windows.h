/* The geometry of pooling. */
#ifndef BEVEL_QUANTIZED_OPERATORS_WINDOWS_H
#define BEVEL_QUANTIZED_OPERATORS_WINDOWS_H

#include "quantized/operators/operands.h"

/* Checks a caller's `given` against `x`, and finds the shape of the result. */
bevel_status bv_read_pooling(bevel_context *context, const bevel_pool_windows *given,
                             const bv_view *x, bevel_pool_windows *pooling, bevel_shape *shape);

/* The windows along one dimension. */
typedef struct bv_windows {
    bv_span *spans; /* in scratch */
    int64_t dilation;
    int64_t most_taps;
    bool is_identity; /* window i is element i, with a share of 1 */
} bv_windows;

/* For depth, height and width. */
bevel_status bv_find_windows(bevel_context *context, const bevel_pool_windows *pooling,
                             const bv_images *x, const bv_images *out, bv_windows windows[3]);

#endif

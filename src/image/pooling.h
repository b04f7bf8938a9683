/* The windows of pooling, fixed or adaptive, for any element type. */
#pragma once

#include "bevel/image.h"
#include "image/layout.h"

/* Checks a caller's `given` against `x`, and finds the shape of the result. */
bevel_status bv_read_pooling(bevel_context *context, const bevel_pool_windows *given,
                             const bv_view *x, bevel_pool_windows *pooling, bevel_shape *shape);

/* One window along one dimension. */
typedef struct bv_pool_span {
    int64_t first, count; /* of the taps that lie inside the image */
    int64_t share;        /* its factor in the divisor of an average */
} bv_pool_span;

/* All the windows along one dimension. */
typedef struct bv_pool_axis {
    bv_pool_span *spans; /* in scratch */
    int64_t dilation;
    int64_t most_taps;
    bool is_identity; /* window i is element i, with a share of 1 */
} bv_pool_axis;

/* How windows slide along one dimension. */
typedef struct bv_pool_slide {
    int64_t kernel, stride, dilation, padding_before, padding_after;
    bool count_include_pad;
} bv_pool_slide;

/* `count` windows over `size` elements. They are adaptive without a `slide`. */
bevel_status bv_plan_pool_axis(bevel_context *context, const bv_pool_slide *slide, int64_t size,
                               int64_t count, bv_pool_axis *windows);

/* For depth, height and width. */
bevel_status bv_plan_pool_axes(bevel_context *context, const bevel_pool_windows *pooling,
                               const bv_images *x, const bv_images *out, bv_pool_axis windows[3]);

/* Whether the windows take some neighbouring dimensions whole and leave the others alone, as in
 * global pooling. Then pooling is a reduction of the middle of `shape`. */
bool bv_pools_whole_axes(const bv_pool_axis windows[3], const bv_images *x, const bv_images *out,
                         bv_split_shape *shape);

/* Permuting, coalescing and broadcasting the dimensions of views. No element moves. */
#pragma once

#include "core/view.h"

enum { BV_NO_AXIS = -1 };

bevel_shape bv_shape_of(const bv_view *view);

/* A dense tensor as [outer][count][inner], around one axis. Without an axis it is all `inner`. */
typedef struct bv_split_shape {
    int64_t outer, count, inner;
} bv_split_shape;

bv_split_shape bv_split_at(const bv_view *view, int axis);

static inline int64_t bv_split_elements(bv_split_shape shape) {
    return shape.outer * shape.count * shape.inner;
}

/* The fewest dimensions that walk the view, the fastest first. Returns their number. A single
 * element has none, and gets a size of 1 in the first entry. */
int bv_coalesce(const bv_view *view, int64_t sizes[BEVEL_MAX_DIMS],
                int64_t strides[BEVEL_MAX_DIMS]);

/* A permutation: the axis at each place, the slowest first. A call that puts all its views in the
 * order that one has in memory finds them dense in any shared layout, and copies none. */
typedef struct bv_axis_order {
    int axes[BEVEL_MAX_DIMS];
} bv_axis_order;

bv_axis_order bv_plain_order(void);
bv_axis_order bv_memory_order(const bv_view *view);

/* BV_NO_AXIS stays as it is. */
int bv_place_of(const bv_axis_order *order, int axis);

/* Moves what is at one place to another, and closes the gap. */
void bv_move_place(bv_axis_order *order, int from, int to);

void bv_reorder(bv_view *view, const bv_axis_order *order);

void bv_put_last(bv_view *view, int axis);

/* [N, C, ...] as [N, ..., C]. */
bv_view bv_channels_last(const bv_view *view);

bool bv_is_channels_last(const bv_view *view, int channel_axis);

/* `out` has a size of 1 in each reduced dimension. Puts both views in the order of `x` in memory,
 * but with those dimensions side by side, and splits `x` around them. */
bv_split_shape bv_order_reduced(bv_view *x, bv_view *out);

/* By NumPy's rules. */
bevel_status bv_broadcast_shape(bevel_context *context, const bv_view *a, const bv_view *b,
                                bevel_shape *shape);

/* Puts dimensions of size 1 in front until there are `ndim`, as broadcasting does. */
void bv_align_dimensions(bv_view *view, int ndim);

#include "core/axes.h"

#include <stdlib.h>

#include "core/context.h"

bevel_shape bv_shape_of(const bv_view *view) {
    bevel_shape shape = {.ndim = view->ndim};
    memcpy(shape.sizes, view->shape, view->ndim * sizeof *view->shape);
    return shape;
}

bv_split_shape bv_split_at(const bv_view *view, int axis) {
    bv_split_shape shape = {1, 1, 1};
    for (int d = 0; d < view->ndim; d++)
        *(d < axis ? &shape.outer : d == axis ? &shape.count : &shape.inner) *= view->shape[d];
    return shape;
}

int bv_coalesce(const bv_view *view, int64_t sizes[BEVEL_MAX_DIMS],
                int64_t strides[BEVEL_MAX_DIMS]) {
    int ndim = 0;
    sizes[0] = 1, strides[0] = 0;
    for (int d = view->ndim - 1; d >= 0; d--) {
        if (view->shape[d] == 1)
            continue;
        if (ndim == 0 || view->strides[d] != strides[ndim - 1] * sizes[ndim - 1]) {
            strides[ndim] = view->strides[d];
            sizes[ndim++] = 1;
        }
        sizes[ndim - 1] *= view->shape[d];
    }
    return ndim;
}

bv_axis_order bv_plain_order(void) {
    bv_axis_order order;
    for (int axis = 0; axis < BEVEL_MAX_DIMS; axis++)
        order.axes[axis] = axis;
    return order;
}

/* Dimensions of size 1 come first, since their strides mean nothing. */
static int64_t slowness(const bv_view *view, int axis) {
    return view->shape[axis] == 1 ? INT64_MAX : llabs(view->strides[axis]);
}

bv_axis_order bv_memory_order(const bv_view *view) {
    bv_axis_order order = {0};
    for (int axis = 0; axis < view->ndim; axis++) {
        int place = axis;
        for (; place > 0 && slowness(view, order.axes[place - 1]) < slowness(view, axis); place--)
            order.axes[place] = order.axes[place - 1];
        order.axes[place] = axis;
    }
    return order;
}

int bv_place_of(const bv_axis_order *order, int axis) {
    if (axis == BV_NO_AXIS)
        return BV_NO_AXIS;
    int place = 0;
    while (order->axes[place] != axis)
        place++;
    return place;
}

void bv_move_place(bv_axis_order *order, int from, int to) {
    const int axis = order->axes[from], step = from < to ? 1 : -1;
    for (; from != to; from += step)
        order->axes[from] = order->axes[from + step];
    order->axes[to] = axis;
}

void bv_reorder(bv_view *view, const bv_axis_order *order) {
    const bv_view before = *view;
    for (int place = 0; place < view->ndim; place++) {
        view->shape[place] = before.shape[order->axes[place]];
        view->strides[place] = before.strides[order->axes[place]];
    }
}

void bv_put_last(bv_view *view, int axis) {
    bv_axis_order order = bv_plain_order();
    bv_move_place(&order, axis, view->ndim - 1);
    bv_reorder(view, &order);
}

bv_view bv_channels_last(const bv_view *view) {
    bv_view moved = *view;
    if (view->ndim > 2)
        bv_put_last(&moved, 1);
    return moved;
}

bool bv_is_channels_last(const bv_view *view, int channel_axis) {
    for (int d = channel_axis + 1; d < view->ndim; d++)
        if (view->shape[d] > 1 && slowness(view, d) > slowness(view, channel_axis))
            return true;
    return false;
}

bv_split_shape bv_order_reduced(bv_view *x, bv_view *out) {
    bv_axis_order order = bv_memory_order(x);
    bv_split_shape shape = {1, 1, 1};
    for (int place = x->ndim - 1, next = -1; place >= 0; place--) {
        const int axis = order.axes[place];
        if (out->shape[axis] == x->shape[axis]) {
            *(shape.count > 1 ? &shape.outer : &shape.inner) *= x->shape[axis];
            continue;
        }
        next = shape.count > 1 ? next - 1 : place;
        bv_move_place(&order, place, next);
        shape.count *= x->shape[axis];
    }
    bv_reorder(x, &order);
    bv_reorder(out, &order);
    return shape;
}

bevel_status bv_broadcast_shape(bevel_context *context, const bv_view *a, const bv_view *b,
                                bevel_shape *shape) {
    shape->ndim = (int32_t)bv_max(a->ndim, b->ndim);
    for (int back = 1; back <= shape->ndim; back++) {
        const int64_t of_a = back <= a->ndim ? a->shape[a->ndim - back] : 1;
        const int64_t of_b = back <= b->ndim ? b->shape[b->ndim - back] : 1;
        if (of_a != of_b && of_a != 1 && of_b != 1)
            return BV_FAIL(context, BEVEL_ERROR_VALUE,
                           "a and b do not broadcast: their sizes in dimension -%d are %" PRId64
                           " and %" PRId64,
                           back, of_a, of_b);
        shape->sizes[shape->ndim - back] = of_a == 1 ? of_b : of_a;
    }
    return BEVEL_OK;
}

void bv_align_dimensions(bv_view *view, int ndim) {
    const int missing = ndim - view->ndim;
    for (int d = ndim - 1; d >= 0 && missing > 0; d--) {
        view->shape[d] = d < missing ? 1 : view->shape[d - missing];
        view->strides[d] = d < missing ? 0 : view->strides[d - missing];
    }
    view->ndim = ndim;
}

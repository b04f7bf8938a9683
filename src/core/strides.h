/* Walking the leading axes of a strided view, and dropping axes from one. */
#pragma once

#include "core/view.h"

/* In bytes, of the element at `index` in C order over the axes [0, ndim) of the view. */
static inline int64_t bv_offset_in(const bv_view *view, int ndim, int64_t index) {
    int64_t offset = 0;
    for (int d = ndim - 1; d > 0; index /= view->shape[d--])
        offset += index % view->shape[d] * view->strides[d];
    return ndim > 0 ? offset + index * view->strides[0] : 0;
}

static inline char *bv_address_in(const bv_view *view, int ndim, int64_t index) {
    return view->data + bv_offset_in(view, ndim, index);
}

/* `axes` has a bit for each, and each has a size of 1. */
static inline void bv_drop_axes(bv_view *view, unsigned axes) {
    const int ndim = view->ndim;
    view->ndim = 0;
    for (int d = 0; d < ndim; d++)
        if (!(axes >> d & 1)) {
            view->shape[view->ndim] = view->shape[d];
            view->strides[view->ndim++] = view->strides[d];
        }
}

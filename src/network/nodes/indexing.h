/* Finding and moving single elements of any type, for the nodes that gather, scatter and select. */
#pragma once

#include "core/numbers.h"
#include "core/strides.h"
#include "network/value.h"

/* A memcpy that makes no call for one element. */
static inline void bv_move_bytes(char *to, const char *from, int64_t bytes) {
    if (bytes == 4)
        memcpy(to, from, 4);
    else if (bytes == 8)
        memcpy(to, from, 8);
    else if (bytes == 1)
        *to = *from;
    else
        memcpy(to, from, bytes);
}

/* Volatile, since a caller's other thread may write an input between its check and its use. */
static inline int64_t bv_load_index(bv_type type, const char *from) {
    return type == BV_I64 ? *(const volatile int64_t *)from : *(const volatile int32_t *)from;
}

/* Resolves an index that may count from the end. One that is out of range stays as it is. */
static inline bool bv_wrap_index(int64_t *index, int64_t size) {
    if (*index < -size || *index >= size)
        return false;
    *index += *index < 0 ? size : 0;
    return true;
}

static inline bevel_status bv_refuse_index(bevel_context *context, const bv_view *indices,
                                           int64_t index, int64_t size) {
    return BV_FAIL(context, BEVEL_ERROR_INDEX,
                   "'%.100s' holds the index %" PRId64 ", out of range for a size of %" PRId64,
                   indices->name, index, size);
}

static inline bevel_status bv_expect_dims(bv_planner *planner, const bv_value *x, int least,
                                          int most) {
    const int ndim = x->view.ndim;
    if (ndim >= least && ndim <= most)
        return BEVEL_OK;
    return BV_FAIL(bv_context_of(planner), BEVEL_ERROR_VALUE,
                   "'%.100s' has %d dimensions, expected %s%d", x->view.name, ndim,
                   least == most  ? ""
                   : ndim < least ? "at least "
                                  : "at most ",
                   ndim < least ? least : most);
}

/* Inserts sizes at the end of a shape. */
static inline bevel_status bv_append_sizes(bv_planner *planner, bevel_shape *shape,
                                           const int64_t *sizes, int count) {
    if (shape->ndim + count > BEVEL_MAX_DIMS)
        return BV_FAIL(bv_context_of(planner), BEVEL_ERROR_VALUE,
                       "the result would have more than %d dimensions", BEVEL_MAX_DIMS);
    memcpy(shape->sizes + shape->ndim, sizes, count * sizeof *sizes);
    shape->ndim += count;
    return BEVEL_OK;
}

/* For GatherElements and ScatterElements, whose indices are no larger than the data off the axis.
 */
static inline bevel_status bv_check_element_indices(bv_planner *planner, const bv_node *node,
                                                    const bv_value *data, const bv_value *indices,
                                                    int *axis) {
    const int ndim = data->view.ndim;
    BV_TRY(bv_read_axis(planner, ndim, bv_int_attribute(node, "axis", 0), axis));
    BV_TRY(bv_expect_type(planner, indices, BV_INDICES));
    BV_TRY(bv_expect_dims(planner, indices, ndim, ndim));
    for (int d = 0; d < ndim; d++)
        if (d != *axis && indices->view.shape[d] > data->view.shape[d])
            return BV_FAIL(bv_context_of(planner), BEVEL_ERROR_VALUE,
                           "'%.100s' has shape %s, which is larger than the data's %s off axis %d",
                           indices->view.name, bv_shape_text(ndim, indices->view.shape).letters,
                           bv_shape_text(ndim, data->view.shape).letters, *axis);
    return BEVEL_OK;
}

/* The view that walks the data in step with such indices, and stands still along the axis. */
static inline bv_view bv_beside_indices(const bv_view *data, const bv_view *indices, int axis) {
    bv_view beside = *data;
    memcpy(beside.shape, indices->shape, sizeof beside.shape);
    beside.strides[axis] = 0;
    return beside;
}

/* For GatherND and ScatterND: the shape of the slices that the tuples of indices pick. */
static inline bevel_status bv_shape_of_slices(bv_planner *planner, const bv_value *data,
                                              const bv_value *indices, int64_t batch_dims,
                                              bevel_shape *shape) {
    const bv_view *x = &data->view, *tuples = &indices->view;
    BV_TRY(bv_expect_type(planner, indices, BV_INDICES));
    BV_TRY(bv_expect_dims(planner, indices, 1, BEVEL_MAX_DIMS));
    const int64_t depth = tuples->shape[tuples->ndim - 1];
    if (batch_dims < 0 || batch_dims >= tuples->ndim || depth > x->ndim - batch_dims ||
        memcmp(x->shape, tuples->shape, batch_dims * sizeof *x->shape) != 0)
        return BV_FAIL(bv_context_of(planner), BEVEL_ERROR_VALUE,
                       "indices of shape %s do not fit data of shape %s with %" PRId64
                       " batch dimensions",
                       bv_shape_text(tuples->ndim, tuples->shape).letters,
                       bv_shape_text(x->ndim, x->shape).letters, batch_dims);
    const int inner = (int)(batch_dims + depth);
    shape->ndim = 0;
    BV_TRY(bv_append_sizes(planner, shape, tuples->shape, tuples->ndim - 1));
    return bv_append_sizes(planner, shape, x->shape + inner, x->ndim - inner);
}

#include "network/value.h"

#include <stdlib.h>

#include "core/copy.h"
#include "core/numbers.h"

/* ---- Views ---- */

/* A stable sort by stride. Axes that are never stepped along say nothing, and keep their places. */
void bv_order_of(const bv_value *x, int order[BEVEL_MAX_DIMS]) {
    const bv_view *v = &x->view;
    int moving[BEVEL_MAX_DIMS], count = 0;
    for (int d = 0; d < v->ndim; d++) {
        if (v->shape[d] == 1 || v->strides[d] == 0)
            continue;
        int at = count++;
        for (; at > 0 && llabs(v->strides[moving[at - 1]]) < llabs(v->strides[d]); at--)
            moving[at] = moving[at - 1];
        moving[at] = d;
    }
    for (int d = 0, next = 0; d < v->ndim; d++)
        order[d] = v->shape[d] == 1 || v->strides[d] == 0 ? d : moving[next++];
}

void bv_channels_last_order(int ndim, int order[BEVEL_MAX_DIMS]) {
    for (int d = 0; d < ndim; d++)
        order[d] = d == 0 ? 0 : d + 1 < ndim ? d + 1 : 1;
}

/* Whether the axes at [begin, end) of the order step as one. If so, and any of them is longer than
 * 1, that step replaces *stride. */
static bool steps_as_one(const bv_view *v, const int *order, int begin, int end, int64_t *stride) {
    int64_t size = 1;
    for (int i = end - 1; i >= begin; i--) {
        const int d = order ? order[i] : i;
        if (v->shape[d] == 1)
            continue;
        if (size == 1)
            *stride = v->strides[d];
        else if (v->strides[d] != *stride * size)
            return false;
        size *= v->shape[d];
    }
    return true;
}

static bool is_dense_from(const bv_view *v, const int *order, int begin) {
    int64_t stride = bv_type_size(v->type);
    return steps_as_one(v, order, begin, v->ndim, &stride) && stride == bv_type_size(v->type);
}

bool bv_has_order(const bv_value *x, const int *order) {
    return x->view.count == 0 || is_dense_from(&x->view, order, 0);
}

bv_value bv_permuted(const bv_value *x, const int *axes) {
    bv_value out = *x;
    for (int d = 0; d < x->view.ndim; d++) {
        out.view.shape[d] = x->view.shape[axes[d]];
        out.view.strides[d] = x->view.strides[axes[d]];
    }
    return out;
}

bv_value bv_last_axes_swapped(const bv_value *x) {
    int axes[BEVEL_MAX_DIMS];
    for (int d = 0, ndim = x->view.ndim; d < ndim; d++)
        axes[d] = d < ndim - 2 ? d : 2 * ndim - 3 - d;
    return bv_permuted(x, axes);
}

bv_value bv_sliced(const bv_value *x, int axis, int64_t start, int64_t count, int64_t step) {
    bv_value out = *x;
    out.view.count = x->view.count ? x->view.count / x->view.shape[axis] * count : 0;
    out.view.shape[axis] = count;
    out.offset += out.view.count ? start * x->view.strides[axis] : 0;
    out.view.strides[axis] *= count > 1 ? step : 1;
    return out;
}

static bevel_status refuse_broadcast(bv_planner *planner, const bv_view *v, int ndim,
                                     const int64_t *shape) {
    return BV_FAIL(bv_context_of(planner), BEVEL_ERROR_VALUE,
                   "'%.100s' has shape %s, which does not broadcast with %s", v->name,
                   bv_shape_text(v->ndim, v->shape).letters, bv_shape_text(ndim, shape).letters);
}

bevel_status bv_broadcast(bv_planner *planner, const bv_value *x, int ndim, const int64_t *shape,
                          bv_value *out) {
    const bv_view *v = &x->view;
    bv_value wide = {.storage = x->storage, .offset = x->offset};
    BV_TRY(bv_view_of_shape(bv_context_of(planner), v->name, v->type, ndim, shape, &wide.view));
    if (ndim < v->ndim)
        return refuse_broadcast(planner, v, ndim, shape);
    for (int d = 0, own = v->ndim - ndim; d < ndim; d++, own++) {
        if (own >= 0 && v->shape[own] != 1 && v->shape[own] != shape[d])
            return refuse_broadcast(planner, v, ndim, shape);
        wide.view.strides[d] = own >= 0 && v->shape[own] == shape[d] ? v->strides[own] : 0;
    }
    *out = wide;
    return BEVEL_OK;
}

bevel_status bv_join_shape(bv_planner *planner, const bv_value *x, bevel_shape *shape) {
    const bv_view *v = &x->view;
    bevel_shape joined = {.ndim = (int)bv_max(shape->ndim, v->ndim)};
    for (int back = 1; back <= joined.ndim; back++) {
        const int64_t a = back <= shape->ndim ? shape->sizes[shape->ndim - back] : 1;
        const int64_t b = back <= v->ndim ? v->shape[v->ndim - back] : 1;
        if (a != b && a != 1 && b != 1)
            return refuse_broadcast(planner, v, shape->ndim, shape->sizes);
        joined.sizes[joined.ndim - back] = a == 1 ? b : a;
    }
    *shape = joined;
    return BEVEL_OK;
}

bevel_status bv_shape_of_product(bv_planner *planner, const bv_value *a, const bv_value *b,
                                 bevel_shape *shape) {
    *shape = (bevel_shape){0};
    for (int i = 0; i < 2; i++) {
        bv_value batch = i ? *b : *a;
        batch.view.ndim = (int)bv_max(batch.view.ndim - 2, 0);
        BV_TRY(bv_join_shape(planner, &batch, shape));
    }
    if (a->view.ndim > 1)
        shape->sizes[shape->ndim++] = a->view.shape[a->view.ndim - 2];
    if (b->view.ndim > 1)
        shape->sizes[shape->ndim++] = b->view.shape[b->view.ndim - 1];
    return BEVEL_OK;
}

/* ---- Layouts ---- */

static bevel_status run_copy(bevel_context *context, const void *plan, const bv_view *operands,
                             void *scratch) {
    bv_copy(context, &operands[0], &operands[1]);
    return BEVEL_OK;
}

/* In the order that `to` has in memory, in which more axes merge and the writes move forward. */
bevel_status bv_copy_into(bv_planner *planner, const bv_value *from, const bv_value *to) {
    if (to->view.count == 0)
        return BEVEL_OK;
    int order[BEVEL_MAX_DIMS] = {0};
    bv_order_of(to, order);
    const bv_value source = bv_permuted(from, order), target = bv_permuted(to, order);
    return bv_emit(planner, &(bv_step_spec){run_copy, BV_OPERANDS(&source, &target)});
}

static bevel_status relay(bv_planner *planner, const bv_value *x, const int *order, bv_value *out) {
    bv_value copy;
    BV_TRY(bv_new_value(planner, x->view.type, x->view.ndim, x->view.shape, order, &copy));
    BV_TRY(bv_copy_into(planner, x, &copy));
    copy.view.name = x->view.name;
    *out = copy;
    return BEVEL_OK;
}

bevel_status bv_in_order(bv_planner *planner, const bv_value *x, const int *order, bv_value *out) {
    if (!bv_has_order(x, order))
        return relay(planner, x, order, out);
    *out = *x;
    bv_set_dense_strides(&out->view, order); /* of the axes of size 1 too */
    return BEVEL_OK;
}

bool bv_has_rows(const bv_value *x, const int *order, int inner, int64_t *row_stride) {
    const bv_view *v = &x->view;
    const int outer = v->ndim - inner;
    int64_t row_bytes = bv_type_size(v->type);
    for (int i = outer; i < v->ndim; i++)
        row_bytes *= v->shape[order ? order[i] : i];
    int64_t stride = row_bytes;
    const bool has_rows = v->count > 0 && is_dense_from(v, order, outer) &&
                          steps_as_one(v, order, 0, outer, &stride) && stride >= row_bytes;
    *row_stride = has_rows ? stride : row_bytes;
    return has_rows;
}

bevel_status bv_in_rows(bv_planner *planner, const bv_value *x, const int *order, int inner,
                        bv_value *out, int64_t *row_stride) {
    if (!bv_has_rows(x, order, inner, row_stride))
        return bv_in_order(planner, x, order, out);
    *out = *x;
    return BEVEL_OK;
}

/* Matches runs of old and new axes that have the same size. Each old run must step as one. */
static bool restride(const bv_view *from, bv_view *to) {
    for (int begin = 0, new_begin = 0; new_begin < to->ndim;) {
        int end = begin, new_end = new_begin + 1;
        int64_t size = 1, new_size = to->shape[new_begin], stride = bv_type_size(from->type);
        while (size != new_size)
            if (size < new_size)
                size *= from->shape[end++];
            else
                new_size *= to->shape[new_end++];
        if (!steps_as_one(from, NULL, begin, end, &stride))
            return false;
        for (int d = new_end - 1; d >= new_begin; d--) {
            to->strides[d] = stride;
            stride *= to->shape[d];
        }
        begin = end;
        new_begin = new_end;
    }
    return true;
}

bevel_status bv_reshape(bv_planner *planner, const bv_value *x, int ndim, const int64_t *shape,
                        bv_value *out) {
    bevel_context *context = bv_context_of(planner);
    bv_value source = *x;
    bv_view view;
    BV_TRY(bv_view_of_shape(context, x->view.name, x->view.type, ndim, shape, &view));
    if (view.count != x->view.count)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "'%.100s' has shape %s, which cannot be reshaped to %s", view.name,
                       bv_shape_text(x->view.ndim, x->view.shape).letters,
                       bv_shape_text(ndim, shape).letters);
    if (view.count > 0 && !restride(&x->view, &view)) {
        BV_TRY(relay(planner, x, NULL, &source));
        bv_set_dense_strides(&view, NULL);
    }
    *out = (bv_value){view, source.storage, source.offset};
    return BEVEL_OK;
}

/* ---- Checks ---- */

bevel_status bv_expect_type(bv_planner *planner, const bv_value *x, unsigned types) {
    bv_type type;
    return x->view.type & types ? BEVEL_OK
                                : bv_type_of(bv_context_of(planner), bv_dtype_of(x->view.type),
                                             x->view.name, types, &type);
}

bevel_status bv_read_axis(bv_planner *planner, int ndim, int64_t axis, int *resolved) {
    if (axis < -ndim || axis >= ndim)
        return BV_FAIL(bv_context_of(planner), BEVEL_ERROR_VALUE,
                       "axis is %" PRId64 ", but there are %d dimensions", axis, ndim);
    *resolved = (int)(axis < 0 ? axis + ndim : axis);
    return BEVEL_OK;
}

bevel_status bv_read_axes(bv_planner *planner, int ndim, const int64_t *axes, int count,
                          unsigned *chosen) {
    *chosen = 0;
    for (int i = 0, axis; i < count; i++) {
        BV_TRY(bv_read_axis(planner, ndim, axes[i], &axis));
        if (*chosen >> axis & 1)
            return BV_FAIL(bv_context_of(planner), BEVEL_ERROR_VALUE, "axis %d is given twice",
                           axis);
        *chosen |= 1U << axis;
    }
    return BEVEL_OK;
}

bevel_status bv_read_ints(bv_planner *planner, const bv_value *x, int most, int64_t *values,
                          int *count) {
    *count = 0;
    if (!bv_is_given(x))
        return BEVEL_OK;
    const void *data;
    BV_TRY(bv_expect_type(planner, x, BV_INDICES));
    if (x->view.count > most)
        return BV_FAIL(bv_context_of(planner), BEVEL_ERROR_VALUE,
                       "'%.100s' has %" PRId64 " elements, expected at most %d", x->view.name,
                       x->view.count, most);
    BV_TRY(bv_contents(planner, x, &data));
    for (; *count < x->view.count; ++*count)
        values[*count] = x->view.type == BV_I64 ? ((const int64_t *)data)[*count]
                                                : ((const int32_t *)data)[*count];
    return BEVEL_OK;
}

bevel_status bv_read_number(bv_planner *planner, const bv_value *x, double *number) {
    if (!bv_is_given(x))
        return BEVEL_OK;
    if (x->view.count != 1)
        return BV_FAIL(bv_context_of(planner), BEVEL_ERROR_VALUE,
                       "'%.100s' has %" PRId64 " elements, expected one", x->view.name,
                       x->view.count);
    const void *data;
    BV_TRY(bv_contents(planner, x, &data));
    *number = bv_load_number(x->view.type, data);
    return BEVEL_OK;
}

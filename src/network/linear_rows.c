#include "network/linear_rows.h"

bv_value bv_with_ndim(const bv_value *x, int ndim) {
    bv_value out = *x;
    const int added = ndim - x->view.ndim;
    for (int d = 0; d < ndim && added > 0; d++) {
        out.view.shape[d] = d < added ? 1 : x->view.shape[d - added];
        out.view.strides[d] = d < added ? 0 : x->view.strides[d - added];
    }
    out.view.ndim += (int)bv_max(added, 0);
    return out;
}

/* The rows keep their order in memory, and the features come last. */
static void order_of_rows(const bv_value *x, int order[BEVEL_MAX_DIMS]) {
    const int last = x->view.ndim - 1;
    bv_order_of(x, order);
    for (int i = 0, kept = 0; i <= last; i++)
        if (order[i] != last)
            order[kept++] = order[i];
    order[last] = last;
}

/* Identity without the attribute. */
static bevel_status read_permutation(bv_planner *p, const bv_node *node, int ndim, int *axes,
                                     int *inverse) {
    const int64_t *perm;
    const int64_t count = bv_ints_attribute(node, "perm", &perm);
    unsigned chosen;
    if (count > 0 && count != ndim)
        return BV_FAIL(bv_context_of(p), BEVEL_ERROR_VALUE,
                       "perm has %" PRId64 " axes, but there are %d dimensions", count, ndim);
    BV_TRY(bv_read_axes(p, ndim, perm, (int)count, &chosen));
    for (int d = 0; d < ndim; d++) {
        axes[d] = count > 0 ? (int)(perm[d] + ndim) % ndim : d;
        inverse[axes[d]] = d;
    }
    return BEVEL_OK;
}

static bool has_shape_of(const bv_value *x, const bv_value *y) {
    return bv_is_given(x) && x->view.type == y->view.type && x->view.ndim == y->view.ndim &&
           memcmp(x->view.shape, y->view.shape, x->view.ndim * sizeof(int64_t)) == 0;
}

bevel_status bv_lay_out_linear(bv_planner *p, const bv_node *node, const bv_value *x,
                               const bv_value *bias, const bv_value *residual, bv_type result,
                               int64_t columns, bv_linear_rows *r, bv_value *out) {
    *r = (bv_linear_rows){.x = bv_with_ndim(x, bv_is_given(bias) ? bias->view.ndim : 0)};
    const int ndim = r->x.view.ndim;
    int order[BEVEL_MAX_DIMS], axes[BEVEL_MAX_DIMS], inverse[BEVEL_MAX_DIMS];
    order_of_rows(&r->x, order);
    BV_TRY(bv_in_rows(p, &r->x, order, 1, &r->x, &r->x_stride));
    r->x_stride /= bv_type_size(x->view.type);
    bv_view y = r->x.view;
    y.shape[ndim - 1] = columns;
    BV_TRY(bv_new_value(p, result, ndim, y.shape, order, &r->y));
    r->rows = r->y.view.count ? r->y.view.count / columns : 0;
    BV_TRY(read_permutation(p, node, ndim, axes, inverse));
    *out = bv_permuted(&r->y, axes);
    if (!has_shape_of(residual, out))
        return BEVEL_OK;
    r->residual = bv_permuted(residual, inverse);
    BV_TRY(bv_in_rows(p, &r->residual, order, 1, &r->residual, &r->residual_stride));
    r->residual_stride /= bv_type_size(result);
    return BEVEL_OK;
}

bevel_status bv_add_broadcast_residual(bv_planner *p, const bv_linear_rows *rows,
                                       const bv_value *residual, bv_value *out) {
    if (!bv_is_given(residual) || bv_is_given(&rows->residual))
        return BEVEL_OK;
    return bv_apply(p, &(bv_application){"Add", BV_OPERANDS(out, residual)}, out);
}

#include "network/value.h"

static bevel_status plan_concat(bv_planner *p, const bv_node *node, const bv_value *in,
                                bv_value *out) {
    int axis, order[BEVEL_MAX_DIMS];
    BV_TRY(bv_read_axis(p, in->view.ndim, bv_int_attribute(node, "axis", 0), &axis));
    bv_view joined = in->view;
    const bv_value *largest = in;
    int64_t size = 0;
    for (const bv_value *x = in; x < in + node->input_count; x++) {
        BV_TRY(bv_expect_type(p, x, joined.type));
        joined.shape[axis] = x->view.ndim == joined.ndim ? x->view.shape[axis] : 0;
        BV_TRY(bv_expect_shape(bv_context_of(p), &x->view, joined.ndim, joined.shape,
                               "the first input's, but for the axis"));
        size = bv_min(size + joined.shape[axis], BV_MAX_BYTES);
        largest = x->view.count > largest->view.count ? x : largest;
    }
    joined.shape[axis] = size;
    if (largest->view.shape[axis] == size) {
        *out = *largest;
        return BEVEL_OK;
    }
    bv_order_of(largest, order);
    BV_TRY(bv_new_value(p, joined.type, joined.ndim, joined.shape, order, out));
    int64_t start = 0;
    for (const bv_value *x = in; x < in + node->input_count; start += x++->view.shape[axis]) {
        const bv_value part = bv_sliced(out, axis, start, x->view.shape[axis], 1);
        BV_TRY(bv_copy_into(p, x, &part));
    }
    return BEVEL_OK;
}

const bv_node_kind bv_concat_nodes[] = {{"Concat", plan_concat, 1, BV_MANY, 1, "axis:int!"}, {0}};

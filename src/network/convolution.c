#include "network/convolution.h"

bool bv_broadcasts_to(const bv_view *x, const bv_view *y) {
    for (int back = 1; back <= x->ndim && back <= y->ndim; back++)
        if (x->shape[x->ndim - back] != 1 && x->shape[x->ndim - back] != y->shape[y->ndim - back])
            return false;
    return x->ndim <= y->ndim;
}

bool bv_has_wide_padding(const bv_node_window *w) {
    return bv_max(w->before[0], w->after[0]) >= w->kernel[0] ||
           bv_max(w->before[1], w->after[1]) >= w->kernel[1];
}

static bevel_status check_field(bv_planner *p, const bv_float_conv *c, const bv_value *field,
                                int64_t channels, const char *meaning) {
    BV_TRY(bv_expect_type(p, field, BV_F32));
    return bv_expect_shape(bv_context_of(p), &field->view, 4,
                           (int64_t[]){c->images, channels, c->out[0], c->out[1]}, meaning);
}

bevel_status bv_check_deformable(bv_planner *p, const bv_float_conv *conv, int ndim, int64_t groups,
                                 const bv_value *offsets, const bv_value *mask) {
    bevel_context *context = bv_context_of(p);
    if (ndim != 4 || !bv_is_given(offsets))
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "it needs images of two axes, and offsets");
    if (groups < 1 || conv->in_channels % groups != 0)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "offset_group is %" PRId64 ", which does not divide %" PRId64 " channels",
                       groups, conv->in_channels);
    const int64_t points = bv_product(groups, bv_conv_taps(conv));
    BV_TRY(check_field(p, conv, offsets, bv_product(points, 2),
                       "[N, 2 * offset_group * taps, output height, output width]"));
    if (!bv_is_given(mask))
        return BEVEL_OK;
    return check_field(p, conv, mask, points,
                       "[N, offset_group * taps, output height, output width]");
}

bv_strided_field bv_strided_field_of(const bv_view *view) {
    bv_strided_field field = {(const float *)view->data};
    for (int d = 0; d < 4; d++)
        field.strides[d] = view->strides[d] / (int64_t)sizeof(float);
    return field;
}

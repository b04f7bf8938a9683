#include "image/layout.h"

#include "core/context.h"

bevel_status bv_check_images(bevel_context *context, const bv_view *x, int32_t dims) {
    static const char *const meanings[] = {"[N, C, L], or without N", "[N, C, H, W], or without N",
                                           "[N, C, D, H, W], or without N"};
    if (dims < 1 || dims > 3)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "dims is %d, expected 1, 2 or 3", dims);
    if (x->ndim != dims + 1)
        BV_TRY(bv_expect_ndim(context, x, dims + 2, meanings[dims - 1]));
    for (int d = x->ndim - dims; d < x->ndim; d++)
        if (x->shape[d] == 0)
            return BV_FAIL(context, BEVEL_ERROR_VALUE,
                           "x is empty in dimension %d, but only N and C may be 0", d);
    return BEVEL_OK;
}

static bv_images images_of(const bv_view *view, int dims, bool channels_last) {
    bv_images images = {.sizes = {1, 1, 1}};
    memcpy(images.sizes + 3 - dims, view->shape + view->ndim - dims, dims * sizeof(int64_t));
    images.channels = channels_last ? view->shape[view->ndim - dims - 1] : 1;
    images.count = view->count / bv_image_elements(&images);
    return images;
}

void bv_order_images(bv_view *x, bv_view *out, int dims, bv_images *from, bv_images *to) {
    const int channel_axis = x->ndim - dims - 1;
    /* Images of one pixel have both layouts. */
    const bool one_pixel = x->count == x->shape[channel_axis] * (channel_axis ? x->shape[0] : 1);
    const bool channels_last = bv_is_channels_last(one_pixel ? out : x, channel_axis);
    *from = images_of(x, dims, channels_last);
    *to = images_of(out, dims, channels_last);
    if (channels_last) {
        bv_put_last(x, channel_axis);
        bv_put_last(out, channel_axis);
    }
}

bv_split_shape bv_order_channels(bv_view *x, bv_view *out) {
    if (!bv_is_channels_last(x, 1))
        return bv_split_at(x, 1);
    bv_put_last(x, 1);
    bv_put_last(out, 1);
    return bv_split_at(x, x->ndim - 1);
}

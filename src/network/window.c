#include "network/window.h"

const char *const bv_auto_pad_names[] = {"NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", NULL};

static bevel_status read_sizes(bevel_context *context, const char *name, const int64_t *values,
                               int axes, int64_t least, int64_t pair[2]) {
    for (int d = 0; d < axes; d++) {
        if (values[d] < least || values[d] > BV_LONGEST_SIDE)
            return BV_FAIL(context, BEVEL_ERROR_VALUE,
                           "%s holds %" PRId64 ", expected %" PRId64 " to 2^24", name, values[d],
                           least);
        pair[2 - axes + d] = values[d];
    }
    return BEVEL_OK;
}

/* *values is NULL without the attribute. */
static bevel_status find_list(bevel_context *context, const bv_node *node, const char *name,
                              int expected, const int64_t **values) {
    const int64_t count = bv_ints_attribute(node, name, values);
    if (count == 0)
        *values = NULL;
    else if (count != expected)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "%s has %" PRId64 " values, expected %d", name,
                       count, expected);
    return BEVEL_OK;
}

bevel_status bv_read_pair(bevel_context *context, const bv_node *node, const char *name, int axes,
                          int64_t least, int64_t pair[2]) {
    const int64_t *values;
    BV_TRY(find_list(context, node, name, axes, &values));
    return values ? read_sizes(context, name, values, axes, least, pair) : BEVEL_OK;
}

bevel_status bv_read_node_window(bevel_context *context, const bv_node *node, int axes,
                                 const int64_t *kernel, bv_node_window *window) {
    if (axes != 1 && axes != 2)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "a window of %d axes is not supported", axes);
    int mode;
    BV_TRY(bv_choice_attribute(context, node, "auto_pad", bv_auto_pad_names, &mode));
    *window = (bv_node_window){{1, 1}, {1, 1}, {1, 1}, .auto_pad = (bv_auto_pad)mode};
    if (kernel)
        BV_TRY(read_sizes(context, "the weights' kernel", kernel, axes, 1, window->kernel));
    BV_TRY(bv_read_pair(context, node, "kernel_shape", axes, 1, window->kernel));
    if (kernel && memcmp(kernel, window->kernel + 2 - axes, axes * sizeof *kernel) != 0)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "kernel_shape differs from the weights' %s",
                       bv_shape_text(axes, kernel).letters);
    BV_TRY(bv_read_pair(context, node, "strides", axes, 1, window->stride));
    BV_TRY(bv_read_pair(context, node, "dilations", axes, 1, window->dilation));
    const int64_t *pads;
    BV_TRY(find_list(context, node, "pads", 2 * axes, &pads));
    if (!pads || mode != BV_PAD_NOTSET)
        return BEVEL_OK;
    BV_TRY(read_sizes(context, "pads", pads, axes, 0, window->before));
    return read_sizes(context, "pads", pads + axes, axes, 0, window->after);
}

bevel_status bv_slide_window(bevel_context *context, bv_node_window *w, const int64_t in[2],
                             int64_t out[2]) {
    bevel_window given = bevel_window_defaults(), checked;
    for (int d = 0; d < 2; d++) {
        if (w->auto_pad == BV_PAD_UPPER || w->auto_pad == BV_PAD_LOWER) {
            const int64_t reach = (bv_ceil_div(in[d], w->stride[d]) - 1) * w->stride[d] +
                                  (w->kernel[d] - 1) * w->dilation[d] + 1;
            const int64_t total = bv_clamp(reach - in[d], 0, BV_LONGEST_SIDE);
            w->before[d] = (total + (w->auto_pad == BV_PAD_LOWER)) / 2;
            w->after[d] = total - w->before[d];
        }
        given.stride[d] = (int32_t)w->stride[d];
        given.dilation[d] = (int32_t)w->dilation[d];
        given.padding_before[d] = (int32_t)w->before[d];
        given.padding_after[d] = (int32_t)w->after[d];
    }
    BV_TRY(bv_read_window(context, &given, w->kernel, &checked));
    return bv_window_output(context, &checked, w->kernel, in, out);
}

void bv_set_conv_window(bv_float_conv *conv, const bv_node_window *window) {
    for (int d = 0; d < 2; d++) {
        conv->kernel[d] = window->kernel[d];
        conv->stride[d] = window->stride[d];
        conv->dilation[d] = window->dilation[d];
        conv->padding[d] = window->before[d];
    }
}

bv_value bv_as_image(const bv_value *x) {
    bv_value image = *x;
    bv_view *v = &image.view;
    if (v->ndim == 3) {
        v->ndim = 4;
        v->shape[3] = v->shape[2];
        v->strides[3] = v->strides[2];
        v->shape[2] = 1;
    }
    return image;
}

bv_value bv_from_image(const bv_value *image, int ndim) {
    bv_value x = *image;
    x.view.ndim = ndim;
    x.view.shape[ndim - 1] = image->view.shape[3];
    x.view.strides[ndim - 1] = image->view.strides[3];
    return x;
}

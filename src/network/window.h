/* The attributes of ONNX's nodes that slide a window over one or two axes. A sequence is an image
 * of one row, so pairs are always {vertical, horizontal}. */
#pragma once

#include "dense/kernels/conv.h"
#include "image/window.h"
#include "network/value.h"

#define BV_WINDOW_ATTRIBUTES "auto_pad:text dilations:ints kernel_shape:ints pads:ints strides:ints"

typedef enum bv_auto_pad { BV_PAD_NOTSET, BV_PAD_VALID, BV_PAD_UPPER, BV_PAD_LOWER } bv_auto_pad;
extern const char *const bv_auto_pad_names[];

typedef struct bv_node_window {
    int64_t kernel[2], stride[2], dilation[2], before[2], after[2];
    bv_auto_pad auto_pad;
} bv_node_window;

/* An attribute with one value for each of `axes`, from `least` to BV_LONGEST_SIDE. Without it, the
 * pair stays as it is. */
bevel_status bv_read_pair(bevel_context *context, const bv_node *node, const char *name, int axes,
                          int64_t least, int64_t pair[2]);

/* `kernel` is the last `axes` sizes of the weights, which kernel_shape must match; or NULL. */
bevel_status bv_read_node_window(bevel_context *context, const bv_node *node, int axes,
                                 const int64_t *kernel, bv_node_window *window);

/* Gives the output's size, and sets the padding if that is automatic. */
bevel_status bv_slide_window(bevel_context *context, bv_node_window *window, const int64_t in[2],
                             int64_t out[2]);

void bv_set_conv_window(bv_float_conv *conv, const bv_node_window *window);

/* From [N, C, W] to [N, C, 1, W], and back if `ndim` is 3. Images stay as they are. */
bv_value bv_as_image(const bv_value *x);
bv_value bv_from_image(const bv_value *image, int ndim);

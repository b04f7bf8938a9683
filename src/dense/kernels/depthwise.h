/* Each sum starts from its bias, and is one chain of fused multiply-adds over the taps that lie
 * inside the image: by rows, then by the group's input channels, then by columns. */
#pragma once

#include "dense/kernels/conv.h"

enum { BV_MOST_VOLUME_ROWS = 64 }; /* of the kernel of a layer that has `slices` */

/* Where line y of an input image starts. Returns false if it is in the padding. */
static inline bool bv_find_line(const bv_float_conv *conv, int64_t image, int64_t y, int64_t *at) {
    const bv_slice_window *w = &conv->slices;
    if (y < 0 || y >= conv->in[0])
        return false;
    if (!w->kernel) {
        *at = image * conv->x_strides[0] + y * conv->x_strides[2];
        return true;
    }
    const int64_t slice = image % w->out * w->stride - w->before + y % w->kernel * w->dilation;
    if (slice < 0 || slice >= w->in)
        return false;
    *at = image / w->out * conv->x_strides[0] + slice * w->x_slice +
          y / w->kernel * conv->x_strides[2];
    return true;
}

typedef struct bv_float_depthwise_kernel {
    /* Channels [first, end) of one row of outputs, counted through the batch. They are whole groups
     * of a narrow layer that has several with panels of their own, and otherwise `first` begins a
     * panel. */
    void (*convolve_row)(const bv_float_conv *conv, const bv_float_conv_operands *operands,
                         int64_t row, int64_t first, int64_t end);
} bv_float_depthwise_kernel;

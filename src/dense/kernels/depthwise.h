/* Each sum starts from its bias, and is one chain of fused multiply-adds over the taps that lie
 * inside the image: by rows, then by the group's input channels, then by columns. */
#pragma once

#include "dense/kernels/conv.h"

typedef struct bv_float_depthwise_kernel {
    /* Channels [first, end) of one row of outputs, counted through the batch. They are whole groups
     * of a narrow layer that has several with panels of their own, and otherwise `first` begins a
     * panel. */
    void (*convolve_row)(const bv_float_conv *conv, const bv_float_conv_operands *operands,
                         int64_t row, int64_t first, int64_t end);
} bv_float_depthwise_kernel;

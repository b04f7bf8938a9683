/* See dense/conv_transpose.h. */
#pragma once

#include "dense/kernels/conv.h"

typedef struct bv_col2im_kernel {
    /* One row of outputs, counted through the batch. */
    void (*sum_row)(const bv_float_conv *conv, const bv_float_conv_operands *operands, int64_t row);
} bv_col2im_kernel;

/* Convolution by sliding a row of weights along a row of pixels, for depthwise layers with one
 * output channel in each group, and for narrow ones. The latter take any x_strides. */
#pragma once

#include "bevel/core.h"
#include "dense/kernels/depthwise.h"

/* A task is one row of outputs, for one part of the channels. */
typedef struct bv_float_depthwise_plan {
    bv_float_conv conv;
    const bv_float_depthwise_kernel *kernel;
    int workers;
    int64_t part_channels, parts;
    bool splits_channels; /* among the workers, which otherwise get runs of rows */
} bv_float_depthwise_plan;

void bv_plan_float_depthwise(const bevel_context *context, const bv_float_conv *conv,
                             bv_float_depthwise_plan *plan);
void bv_run_float_depthwise(bevel_context *context, const bv_float_depthwise_plan *plan,
                            bv_float_conv_operands operands);

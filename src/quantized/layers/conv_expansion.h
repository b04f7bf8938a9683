/* A pointwise int8 layer and the float depthwise one after it, as in an inverted residual block.
 * The wide image between them exists only as one strip of channels over one band of lines, in the
 * cache of the worker that made it. */
#pragma once

#include "quantized/kernels/strip_depthwise.h"
#include "quantized/layers/conv.h"

typedef struct bv_expansion_plan {
    bv_qconv_plan pointwise; /* first, since its jobs point at it */
    bv_strip_layer depthwise;
    const bv_strip_depthwise_kernel *kernel;
    int workers;
    int64_t bands, parts; /* of an image's rows, and of the strips */
    bv_slot values, product;
    int64_t worker_scratch;
} bv_expansion_plan;

/* plan->pointwise is planned for a layer that reads single pixels with a stride of 1, and gives
 * floats with extras and no residual. Then bv_run_qconv on it gives the depthwise layer's output,
 * which must not be empty. */
void bv_plan_expansion(const bevel_context *context, const bv_strip_layer *depthwise,
                       bv_expansion_plan *plan);

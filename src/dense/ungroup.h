/* Makes a depthwise layer of one whose groups have too few outputs to fill a vector. Each output
 * channel gets a copy of its group's inputs, which become neighbours along one axis of the image.
 * The kernel, the stride and the padding grow to match. */
#pragma once

#include "bevel/core.h"
#include "dense/kernels/conv.h"

typedef struct bv_ungrouping {
    bv_float_conv depthwise;
    int64_t inputs, outputs; /* of a group */
    int axis;                /* the one that keeps the order of the layer's sums */
    int64_t in[2], x_pixel;  /* before */
} bv_ungrouping;

bool bv_suits_ungrouping(const bv_float_conv *conv);

void bv_plan_ungrouping(const bv_float_conv *conv, bv_ungrouping *plan);
/* `spread` is the depthwise layer's input, dense and channels-last. */
void bv_run_ungrouping(bevel_context *context, const bv_ungrouping *plan, const float *x,
                       float *spread);

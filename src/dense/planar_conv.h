/* Convolution to so few channels that they would not fill a vector, as at the end of a decoder.
 * Vectors run along the pixels instead, through a planar copy of one block of the input at a time.
 * The bits are those of conv.h. It takes any strides, and ignores x_pixel. */
#pragma once

#include "core/scratch.h"
#include "core/view.h"
#include "dense/kernels/planar_conv.h"

/* A task is one block of an image. */
typedef struct bv_planar_conv_plan {
    bv_float_conv conv;
    const bv_planar_conv_kernel *kernel;
    int workers;
    int64_t block[2], grid[2]; /* the outputs of a block, and the blocks of an image */
    int64_t line_stride, plane_stride, sums_stride;
    bv_slot planes, sums;
    int64_t worker_scratch, scratch;
} bv_planar_conv_plan;

bool bv_suits_planar_conv(const bv_float_conv *conv);
/* For the usual images, from the weights' shape alone. */
bool bv_planar_beats_winograd(const bv_float_conv *conv);

void bv_plan_planar_conv(const bevel_context *context, const bv_float_conv *conv,
                         bv_planar_conv_plan *plan);
/* `x` is [N, C, H, W]. */
void bv_run_planar_conv(bevel_context *context, const bv_planar_conv_plan *plan, const bv_view *x,
                        bv_float_conv_operands operands, void *scratch);

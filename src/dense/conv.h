/* Direct convolution, as a matrix product whose rows are read in place through an indirection. */
#pragma once

#include "dense/kernels/conv.h"
#include "dense/matmul.h"

typedef struct bv_direct_conv_plan {
    bv_float_conv conv;
    bv_matmul_plan matmul;
    int64_t padded[2]; /* the size of a stem's copy of each image */
    bv_slot zeros, copy, product;
    int64_t scratch;
} bv_direct_conv_plan;

/* A stem has so few channels that one tap is too short a run. It makes a padded copy of its input,
 * in which a whole row of taps is one. So it takes any strides, and ignores x_pixel. */
bool bv_is_stem(const bv_float_conv *conv);

/* The product with the weights, its bias and its epilogue. The caller says where A comes from. */
bv_matmul bv_conv_as_matmul(const bv_float_conv *conv);

void bv_plan_direct_conv(const bevel_context *context, const bv_float_conv *conv,
                         bv_direct_conv_plan *plan);
/* `x` is [N, C, H, W]. */
void bv_run_direct_conv(bevel_context *context, const bv_direct_conv_plan *plan, const bv_view *x,
                        bv_float_conv_operands operands, void *scratch);

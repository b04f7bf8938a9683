/* Convolution of stride 1 by Winograd's algorithm: one matrix product for each point of a patch. */
#pragma once

#include "core/scratch.h"
#include "dense/kernels/matmul.h"
#include "dense/kernels/winograd.h"

/* A task is one block of tiles, against one part of a group's output channels. */
typedef struct bv_float_winograd_plan {
    bv_float_conv conv;
    const bv_float_winograd_kernels *kernels;
    const bv_matmul_kernel *matmul;
    int workers;
    int64_t channels, columns; /* a group's inputs and outputs */
    int64_t depth;             /* of each point's product */
    int64_t grid[2], tiles, blocks, part_columns, parts;
    int64_t input_row, input_point, product_point; /* strides */
    bv_slot block, inputs, products;
    int64_t worker_scratch, scratch;
} bv_float_winograd_plan;

/* The side of the output tiles for that kernel, stride, dilation, padding and channels; or 0 where
 * direct convolution is better. */
int64_t bv_choose_winograd_tile(const bv_float_conv *conv);
bool bv_suits_winograd(const bv_float_conv *conv, int64_t tile);

void bv_plan_float_winograd(const bevel_context *context, const bv_float_conv *conv,
                            bv_float_winograd_plan *plan);
void bv_run_float_winograd(bevel_context *context, const bv_float_winograd_plan *plan,
                           bv_float_conv_operands operands, void *scratch);

/* Deformable convolution with int8 weights, for networks. Samples are taken in float32, and those
 * of one output pixel and group are rounded over their own range on their way to the driver's A. */
#pragma once

#include "deform/kernels/bilinear_rows.h"
#include "quantized/kernels/rounding.h"
#include "quantized/layers/linear.h"

typedef struct bv_int8_deform_plan {
    bv_qgemm_plan qgemm;
    bv_float_conv conv; /* the geometry alone */
    const bevel_linear *matrix;
    int64_t offset_groups;
    const bv_bilinear_rows_kernel *sampler;
    const bv_rounding_kernels *rounding;
    int64_t sampled_rows; /* at a time */
    bv_slot zeros, factors, product;
    int64_t scratch;
} bv_int8_deform_plan;

typedef struct bv_int8_deform_operands {
    const float *x;
    bv_strided_field offsets, mask;
    const float *factors; /* for each input channel, or NULL */
    const void *residual;
    void *out;
    atomic_bool *marks; /* of each image, set where its samples are not finite */
} bv_int8_deform_operands;

/* The matrix has the layer's groups, and a depth of [taps][channels]. Nothing is empty. */
void bv_plan_int8_deform(const bevel_context *context, const bv_float_conv *conv,
                         int64_t offset_groups, const bevel_linear *matrix,
                         const bv_qgemm_options *options, bv_int8_deform_plan *plan);
void bv_run_int8_deform(bevel_context *context, const bv_int8_deform_plan *plan,
                        const bv_int8_deform_operands *operands, void *scratch);

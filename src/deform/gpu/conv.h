/* Deformable convolution on a GPU. */
#ifndef BEVEL_DEFORM_GPU_CONV_H
#define BEVEL_DEFORM_GPU_CONV_H

#include "deform/conv.h"
#include "deform/gpu/sampler.h"

/* Sets `weights` and `bias` of a `conv` whose layer is set. They last for the call, or if `keep`,
 * they are ready in a new `buffer`. */
bevel_status bv_gpu_deform_conv_pack(bevel_context *context, bevel_deform_conv *conv,
                                     const bv_view *weight, const bv_view *bias, bool keep);

bevel_status bv_gpu_deform_conv_forward(bevel_context *context, const bv_deform_conv_plan *plan,
                                        const bv_deform_fields *inputs, const bv_deform_field *out);

/* A gradient that is not wanted has no data. */
bevel_status bv_gpu_deform_conv_backward(bevel_context *context, const bevel_deform_conv *conv,
                                         const bv_sampler_plan *sampler_plan,
                                         const bv_deform_conv_backward_operands *operands,
                                         const bv_view *grad_weight, const bv_view *grad_bias);

#endif

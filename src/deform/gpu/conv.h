/* Deformable convolution on a GPU. */
#ifndef BEVEL_DEFORM_GPU_CONV_H
#define BEVEL_DEFORM_GPU_CONV_H

#include "deform/conv.h"
#include "deform/gpu/sampler.h"

/* What a call's matrix products multiply. On tensor cores, float32 is rounded to TF32. */
typedef struct bv_deform_factors {
    bv_type type;
    bool on_tensor_cores;
} bv_deform_factors;

/* `types` is the set of those of the input, the weights, and the products' other operands and
 * results. Only if all are one 16-bit type may samples be rounded to it. */
bv_deform_factors bv_gpu_deform_factors(const bevel_context *context, const bv_deform_layer *layer,
                                        unsigned types);

/* Gives a `conv` whose layer is set a bias, and weights for such factors, that last for the call.
 */
bevel_status bv_gpu_deform_conv_borrow(bevel_context *context, bevel_deform_conv *conv,
                                       bv_deform_factors factors, const bv_view *weight,
                                       const bv_view *bias);
/* Likewise for any factors, ready in a new `buffer`. */
bevel_status bv_gpu_deform_conv_pack(bevel_context *context, bevel_deform_conv *conv,
                                     const bv_view *weight, const bv_view *bias);

bevel_status bv_gpu_deform_conv_forward(bevel_context *context, const bv_deform_conv_plan *plan,
                                        bv_deform_factors factors, const bv_deform_fields *inputs,
                                        const bv_deform_field *out);

/* A gradient that is not wanted has no data. */
bevel_status bv_gpu_deform_conv_backward(bevel_context *context, const bevel_deform_conv *conv,
                                         bv_deform_factors factors,
                                         const bv_sampler_plan *sampler_plan,
                                         const bv_deform_conv_backward_operands *operands,
                                         const bv_view *grad_weight, const bv_view *grad_bias);

#endif

/* A convolution's matrix products on tensor cores. */
#pragma once

#include "deform/gpu/sampler.h"

bool bv_gpu_has_tensor_cores(const bevel_context *context);

/* `product` is one of those in layout.h. Its factors have the type of the sampler's image, and
 * float32 is rounded to TF32. `bias` may be NULL. */
bevel_status bv_multiply_on_tensor_cores(bevel_context *context, int product,
                                         const bv_gpu_sampler *sampler, const bv_deform_product *p,
                                         const void *first, const void *second, const float *bias,
                                         void *result, bv_product_result to, int64_t tiles);

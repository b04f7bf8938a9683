/* Sampling on a GPU, forward and backward, which is all that attention and DCN need. */
#ifndef BEVEL_DEFORM_GPU_SAMPLER_H
#define BEVEL_DEFORM_GPU_SAMPLER_H

#include "deform/gpu/tables.h"
#include "deform/sampler_backward.h"

typedef struct bv_gpu_sampler {
    const bv_sampler_plan *plan;
    const bv_deform_fields *inputs;
    bv_sample_layout sampling;
    bv_quad_table image;
    bv_gpu_tap *taps; /* on the host */
    void *samples;
} bv_gpu_sampler;

bevel_status bv_gpu_check_deform_type(bevel_context *context, bv_type type);

/* Relays the image to a table of that type, and locates every sample. */
bevel_status bv_gpu_sampler_open(bevel_context *context, const bv_sampler_plan *plan,
                                 const bv_deform_fields *inputs, bv_type type, bool for_gradients,
                                 bv_gpu_sampler *sampler);

/* The sum over the taps, with a depthwise layer's `weights` and `bias` or with NULL. */
bevel_status bv_gpu_sum_taps(bevel_context *context, const bv_gpu_sampler *sampler,
                             const float *weights, const float *bias, int64_t copies,
                             const bv_deform_field *out);

/* The backward pass of the sampler: open it, pass on each row's gradient once, and close it. */
typedef struct bv_gpu_sampler_backward {
    const bv_gpu_sampler *sampler;
    const bv_deform_fields *to;
    bv_quad_table sums;
    bv_fixed_scales scales;
} bv_gpu_sampler_backward;

/* The gradient of a sample is a sum of `terms` values of `grad_out`, times `weights` if any. */
bevel_status bv_gpu_backward_open(bevel_context *context, const bv_quad_table *grad_out,
                                  const bv_quad_table *weights, int64_t terms,
                                  bv_gpu_sampler_backward *backward);
bevel_status bv_gpu_pass_on(bevel_context *context, const bv_gpu_sampler_backward *backward,
                            const float *gradient, bv_gradient_rows wave, const float *weights);
bevel_status bv_gpu_backward_close(bevel_context *context, const bv_gpu_sampler_backward *backward);

/* Attention and DCN. */
bevel_status bv_gpu_aggregate(bevel_context *context, const bv_sampler_plan *plan,
                              const bv_deform_fields *inputs, const bv_deform_field *out);
bevel_status bv_gpu_aggregate_backward(bevel_context *context, const bv_sampler_plan *plan,
                                       const bv_deform_fields *inputs,
                                       const bv_deform_field *grad_out, const bv_deform_fields *to);

#endif

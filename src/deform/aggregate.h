/* The sum of a row's samples over all its taps. Deformable attention and DCN are both that, and
 * differ only in where their taps lie, so they share a plan and a run. */
#ifndef BEVEL_DEFORM_AGGREGATE_H
#define BEVEL_DEFORM_AGGREGATE_H

#include "deform/sampler_backward.h"

typedef struct bv_aggregate_plan {
    bv_sampler_plan sampler; /* with one plane a group */
    bevel_shape out_shape;
    const char *out_meaning;
    bv_field_layout out_layout;
    int workers; /* 0 for an empty output */
    int64_t sums_stride, workspace_bytes;
    bv_slot workspaces;
    int64_t scratch;
} bv_aggregate_plan;

/* `inputs` are the value, the locations and the weights. `spatial_shapes` is read. */
bevel_status bv_plan_deform_attention(bevel_context *context, const bv_deform_views *inputs,
                                      const bv_view *spatial_shapes, bv_aggregate_plan *plan);
bevel_status bv_plan_dcn(bevel_context *context, const bv_deform_views *inputs,
                         const bevel_window *window, const bevel_dcn_options *options,
                         bv_aggregate_plan *plan);
/* What those two end with, once they have set the geometry and the output's form. */
void bv_plan_aggregate(const bevel_context *context, bv_aggregate_plan *plan);

void bv_run_aggregate(bevel_context *context, const bv_aggregate_plan *plan,
                      const bv_deform_fields *inputs, const bv_deform_field *out, void *scratch);

typedef struct bv_aggregate_backward_plan {
    bv_sampler_plan sampler;
    bv_wave_plan waves;
    int64_t scratch;
} bv_aggregate_backward_plan;

void bv_plan_aggregate_backward(const bevel_context *context, const bv_aggregate_plan *forward,
                                bv_wanted_gradients wanted, bv_aggregate_backward_plan *plan);
void bv_run_aggregate_backward(bevel_context *context, const bv_aggregate_backward_plan *plan,
                               const bv_deform_fields *inputs, const bv_deform_field *grad_out,
                               const bv_deform_fields *gradients, void *scratch);

/* The rest of a public call, after its plan. */
bevel_status bv_finish_aggregate(bevel_context *context, const bv_aggregate_plan *plan,
                                 const bv_deform_views *inputs, const bevel_tensor *out);
bevel_status bv_finish_aggregate_backward(bevel_context *context, const bv_aggregate_plan *forward,
                                          const bv_deform_views *inputs,
                                          const bevel_tensor *grad_out,
                                          const bevel_deform_gradients *gradients);

#endif

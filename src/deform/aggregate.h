/* The sum of a row's samples over all its taps, which is both deformable attention and DCN. */
#ifndef BEVEL_DEFORM_AGGREGATE_H
#define BEVEL_DEFORM_AGGREGATE_H

#include "bevel/deform.h"
#include "deform/sampler.h"

/* Checked arguments. The sampler lacks only its fields, and has one plane a group. */
typedef struct bv_aggregation {
    bv_sampler sampler;
    bv_view input, offset, mask, out; /* `out` is its gradient in the backward pass */
    bv_field_layout input_layout, offset_layout, mask_layout, out_layout;
} bv_aggregation;

/* Both end the call. */
bevel_status bv_aggregate(bevel_context *context, bv_aggregation *aggregation);
bevel_status bv_aggregate_backward(bevel_context *context, bv_aggregation *aggregation,
                                   const bevel_deform_gradients *gradients);

#endif

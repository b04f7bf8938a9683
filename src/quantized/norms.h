/* Batch, group and layer norm. Each folds its statistics into gains and offsets for scale_shift.h.
 */
#pragma once

#include "quantized/moments.h"
#include "quantized/scale_shift.h"

typedef struct bv_norm_constants {
    bv_qparams x, out;
    float epsilon;
    const float *weight, *bias; /* or NULL; a group norm's are read by every run */
} bv_norm_constants;

typedef struct bv_norm_plan {
    enum { BV_BATCH_NORM, BV_GROUP_NORM, BV_LAYER_NORM } kind;
    bv_norm_constants constants;
    bv_moments_plan moments;
    bv_scale_shift_plan scale_shift;
    bv_gain_offset folded; /* of a batch norm's channels, or a layer norm's columns */
    int64_t samples;       /* images of a group norm, or rows of a layer norm */
    int64_t count;         /* of the codes in a group, or in a row */
    int64_t groups, channels, sums_per_group;
    bv_slot gains, offsets; /* which follow from the samples' own statistics */
    int64_t scratch;
} bv_norm_plan;

/* The codes are not empty. `shape` is split around the channels. */
bevel_status bv_plan_batch_norm(bevel_context *context, const bv_norm_constants *constants,
                                bv_split_shape shape, const float *means, const float *variances,
                                bv_norm_plan *plan);
void bv_plan_group_norm(bevel_context *context, const bv_norm_constants *constants,
                        bv_split_shape shape, int64_t images, int64_t groups, bv_norm_plan *plan);
bevel_status bv_plan_layer_norm(bevel_context *context, const bv_norm_constants *constants,
                                int64_t rows, int64_t columns, bv_norm_plan *plan);
void bv_run_norm(bevel_context *context, const bv_norm_plan *plan, const uint8_t *x, uint8_t *out,
                 void *scratch);

/* Filters dense float32 [images][height][width][channels] down the columns and then along the rows.
 * Each row in between stays in cache, and the bits are those of two separate passes. */
#pragma once

#include "core/parallel.h"
#include "core/scratch.h"
#include "dense/kernels/pixels.h"

typedef struct bv_resample_plan {
    int64_t images, channels;
    bv_filter vertical, horizontal; /* one with no taps leaves its axis as it is */
    /* bv_plan_resample sets the rest. */
    const bv_pixel_kernels *kernels;
    bv_schedule schedule;
    int64_t workspace_bytes, scratch;
} bv_resample_plan;

/* Neither the input nor the output is empty. */
void bv_plan_resample(const bevel_context *context, bv_resample_plan *plan);
void bv_run_resample(bevel_context *context, const bv_resample_plan *plan, const float *x,
                     float *out, void *scratch);

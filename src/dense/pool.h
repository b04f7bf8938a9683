/* Max and average pooling of channels-last float32 images, in up to three dimensions. */
#pragma once

#include "dense/kernels/pixels.h"

typedef struct bv_float_pool_plan {
    bv_images x, out;
    int64_t pixel_stride; /* of x, in floats */
    bv_pool_axis windows[3];
    /* bv_plan_float_pool sets the rest. */
    void (*kernel)(const bv_float_pool_row *row);
    int64_t rows_per_task;
} bv_float_pool_plan;

/* The output is not empty. */
void bv_plan_float_pool(const bevel_context *context, bool is_max, bv_float_pool_plan *plan);
void bv_run_float_pool(bevel_context *context, const bv_float_pool_plan *plan, const float *x,
                       float *out);

/* Mean and standard deviation, from [outer][count][inner], which is not empty, to [outer][inner].
 */
#pragma once

#include "quantized/kernels/quantize.h"
#include "quantized/moments.h"

typedef struct bv_qreduce_plan {
    const bv_quantize_kernels *kernels;
    bv_moments_plan moments; /* with squares for a standard deviation */
    bv_qparams x, out;
    float factor;   /* of a mean */
    double degrees; /* of freedom */
    int64_t scratch;
} bv_qreduce_plan;

/* `weight` is that of each element: 1 / count, or what a pooling's divisor makes it. */
void bv_plan_mean(bevel_context *context, bv_split_shape shape, bv_qparams x, float weight,
                  bv_qparams out, bv_qreduce_plan *plan);
void bv_plan_std(bevel_context *context, bv_split_shape shape, bv_qparams x, double correction,
                 bv_qparams out, bv_qreduce_plan *plan);
void bv_run_qreduce(bevel_context *context, const bv_qreduce_plan *plan, const uint8_t *x,
                    uint8_t *out, void *scratch);

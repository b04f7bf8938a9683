/* PReLU with a slope for each channel. With one slope it is an activation: see lookup.h. */
#pragma once

#include "quantized/scale_shift.h"

typedef struct bv_prelu_plan {
    bv_scale_shift_plan scale_shift;
    int64_t scratch;
} bv_prelu_plan;

void bv_plan_prelu(bevel_context *context, bv_split_shape shape, bv_qparams x, bv_qparams out,
                   bv_prelu_plan *plan);
void bv_run_prelu(bevel_context *context, const bv_prelu_plan *plan, const uint8_t *x,
                  const float *slopes, uint8_t *out, void *scratch);

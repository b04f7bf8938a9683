#pragma once

#include "embedding/backward.h"

/* A training step whose operands have been checked and staged. */
typedef struct bv_gpu_step {
    const bv_embedding_plan *plan;
    const bevel_optimizer *optimizer;
    float rate;           /* with Adam's bias correction */
    float *const *states; /* for each table */
    const float *grad_out;
    float *grad_weights; /* or NULL */
} bv_gpu_step;

bevel_status bv_gpu_embedding_step(bevel_context *context, const bv_gpu_step *step);

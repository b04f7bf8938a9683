/* The interactions of DLRM and DCNv2, on dense operands. */
#pragma once

#include "core/context.h"
#include "dense/kernels/interaction.h"

typedef struct bv_dot_interaction_plan {
    const bv_interaction_kernels *kernels;
    int64_t samples, rows, dim, out_width;
    int workers;
    int64_t scratch;
} bv_dot_interaction_plan;

/* Each sample has `rows` rows, at least two. */
void bv_plan_dot_interaction(const bevel_context *context, int64_t samples, int64_t rows,
                             int64_t dim, bv_dot_interaction_plan *plan);

/* From first[samples][dim] and others[samples][rows - 1][dim] to out[samples][out_width]: a
 * sample's first row, and then the dot products of its rows. */
void bv_run_dot_interaction(bevel_context *context, const bv_dot_interaction_plan *plan,
                            const float *first, const float *others, float *out, void *scratch);

/* out = x * gate + y, rounded once. `out` may be any of them. */
void bv_cross_interaction(bevel_context *context, const float *x, const float *gate, const float *y,
                          int64_t count, float *out);

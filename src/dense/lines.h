/* Reductions, softmax and normalization along the middle of a dense [outer][count][inner]. What is
 * given for each line is [outer][inner]. All take one plan, which cuts the lines into blocks that
 * stay in cache from one pass over them to the next. */
#pragma once

#include "core/axes.h"
#include "core/parallel.h"
#include "dense/kernels/lines.h"

typedef struct bv_lines_plan {
    const bv_lines_kernel *kernel;
    bv_split_shape shape;
    int64_t block_lines, blocks_across; /* the latter over `inner`, if the lines are columns */
    bv_schedule schedule;
} bv_lines_plan;

/* There must be some lines, but they may be empty. */
bv_lines_plan bv_plan_lines(const bevel_context *context, bv_split_shape shape);

/* From a plan of rows, one for some of them on the calling thread. */
bv_lines_plan bv_plan_some_rows(const bv_lines_plan *plan, int64_t rows);

/* Of any type but the 16-bit floats. Integers wrap, and their mean is truncated. */
void bv_run_line_reduction(bevel_context *context, const bv_lines_plan *plan,
                           bv_line_reduction reduction, bool is_mean, bv_type type, const void *x,
                           void *results);

/* The place of each line's first or last extreme, which a NaN is. Likewise of any type. */
void bv_run_line_search(bevel_context *context, const bv_lines_plan *plan, bool is_max,
                        bool is_last, bv_type type, const void *x, int64_t *places);

void bv_run_line_softmax(bevel_context *context, const bv_lines_plan *plan, bool is_log,
                         const float *x, float *y);

/* y = (x - mean) / sqrt(variance + epsilon) * scale + bias. Any pointer but x may be NULL, but a
 * bias needs a scale. */
typedef struct bv_line_norm {
    bool is_centered; /* or else the mean is taken as 0 */
    float epsilon;
    const float *x, *scales, *biases;
    float *y, *means, *variances;
} bv_line_norm;

void bv_run_line_norm(bevel_context *context, const bv_lines_plan *plan, const bv_line_norm *norm);

/* Requantizing through a gain and an offset that vary with the position: the second half of every
 * norm, and PReLU. The codes are not empty. */
#pragma once

#include "core/axes.h"
#include "core/context.h"
#include "quantized/kernels/scale_shift.h"

/* The kernel sees the codes as a series of matrices, whose last row may be short. */
typedef struct bv_scale_shift_plan {
    const bv_scale_shift_kernels *kernels;
    bv_scale_shift formula; /* without its terms */
    int64_t matrix_size, columns;
    bv_schedule schedule;
    bv_split_shape shape;
    int64_t sets;
    /* Long planes are rows. Short ones would waste vectors, so a row is then `repeats` periods of
     * the channels, and each set of terms is expanded to one for each column. */
    int64_t repeats;
    bv_slot gains, offsets;
} bv_scale_shift_plan;

/* For terms of [sets][channels], of which each set serves an equal share of the outer dimension.
 * Its slots are reserved in `scratch`, which is that of the operator's plan. */
void bv_plan_scale_channels(bevel_context *context, bv_scale_shift formula, bv_split_shape shape,
                            int64_t sets, int64_t *scratch, bv_scale_shift_plan *plan);
void bv_run_scale_channels(bevel_context *context, const bv_scale_shift_plan *plan,
                           bv_gain_offset terms, const uint8_t *x, uint8_t *out, void *scratch);

/* For terms of each row, and padded ones of each column. */
void bv_plan_scale_matrix(bevel_context *context, bv_scale_shift formula, int64_t rows,
                          int64_t columns, bv_scale_shift_plan *plan);
void bv_run_scale_matrix(bevel_context *context, const bv_scale_shift_plan *plan,
                         bv_gain_offset of_rows, bv_gain_offset of_columns, const uint8_t *x,
                         uint8_t *out);

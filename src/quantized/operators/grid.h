/* A caller's bevel_grid, checked, and the runs of a tensor that share its parameters. */
#ifndef BEVEL_QUANTIZED_OPERATORS_GRID_H
#define BEVEL_QUANTIZED_OPERATORS_GRID_H

#include "quantized/operators/operands.h"
#include "quantized/parameters.h"

typedef struct bv_grid {
    const bv_grid_kernels *kernels;
    bv_grid_run first; /* its arrays have the parameters of every channel */
    int axis;          /* or BV_NO_AXIS */
    int64_t channels, run_length;
} bv_grid;

/* `floats` is the tensor that the grid describes. */
bevel_status bv_read_grid(bevel_context *context, const bevel_grid *given, const bv_view *floats,
                          bv_grid *grid);

/* For a dense tensor of that shape, which is not empty. Where the channel changes every few
 * elements, this writes the parameters out over a longer run. */
bevel_status bv_plan_runs(bevel_context *context, bv_channels shape, bv_grid *grid);

/* The run that starts at element `at`. Returns its length, up to `end`. */
int64_t bv_run_at(const bv_grid *grid, int64_t at, int64_t end, bv_grid_run *run);

#endif

/* Selections on a GPU. The sizes of the outputs are the caller's, and kernels hold the lengths
 * against them, so that only a measurement waits. */
#ifndef BEVEL_GPU_SELECT_H
#define BEVEL_GPU_SELECT_H

#include "jagged/gpu/segments.h"
#include "jagged/select.h"

/* As bv_measure_select and bv_run_select. `scratch` is on the host. */
bevel_status bv_gpu_measure_select(bevel_context *context, const bv_select_plan *plan,
                                   const bv_select_operands *operands, void *scratch,
                                   bevel_shape *lengths_shape, int64_t *total);
bevel_status bv_gpu_select(bevel_context *context, const bv_select_plan *plan,
                           const bv_select_operands *operands, void *scratch);

#endif

/* Segment reductions on a GPU. */
#ifndef BEVEL_GPU_REDUCE_H
#define BEVEL_GPU_REDUCE_H

#include "jagged/gpu/segments.h"

/* As bv_run_segment_reduce, but it stages its own operands. */
bevel_status bv_gpu_segment_reduce(bevel_context *context, bevel_reduction reduction,
                                   const bv_view *values, const bv_view *offsets, int64_t scale,
                                   const bv_view *out);

#endif

#ifndef BEVEL_RANDOM_GPU_DRAW_H
#define BEVEL_RANDOM_GPU_DRAW_H

#include "random/draw.h"

/* bv_run_draw on the call's GPU. */
bevel_status bv_gpu_draw(bevel_context *context, const bv_draw_plan *plan, uint64_t seed,
                         uint64_t offset, bv_draw_arrays arrays);

/* Likewise under capture, at wherever the plan's generator stands when the graph is replayed. */
bevel_status bv_gpu_capture_draw(bevel_context *context, const bv_draw_plan *plan,
                                 bv_draw_arrays arrays);

#endif

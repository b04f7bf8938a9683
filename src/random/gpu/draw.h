#ifndef BEVEL_RANDOM_GPU_DRAW_H
#define BEVEL_RANDOM_GPU_DRAW_H

#include "random/draw.h"

/* bv_run_draw on the call's GPU. */
bevel_status bv_gpu_draw(bevel_context *context, const bv_draw_plan *plan, uint64_t seed,
                         uint64_t offset, bv_draw_arrays arrays);

#endif

/* Each launch follows the order that its output has in memory, so that tensors which are all
 * channels-last, or in any other one order, are used where they are. */
#pragma once

#include "gpu/gpu.h"

/* Once the device is full, each thread takes several steps, which spreads the cost of its start. */
static inline int64_t bv_grid_stride_threads(const bevel_context *context, int64_t steps) {
    enum { STEPS_PER_THREAD = 4 };
    const bevel_gpu_info *gpu = bv_gpu_info(context);
    const int64_t resident = (int64_t)gpu->multiprocessors * gpu->threads_per_multiprocessor;
    return bv_max(bv_min(steps, resident), bv_ceil_div(steps, STEPS_PER_THREAD));
}

static inline bool bv_has_alignment(const void *address, int64_t bytes) {
    return (uintptr_t)address % bytes == 0;
}

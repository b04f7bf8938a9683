/* The launch planner. No size of a group or grid is chosen anywhere else. */
#ifndef BEVEL_GPU_PLANNER_H
#define BEVEL_GPU_PLANNER_H

#include "gpu/driver.h"

/* For a group of that many threads, rounded up to 16. */
int64_t bv_local_bytes(const bv_launch *launch, int threads);

/* The largest group of at most `bound` threads that the device allows, or 0 if none works. */
int bv_plan_threads(const bv_gpu *gpu, const bv_launch *launch, int bound);

/* Registers and the compiler's own local memory show only once a kernel is compiled. Gives
 * `threads` if such a group can be launched, and otherwise the next size to try, or 0. */
int bv_revise_threads(const bv_gpu *gpu, const bv_launch *launch, const bv_function *function,
                      int threads);

int64_t bv_plan_groups(const bv_gpu *gpu, const bv_launch *launch, int threads);

#endif

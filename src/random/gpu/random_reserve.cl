/* The first step of a captured draw. The generator is in host memory, which only this thread reads.
 */
#include "gpu/dialect/dialect.h"

#include "random/gpu/draw_params.h"

#ifndef __OPENCL_VERSION__ /* which has no graphs */
/* Branches of a graph may run at once. */
BV_INLINE void random_reserve(bv_draw_start *generator, bv_draw_start *start, uint64_t increment) {
    start->seed = generator->seed;
    start->offset =
        atomicAdd((unsigned long long *)&generator->offset, (unsigned long long)increment);
}
#endif

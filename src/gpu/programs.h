/* A launch's kernel, compiled for a device, from the process's memory or the disk where possible.
 */
#ifndef BEVEL_GPU_PROGRAMS_H
#define BEVEL_GPU_PROGRAMS_H

#include "gpu/driver.h"

/* It lives as long as the process. */
typedef struct bv_program {
    struct bv_program *next;
    bv_launch variant; /* the first launch, of which the work and the values mean nothing */
    int threads;
    bv_function function;
} bv_program;

bevel_status bv_program_for(bevel_context *context, bv_gpu *gpu, const bv_launch *launch,
                            const bv_program **program);

static inline int bv_argument_count(const bv_launch *launch) {
    int count = 0;
    while (count < BV_MOST_ARGUMENTS && launch->arguments[count].kind != BV_NO_ARGUMENT)
        count++;
    return count;
}

#endif

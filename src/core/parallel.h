/* The one way to run work on threads. */
#ifndef BEVEL_CORE_PARALLEL_H
#define BEVEL_CORE_PARALLEL_H

#include <stdatomic.h>

#include "bevel/core.h"
#include "core/base.h"

/* `worker` is below the count given to bv_parallel, and no two tasks have the same one at the same
 * time, so it can index scratch memory. A result must not depend on it. */
typedef void (*bv_task_function)(void *job, int64_t task, int worker);

/* The tasks that one worker starts with. Others take from it once they run out. */
typedef struct bv_task_queue {
    _Alignas(BV_CACHE_LINE) _Atomic int64_t next;
    int64_t end;
} bv_task_queue;

/* For workers that report the first place where something is wrong. */
static inline void bv_atomic_min(_Atomic int64_t *least, int64_t x) {
    int64_t seen = atomic_load(least);
    while (x < seen && !atomic_compare_exchange_weak(least, &seen, x)) {
    }
}

/* How many workers `work` units deserve, if `grain` units repay the cost of one more. */
int bv_workers(const bevel_context *context, int64_t work, int64_t grain);

/* Runs each task in [0, tasks) once. Neighbouring tasks go to the same worker, and to the same one
 * from call to call, which keeps their data in its cache. */
void bv_parallel(bevel_context *context, int workers, int64_t tasks, bv_task_function function,
                 void *job);

/* Calls `function` on ranges of at most `grain` items that cover [0, count). */
void bv_parallel_ranges(bevel_context *context, int64_t count, int64_t grain,
                        bevel_range_function function, void *job);

#endif

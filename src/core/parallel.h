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

/* A loop over [0, count) in blocks, as a plan fixes it. */
typedef struct bv_schedule {
    int workers;
    int64_t count, block;
} bv_schedule;

/* That of bv_parallel_ranges. */
static inline bv_schedule bv_grain_schedule(const bevel_context *context, int64_t count,
                                            int64_t grain) {
    return (bv_schedule){bv_workers(context, count, grain), count, grain};
}

/* For work so quick that a second thread can cost more than it saves. A worker needs `share` items,
 * and all get as many blocks: multiples of `unit`, of `most` at most unless that is under one unit.
 */
bv_schedule bv_even_schedule(const bevel_context *context, int64_t count, int64_t share,
                             int64_t most, int64_t unit);

typedef void (*bv_block_function)(void *job, int64_t begin, int64_t end, int worker);
void bv_parallel_blocks(bevel_context *context, bv_schedule schedule, bv_block_function function,
                        void *job);

#endif

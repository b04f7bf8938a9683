/* Worker threads that belong to one context. */
#ifndef BEVEL_CORE_POOL_H
#define BEVEL_CORE_POOL_H

#include "bevel/core.h"
#include "os/fork.h"

typedef struct bv_pool bv_pool;

/* Room for `helpers` threads, which start when they are first needed. NULL without memory. */
bv_pool *bv_pool_create(const bevel_allocator *allocator, int helpers);
void bv_pool_destroy(const bevel_allocator *allocator, bv_pool *pool);

/* Calls body(0, 1) here, and offers body(i, i + 1) to a helper for each i in [1, count). An offer
 * not taken by the time the caller's part returns is withdrawn, so that part must be able to do all
 * the work. In return nobody waits for a thread that is slow to wake or could not be created. */
void bv_pool_run(bv_pool *pool, int count, bevel_range_function body, void *argument);

#endif

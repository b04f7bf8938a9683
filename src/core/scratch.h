/* Memory that lasts for one call. A context keeps it, so that a warm call allocates nothing. */
#ifndef BEVEL_CORE_SCRATCH_H
#define BEVEL_CORE_SCRATCH_H

#include "bevel/core.h"

typedef struct bv_scratch {
    struct bv_scratch_block *blocks; /* the newest first */
    int64_t in_use;                  /* by this call, over all blocks */
    int64_t held;                    /* of that, by a call that is making others */
    int64_t largest_call;            /* the size for a new first block */
} bv_scratch;

/* Uninitialised room for `count` items, aligned to a cache line. `pointer` is the address of any
 * object pointer. */
bevel_status bv_scratch_take(bevel_context *context, int64_t count, int64_t item_size,
                             void *pointer);

bevel_status bv_scratch_take_zeroed(bevel_context *context, int64_t count, int64_t item_size,
                                    void *pointer);

/* Ends the life of what was taken after `mark` was read from `in_use`. */
void bv_scratch_rewind(bevel_context *context, int64_t mark);

/* Ends the life of everything taken and not held. */
void bv_scratch_reset(bevel_context *context);

/* For a call that makes public calls: what it has taken so far outlives them and their failures. It
 * must end with bv_scratch_release, whatever happens. */
void bv_scratch_hold(bevel_context *context);
void bv_scratch_release(bevel_context *context);

#endif

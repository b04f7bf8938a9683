/* How long calls let their caller stop them. Each gives BEVEL_ERROR_INTERRUPTED if it does. */
#pragma once

#include "core/parallel.h"

/* Milliseconds of work for a worker, beside which the barrier at a slice's end costs nothing. */
enum { BV_SLICE_BYTES = 32 << 20 };

typedef struct bv_interrupt {
    bevel_interrupt ask; /* or NULL */
    void *user;
    int64_t unpolled_bytes;
} bv_interrupt;

bevel_status bv_poll_interrupt(bevel_context *context);

/* Counts bytes that are about to be handled, and polls once they add up to a slice. */
bevel_status bv_note_work(bevel_context *context, int64_t bytes);

/* As bv_parallel and bv_parallel_ranges, polling between slices. A call of one slice never polls.
 */
bevel_status bv_parallel_interruptible(bevel_context *context, int workers, int64_t tasks,
                                       int64_t task_bytes, bv_task_function function, void *job);
bevel_status bv_parallel_ranges_interruptible(bevel_context *context, int64_t count, int64_t grain,
                                              int64_t item_bytes, bevel_range_function function,
                                              void *job);

/* For background work on the calling thread. It yields the core every few dozen microseconds, so a
 * request that it has preempted waits that long, and not for the scheduler's whole time slice. On
 * an idle core a yield costs next to nothing. */
#pragma once

#include "core/base.h"
#include "os/threads.h"

enum { BV_TURN_NANOSECONDS = 40 * 1000, BV_STEPS_PER_CLOCK_READ = 256 };

typedef struct bv_pacer {
    int64_t turn_began;
} bv_pacer;

static inline bv_pacer bv_start_pacer(void) { return (bv_pacer){bv_os_nanoseconds()}; }

static inline void bv_pace(bv_pacer *pacer) {
    if (bv_os_nanoseconds() - pacer->turn_began < BV_TURN_NANOSECONDS)
        return;
    bv_os_yield();
    *pacer = bv_start_pacer();
}

/* For a loop of short steps. */
static inline void bv_pace_step(bv_pacer *pacer, int64_t step) {
    if ((uint64_t)step % BV_STEPS_PER_CLOCK_READ == 0)
        bv_pace(pacer);
}

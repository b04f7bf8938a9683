/* Stock kernels trust most of their input, so a call that Bevel does not serve passes the
 * operator's guard first. A guard is written like a kernel, but makes no result. It refuses what
 * would crash the stock kernel or make it answer wrongly, and declines once that is sure to raise
 * by itself. */
#ifndef BEVEL_GUARD_H
#define BEVEL_GUARD_H

#include "request.h"

/* The elements of an integer tensor of any shape, in C order. Empty after a failure. */
typedef struct integer_list {
    const char *name;
    const int64_t *at;
    int64_t count;
} integer_list;

integer_list guard_list(request *r, slot tensor, const char *name);

/* These refuse, and return whether the request is still sound. */
/* Each is from `low` to `high`. */
bool guard_range(request *r, integer_list list, int64_t low, int64_t high);
/* They rise from 0 or more to `limit` or less. */
bool guard_offsets(request *r, integer_list offsets, int64_t limit);
/* None is negative. Gives their sum, which saturates. */
int64_t guard_lengths(request *r, integer_list lengths);

static inline int64_t last_of(integer_list list) {
    return list.count > 0 ? list.at[list.count - 1] : 0;
}

#endif

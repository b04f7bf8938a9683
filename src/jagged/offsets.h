/* Between lengths, offsets and positions. From lengths to offsets is bv_accumulate. */
#pragma once

#include "core/partition.h"

/* Both need no scratch, so their plan is how they are partitioned. */
static inline bv_partition bv_plan_lengths(int64_t segments) {
    return bv_even_partition(1, segments, sizeof(int64_t));
}

static inline bv_partition bv_plan_positions(int64_t segments, const bv_indices *positions) {
    return bv_plan_partition(segments, positions->count, bv_index_size(positions));
}

/* `lengths` has the type of `offsets`. */
void bv_run_lengths(bevel_context *context, const bv_partition *plan, const bv_indices *offsets,
                    const bv_indices *lengths);

/* The offsets are checked, and cover `positions`. */
void bv_run_positions(bevel_context *context, const bv_partition *plan, const bv_indices *offsets,
                      const bv_indices *positions);

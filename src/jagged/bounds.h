/* Checking a batch's ids against their tables' rows, or repairing them. */
#ifndef BEVEL_BOUNDS_H
#define BEVEL_BOUNDS_H

#include "core/indices.h"

typedef struct bv_check_bounds_plan {
    bv_indices ids, offsets;
    bool repairs;
    bv_index_slot rows, key_offsets;
    int64_t scratch;
} bv_check_bounds_plan;

bevel_status bv_plan_check_bounds(bevel_context *context, const bv_view *ids,
                                  const bv_view *offsets, const bv_view *rows, bool repairs,
                                  bv_check_bounds_plan *plan);

/* Fails at a fault, or repairs and counts it. */
bevel_status bv_run_check_bounds(bevel_context *context, const bv_check_bounds_plan *plan,
                                 void *ids, void *offsets, const void *rows, void *scratch,
                                 int64_t *repaired);

#endif

/* Between jagged and padded dense tensors. Both directions share out the rows that they write. */
#ifndef BEVEL_PADDED_H
#define BEVEL_PADDED_H

#include "core/partition.h"
#include "jagged/kernels/segment_copy.h"

typedef struct bv_padded_plan {
    const bv_segment_copy_kernels *kernels;
    bool to_dense, is_empty; /* the latter: of the output */
    int64_t row_bytes;
    uint64_t pattern; /* the padding, repeated */
    bv_indices offsets;
    bv_partition jagged, dense;
} bv_padded_plan;

/* Checks `dense` [segments, max_length, ...] against `jagged` [rows, ...]. */
bevel_status bv_plan_padded(bevel_context *context, const bv_view *jagged, const bv_view *offsets,
                            const bv_view *dense, bool to_dense, uint64_t pattern,
                            bv_padded_plan *plan);

/* Fails for bad offsets. */
bevel_status bv_run_padded(bevel_context *context, const bv_padded_plan *plan, const void *from,
                           const void *offsets, void *to);

#endif

/* Segment reductions and softmax. */
#ifndef BEVEL_REDUCE_H
#define BEVEL_REDUCE_H

#include "core/partition.h"
#include "jagged/kernels/reduce.h"

typedef struct bv_segment_reduce_plan {
    bevel_reduction reduction;
    bv_type type, out_type; /* as kernels see them: 16-bit floats are staged as float32 */
    const bv_segment_reduce_kernels *kernels;
    int64_t rows, width;
    bv_indices offsets;
    bv_partition partition;
    /* For each slot of a piece: its row of results, as int128 for integer sums and else as `type`,
     * and 1 + its segment if it is the first of that. */
    bv_slot partials, first_of;
    int64_t scratch;
} bv_segment_reduce_plan;

/* `scale` multiplies every offset. */
void bv_plan_segment_reduce(const bevel_context *context, bevel_reduction reduction,
                            const bv_view *values, const bv_view *offsets, int64_t scale,
                            bv_segment_reduce_plan *plan);

/* Fails for bad offsets, and for an integer sum that overflows. */
bevel_status bv_run_segment_reduce(bevel_context *context, const bv_segment_reduce_plan *plan,
                                   const void *values, const void *offsets, void *out,
                                   void *scratch);

typedef struct bv_segment_softmax_plan {
    bv_segment_reduce_plan reduce; /* for the maxima, and then the sums */
    bv_slot reduced;
    int64_t scratch;
} bv_segment_softmax_plan;

void bv_plan_segment_softmax(const bevel_context *context, const bv_view *values,
                             const bv_view *offsets, bv_segment_softmax_plan *plan);

bevel_status bv_run_segment_softmax(bevel_context *context, const bv_segment_softmax_plan *plan,
                                    const void *values, const void *offsets, void *out,
                                    void *scratch);

#endif

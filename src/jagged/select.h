/* Selecting and permuting segments, keys or samples. That is a gather of items: runs of values that
 * stay together. An item is a key if keys are chosen, and otherwise a segment. */
#ifndef BEVEL_SELECT_H
#define BEVEL_SELECT_H

#include "core/partition.h"
#include "jagged/kernels/segment_copy.h"
#include "jagged/operands.h"

typedef struct bv_select_plan {
    const bv_segment_copy_kernels *kernels;
    bv_indices lengths, indices, strides; /* the last has no name if keys have equal strides */
    bool by_key, measures;
    int64_t
        choices;   /* what an index counts up to, and the distance between repeats of the indices */
    int64_t items; /* chosen */
    bevel_shape out_shape; /* of the lengths; with `strides`, as the output has it */
    int64_t rows, out_rows, value_bytes, weight_bytes;
    bv_index_slot own_indices, key_starts;
    bv_index_slot offsets; /* of the values of every item there is */
    /* For each chosen item: where its values start, how many there are and where they go. For keys,
     * likewise their lengths. */
    struct bv_select_moves {
        bv_index_slot starts, sizes, bounds;
    } of_values, of_lengths;
    int64_t scratch;
} bv_select_plan;

typedef struct bv_select_operands {
    bv_jagged_data from, to;
    const void *indices, *strides;
} bv_select_operands;

/* `strides` may be NULL. Without `to`, the plan is for bv_measure_select, which reads no values. */
bevel_status bv_plan_select(bevel_context *context, const bv_jagged_views *from,
                            const bv_view *indices, const bv_indices *strides, int axis,
                            const bv_jagged_views *to, bv_select_plan *plan);

/* These fail for bad lengths and indices, and before writing for an output of another size. */
bevel_status bv_measure_select(bevel_context *context, const bv_select_plan *plan,
                               const bv_select_operands *operands, void *scratch,
                               bevel_shape *lengths_shape, int64_t *total);
bevel_status bv_run_select(bevel_context *context, const bv_select_plan *plan,
                           const bv_select_operands *operands, void *scratch);

/* What both begin with, on a GPU too: the lists that are on the host, checked. */
typedef struct bv_select_lists {
    bv_indices lengths, indices, key_starts;
    bv_partition keys; /* if those are chosen */
} bv_select_lists;

bevel_status bv_read_select_lists(bevel_context *context, const bv_select_plan *plan,
                                  const bv_select_operands *operands, void *scratch,
                                  bv_select_lists *lists);

#endif

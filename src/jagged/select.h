/* A selection, checked. It is a gather of items: runs of values that stay together. An item is a
 * key if keys are chosen, and otherwise a segment. */
#ifndef BEVEL_JAGGED_SELECT_H
#define BEVEL_JAGGED_SELECT_H

#include "bevel/jagged.h"
#include "core/partition.h"

bevel_status bv_offset_per_key(bevel_context *context, const bv_indices *lengths,
                               const bv_partition *keys, bv_indices *offsets);

typedef struct bv_choice {
    bv_indices lengths, indices;
    bool by_key;
    bv_partition keys;
    bv_indices key_bounds;
    int64_t
        samples;   /* what an index counts up to, and the distance between repeats of the indices */
    int64_t items; /* chosen */
    bevel_shape out_shape; /* of the lengths; not yet their number if keys have their own strides */
} bv_choice;

/* As bevel_jagged_select_output_shape and bevel_jagged_select. */
bevel_status bv_gpu_select_shape(bevel_context *context, const bv_choice *choice,
                                 const bevel_jagged *input, bevel_shape *lengths_shape,
                                 int64_t *total);
bevel_status bv_gpu_select(bevel_context *context, const bv_choice *choice,
                           const bevel_jagged *input, const bevel_jagged *out);

#endif

/* Lengths that are grouped by key. */
#ifndef BEVEL_KEYS_H
#define BEVEL_KEYS_H

#include "core/partition.h"

/* Checks the lengths, and gives where each key's values start. `offsets` is a private list of
 * keys + 1 int64. */
bevel_status bv_offset_per_key(bevel_context *context, const bv_indices *lengths,
                               const bv_partition *keys, const bv_indices *offsets);

typedef struct bv_length_per_key_plan {
    bv_index_slot starts, offsets;
    int64_t scratch;
} bv_length_per_key_plan;

bv_length_per_key_plan bv_plan_length_per_key(const bevel_context *context, int64_t keys);

/* Without `strides`, the keys have equally many lengths. The results are int64 on the host. */
bevel_status bv_run_length_per_key(bevel_context *context, const bv_length_per_key_plan *plan,
                                   const bv_indices *lengths, const bv_indices *strides,
                                   const bv_indices *length_per_key,
                                   const bv_indices *offset_per_key, void *scratch);

#endif

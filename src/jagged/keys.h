/* Lengths that are grouped by key. */
#ifndef BEVEL_JAGGED_KEYS_H
#define BEVEL_JAGGED_KEYS_H

#include "jagged/partition.h"

/* Sees `lengths` as `keys` segments: of `strides` entries each, or if that is NULL, of equally
 * many. `storage` must last as long as the partition. */
bevel_status bv_partition_keys(bevel_context *context, const bv_indices *lengths,
                               const bv_indices *strides, int64_t keys, bv_indices *storage,
                               bv_partition *partition);

/* Checks the lengths, and gives where each key's values start, as keys + 1 int64 in scratch. */
bevel_status bv_offset_per_key(bevel_context *context, const bv_indices *lengths,
                               const bv_partition *keys, bv_indices *offsets);

#endif

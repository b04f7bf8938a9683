/* Lengths that are grouped by key. */
#ifndef BEVEL_KEYS_H
#define BEVEL_KEYS_H

#include "core/partition.h"

/* Checks the lengths, and gives where each key's values start. `offsets` is a private list of
 * keys + 1 int64. */
bevel_status bv_offset_per_key(bevel_context *context, const bv_indices *lengths,
                               const bv_partition *keys, const bv_indices *offsets);

#endif

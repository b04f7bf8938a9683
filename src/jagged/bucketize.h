/* Dealing ids to row-wise shards: a stable counting sort. Each task makes a histogram of its ids'
 * shards, and the prefix sums of those say where it then writes. */
#ifndef BEVEL_BUCKETIZE_H
#define BEVEL_BUCKETIZE_H

#include "core/partition.h"
#include "jagged/operands.h"

typedef struct bv_bucketize_plan {
    int64_t keys, shards, total, weight_bytes;
    struct bv_shard_rule *rules; /* for each key */
    bool wide_ids, keeps_ids;
    bv_indices lengths, strides; /* the latter has no name if keys have equal strides */
    bv_partition partition;
    int64_t cursor_stride;
    bv_index_slot offsets, key_starts;
    bv_slot shard_of, cursors;
    int64_t scratch;
} bv_bucketize_plan;

typedef struct bv_bucketize_operands {
    bv_jagged_data from, to;
    const void *strides;
    char *inverse, *shard_of, *positions; /* of the ids' type, or NULL */
} bv_bucketize_operands;

/* The block sizes, and the options' block counts and boundaries, are constants. `strides` may be
 * NULL. */
bevel_status bv_plan_bucketize(bevel_context *context, const bv_jagged_views *from,
                               const bv_indices *strides, int64_t shards,
                               const bevel_tensor *block_sizes,
                               const bevel_bucketize_options *options, bv_bucketize_plan *plan);

/* Fails for bad lengths or strides, before it writes. */
bevel_status bv_run_bucketize(bevel_context *context, const bv_bucketize_plan *plan,
                              const bv_bucketize_operands *operands, void *scratch);

#endif

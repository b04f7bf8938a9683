/* A caller's batch of bags, checked. */
#pragma once

#include "bevel/embedding.h"
#include "core/context.h"
#include "core/partition.h"

enum { BV_MOST_KEYS = 1 << 24 }; /* and tables, and features */

/* A list that is absent has no name. On the CPU all lists but the ids are private copies. */
typedef struct bv_keyed_batch {
    int64_t key_count;
    int64_t *first_bag; /* of each key, and one past the last */
    bv_partition bags;  /* on a GPU the host knows only their number */
    bv_view id_view;
    bv_indices ids, offsets;
    bv_indices lengths; /* only on a GPU, whose `offsets` are as the caller gave them */
    bv_indices inverse; /* [key_count][samples] */
    int64_t samples;
    bool weighted;
    const float *weights; /* NULL without weights, or without ids */
} bv_keyed_batch;

/* With `anywhere`, the call moves to the device that holds the ids. */
bevel_status bv_read_batch(bevel_context *context, const bevel_batch *given, bool anywhere,
                           bv_keyed_batch *batch);

static inline int64_t bv_bags_of(const bv_keyed_batch *batch, int64_t key) {
    return batch->first_bag[key + 1] - batch->first_bag[key];
}

static inline int64_t bv_first_id_of(const bv_keyed_batch *batch, int64_t key) {
    return bv_segment_start(&batch->bags, batch->first_bag[key]);
}

static inline int64_t bv_ids_of(const bv_keyed_batch *batch, int64_t key) {
    return bv_first_id_of(batch, key + 1) - bv_first_id_of(batch, key);
}

/* Among those of its key, by the inverse indices. */
static inline int64_t bv_bag_of_sample(const bv_keyed_batch *batch, int64_t key, int64_t sample) {
    return bv_index_at(&batch->inverse, key * batch->samples + sample);
}

/* The last of `count` rising starts that is not past `x`. */
static inline int64_t bv_last_at_most(const int64_t *starts, int64_t count, int64_t x) {
    int64_t low = 0;
    for (; count > 1; count -= count / 2)
        low += starts[low + count / 2] <= x ? count / 2 : 0;
    return low;
}

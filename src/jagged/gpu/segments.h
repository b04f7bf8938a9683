/* Offsets and segments on a GPU. These take what the entry points have checked, which is all but
 * the contents of lists on the device, and they only enqueue unless they give a number. */
#ifndef BEVEL_JAGGED_GPU_SEGMENTS_H
#define BEVEL_JAGGED_GPU_SEGMENTS_H

#include "bevel/jagged.h"
#include "core/partition.h"
#include "gpu/gpu.h"
#include "jagged/gpu/tiles.h"

/* As bv_read_indices, for a short list that the host needs. Fetching it from a GPU waits. */
bevel_status bv_read_host_indices(bevel_context *context, const bevel_tensor *tensor,
                                  const char *name, bv_indices *indices);

typedef struct bv_gpu_offsets {
    bv_gpu_bounds bounds;
    const void *data;
} bv_gpu_offsets;

/* Offsets on the device that must stay within `limit`, or with `covers` run from 0 to it. */
bv_gpu_offsets bv_gpu_listed(bevel_context *context, const bv_indices *offsets, int64_t limit,
                             bool covers);
bv_gpu_offsets bv_gpu_even(int64_t segments, int64_t length);
/* From a partition on the host. */
bevel_status bv_gpu_partition(bevel_context *context, const bv_partition *partition,
                              bv_gpu_offsets *offsets);

/* As bv_accumulate. */
bevel_status bv_gpu_accumulate(bevel_context *context, const bv_indices *lengths,
                               const bv_indices *offsets);
/* Likewise, into scratch. Unless `total` is negative the lengths must add up to it, or `disagrees`
 * is reported with both numbers. */
bevel_status bv_gpu_offsets_of(bevel_context *context, const bv_indices *lengths, int64_t total,
                               const bv_fault *disagrees, bv_gpu_offsets *offsets);
/* Checks the offsets. `lengths` has their type, or is NULL. */
bevel_status bv_gpu_differences(bevel_context *context, const bv_gpu_offsets *offsets,
                                void *lengths);
/* The last offset. */
bevel_status bv_gpu_fetch_total(bevel_context *context, const bv_gpu_offsets *offsets,
                                int64_t *total);

bv_segment_tiling bv_gpu_tiling(const bv_gpu_offsets *offsets, int steps, int cost);

/* Fills the segments of `to` from those of `from`, and then by repeating the 8 bytes of `pattern`.
 * If `scattered`, the source's offsets are only where its segments start. */
typedef struct bv_gpu_move {
    const void *from;
    void *to;
    int64_t row_bytes;
    bv_gpu_offsets source, target;
    bool scattered;
    uint64_t pattern;
} bv_gpu_move;

bevel_status bv_gpu_gather(bevel_context *context, bv_gpu_move move);

/* Into `length_per_key` on the host, with one copy from the device. */
bevel_status bv_gpu_length_per_key(bevel_context *context, const bv_indices *lengths,
                                   const bv_partition *keys, int64_t *length_per_key);

#endif

/* Merge-path partitioning of segments among threads. The path takes a step for each value and for
 * each segment, and a task finds the ends of its equal share by binary search in the offsets. So
 * one huge segment and a million empty ones split alike.
 *
 * A segment longer than `block` is always handed out in pieces, cut at multiples of `block` from
 * its own start. So what an operator computes for it depends on neither the threads nor its
 * neighbours.
 *
 * If the offsets change meanwhile, spans may overlap or leave gaps, but the bounds of each still
 * rise, and stay from `first` to `last`. */
#ifndef BEVEL_CORE_PARTITION_H
#define BEVEL_CORE_PARTITION_H

#include "core/indices.h"

/* Some whole segments, or one piece of a long one. */
typedef struct bv_span {
    int64_t task;
    int64_t segment, count;
    const int64_t *bounds; /* count + 1 */
    bool is_piece;
    int64_t skipped; /* the values of the segment before this piece */
    int64_t slot;    /* below bv_piece_slots; a segment's pieces have consecutive ones */
    int worker;      /* below the context's threads: see bv_task_function */
} bv_span;

typedef struct bv_partition {
    /* Checked offsets, multiplied by `scale`; or NULL, for segments that are all `scale` long. */
    const bv_indices *offsets;
    int64_t segments, scale;
    int64_t first, last; /* of the offsets */
    int64_t block;
    int64_t value_cost, segment_cost; /* about the bytes that each moves; at least 1 */
    int64_t task_cost;                /* the least that a task should have, if not the usual */
} bv_partition;

/* For work that only moves rows of `row_bytes`, and so may cut them anywhere. */
bv_partition bv_partition_of(const bv_indices *offsets, int64_t row_bytes);
bv_partition bv_even_partition(int64_t segments, int64_t length, int64_t row_bytes);

/* Likewise in two steps, for offsets that will be checked against `limit`. The planned partition
 * can only be asked for its slots, which are enough for any such offsets, and for its tasks. */
bv_partition bv_plan_partition(int64_t segments, int64_t limit, int64_t row_bytes);
bv_partition bv_partition_over(const bv_partition *planned, const bv_indices *offsets);

/* Sees `lengths` as `keys` segments: of equally many entries, or of `strides` each. Those need
 * `starts`, a private list of keys + 1 int64 that lasts as long as the partition. */
bevel_status bv_partition_keys(bevel_context *context, const bv_indices *lengths,
                               const bv_indices *strides, int64_t keys, const bv_indices *starts,
                               bv_partition *partition);

static inline int64_t bv_segment_start(const bv_partition *p, int64_t segment) {
    return (p->offsets ? bv_clamp(bv_index_at(p->offsets, segment), p->first, p->last) : segment) *
           p->scale;
}

enum { BV_MOST_SPAN_SEGMENTS = 256, BV_MOST_BOUNDS = BV_MOST_SPAN_SEGMENTS + 1 };

/* The count + 1 rising bounds of up to BV_MOST_SPAN_SEGMENTS segments. */
void bv_read_bounds(const bv_partition *p, int64_t segment, int64_t count, int64_t *bounds);

static inline int64_t bv_piece_slots(const bv_partition *p) {
    return 2 * (p->last * p->scale / p->block) + 1;
}

/* Tasks cover the segments in order, and follow from the partition alone. */
int64_t bv_partition_tasks(const bv_partition *p);

void bv_for_each_span(bevel_context *context, const bv_partition *p,
                      void (*function)(void *job, const bv_span *span), void *job);

#endif

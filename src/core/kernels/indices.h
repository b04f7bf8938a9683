/* Loops over lists of int32 or int64, with a table for each. */
#ifndef BEVEL_CORE_KERNELS_INDICES_H
#define BEVEL_CORE_KERNELS_INDICES_H

#include "core/base.h"

/* `bits` is all the lengths ORed together: negative if any is, and a bound on each otherwise. */
typedef struct bv_length_sum {
    uint64_t sum;
    int64_t bits;
} bv_length_sum;

typedef struct bv_index_kernels {
    bv_length_sum (*sum)(const void *lengths, int64_t count);
    /* Whether none of `count` + 1 offsets is below the one before it. */
    bool (*ascends)(const void *offsets, int64_t count);
    bool (*within)(const void *indices, int64_t count, int64_t low, int64_t high);
    void (*widen)(const void *indices, int64_t count, int64_t factor, int64_t *to);
    /* Likewise for offsets, which are first made to rise from `low` to `high`. */
    void (*read_bounds)(const void *offsets, int64_t count, int64_t low, int64_t high,
                        int64_t factor, int64_t *to);
    /* ends[i] = start + lengths[0] + ... + lengths[i], as int64 if `wide` and int32 otherwise. */
    void (*accumulate)(const void *lengths, int64_t count, int64_t start, bool wide, void *ends);
    void (*differences)(const void *offsets, int64_t count, void *lengths);
    /* Where the segments `items` start, and their lengths: as int64 if `wide`, or else int32. */
    void (*find_segments)(const void *offsets, const int64_t *items, int64_t count, int64_t *starts,
                          bool wide, void *lengths);
    /* to[i] = list[items[i]], in the list's own type. */
    void (*look_up)(const void *list, const int64_t *items, int64_t count, void *to);
    /* to[i] = first + indices[i] * stride. Returns whether all are from 0 and below `limit`. Each
     * is loaded once. */
    bool (*locate)(const void *indices, int64_t count, const char *first, int64_t stride,
                   int64_t limit, const char **to);
    /* Numbers the positions of each segment from 0, or of a lone one from `first`. */
    void (*number)(const int64_t *bounds, int64_t count, int64_t first, void *out);
} bv_index_kernels;

#endif

/* The kernels of the jagged family. `bounds` always holds count + 1 positions, in rows. */
#ifndef BEVEL_JAGGED_KERNELS_H
#define BEVEL_JAGGED_KERNELS_H

#include "bevel/jagged.h"
#include "core/base.h"

/* No kernel reduces more rows at once than this. */
enum { BV_LONGEST_BLOCK_BITS = 12, BV_LONGEST_BLOCK = 1 << BV_LONGEST_BLOCK_BITS };

enum { BV_MOST_RUN_SEGMENTS = 256, BV_MOST_BOUNDS = BV_MOST_RUN_SEGMENTS + 1 };

typedef struct bv_values {
    const void *data;
    int64_t rows, width;
} bv_values;

typedef struct bv_reduce_kernels {
    /* One row of `out` for each segment. Integers have no mean here, and their sum returns false if
     * it may have wrapped. */
    bool (*reduce)(bevel_reduction reduction, bv_values values, const int64_t *bounds,
                   int64_t count, void *out);
    /* For floats, with a row of `of_segments` for each segment: out = exp(values - it), and out /=
     * it. */
    void (*exponentiate)(bv_values values, const int64_t *bounds, int64_t count,
                         const void *of_segments, void *out);
    void (*divide)(int64_t width, const int64_t *bounds, int64_t count, const void *of_segments,
                   void *out);
} bv_reduce_kernels;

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
    /* Likewise for up to BV_MOST_BOUNDS offsets, which are first made to rise from `low` to `high`.
     */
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
    /* Numbers the positions of each segment from `first`. */
    void (*number)(const int64_t *bounds, int64_t count, int64_t first, void *out);
} bv_index_kernels;

typedef struct bv_move_kernels {
    /* Fills each segment of `to` with the rows of `from` that begin at its entry of `starts`. */
    void (*gather)(const char *from, int64_t from_rows, int64_t row_bytes, const int64_t *starts,
                   const int64_t *bounds, int64_t count, char *to);
    /* Copies `bytes`, then fills up to `padded_bytes` by repeating the 8 bytes of `pattern`. */
    void (*copy_padded)(const char *from, int64_t bytes, uint64_t pattern, int64_t padded_bytes,
                        char *to);
} bv_move_kernels;

#endif

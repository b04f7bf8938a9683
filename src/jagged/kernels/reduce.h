/* Segment reductions and softmax. `bounds` holds count + 1 positions, in rows. */
#ifndef BEVEL_JAGGED_KERNELS_REDUCE_H
#define BEVEL_JAGGED_KERNELS_REDUCE_H

#include "bevel/jagged.h"
#include "core/base.h"

/* No kernel reduces more rows at once than this. */
enum { BV_LONGEST_REDUCTION_BITS = 12, BV_LONGEST_REDUCTION = 1 << BV_LONGEST_REDUCTION_BITS };

typedef struct bv_segment_values {
    const void *data;
    int64_t rows, width;
} bv_segment_values;

typedef struct bv_segment_reduce_kernels {
    /* One row of `out` for each segment. Integers have no mean here, and their sum returns false if
     * it may have wrapped. */
    bool (*reduce)(bevel_reduction reduction, bv_segment_values values, const int64_t *bounds,
                   int64_t count, void *out);
    /* For floats, with a row of `of_segments` for each segment: out = exp(values - it), and out /=
     * it. */
    void (*exponentiate)(bv_segment_values values, const int64_t *bounds, int64_t count,
                         const void *of_segments, void *out);
    void (*divide)(int64_t width, const int64_t *bounds, int64_t count, const void *of_segments,
                   void *out);
} bv_segment_reduce_kernels;

#endif

/* The interactions. Every tier gives the reference's bits, since the next layer's rounding would
 * magnify any difference. */
#pragma once

#include "core/base.h"

enum { BV_DOT_PANEL = 16 };

/* How many pairs i < j of `count` rows have an i below `row`. */
static inline int64_t bv_pairs_before(int64_t count, int64_t row) {
    return row * (2 * count - row - 1) / 2;
}

typedef struct bv_interaction_kernels {
    /* The dot product of each two rows i < j of `first` and others[count - 1][dim], as one chain of
     * fused multiply-adds. `panel` is room for dim * BV_DOT_PANEL floats. */
    void (*dot_pairs)(const float *first, const float *others, int64_t count, int64_t dim,
                      float *panel, float *out);
    /* out = x * gate + y, rounded once. `out` may be any of them. */
    void (*cross)(const float *x, const float *gate, const float *y, int64_t count, float *out);
} bv_interaction_kernels;

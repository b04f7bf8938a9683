/* The best k rows of one query so far, as a binary heap with the worst on top. */
#pragma once

#include <float.h>
#include <math.h>

#include "core/base.h"

typedef struct bv_scored_row {
    float score;
    int64_t row;
} bv_scored_row;

/* What a heap starts full of. It comes after every real row. */
#define BV_NO_ROW ((bv_scored_row){NAN, INT64_MAX})

/* A total order, so the result does not depend on which rows come first. NaN is last, and ties go
 * to the lower row. */
static inline bool bv_ranks_before(bv_scored_row a, bv_scored_row b) {
    if (__builtin_expect(isunordered(a.score, b.score) || a.score == b.score, 0))
        return !isnan(a.score) == !isnan(b.score) ? a.row < b.row : isnan(b.score);
    return a.score > b.score;
}

static inline void bv_replace_worst(bv_scored_row *heap, int64_t count, bv_scored_row entry) {
    int64_t at = 0;
    for (int64_t child = 1; child < count; at = child, child = 2 * at + 1) {
        child += child + 1 < count && bv_ranks_before(heap[child], heap[child + 1]);
        if (!bv_ranks_before(entry, heap[child]))
            break;
        heap[at] = heap[child];
    }
    heap[at] = entry;
}

/* No row from `first_row` on can enter the heap with this score or less. NaN bars nothing. */
static inline float bv_bar_of(const bv_scored_row *heap, int64_t first_row) {
    const float worst = heap->score;
    return heap->row < first_row ? worst : worst - fmaxf(fabsf(worst) * FLT_EPSILON, FLT_MIN);
}

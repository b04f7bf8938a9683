/* A heap of elements of any type, for the nodes that pick the best of them. */
#pragma once

#include "core/numbers.h"

typedef struct bv_candidate {
    uint64_t key; /* the larger the better */
    int64_t index;
} bv_candidate;

/* An unsigned number with the order of the element. */
static inline uint64_t bv_rank_key(bv_type type, const char *element) {
    const uint64_t sign = UINT64_C(1) << 63;
    if (!(type & BV_FLOATS))
        return (uint64_t)bv_load_integer(type, element) ^ (type == BV_U64 ? 0 : sign);
    const double x = bv_load_number(type, element) + 0.0; /* which turns -0 into 0 */
    int64_t bits;
    memcpy(&bits, &x, sizeof bits);
    return x != x ? UINT64_MAX : (uint64_t)bits ^ ((uint64_t)(bits >> 63) | sign);
}

static inline bool bv_ranks_lower(bv_candidate a, bv_candidate b) {
    return (a.key < b.key) | ((a.key == b.key) & (a.index > b.index));
}

/* Puts `item` at `at` or below it, in a heap with the worst on top. */
static inline void bv_sift_down(bv_candidate *heap, int64_t count, int64_t at, bv_candidate item) {
    for (int64_t child; (child = 2 * at + 1) < count; at = child) {
        child += bv_ranks_lower(heap[bv_min(child + 1, count - 1)], heap[child]);
        if (!bv_ranks_lower(heap[child], item))
            break;
        heap[at] = heap[child];
    }
    heap[at] = item;
}

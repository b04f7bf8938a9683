/* What the host and the kernels of the radix sort share. */
#ifndef BEVEL_EMBEDDING_GPU_SORT_PARAMS_H
#define BEVEL_EMBEDDING_GPU_SORT_PARAMS_H

#include <stdint.h>

enum { BV_DIGIT_BITS = 8, BV_DIGITS = 1 << BV_DIGIT_BITS };

typedef struct bv_sort_pass {
    int32_t most;  /* keys. The device may know that there are fewer */
    int32_t parts; /* each for one group */
    int32_t shift; /* of the digit */
} bv_sort_pass;

#ifdef BEVEL_GPU_DIALECT_H
/* `count` may be NULL. */
BV_INLINE int key_count(int most, GLOBAL const int64_t *count) {
    return count ? (int)bv_clamp(*count, 0, most) : most;
}

/* A key has what it is sorted by above `index_bits`, and its first position below them. */
BV_INLINE int64_t rank_of(uint64_t key, int index_bits) { return (int64_t)(key >> index_bits); }
BV_INLINE int index_of(uint64_t key, int index_bits) {
    return (int)((uint32_t)key & ((1U << index_bits) - 1));
}

/* The first of the sorted keys from `low` to `high` whose rank is not less, or else `high`. */
BV_INLINE int first_of_rank(GLOBAL const uint64_t *keys, int index_bits, int low, int high,
                            int64_t rank) {
    while (low < high) {
        const int middle = low + (high - low) / 2;
        if (rank_of(keys[middle], index_bits) < rank)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}
#endif

#endif

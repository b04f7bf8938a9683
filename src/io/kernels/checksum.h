/* A checksum is the sum, modulo 2^64, of a term for each 8-byte word. A term depends on its word's
 * index, so moved data is noticed; addition commutes, so tiers and threads may take any order.
 *
 * With the keyed word's halves h and l, the term is h * l + (l << 32) + h. That is injective in
 * either half, so damage within four aligned bytes always shows. */
#pragma once

#include "core/base.h"

#define BV_CHECKSUM_KEY_STEP UINT64_C(0x9e3779b97f4a7c15) /* 2^64 over the golden ratio */

static inline uint64_t bv_checksum_key(int64_t index) {
    return ((uint64_t)index + 1) * BV_CHECKSUM_KEY_STEP;
}

static inline uint64_t bv_checksum_term(uint64_t word, int64_t index) {
    const uint64_t keyed = word ^ bv_checksum_key(index), high = keyed >> 32, low = (uint32_t)keyed;
    return high * low + (low << 32) + high;
}

static inline uint64_t bv_checksum_words(const char *words, int64_t first_index, int64_t count) {
    uint64_t sum = 0;
    for (int64_t i = 0; i < count; i++) {
        uint64_t word;
        memcpy(&word, words + 8 * i, sizeof word);
        sum += bv_checksum_term(word, first_index + i);
    }
    return sum;
}

typedef struct bv_checksum_kernels {
    /* As bv_checksum_words. */
    uint64_t (*words)(const char *words, int64_t first_index, int64_t count);
} bv_checksum_kernels;

/* Pooling rows of an embedding table. */
#pragma once

#include "core/types.h"

typedef struct bv_row_format {
    bv_type type; /* a float type, or BV_U8 for codes */
    int bits;     /* of a float or a code */
    bool half_scale;
    int64_t dim, bytes;
    int64_t step;               /* from float to float in bytes; vector kernels need no gaps */
    int64_t codes_at, scale_at; /* the bias follows the scale */
} bv_row_format;

static inline bv_row_format bv_float_row_format(bv_type type, int64_t dim) {
    const int64_t size = bv_type_size(type);
    return (bv_row_format){
        .type = type, .bits = (int)(8 * size), .dim = dim, .bytes = dim * size, .step = size};
}

static inline int bv_row_code(const bv_row_format *f, const char *row, int64_t column) {
    const int64_t bit = column * f->bits;
    return (uint8_t)row[f->codes_at + bit / 8] >> bit % 8 & ((1 << f->bits) - 1);
}

static inline void bv_read_row_scale(const bv_row_format *f, const char *row, float *scale,
                                     float *bias) {
    union {
        uint16_t halves[2];
        float singles[2];
    } pair;
    if (f->half_scale)
        memcpy(pair.halves, row + f->scale_at, sizeof pair.halves);
    else
        memcpy(pair.singles, row + f->scale_at, sizeof pair.singles);
    *scale = f->half_scale ? bv_from_f16(pair.halves[0]) : pair.singles[0];
    *bias = f->half_scale ? bv_from_f16(pair.halves[1]) : pair.singles[1];
}

/* The prefetch distance that keeps a core's miss buffers full even for rows of one cache line, and
 * a shorter one for rows that are in cache, which leaves room in L1. */
enum { BV_PREFETCH_ROWS = 48, BV_PREFETCH_CACHED_ROWS = 24 };

/* Row i is at first + entries[i] * stride. So the entries may be a caller's ids, which another
 * thread may be writing: each is checked against `limit` as it is used. */
typedef struct bv_row_list {
    const int64_t *entries;
    uintptr_t first;
    uint64_t stride, limit;
} bv_row_list;

/* Rows from anywhere, each entry being an address. */
static inline bv_row_list bv_rows_at(const char *const *addresses) {
    _Static_assert(sizeof *addresses == sizeof(int64_t), "an address is read as an entry");
    return (bv_row_list){(const int64_t *)addresses, 0, 1, UINT64_MAX};
}

BV_INLINE uint64_t bv_load_entry(const int64_t *entry) {
    typedef uint64_t any_entry __attribute__((may_alias));
    return *(const volatile any_entry *)entry;
}

/* In numbers, since a bad id must not make a pointer overflow. */
BV_INLINE const char *bv_row_address(bv_row_list list, uint64_t entry) {
    return (const char *)(list.first + entry * list.stride); // NOLINT(performance-no-int-to-ptr)
}

/* Bag i is the rows from bounds[i] up to bounds[i + 1], and goes to out + i * stride. */
typedef struct bv_row_bags {
    bv_row_list rows;
    const float *weights; /* beside the rows, or NULL */
    const int64_t *bounds;
    int64_t count;
    float *out;
    int64_t stride;
    /* What a sum starts from: 0 as in torch, or -0, which lets a single row keep its bits. */
    float zero;
    int64_t lead; /* the prefetch distance, and so the spare entries that the list needs */
    bool cached;  /* the rows are likely in L2 or L3, and are prefetched into L1 */
    /* With cached rows and scattered results, a bag that ends at row i also prefetches from here +
     * 8 i. A burst before the kernel would stall, since nothing hides the ids' way from memory. */
    const char *later_ids;
    /* Sums of 16-bit rows may go here instead, rounded to the rows' type. Their weights must have
     * been of that type. */
    uint16_t *halves;
} bv_row_bags;

/* How many of these bags hold no more than `most_ids` together. At least one. */
static inline int64_t bv_bags_within(const int64_t *bounds, int64_t count, int64_t most_ids) {
    if (bounds[count] - bounds[0] <= most_ids)
        return count;
    int64_t taken = 1;
    while (taken < count && bounds[taken + 1] - bounds[0] <= most_ids)
        taken++;
    return taken;
}

/* L2 tracks more outstanding misses than L1. */
BV_INLINE void bv_prefetch_to_l2(const void *address) { __builtin_prefetch(address, 0, 2); }

/* The hardware prefetcher takes over past the first KiB. */
BV_INLINE void bv_prefetch_row(const void *row, int64_t bytes) {
    const int64_t last = bv_min(bytes, 1024) - 1;
    for (int64_t at = 0; at < last; at += BV_CACHE_LINE)
        bv_prefetch_to_l2((const char *)row + at);
    bv_prefetch_to_l2((const char *)row + last);
}

typedef struct bv_row_kernels {
    /* A row of floats adds fma(weight, x, sum), and one of codes fma(weight * scale, q, sum +
     * weight * bias). An empty bag gives 0. Both give false if an entry is past the limit, and
     * may then read the row of entry 0. */
    bool (*sum)(const bv_row_format *format, const bv_row_bags *bags);
    bool (*max)(const bv_row_format *format, const bv_row_bags *bags);
} bv_row_kernels;

#include "embedding/patch.h"

enum { BUCKET_BITS = 64, ROWS_PER_BUCKET = 4, BATCH = 256 };

static int64_t bucket_count(int64_t rows) { return bv_ceil_div(rows, ROWS_PER_BUCKET); }

int64_t bv_patch_bytes(int64_t count) {
    return (int64_t)(sizeof(bv_row_patch) + count * (sizeof(int64_t) + sizeof(char *)) +
                     (bucket_count(count) + 1) * sizeof(bv_patch_bucket));
}

bv_row_patch *bv_patch_in(void *memory, int64_t count) {
    bv_row_patch *patch = memory;
    int64_t *rows = (int64_t *)(patch + 1);
    char **addresses = (char **)(rows + count);
    *patch = (bv_row_patch){count, rows, addresses, (bv_patch_bucket *)(addresses + count), 0};
    return patch;
}

/* Beyond the last row's for any row that is out of range. */
static inline uint64_t bit_of(const bv_row_patch *patch, int64_t row) {
    return (uint64_t)(row - patch->rows[0]) >> patch->shift;
}

static inline uint64_t last_bit(const bv_row_patch *patch) {
    return bit_of(patch, patch->rows[patch->count - 1]);
}

void bv_index_patch(bv_row_patch *patch, bv_pacer *pacer) {
    while (last_bit(patch) / BUCKET_BITS >= (uint64_t)bucket_count(patch->count))
        patch->shift++;
    uint64_t begun = 0;
    for (int64_t i = 0; i < patch->count; i++) {
        bv_pace_step(pacer, i);
        const uint64_t bit = bit_of(patch, patch->rows[i]);
        while (begun <= bit / BUCKET_BITS)
            patch->buckets[begun++] = (bv_patch_bucket){0, i};
        patch->buckets[bit / BUCKET_BITS].bits |= UINT64_C(1) << bit % BUCKET_BITS;
    }
    patch->buckets[begun] = (bv_patch_bucket){0, patch->count};
}

/* ---- Finding ---- */

/* Without a branch, which would be mispredicted. */
static inline bool may_have(const bv_row_patch *patch, int64_t row, uint64_t last) {
    const uint64_t bit = bit_of(patch, row), safe = bit < last ? bit : last;
    return (bit <= last) & patch->buckets[safe / BUCKET_BITS].bits >> safe % BUCKET_BITS;
}

/* The builtin is a call in baseline x86 code. */
static inline int64_t count_ones(uint64_t x) {
    x -= x >> 1 & 0x5555555555555555;
    x = (x & 0x3333333333333333) + (x >> 2 & 0x3333333333333333);
    return (int64_t)(((x + (x >> 4)) & 0x0f0f0f0f0f0f0f0f) * 0x0101010101010101 >> 56);
}

/* Of a row that it may have: its place in the list, or an earlier one if rows share bits. */
static inline int64_t first_place(const bv_row_patch *patch, int64_t row) {
    const uint64_t bit = bit_of(patch, row);
    const bv_patch_bucket *bucket = &patch->buckets[bit / BUCKET_BITS];
    return bucket->first + count_ones(bucket->bits & ((UINT64_C(1) << bit % BUCKET_BITS) - 1));
}

static inline char *search_from(const bv_row_patch *patch, int64_t row, int64_t low) {
    if (patch->shift == 0)
        return patch->addresses[low];
    if (patch->rows[low] < row) {
        const int64_t end = patch->buckets[bit_of(patch, row) / BUCKET_BITS + 1].first;
        for (int64_t left = end - low; left > 1; left -= left / 2)
            low += patch->rows[low + left / 2] <= row ? left / 2 : 0;
    }
    return patch->rows[low] == row ? patch->addresses[low] : NULL;
}

char *bv_find_in_patch(const bv_row_patch *patch, int64_t row) {
    return patch && may_have(patch, row, last_bit(patch))
               ? search_from(patch, row, first_place(patch, row))
               : NULL;
}

/* In passes, so that the cache misses of each overlap. */
static void redirect(const bv_row_patch *patch, const int64_t *rows, int count,
                     const char **addresses) {
    const uint64_t last = last_bit(patch);
    int candidates[BATCH], found = 0;
    int64_t places[BATCH];
    for (int i = 0; i < count; i++) {
        candidates[found] = i;
        found += may_have(patch, rows[i], last);
    }
    for (int i = 0; i < found; i++) {
        places[i] = first_place(patch, rows[candidates[i]]);
        __builtin_prefetch(&patch->addresses[places[i]]);
        if (patch->shift > 0)
            __builtin_prefetch(&patch->rows[places[i]]);
    }
    for (int i = 0; i < found; i++) {
        const char *address = search_from(patch, rows[candidates[i]], places[i]);
        addresses[candidates[i]] = address ? address : addresses[candidates[i]];
    }
}

void bv_redirect_rows(const bv_table_patches *patches, const char *base, int64_t stride,
                      const char **addresses, int64_t count) {
    /* An exact division is a shift, and a product with the odd part's inverse modulo 2^64. Each of
     * Newton's steps doubles the 3 bits that an odd number has of its own inverse. */
    const int zeros = __builtin_ctzll(stride);
    const uint64_t odd = (uint64_t)stride >> zeros;
    uint64_t inverse = odd;
    for (int step = 0; step < 5; step++)
        inverse *= 2 - odd * inverse;
    for (int64_t first = 0; first < count; first += BATCH) {
        const int size = (int)bv_min(count - first, BATCH);
        int64_t rows[BATCH];
        for (int i = 0; i < size; i++)
            rows[i] =
                (int64_t)((((uintptr_t)addresses[first + i] - (uintptr_t)base) >> zeros) * inverse);
        if (patches->kept)
            redirect(patches->kept, rows, size, addresses + first);
        if (patches->staged)
            redirect(patches->staged, rows, size, addresses + first);
    }
}

#include "embedding/patch.h"

bv_row_patch *bv_patch_in(void *memory, int64_t count) {
    bv_row_patch *patch = memory;
    int64_t *rows = (int64_t *)(patch + 1), *buckets = rows + count;
    *patch = (bv_row_patch){count, rows, (char **)(buckets + count + 1), buckets, 0};
    return patch;
}

static int64_t bucket_of(const bv_row_patch *patch, int64_t row) {
    return (row - patch->rows[0]) >> patch->shift;
}

void bv_index_patch(bv_row_patch *patch, bv_pacer *pacer) {
    while (bucket_of(patch, patch->rows[patch->count - 1]) >= patch->count)
        patch->shift++;
    /* A counting sort's offsets. A scan for each bucket's start would mispredict on every row. */
    int64_t *buckets = patch->buckets;
    for (int64_t i = 0; i <= patch->count; i++) {
        bv_pace_step(pacer, i);
        buckets[i] = 0;
    }
    for (int64_t i = 0; i < patch->count; i++) {
        bv_pace_step(pacer, i);
        buckets[bucket_of(patch, patch->rows[i]) + 1] = i + 1;
    }
    for (int64_t i = 0; i < patch->count; i++) {
        bv_pace_step(pacer, i);
        buckets[i + 1] = bv_max(buckets[i + 1], buckets[i]);
    }
}

char *bv_find_in_patch(const bv_row_patch *patch, int64_t row) {
    if (!patch || row < patch->rows[0] || row > patch->rows[patch->count - 1])
        return NULL;
    const int64_t *bucket = patch->buckets + bucket_of(patch, row);
    int64_t low = bucket[0]; /* of an empty bucket, a later row */
    for (int64_t left = bucket[1] - low; left > 1; left -= left / 2)
        low += patch->rows[low + left / 2] <= row ? left / 2 : 0;
    return patch->rows[low] == row ? patch->addresses[low] : NULL;
}

#include "embedding/patch.h"

bevel_status bv_allocate_patch(bevel_context *context, int64_t count, bv_row_patch **patch) {
    const int64_t entry_bytes = 2 * sizeof(int64_t) + sizeof(char *);
    BV_TRY(bv_allocate(context, (int64_t)sizeof **patch + (count + 1) * entry_bytes, patch));
    int64_t *rows = (int64_t *)(*patch + 1), *buckets = rows + count;
    **patch = (bv_row_patch){count, rows, (char **)(buckets + count + 1), buckets, 0};
    return BEVEL_OK;
}

static int64_t bucket_of(const bv_row_patch *patch, int64_t row) {
    return (row - patch->rows[0]) >> patch->shift;
}

void bv_index_patch(bv_row_patch *patch) {
    while (bucket_of(patch, patch->rows[patch->count - 1]) >= patch->count)
        patch->shift++;
    int64_t bucket = 0;
    for (int64_t i = 0; i < patch->count; i++)
        while (bucket <= bucket_of(patch, patch->rows[i]))
            patch->buckets[bucket++] = i;
    patch->buckets[bucket] = patch->count;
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

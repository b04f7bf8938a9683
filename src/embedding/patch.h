/* Rows that lie outside their table's memory, and replace or follow the rows there. */
#pragma once

#include "core/pacer.h"

/* A bit for each 2^shift rows, which is set if the patch has any of them. */
typedef struct bv_patch_bucket {
    uint64_t bits;
    int64_t first; /* where its rows begin in the patch's list */
} bv_patch_bucket;

/* Immutable once it is indexed. The buckets are a bitmap with ranks, from rows[0] on. At 4 bytes a
 * row they stay in cache, turn away most rows that the patch lacks, and point at the others. */
typedef struct bv_row_patch {
    int64_t count;
    int64_t *rows; /* rising */
    char **addresses;
    bv_patch_bucket *buckets;
    int shift;
} bv_row_patch;

/* For `count` rows, at least one. */
int64_t bv_patch_bytes(int64_t count);

/* Lays one out at the start of `memory`. */
bv_row_patch *bv_patch_in(void *memory, int64_t count);

/* Once its rows are filled in. */
void bv_index_patch(bv_row_patch *patch, bv_pacer *pacer);

/* NULL if the patch lacks that row, or is NULL itself. */
char *bv_find_in_patch(const bv_row_patch *patch, int64_t row);

/* What makes a table differ from its memory. Either patch may be NULL. */
typedef struct bv_table_patches {
    int64_t rows;         /* of the whole table */
    bv_row_patch *staged; /* lies over the other */
    bv_row_patch *kept;   /* has at least all the rows past the table's memory */
} bv_table_patches;

/* Each address is `base` + row * `stride`. Those of patched rows become where the rows really are.
 */
void bv_redirect_rows(const bv_table_patches *patches, const char *base, int64_t stride,
                      const char **addresses, int64_t count);

/* Rows that lie outside their table's memory, and replace or follow the rows there. */
#pragma once

#include "core/pacer.h"

/* Immutable once it is indexed. */
typedef struct bv_row_patch {
    int64_t count;
    int64_t *rows; /* rising */
    char **addresses;
    /* Where each range of 2^shift rows, from rows[0] on, begins in the list. There are about as
     * many ranges as rows, so most searches take a step or none. */
    int64_t *buckets;
    int shift;
} bv_row_patch;

/* For `count` rows, at least one. */
static inline int64_t bv_patch_bytes(int64_t count) {
    return (int64_t)(sizeof(bv_row_patch) + (count + 1) * (2 * sizeof(int64_t) + sizeof(char *)));
}

/* Lays one out at the start of `memory`. */
bv_row_patch *bv_patch_in(void *memory, int64_t count);

/* Once its rows are filled in. */
void bv_index_patch(bv_row_patch *patch, bv_pacer *pacer);

/* NULL if the patch lacks that row, or is NULL itself. */
char *bv_find_in_patch(const bv_row_patch *patch, int64_t row);

/* What makes a table differ from its memory. Either patch may be NULL. */
typedef struct bv_table_patches {
    int64_t rows;         /* of the whole table */
    bv_row_patch *staged; /* is searched first */
    bv_row_patch *kept;   /* has at least all the rows past the table's memory */
} bv_table_patches;

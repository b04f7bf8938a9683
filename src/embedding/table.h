/* Callers' tables, checked. They are plain structs and not handles, so memory that a framework
 * moves between calls is never stale. */
#pragma once

#include "bevel/embedding.h"
#include "core/context.h"
#include "core/copy.h"
#include "embedding/kernels/rows.h"
#include "embedding/patch.h"

typedef struct bv_embedding_table {
    bevel_table given;
    bv_view view;
    bv_row_format format;
    int64_t count;
    const bv_row_kernels *kernels;
    const bv_table_patches *patches; /* or NULL */
} bv_embedding_table;

bevel_status bv_read_table(bevel_context *context, const bevel_table *given,
                           bv_embedding_table *table);

static inline char *bv_table_row(const bv_embedding_table *table, int64_t row) {
    return table->view.data + row * table->view.strides[0];
}

/* For the pooling kernels, which know nothing of patches. */
static inline bv_row_list bv_rows_of(const bv_embedding_table *table, const int64_t *ids) {
    return (bv_row_list){ids, (uintptr_t)table->view.data, (uint64_t)table->view.strides[0],
                         (uint64_t)table->count};
}

static inline int64_t bv_table_bytes(const bv_embedding_table *table) {
    return bv_product(table->count, table->format.bytes);
}

/* Tables of this size together are taken to stay in the last-level cache. */
enum { BV_CACHED_TABLE_BYTES = 8 << 20 };

/* Only lookups and searches on the CPU read a patched table. Its rows must be dense. */
void bv_patch_table(bv_embedding_table *table, const bv_table_patches *patches);

/* What bv_table_row gives for a patched table must pass through this before it is read. */
static inline void bv_follow_patches(const bv_embedding_table *table, const char **rows,
                                     int64_t count) {
    if (__builtin_expect(table->patches != NULL, 0))
        bv_redirect_rows(table->patches, table->view.data, table->view.strides[0], rows, count);
}

/* One row of a table of floats. */
static inline bv_matrix bv_row_matrix(const bv_embedding_table *table, int64_t row) {
    return (bv_matrix){bv_table_row(table, row), table->view.type, 0, table->view.strides[1]};
}

void bv_decode_row_at(const bv_embedding_table *table, const char *address, float *out);

static inline void bv_decode_row(const bv_embedding_table *table, int64_t row, float *out) {
    bv_decode_row_at(table, bv_table_row(table, row), out);
}

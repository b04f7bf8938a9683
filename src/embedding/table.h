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
    int64_t plain_rows;              /* no patch has a row below this */
    const bv_table_patches *patches; /* or NULL */
} bv_embedding_table;

bevel_status bv_read_table(bevel_context *context, const bevel_table *given,
                           bv_embedding_table *table);

static inline char *bv_table_row(const bv_embedding_table *table, int64_t row) {
    return table->view.data + row * table->view.strides[0];
}

/* Only lookups and searches on the CPU read a patched table. Its rows must be dense. */
void bv_patch_table(bv_embedding_table *table, const bv_table_patches *patches);

const char *bv_locate_patched_row(const bv_embedding_table *table, int64_t row);

/* As bv_table_row, for a table that may be patched. */
static inline const char *bv_locate_row(const bv_embedding_table *table, int64_t row) {
    return __builtin_expect(row < table->plain_rows, 1) ? bv_table_row(table, row)
                                                        : bv_locate_patched_row(table, row);
}

/* One row of a table of floats. */
static inline bv_matrix bv_row_matrix(const bv_embedding_table *table, int64_t row) {
    return (bv_matrix){bv_table_row(table, row), table->view.type, 0, table->view.strides[1]};
}

void bv_decode_row_at(const bv_embedding_table *table, const char *address, float *out);

static inline void bv_decode_row(const bv_embedding_table *table, int64_t row, float *out) {
    bv_decode_row_at(table, bv_table_row(table, row), out);
}

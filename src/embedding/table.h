/* Callers' tables, checked. */
#ifndef BEVEL_EMBEDDING_TABLE_H
#define BEVEL_EMBEDDING_TABLE_H

#include "bevel/embedding.h"
#include "core/context.h"
#include "core/copy.h"
#include "embedding/kernels.h"

typedef struct bv_table {
    bevel_table given;
    bv_view view;
    bv_row_format format;
    int64_t count;
    const bv_row_kernels *kernels;
} bv_table;

bevel_status bv_read_table(bevel_context *context, const bevel_table *given, bv_table *table);

static inline char *bv_row(const bv_table *table, int64_t row) {
    return table->view.data + row * table->view.strides[0];
}

/* One row of a table of floats. */
static inline bv_matrix bv_row_matrix(const bv_table *table, int64_t row) {
    return (bv_matrix){bv_row(table, row), table->view.type, 0, table->view.strides[1]};
}

void bv_decode_row(const bv_table *table, int64_t row, float *out);

#endif

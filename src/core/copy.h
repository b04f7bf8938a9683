/* Copies between layouts and types. */
#ifndef BEVEL_CORE_COPY_H
#define BEVEL_CORE_COPY_H

#include "core/view.h"

/* The views have one shape and do not overlap. Their types are the same, or both floats of which
 * one is float32, or an integer and int64. */
void bv_copy(bevel_context *context, const bv_view *from, const bv_view *to);

void bv_zero(bevel_context *context, void *memory, int64_t bytes);

/* Two dimensions of any memory, aligned or not. Strides are in bytes. */
typedef struct bv_matrix {
    void *data;
    bv_type type;
    int64_t row_stride, column_stride;
} bv_matrix;

static inline bv_matrix bv_row_major(const void *data, bv_type type, int64_t row_stride) {
    return (bv_matrix){(void *)data, type, row_stride, bv_type_size(type)};
}

static inline bv_matrix bv_transposed(bv_matrix m) {
    return (bv_matrix){m.data, m.type, m.column_stride, m.row_stride};
}

static inline bv_matrix bv_matrix_from(bv_matrix m, int64_t row, int64_t column) {
    m.data = (char *)m.data + row * m.row_stride + column * m.column_stride;
    return m;
}

/* As bv_copy, on the calling thread alone, so that workers may use it. */
void bv_copy_matrix(const bevel_context *context, int64_t rows, int64_t columns, bv_matrix from,
                    bv_matrix to);

/* Pointers here need no alignment. */
typedef struct bv_copy_kernels {
    /* `half` is BV_F16 or BV_BF16. */
    void (*widen)(bv_type half, const void *from, int64_t count, void *to);
    void (*narrow)(bv_type half, const void *from, int64_t count, void *to);
    /* Rows of `bytes` bytes. */
    void (*copy_rows)(const void *from, int64_t from_stride, int64_t rows, int64_t bytes, void *to,
                      int64_t to_stride);
    /* to[c][r] = from[r][c] for 4-byte elements; strides are in bytes. */
    void (*transpose)(const void *from, int64_t from_stride, int64_t rows, int64_t columns,
                      void *to, int64_t to_stride);
} bv_copy_kernels;

#endif

/* Copies between layouts and types. */
#ifndef BEVEL_CORE_COPY_H
#define BEVEL_CORE_COPY_H

#include "core/view.h"

/* The views have one shape and do not overlap. Their types are the same, or both floats of which
 * one is float32, or an integer and int64. */
void bv_copy(bevel_context *context, const bv_view *from, const bv_view *to);

/* Pointers here need no alignment. */
typedef struct bv_copy_kernels {
    /* `half` is BV_F16 or BV_BF16. */
    void (*widen)(bv_type half, const void *from, int64_t count, void *to);
    void (*narrow)(bv_type half, const void *from, int64_t count, void *to);
    /* to[c][r] = from[r][c] for 4-byte elements; strides are in bytes. */
    void (*transpose)(const void *from, int64_t from_stride, int64_t rows, int64_t columns,
                      void *to, int64_t to_stride);
} bv_copy_kernels;

#endif

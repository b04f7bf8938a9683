/* What float and int8 linear layers share: their operands as matrices of rows. */
#pragma once

#include "network/value.h"

typedef struct bv_linear_rows {
    bv_value x, y;     /* y is new and dense, with its rows in the order of x's */
    bv_value residual; /* left out unless the epilogue can add it */
    int64_t rows;
    int64_t x_stride, residual_stride; /* in elements */
} bv_linear_rows;

/* `result` is the type and `columns` the last size of y. `out` is y under the node's `perm`. The
 * bias only widens it. */
bevel_status bv_lay_out_linear(bv_planner *planner, const bv_node *node, const bv_value *x,
                               const bv_value *bias, const bv_value *residual, bv_type result,
                               int64_t columns, bv_linear_rows *rows, bv_value *out);

/* After the layer's step: adds a residual that its epilogue could not. */
bevel_status bv_add_broadcast_residual(bv_planner *planner, const bv_linear_rows *rows,
                                       const bv_value *residual, bv_value *out);

/* With axes of size 1 in front, up to `ndim`. */
bv_value bv_with_ndim(const bv_value *x, int ndim);

static inline bool bv_is_linear(const bv_node *node) {
    return bv_is_kind(node, "Linear") || bv_is_kind(node, "Int8Linear");
}

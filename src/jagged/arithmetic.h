/* Arithmetic between jagged and dense operands. Runs take checked offsets that cover the values. */
#pragma once

#include "core/partition.h"
#include "jagged/kernels/arithmetic.h"

/* 16-bit floats are computed in float32. */
static inline bv_type bv_arithmetic_type(bv_type type) { return type == BV_F64 ? BV_F64 : BV_F32; }

const bv_segment_arithmetic *bv_segment_arithmetic_for(const bevel_context *context, bv_type type);

/* A private copy, which runs from 0 to the `rows` of the operand `name`. */
bevel_status bv_read_covering_offsets(bevel_context *context, const bevel_tensor *given,
                                      int64_t rows, const char *name, bv_indices *offsets);

typedef enum bv_jagged_operation {
    BV_ADD_DENSE,
    BV_MULTIPLY_DENSE,
    BV_JAGGED_TIMES_DENSE,
    BV_JAGGED_TIMES_JAGGED,
} bv_jagged_operation;

typedef struct bv_jagged_arithmetic_plan {
    bv_jagged_operation operation;
    const bv_segment_arithmetic *kernels;
    int64_t element_bytes;
    int64_t width;         /* of a row of x */
    int64_t other_size;    /* y's max_length, or the columns of a product */
    int64_t matrix_stride; /* from one segment's dense operand or result to the next, or 0 */
    bv_partition partition;
} bv_jagged_arithmetic_plan;

/* `y` is the dense operand, or the second jagged one. A dense one of stride 0 is shared. */
bevel_status bv_plan_jagged_arithmetic(bevel_context *context, bv_jagged_operation operation,
                                       const bv_view *x, int64_t segments, const bv_view *y,
                                       const bv_view *out, bv_jagged_arithmetic_plan *plan);
void bv_run_jagged_arithmetic(bevel_context *context, const bv_jagged_arithmetic_plan *plan,
                              const void *x, const bv_indices *offsets, const void *y, void *out);

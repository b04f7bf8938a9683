/* Reducing and normalizing lines of float32, which are the rows or the columns of a matrix.
 *
 * Element i of a line goes to the partial result i mod 16, in order. Those are folded in halves:
 * the upper 8 onto the lower, then 4, 2 and 1. So a line has the same bits as a row or a column, on
 * every tier, and with any zeros after it. */
#pragma once

#include "core/base.h"

enum { BV_PARTIALS = 16, BV_MOST_LINES = 256 };

typedef enum bv_line_reduction {
    BV_LINE_SUM,
    BV_LINE_MAGNITUDES,
    BV_LINE_SQUARES, /* of the distances from a center */
    BV_LINE_PRODUCT,
    BV_LINE_MAX,
    BV_LINE_MIN,
} bv_line_reduction;

typedef struct bv_line_block {
    int64_t lines, length;
    int64_t stride; /* between the matrix's rows, in elements */
    bool are_columns;
} bv_line_block;

/* y = (x - center) * factor + shift, or with scales, (x - center) * factor * scale + bias. */
typedef struct bv_line_affine {
    const float *centers, *factors, *shifts; /* for each line */
    const float *scales, *biases;            /* for each place in a line. Either may be NULL */
} bv_line_affine;

typedef struct bv_lines_kernel {
    /* Only BV_LINE_SQUARES reads `centers`. */
    void (*reduce)(bv_line_reduction reduction, const bv_line_block *block, const float *x,
                   const float *centers, float *results);
    /* y is laid out as x is, and may be x. */
    void (*transform)(const bv_line_block *block, const float *x, const bv_line_affine *affine,
                      float *y);
    /* In place, of numbers that are not positive. */
    void (*exponentiate)(float *x, int64_t count);
} bv_lines_kernel;

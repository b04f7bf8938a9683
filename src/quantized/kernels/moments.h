/* Exact sums of codes and of their squares. */
#pragma once

#include "quantized/kernels/codes.h"

/* So that a kernel's sums of squares fit 32 bits, and those down a column fit 16. */
enum { BV_MOST_SUMMED_COLUMNS = 16 << 10, BV_MOST_SUMMED_ROWS = 256 };

/* Sums of codes ^ flip, and of their squares unless that is NULL. */
typedef struct bv_moments {
    int64_t *sums, *squares;
} bv_moments;

typedef struct bv_moments_kernels {
    void (*sum_rows)(const bv_code_rows *rows, bv_moments of_rows);
    /* Adds to what is there. */
    void (*sum_columns)(const bv_code_rows *rows, bv_moments of_columns);
} bv_moments_kernels;

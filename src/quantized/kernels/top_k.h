/* Selection of the highest codes of a row. */
#pragma once

#include "quantized/kernels/codes.h"

typedef struct bv_top_k_kernels {
    /* Lists in order the places of the `k` highest of one row, the earliest among equals. Returns
     * how many it listed, which is less than `k` only if the row changed between its passes. */
    int64_t (*select)(const bv_code_rows *row, int64_t k, int64_t *places);
} bv_top_k_kernels;

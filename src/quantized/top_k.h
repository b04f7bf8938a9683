/* The k largest or smallest codes of each row, sorted, with their indices. */
#pragma once

#include "quantized/kernels/top_k.h"
#include "quantized/operands.h"

typedef struct bv_top_k_plan {
    const bv_top_k_kernels *kernels;
    int64_t columns, k;
    uint8_t flip; /* which also inverts the order, for the smallest */
    bv_schedule schedule;
    int64_t worker_bytes; /* k places, and then their codes */
    bv_slot selected;
    int64_t scratch;
} bv_top_k_plan;

/* `k` is 1 to `columns`. */
void bv_plan_top_k(bevel_context *context, int64_t rows, int64_t columns, bv_type codes, int64_t k,
                   bool largest, bv_top_k_plan *plan);
void bv_run_top_k(bevel_context *context, const bv_top_k_plan *plan, const uint8_t *x, uint8_t *out,
                  int64_t *indices, void *scratch);

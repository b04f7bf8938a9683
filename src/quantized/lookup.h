/* A function of one code, as a table of 256 bytes. */
#pragma once

#include "quantized/kernels/lookup.h"
#include "quantized/operands.h"

typedef struct bv_lookup_table {
    const bv_lookup_kernels *kernels;
    enum { BV_TABLE_COPIES, BV_TABLE_CLAMPS, BV_TABLE_LOOKS_UP } method;
    bv_code_clamp clamp;
    uint8_t entries[BEVEL_LOOKUP_SIZE];
} bv_lookup_table;

/* Fills in the rest from `entries`. A table that turns out to be a clamp runs as one. */
void bv_classify_table(const bevel_context *context, bv_type x, bv_type out,
                       bv_lookup_table *table);

/* On the calling thread. */
void bv_apply_table(const bv_lookup_table *table, const uint8_t *x, int64_t count, uint8_t *out);

typedef struct bv_lookup_plan {
    bv_lookup_table table;
    bv_schedule schedule;
} bv_lookup_plan;

void bv_plan_lookup(bevel_context *context, const uint8_t table[BEVEL_LOOKUP_SIZE], bv_type x,
                    bv_type out, int64_t count, bv_lookup_plan *plan);
void bv_run_lookup(bevel_context *context, const bv_lookup_plan *plan, const uint8_t *x,
                   uint8_t *out);

/* These take checked views of one shape, permute them and end the call. */
bevel_status bv_cpu_lookup(bevel_context *context, bv_view *x,
                           const uint8_t table[BEVEL_LOOKUP_SIZE], bv_view *out);
bevel_status bv_gpu_lookup(bevel_context *context, bv_view *x,
                           const uint8_t table[BEVEL_LOOKUP_SIZE], bv_view *out);

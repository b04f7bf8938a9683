/* A function of one code, as a table of bytes. */
#ifndef BEVEL_QUANTIZED_OPERATORS_TABLE_H
#define BEVEL_QUANTIZED_OPERATORS_TABLE_H

#include "quantized/operators/operands.h"

typedef struct bv_table {
    const bv_lookup_kernels *kernels;
    enum { BV_TABLE_COPIES, BV_TABLE_CLAMPS, BV_TABLE_LOOKS_UP } method;
    bv_clamping clamping;
    uint8_t entries[BEVEL_LOOKUP_SIZE];
} bv_table;

/* `activation` has been checked. */
void bv_make_table(const bevel_context *context, const bevel_activation *activation, bv_coding x,
                   bv_coding out, bv_table *table);

void bv_apply_table(const bv_table *table, const uint8_t *x, int64_t count, uint8_t *out);

/* From one view to another of its shape, on threads. */
bevel_status bv_apply_table_to(bevel_context *context, const bv_table *table, bv_view *x,
                               bv_view *out);

#endif

/* Concatenation with requantizing. Each dense input is a band of columns of one matrix. */
#pragma once

#include "quantized/lookup.h"

typedef struct bv_concat_band {
    bv_lookup_table table;
    int64_t input;          /* its index among the inputs; an empty one has no band */
    int64_t first, columns; /* in the output */
} bv_concat_band;

typedef struct bv_concat_plan {
    bv_concat_band *bands;
    int64_t band_count, columns;
    bv_schedule schedule;
} bv_concat_plan;

bevel_status bv_plan_concat(bevel_context *context, const bv_qview *inputs, int64_t count, int axis,
                            const bv_qview *out, bv_concat_plan *plan);
void bv_run_concat(bevel_context *context, const bv_concat_plan *plan, const uint8_t *const *inputs,
                   uint8_t *out);

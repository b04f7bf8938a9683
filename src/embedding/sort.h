#ifndef BEVEL_EMBEDDING_SORT_H
#define BEVEL_EMBEDDING_SORT_H

#include "core/context.h"

/* What one id adds to a row's gradient. */
typedef struct bv_contribution {
    uint64_t row; /* counted through all the tables */
    const float *gradient;
    float weight;
} bv_contribution;

/* By row, stably, where none is above `last_row`. *items may change to other scratch memory. */
bevel_status bv_sort_contributions(bevel_context *context, bv_contribution **items, int64_t count,
                                   uint64_t last_row);

#endif

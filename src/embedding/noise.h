/* Random numbers by (seed, step, table, row, column). The key is the seed, and the counter is the
 * row's low half, the step, the column's block under the row's high half, and the table's id. */
#pragma once

#include "core/kernels/philox.h"
#include "embedding/table.h"

typedef struct bv_row_noise {
    uint64_t seed;
    uint32_t step; /* 0 for initial values */
    enum { BV_NOISE_WORDS, BV_NOISE_UNIFORM, BV_NOISE_NORMAL } law;
    bv_variate_map map;
} bv_row_noise;

/* For each of `count` rows, `blocks` times four words or floats. */
void bv_draw_noise(const bevel_context *context, const bv_row_noise *noise,
                   const bv_embedding_table *table, const int64_t *rows, int64_t count,
                   int64_t blocks, void *out);

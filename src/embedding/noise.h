/* Random numbers by (seed, step, table, row, column). One block of Philox4x32-10 serves 4 initial
 * values or 8 roundings of neighbouring columns. The key is the seed, and the counter's words are:
 * the low 32 bits of the row's number; the step, from 1, or 0 for initial values; the row's high 16
 * bits, above 16 for the block within the row; and the table's id. */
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

#include "embedding/noise.h"

#include "dispatch/philox_kernels.h"

static void set_counters(const bv_row_noise *noise, const bv_embedding_table *table,
                         const int64_t *rows, int64_t blocks_per_row, int64_t first, int64_t count,
                         bv_philox_blocks *counters) {
    rows += first / blocks_per_row;
    for (int64_t at = 0, block = first % blocks_per_row; at < count; block = 0) {
        const int64_t row = table->given.first_row + *rows++;
        const uint32_t low = (uint32_t)row, step = noise->step, id = (uint32_t)table->given.id;
        uint32_t column = (uint32_t)(row >> 32 << 16 | block);
        for (const int64_t end = bv_min(count, at + blocks_per_row - block); at < end; at++) {
            counters->lanes[0][at] = low;
            counters->lanes[1][at] = step;
            counters->lanes[2][at] = column++;
            counters->lanes[3][at] = id;
        }
    }
}

void bv_draw_noise(const bevel_context *context, const bv_row_noise *noise,
                   const bv_embedding_table *table, const int64_t *rows, int64_t count,
                   int64_t blocks, void *out) {
    const bv_philox_kernels *philox = bv_philox_kernels_for(context->tiers);
    bv_philox_blocks words;
    union {
        bv_philox_blocks bits;
        float lanes[4][BV_PHILOX_BATCH];
    } values;
    for (int64_t first = 0; first < count * blocks; first += BV_PHILOX_BATCH) {
        const int64_t n = bv_min(BV_PHILOX_BATCH, count * blocks - first);
        set_counters(noise, table, rows, blocks, first, n, &words);
        philox->scramble(noise->seed, n, &words);
        for (int lane = 0; lane < 4 && noise->law == BV_NOISE_UNIFORM; lane++)
            philox->uniform(words.lanes[lane], n, &noise->map, values.lanes[lane]);
        for (int lane = 0; lane < 4 && noise->law == BV_NOISE_NORMAL; lane += 2)
            philox->box_muller(words.lanes[lane], n, &noise->map, values.lanes[lane],
                               values.lanes[lane + 1]);
        philox->interleave(noise->law == BV_NOISE_WORDS ? &words : &values.bits, n, 4,
                           (uint32_t *)out + 4 * first);
    }
}

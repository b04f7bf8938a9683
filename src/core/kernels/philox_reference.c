#include "core/kernels/philox_rows.h"

static void scramble(uint64_t key, int64_t count, bv_philox_blocks *blocks) {
    BV_ASSERT(count <= BV_PHILOX_BATCH);
    for (int64_t i = 0; i < count; i++) {
        uint32_t words[4];
        for (int w = 0; w < 4; w++)
            words[w] = blocks->lanes[w][i];
        bv_philox(key, words);
        for (int w = 0; w < 4; w++)
            blocks->lanes[w][i] = words[w];
    }
}

static void generate(uint64_t key, uint64_t step, uint64_t subsequence, int64_t count,
                     const bv_prefetch_list *ahead, bv_philox_blocks *blocks) {
    BV_ASSERT(count <= BV_PHILOX_BATCH && (uint32_t)subsequence + count <= INT64_C(1) << 32);
    for (int64_t i = 0; i < count; i++) {
        blocks->lanes[0][i] = (uint32_t)step;
        blocks->lanes[1][i] = step >> 32;
        blocks->lanes[2][i] = (uint32_t)(subsequence + i);
        blocks->lanes[3][i] = subsequence >> 32;
    }
    scramble(key, count, blocks);
}

static void box_muller(const uint32_t *words, int64_t count, const bv_variate_map *map,
                       float *sines, float *cosines) {
    BV_ASSERT(count <= BV_PHILOX_BATCH);
    for (int64_t i = 0; i < count; i++)
        bv_rotate_float(bv_radius_float(words[i]) * (float)map->scale, words[i + BV_PHILOX_BATCH],
                        (float)map->shift, &sines[i], &cosines[i]);
}

const bv_philox_kernels BV_TIERED(bv_philox_kernels) = {generate, scramble, box_muller,
                                                        bv_uniform_row, bv_interleave_words};

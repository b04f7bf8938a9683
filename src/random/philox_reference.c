#include "random/blocks.h"
#include "random/formulas.h"

static void scramble(uint64_t key, int64_t count, bv_blocks *blocks) {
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
                     const bv_lookahead *ahead, bv_blocks *blocks) {
    for (int64_t i = 0; i < count; i++) {
        blocks->lanes[0][i] = (uint32_t)step;
        blocks->lanes[1][i] = step >> 32;
        blocks->lanes[2][i] = (uint32_t)(subsequence + i);
        blocks->lanes[3][i] = subsequence >> 32;
    }
    scramble(key, count, blocks);
}

static void box_muller(const uint32_t *words, int64_t count, const bv_affine *map, float *sines,
                       float *cosines) {
    for (int64_t i = 0; i < count; i++)
        bv_rotate_float(bv_radius_float(words[i]) * (float)map->scale, words[i + BV_MOST_BLOCKS],
                        (float)map->shift, &sines[i], &cosines[i]);
}

const bv_philox_kernels BV_TIERED(bv_philox_kernels) = {generate, scramble, box_muller};

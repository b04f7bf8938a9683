#include "random/formulas.h"
#include "random/philox.h"

static void scramble(uint64_t key, int64_t count, bv_blocks *blocks) {
    for (int64_t i = 0; i < count; i++) {
        uint32_t a = blocks->lanes[0][i], b = blocks->lanes[1][i];
        uint32_t c = blocks->lanes[2][i], d = blocks->lanes[3][i];
        for (uint32_t round = 0; round < BV_PHILOX_ROUNDS; round++) {
            const uint64_t p = (uint64_t)a * BV_PHILOX_MULTIPLIER_0;
            const uint64_t q = (uint64_t)c * BV_PHILOX_MULTIPLIER_1;
            a = (uint32_t)(q >> 32) ^ b ^ ((uint32_t)key + round * BV_PHILOX_KEY_STEP_0);
            c = (uint32_t)(p >> 32) ^ d ^ ((uint32_t)(key >> 32) + round * BV_PHILOX_KEY_STEP_1);
            b = (uint32_t)q;
            d = (uint32_t)p;
        }
        blocks->lanes[0][i] = a;
        blocks->lanes[1][i] = b;
        blocks->lanes[2][i] = c;
        blocks->lanes[3][i] = d;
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

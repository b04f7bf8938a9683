/* Philox4x32-10, from Salmon et al., "Parallel Random Numbers: As Easy as 1, 2, 3". GPU kernels
 * include this too. */
#ifndef BEVEL_CORE_PHILOX_H
#define BEVEL_CORE_PHILOX_H

#include "core/base.h"

#define BV_PHILOX_MULTIPLIER_0 0xD2511F53U
#define BV_PHILOX_MULTIPLIER_1 0xCD9E8D57U
#define BV_PHILOX_KEY_STEP_0 0x9E3779B9U
#define BV_PHILOX_KEY_STEP_1 0xBB67AE85U

enum { BV_PHILOX_ROUNDS = 10 };

/* Turns a counter into its block. */
BV_INLINE void bv_philox(uint64_t key, uint32_t words[4]) {
    BV_UNROLL
    for (uint32_t round = 0; round < BV_PHILOX_ROUNDS; round++) {
        const uint64_t p = (uint64_t)words[0] * BV_PHILOX_MULTIPLIER_0;
        const uint64_t q = (uint64_t)words[2] * BV_PHILOX_MULTIPLIER_1;
        words[0] = (uint32_t)(q >> 32) ^ words[1] ^ ((uint32_t)key + round * BV_PHILOX_KEY_STEP_0);
        words[2] =
            (uint32_t)(p >> 32) ^ words[3] ^ ((uint32_t)(key >> 32) + round * BV_PHILOX_KEY_STEP_1);
        words[1] = (uint32_t)q;
        words[3] = (uint32_t)p;
    }
}

#endif

/* Sums over the threads of a group, all of which must call them. They wrap. */
#ifndef BEVEL_GPU_COLLECTIVES_H
#define BEVEL_GPU_COLLECTIVES_H

#include "gpu/dialect/dialect.h"

BV_INLINE uint64_t read_wide_lane(uint64_t value, int lane, LOCAL uint32_t *exchange) {
    const uint32_t low = read_lane((uint32_t)value, lane, exchange);
    return (uint64_t)read_lane((uint32_t)(value >> 32), lane, exchange) << 32 | low;
}

typedef struct group_sums {
    uint64_t before, all; /* the values of the earlier threads, and of every thread */
} group_sums;

/* `exchange` is THREADS words, aligned to 8 bytes. */
BV_INLINE group_sums sum_over_group(uint64_t value, LOCAL uint32_t *exchange) {
    uint64_t so_far = value;
    for (int distance = 1; distance < WAVE; distance *= 2) {
        const uint64_t earlier = read_wide_lane(so_far, lane_in_wave() - distance, exchange);
        so_far += lane_in_wave() >= distance ? earlier : 0;
    }
    LOCAL uint64_t *of_waves = (LOCAL uint64_t *)exchange;
    const int own = thread_in_group() / WAVE;
    if (lane_in_wave() == WAVE - 1)
        of_waves[own] = so_far;
    sync_group();
    group_sums sums = {so_far - value, 0};
    for (int wave = 0; wave < THREADS / WAVE; wave++) {
        sums.before += wave < own ? of_waves[wave] : 0;
        sums.all += of_waves[wave];
    }
    sync_group();
    return sums;
}

#endif

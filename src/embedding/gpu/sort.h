#pragma once

#include "gpu/gpu.h"

enum { BV_MOST_SORTED_KEYS = 1 << 30 };

typedef struct bv_gpu_keys {
    uint64_t *data;
    const int64_t *count; /* on the device, or NULL for `most` */
    int32_t most;
    int32_t index_bits, rank_bits; /* see sort_params.h */
} bv_gpu_keys;

/* Room for `most` keys with ranks up to `last_rank`, and for sorting them. `what` names them. */
bevel_status bv_gpu_take_keys(bevel_context *context, int64_t most, int64_t last_rank,
                              const char *what, bv_gpu_keys *keys);

/* Stable, by rank. It changes `data`. */
bevel_status bv_gpu_sort_keys(bevel_context *context, bv_gpu_keys *keys);

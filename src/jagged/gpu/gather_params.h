/* What the host and the kernel that moves segments share. */
#ifndef BEVEL_JAGGED_GPU_GATHER_PARAMS_H
#define BEVEL_JAGGED_GPU_GATHER_PARAMS_H

#include "jagged/gpu/tiles.h"

enum { BV_GATHER_STEPS = 4096, BV_GATHER_COST = 4 };

/* A tile's segments get unit u from u + shift if u is below stop, and otherwise padding. */
typedef struct bv_gather_memory {
    bv_segment_tile_memory tile;
    int64_t shifts[BV_TILE_SEGMENTS];
    int32_t stops[BV_TILE_SEGMENTS];
} bv_gather_memory;

#endif

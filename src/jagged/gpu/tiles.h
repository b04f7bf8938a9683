/* The one way to share segments among the groups of a GPU. As on the CPU, a path takes a step for
 * each value, and some more after each segment. It is cut into tiles of equally many steps. Both
 * sides include this. */
#ifndef BEVEL_JAGGED_GPU_TILES_H
#define BEVEL_JAGGED_GPU_TILES_H

#include "jagged/gpu/bounds.h"

/* With one that starts in an earlier tile. */
enum { BV_TILE_SEGMENTS = 1024 + 1 };

typedef struct bv_segment_tiling {
    bv_gpu_bounds bounds;
    int64_t tiles;
    int32_t steps, cost; /* of a tile, and after a segment; steps / cost < BV_TILE_SEGMENTS */
    int32_t has_cuts;    /* a list gives the first segment that starts in each tile */
} bv_segment_tiling;

typedef struct bv_segment_tile_memory {
    int64_t cuts[2];
    int32_t is_bad;
    /* The step at which each segment starts, from the tile's first, and clamped to 0 and 2 tiles.
     */
    int32_t starts[BV_TILE_SEGMENTS + 1];
} bv_segment_tile_memory;

#ifdef BEVEL_GPU_DIALECT_H
typedef struct tile {
    int64_t begin;   /* on the path */
    int64_t segment; /* the first */
    int64_t lead;    /* the steps that it takes before the tile, if above 0 */
    int count;       /* of segments; 0 if an offset is bad */
} tile;

/* A tile's `segment`, for a kernel that cannot spare the registers. */
BV_INLINE int64_t first_segment_of(LOCAL const bv_segment_tile_memory *memory) {
    // NOLINTNEXTLINE(clang-analyzer-core.UndefinedBinaryOperatorResult): another thread wrote it
    return bv_max(memory->cuts[0] - 1, 0);
}

/* The first segment that starts in that tile or later. */
BV_INLINE int64_t find_cut(bv_segment_tiling tiling, GLOBAL const void *offsets, int64_t index) {
    return first_segment_from(tiling.bounds, offsets, tiling.cost, index * tiling.steps);
}

/* Every thread of the group must call it, and sync_group when it has done with the tile. Threads 0
 * and 1 give the `cut` of this tile and of the next. */
BV_INLINE tile open_tile(bv_segment_tiling tiling, GLOBAL const void *offsets, int64_t cut,
                         int64_t index, GLOBAL bv_faults *faults,
                         LOCAL bv_segment_tile_memory *memory) {
    enum { AT_ONCE = 4 };
    const bv_gpu_bounds b = tiling.bounds;
    const int thread = thread_in_group();
    if (thread < 2)
        memory->cuts[thread] = cut;
    if (thread == 0)
        memory->is_bad = 0;
    sync_group();

    tile t;
    t.begin = index * tiling.steps;
    t.segment = first_segment_of(memory);
    t.lead = t.begin - start_of(b, offsets, t.segment) - tiling.cost * t.segment;
    // NOLINTNEXTLINE(clang-analyzer-core.UndefinedBinaryOperatorResult)
    const int64_t count = memory->cuts[1] - t.segment; /* too many only if some are bad */
    for (int64_t first = thread; first < count; first += AT_ONCE * THREADS) {
        int64_t begins[AT_ONCE], ends[AT_ONCE];
        BV_UNROLL
        for (int k = 0; k < AT_ONCE; k++) {
            const int64_t i = t.segment + bv_min(first + k * THREADS, count - 1);
            begins[k] = offset_at(b, offsets, i);
            ends[k] = offset_at(b, offsets, i + 1);
        }
        BV_UNROLL
        for (int k = 0; k < AT_ONCE; k++) {
            const int64_t j = first + k * THREADS, i = t.segment + j;
            if (j >= count)
                break;
            if (!check_segment(b, i, begins[k], ends[k], true, faults) || j >= BV_TILE_SEGMENTS)
                memory->is_bad = 1;
            else
                memory->starts[j + 1] = (int32_t)bv_clamp(
                    ends[k] * b.scale + tiling.cost * (i + 1) - t.begin, 0, 2 * tiling.steps);
        }
    }
    if (thread == 0)
        memory->starts[0] = (int32_t)bv_clamp(-t.lead, 0, 2 * tiling.steps);
    sync_group();
    t.count = memory->is_bad ? 0 : (int)count;
    return t;
}

/* The last of a tile's segments whose start, less `cost` for each before it, is not past `x`. */
BV_INLINE int segment_at(LOCAL const int32_t *starts, int count, int cost, int x) {
    int low = 0;
    for (; count > 1; count -= count >> 1) {
        const int middle = low + (count >> 1);
        low = starts[middle] - cost * middle <= x ? middle : low;
    }
    return low;
}
#endif

#endif

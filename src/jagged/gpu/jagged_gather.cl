/* Fills segments from others, and pads them where those are shorter. Rows are moved in units of 1
 * to 16 bytes, and both bounds are scaled to count those, so nothing is divided by a width. */
#include "gpu/dialect/elements.h"

#include "jagged/gpu/gather_params.h"

enum { AT_ONCE = 4 };

/* Units count from the tile's first step, without those that follow segments. With `scattered`,
 * the source's offsets are only starts. */
BV_INLINE void find_sources(tile t, bv_gpu_bounds source, GLOBAL const void *offsets,
                            bool scattered, GLOBAL bv_faults *faults,
                            LOCAL bv_gather_memory *memory) {
    for (int j = thread_in_group(); j < t.count; j += THREADS) {
        int64_t begin = offset_at(source, offsets, t.segment + j),
                end = scattered ? source.limit : offset_at(source, offsets, t.segment + j + 1);
        if (!check_segment(source, t.segment + j, begin, end, !scattered, faults))
            begin = end = 0;
        const int64_t first = j > 0 ? memory->tile.starts[j] - BV_GATHER_COST * j : -t.lead;
        memory->shifts[j] = begin * source.scale - first;
        memory->stops[j] = (int32_t)bv_clamp(first + (end - begin) * source.scale, -BV_GATHER_COST,
                                             BV_GATHER_STEPS);
    }
}

/* `unit` is a constant. */
BV_INLINE void move_units(int unit, int count, int begin, int end, GLOBAL const char *RESTRICT from,
                          uint64_t pattern, GLOBAL char *RESTRICT to,
                          LOCAL const bv_gather_memory *memory) {
    const uint32_t low = (uint32_t)pattern, high = (uint32_t)(pattern >> 32);
    for (int first = begin + thread_in_group(); first < end; first += AT_ONCE * THREADS) {
        uint4 wide[AT_ONCE];
        uint64_t narrow[AT_ONCE];
        BV_UNROLL
        for (int k = 0; k < AT_ONCE; k++) {
            const int u = first + k * THREADS;
            const int j = segment_at(memory->tile.starts, count, BV_GATHER_COST, u);
            const bool is_held = u < end && u < memory->stops[j];
            wide[k] = make_uint4(low, high, low, high);
            narrow[k] = pattern;
            if (is_held && unit == 16)
                wide[k] = ((GLOBAL const uint4 *)from)[u + memory->shifts[j]];
            else if (is_held)
                narrow[k] = load_bits(from, unit, u + memory->shifts[j]);
        }
        BV_UNROLL
        for (int k = 0; k < AT_ONCE; k++) {
            const int u = first + k * THREADS;
            if (u < end && unit == 16)
                ((GLOBAL uint4 *)to)[u] = wide[k];
            else if (u < end)
                store_bits(to, unit, u, narrow[k]);
        }
    }
}

BV_INLINE void gather_segments(bv_segment_tiling tiling, GLOBAL const void *offsets,
                               GLOBAL const int64_t *cuts, bv_gpu_bounds source,
                               GLOBAL const void *source_offsets, bool scattered, int unit,
                               GLOBAL const char *RESTRICT from, uint64_t pattern,
                               GLOBAL char *RESTRICT to, GLOBAL bv_faults *faults,
                               LOCAL bv_gather_memory *memory) {
    LOCAL const int32_t *starts = memory->tile.starts;
    for (int64_t index = group_index(); index < tiling.tiles; index += group_count()) {
        int64_t cut = 0;
        if (thread_in_group() < 2)
            cut = tiling.has_cuts ? cuts[index + thread_in_group()]
                                  : find_cut(tiling, offsets, index + thread_in_group());
        const tile t = open_tile(tiling, offsets, cut, index, faults, &memory->tile);
        find_sources(t, source, source_offsets, scattered, faults, memory);
        sync_group();
        int begin = 0, end = 0;
        if (t.count > 0) { /* the tile may start among the steps that follow its first segment */
            begin = (int)bv_min(starts[0], starts[1] - BV_GATHER_COST);
            end = (int)bv_min(BV_GATHER_STEPS, starts[t.count] - BV_GATHER_COST) -
                  BV_GATHER_COST * (t.count - 1);
        }
        GLOBAL char *origin = to + (t.begin - BV_GATHER_COST * t.segment) * unit;
        if (unit == 16)
            move_units(16, t.count, begin, end, from, pattern, origin, memory);
        else if (unit == 8)
            move_units(8, t.count, begin, end, from, pattern, origin, memory);
        else if (unit == 4)
            move_units(4, t.count, begin, end, from, pattern, origin, memory);
        else if (unit == 2)
            move_units(2, t.count, begin, end, from, pattern, origin, memory);
        else
            move_units(1, t.count, begin, end, from, pattern, origin, memory);
        sync_group();
    }
}

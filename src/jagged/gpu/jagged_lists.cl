/* Kernels with a thread for each entry of a list. */
#include "gpu/dialect/elements.h"

#include "jagged/gpu/tiles.h"

BV_INLINE void cut_path(bv_segment_tiling tiling, GLOBAL const void *offsets,
                        GLOBAL int64_t *cuts) {
    for (int64_t i = thread_index(); i <= tiling.tiles; i += thread_count())
        cuts[i] = find_cut(tiling, offsets, i);
}

/* Checks the offsets, of which there is one even without segments. */
BV_INLINE void subtract_offsets(bv_gpu_bounds b, GLOBAL const void *RESTRICT offsets, bool writes,
                                GLOBAL void *RESTRICT lengths, GLOBAL bv_faults *faults) {
    for (int64_t i = thread_index(); i < bv_max(b.segments, 1); i += thread_count()) {
        const int64_t begin = offset_at(b, offsets, i),
                      end = offset_at(b, offsets, bv_min(i + 1, b.segments));
        const bool is_good = check_segment(b, i, begin, end, true, faults);
        if (writes)
            store_index(lengths, b.wide, i, is_good ? end - begin : 0);
    }
}

/* Where each chosen item starts, and its size. An item is a run of segments, which `runs` bounds,
 * and `inner` bounds their values. The indices repeat for each further `choices` items. */
BV_INLINE void choose_items(bv_gpu_bounds chosen, GLOBAL const void *indices, int64_t choices,
                            int64_t items, bv_gpu_bounds runs, GLOBAL const void *run_offsets,
                            bv_gpu_bounds inner, GLOBAL const void *offsets, GLOBAL int64_t *starts,
                            bool wide_sizes, GLOBAL void *sizes, int bad_index,
                            GLOBAL bv_faults *faults) {
    for (int64_t i = thread_index(); i < items; i += thread_count()) {
        const int64_t repeat = i / chosen.segments, at = i - repeat * chosen.segments;
        const int64_t index = offset_at(chosen, indices, at);
        int64_t begin = 0, end = 0;
        if (index >= 0 && index < choices) {
            const int64_t item = repeat * choices + index;
            begin = start_of(inner, offsets, start_of(runs, run_offsets, item));
            end = start_of(inner, offsets, start_of(runs, run_offsets, item + 1));
        } else if (repeat == 0) {
            report_fault(faults, bad_index, at, index, choices);
        }
        starts[i] = begin;
        store_index(sizes, wide_sizes, i, bv_max(end - begin, 0));
    }
}

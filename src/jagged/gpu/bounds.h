/* Offsets as GPU kernels see them: unchecked, since the host cannot look. Both sides include this.
 */
#ifndef BEVEL_JAGGED_GPU_BOUNDS_H
#define BEVEL_JAGGED_GPU_BOUNDS_H

#include "gpu/faults.h"

typedef struct bv_gpu_bounds {
    int64_t segments;
    int64_t listed; /* offsets in memory, after which they are `limit`; if 0, offset i is i */
    int64_t limit;  /* of an offset */
    int64_t scale;  /* multiplies each */
    int32_t wide;
    int32_t covers;                       /* they must run from 0 to `limit` */
    int32_t falls, overruns, falls_short; /* kinds of fault */
} bv_gpu_bounds;

#ifdef BEVEL_GPU_DIALECT_H
/* As load_index, but with no branch, so that several can be on their way at once. */
BV_INLINE int64_t index_at(GLOBAL const void *data, int wide, int64_t i) {
    GLOBAL const int32_t *words = (GLOBAL const int32_t *)data + ((uint64_t)i << wide);
    const int32_t low = words[0], last = words[wide];
    return (int64_t)((uint64_t)(uint32_t)(wide ? last : last >> 31) << 32 | (uint32_t)low);
}

BV_INLINE int64_t offset_at(bv_gpu_bounds b, GLOBAL const void *offsets, int64_t i) {
    return i < b.listed ? index_at(offsets, b.wide, i) : b.listed ? b.limit : i;
}

/* Where segment i starts, or somewhere among the values if its offset is bad. */
BV_INLINE int64_t start_of(bv_gpu_bounds b, GLOBAL const void *offsets, int64_t i) {
    return bv_clamp(offset_at(b, offsets, i), 0, b.limit) * b.scale;
}

/* Whether the offsets `begin` and `end` of segment i are good. If not, it may report them. */
BV_INLINE bool check_segment(bv_gpu_bounds b, int64_t i, int64_t begin, int64_t end, bool reports,
                             GLOBAL bv_faults *faults) {
    const bool bad_begin = begin < 0 || begin > b.limit || (b.covers && i == 0 && begin != 0);
    if (!bad_begin && end >= begin && end <= b.limit &&
        (!b.covers || i + 1 < b.segments || end == b.limit))
        return true;
    const int64_t offset = bad_begin ? begin : end, least = bad_begin ? 0 : begin;
    if (reports)
        report_fault(faults,
                     offset > b.limit ? b.overruns
                     : offset < least ? b.falls
                                      : b.falls_short,
                     bv_min(i + !bad_begin, b.segments), offset,
                     offset > b.limit || (offset >= least && !bad_begin) ? b.limit : least);
    return false;
}

/* The first segment whose start, plus `cost` for each before it, is `target` or more; or the
 * number of segments. It asks for several offsets at a time, since each takes long to come. Even
 * among bad offsets, a later target never gives an earlier segment. */
BV_INLINE int64_t first_segment_from(bv_gpu_bounds b, GLOBAL const void *offsets, int cost,
                                     int64_t target) {
    enum { WAYS = 8 };
    int64_t low = 0, high = b.segments;
    while (low < high) {
        const int64_t stride = (high - low) / WAYS + 1;
        int passed = WAYS - 1;
        BV_UNROLL
        for (int way = WAYS - 1; way > 0; way--) {
            const int64_t probe = bv_min(low + way * stride - 1, high);
            if ((start_of(b, offsets, probe) + cost * probe >= target) | (probe == high))
                passed = way - 1;
        }
        low += passed * stride;
        high = bv_min(high, low + stride - 1);
    }
    return low;
}
#endif

#endif

/* The float part of the vector layer with a single lane, for the scalar tier. What is written on it
 * gives the same bits there as in vectors. avx2.h has the contracts. Include math.h instead. */
#pragma once

#include <math.h>

#include "core/base.h"

enum { V_BYTES = 4, V_LANES = 1 };

typedef float vf32 __attribute__((vector_size(4)));
typedef int32_t vi32 __attribute__((vector_size(4)));
typedef uint32_t vu32 __attribute__((vector_size(4)));

BV_INLINE vf32 vf32_load(const void *from) {
    vf32 v;
    memcpy(&v, from, sizeof v);
    return v;
}

BV_INLINE void vf32_store(void *to, vf32 v) { memcpy(to, &v, sizeof v); }

BV_INLINE vf32 vf32_load_part(const void *from, int64_t count) {
    return count > 0 ? vf32_load(from) : (vf32){0};
}

BV_INLINE void vf32_store_part(void *to, vf32 v, int64_t count) {
    if (count > 0)
        vf32_store(to, v);
}

BV_INLINE vf32 vf32_splat(float x) { return (vf32){x}; }
BV_INLINE vf32 vf32_from_i32(vi32 x) { return (vf32){(float)x[0]}; }
BV_INLINE vf32 vf32_fma(vf32 a, vf32 b, vf32 c) { return (vf32){fmaf(a[0], b[0], c[0])}; }
BV_INLINE vf32 vf32_min(vf32 a, vf32 b) { return a[0] < b[0] ? a : b; }
BV_INLINE vf32 vf32_max(vf32 a, vf32 b) { return a[0] > b[0] ? a : b; }
BV_INLINE vf32 vf32_sqrt(vf32 x) { return (vf32){sqrtf(x[0])}; }
BV_INLINE vi32 vi32_select(vi32 mask, vi32 yes, vi32 no) { return (mask & yes) | (~mask & no); }

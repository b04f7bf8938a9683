/* Vectors of `real`. */
#ifndef BEVEL_SIMD_REAL_H
#define BEVEL_SIMD_REAL_H

#include "core/element.h"
#include "simd/simd.h"

enum { R_LANES = V_BYTES / sizeof(real) };

typedef real vreal __attribute__((vector_size(sizeof(vf32))));
/* What a comparison gives. */
typedef __typeof__((vreal){0} < 0) vmask;
/* An int32 for each lane. */
typedef int32_t vindex __attribute__((vector_size(sizeof(int32_t[R_LANES]))));

BV_INLINE vreal vreal_splat(real x) { return x - (vreal){0}; }
BV_INLINE vreal vreal_load(const void *from) { return (vreal)vu8_load(from); }
BV_INLINE void vreal_store(void *to, vreal v) { vu8_store(to, (vu8)v); }

BV_INLINE vreal vreal_load_part(const void *from, int64_t count) {
    return (vreal)vu8_load_part(from, count * (int64_t)sizeof(real));
}

BV_INLINE void vreal_store_part(void *to, vreal v, int64_t count) {
    vu8_store_part(to, (vu8)v, count * (int64_t)sizeof(real));
}

BV_INLINE vindex vindex_load(const int32_t *from) {
    vindex v;
    memcpy(&v, from, sizeof v);
    return v;
}

BV_INLINE vreal vreal_from_index(vindex x) { return __builtin_convertvector(x, vreal); }

/* `x` where `mask` holds, and 0 elsewhere. */
BV_INLINE vreal vreal_where(vmask mask, vreal x) { return (vreal)(mask & (vmask)x); }

/* The result must fit. */
BV_INLINE vindex vreal_floor(vreal x) {
    const vindex truncated = __builtin_convertvector(x, vindex);
    return truncated + __builtin_convertvector(vreal_from_index(truncated) > x, vindex);
}

BV_INLINE vreal vreal_fma(vreal a, vreal b, vreal c) {
    return sizeof(real) == 4 ? (vreal)vf32_fma((vf32)a, (vf32)b, (vf32)c)
                             : (vreal)vf64_fma((vf64)a, (vf64)b, (vf64)c);
}

BV_INLINE void vreal_transpose(vreal rows[R_LANES]) {
#ifdef BV_ELEMENT_IS_f64
    for (int i = 0; i < R_LANES; i++)
        for (int lane = 0; lane < i; lane++) {
            const real moved = rows[i][lane];
            rows[i][lane] = rows[lane][i];
            rows[lane][i] = moved;
        }
#else
    vf32_transpose(rows);
#endif
}

/* Lane i gets the sum of the lanes of rows[i]. */
BV_INLINE vreal vreal_row_sums(const vreal rows[R_LANES]) {
#ifdef BV_ELEMENT_IS_f64
    vreal sums = {0};
    for (int i = 0; i < R_LANES; i++)
        for (int lane = 0; lane < R_LANES; lane++)
            sums[i] += rows[i][lane];
    return sums;
#else
    return vf32_row_sums(rows);
#endif
}

#endif

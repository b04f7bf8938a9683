/* The formulas of float_qparams.h on vectors. */
#pragma once

#include "quantized/kernels/float_qparams.h"
#include "simd/codes.h"

typedef struct quantized_lanes {
    vf32 scale, inverse, zero_point, code;
    vi32 inside;
} quantized_lanes;

BV_INLINE quantized_lanes first_qparams(const bv_float_qparams_run *run) {
    return (quantized_lanes){.scale = vf32_splat(run->scales[0]),
                             .inverse = vf32_splat(1 / run->scales[0]),
                             .zero_point = vf32_splat(run->zero_points[0])};
}

BV_INLINE void load_qparams(const bv_float_qparams_run *run, int64_t at, quantized_lanes *p) {
    if (run->per_element) {
        p->scale = vf32_load(run->scales + at);
        p->inverse = 1 / p->scale;
        p->zero_point = vf32_load(run->zero_points + at);
    }
}

BV_INLINE void find_nearest(const bv_float_qparams_run *run, int64_t at, vf32 x,
                            quantized_lanes *p) {
    load_qparams(run, at, p);
    const vf32 steps = run->divides ? x / p->scale : x * p->inverse;
    const vf32 code = run->shifts_first ? vf32_nearest(steps + p->zero_point)
                                        : vf32_nearest(steps) + p->zero_point;
    p->code = vf32_min(vf32_max(code, vf32_splat(run->lowest)), vf32_splat(run->highest));
    p->inside = p->code == code;
}

BV_INLINE vf32 lane_values(const quantized_lanes *p) {
    return (p->code - p->zero_point) * p->scale;
}

/* The formulas of packed and fake quantization: any range of codes, and float zero points. */
#pragma once

#include <math.h>

#include "quantized/kernels/codes.h"

typedef struct bv_float_qparams_run {
    const float *scales, *zero_points;
    bool per_element; /* and padded; otherwise the first of each serves the whole run */
    bool divides, shifts_first;
    float lowest, highest;
    uint8_t code_mask, sign_bit; /* of packed codes */
} bv_float_qparams_run;

typedef struct bv_quantized_point {
    float scale, zero_point, code;
    bool inside;
} bv_quantized_point;

static inline bv_quantized_point bv_point_at(const bv_float_qparams_run *run, int64_t i) {
    const int64_t p = run->per_element ? i : 0;
    return (bv_quantized_point){.scale = run->scales[p], .zero_point = run->zero_points[p]};
}

static inline bv_quantized_point bv_nearest_point(const bv_float_qparams_run *run, int64_t i,
                                                  float x) {
    bv_quantized_point p = bv_point_at(run, i);
    const float steps = run->divides ? x / p.scale : x * (1 / p.scale);
    const float code =
        run->shifts_first ? nearbyintf(steps + p.zero_point) : nearbyintf(steps) + p.zero_point;
    p.inside = code >= run->lowest && code <= run->highest;
    p.code = code >= run->highest ? run->highest : code > run->lowest ? code : run->lowest;
    return p;
}

static inline float bv_point_value(bv_quantized_point p) {
    return (p.code - p.zero_point) * p.scale;
}

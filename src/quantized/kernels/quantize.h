/* Between floats and codes, and the ranges that qparams are chosen from. */
#pragma once

#include <math.h>

#include "quantized/qparams.h"

/* The qparams of a run of elements. */
typedef struct bv_qparams_run {
    const float *scales;
    const int32_t *zero_points;
    bool per_element; /* otherwise the first of each serves the whole run */
    bool divide;      /* ONNX's rounding */
    uint8_t flip;
} bv_qparams_run;

/* Always includes 0. The bounds mean nothing unless `finite`. */
typedef struct bv_value_range {
    float low, high;
    bool finite;
} bv_value_range;

typedef struct bv_quantize_kernels {
    void (*quantize)(const float *x, int64_t count, const bv_qparams_run *run, uint8_t *codes);
    void (*dequantize)(const uint8_t *codes, int64_t count, const bv_qparams_run *run, float *x);
    bv_value_range (*range)(const float *x, int64_t count);
    /* Widens lows[i] and highs[i] to cover x[i]. Returns whether x is all finite. */
    bool (*cover)(const float *x, int64_t count, float *lows, float *highs);
    /* to = from ^ flip, which may be in place. */
    void (*flip_codes)(const uint8_t *from, int64_t count, uint8_t flip, uint8_t *to);
    /* The sum of codes ^ flip, modulo 2^32. */
    uint32_t (*sum_codes)(const uint8_t *codes, int64_t count, uint8_t flip);
} bv_quantize_kernels;

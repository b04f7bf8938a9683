/* Quantizing rows of an embedding table, to the bytes that torch and FBGEMM give, and back. */
#pragma once

#include "embedding/kernels/rows.h"

typedef struct bv_row_extent {
    float least, most; /* `least` is NaN if any value is */
} bv_row_extent;

static inline bv_row_extent bv_extent_of_row(const float *values, int64_t count) {
    bv_row_extent e = {values[0], values[0]};
    for (int64_t i = 1; i < count; i++) {
        e.least = values[i] < e.least || values[i] != values[i] ? values[i] : e.least;
        e.most = values[i] > e.most ? values[i] : e.most;
    }
    return e;
}

/* A code is round((x - bias) * inverse), clamped to its range. */
typedef struct bv_row_scale {
    float scale, bias, inverse;
} bv_row_scale;

#define BV_ROW_RANGE_EPSILON 1e-8F

/* Each type of scale has its own rule. Adding 0 makes the two zeros one. */
static inline bv_row_scale bv_choose_row_scale(const bv_row_format *f, bv_row_extent e) {
    const float top = (float)((1 << f->bits) - 1), least = e.least + 0.0F, most = e.most + 0.0F;
    if (!f->half_scale)
        return (bv_row_scale){(most - least) / top, least,
                              top / (most - least + BV_ROW_RANGE_EPSILON)};
    const float bias = bv_from_f16(bv_to_f16(least)),
                scale = bv_from_f16(bv_to_f16((most - bias) / top));
    return scale == 0 ? (bv_row_scale){1, bias, 1} : (bv_row_scale){scale, bias, 1 / scale};
}

typedef struct bv_quantizer_kernels {
    /* NaN if any value is. */
    float (*largest_magnitude)(const float *values, int64_t count);
    /* Turns `count` dense rows, whose scales and biases are finite, into rows `stride` apart. */
    void (*quantize)(const bv_row_format *format, const float *values, int64_t count, char *rows,
                     int64_t stride);
    /* The other way, as fma(scale, code, bias). */
    void (*dequantize)(const bv_row_format *format, const char *rows, int64_t stride, int64_t count,
                       float *values);
} bv_quantizer_kernels;

/* The kernels of the embedding family. */
#ifndef BEVEL_EMBEDDING_KERNELS_H
#define BEVEL_EMBEDDING_KERNELS_H

#include "core/types.h"

typedef struct bv_row_format {
    bv_type type; /* a float type, or BV_U8 for codes */
    int bits;     /* of a float or a code */
    bool half_scale;
    int64_t dim, bytes;
    int64_t step;               /* from float to float in bytes; vector kernels need no gaps */
    int64_t codes_at, scale_at; /* the bias follows the scale */
} bv_row_format;

static inline bv_row_format bv_float_rows(bv_type type, int64_t dim) {
    const int64_t size = bv_type_size(type);
    return (bv_row_format){
        .type = type, .bits = (int)(8 * size), .dim = dim, .bytes = dim * size, .step = size};
}

/* Kernels fetch this many rows ahead, so a list of rows has as many spare entries. Even for rows of
 * one line, that keeps a core's miss buffers full. */
enum { BV_ROWS_AHEAD = 48 };

/* Bag i is rows[bounds[i]] up to rows[bounds[i + 1]], and goes to out + i * stride. */
typedef struct bv_bags {
    const char *const *rows;
    const float *weights; /* beside the rows, or NULL */
    const int64_t *bounds;
    int64_t count;
    float *out;
    int64_t stride;
    /* What a sum starts from: 0 as in torch, or -0, which lets a single row keep its bits. */
    float zero;
    bool cached; /* nothing is fetched ahead, so the list needs no spare entries */
} bv_bags;

/* Into the second level of cache, which can wait for more lines at once than the first. */
BV_INLINE void bv_fetch_line(const void *address) { __builtin_prefetch(address, 0, 2); }

/* The processor follows a longer row by itself. */
BV_INLINE void bv_fetch_row(const void *row, int64_t bytes) {
    const int64_t last = bv_min(bytes, 1024) - 1;
    for (int64_t at = 0; at < last; at += BV_CACHE_LINE)
        bv_fetch_line((const char *)row + at);
    bv_fetch_line((const char *)row + last);
}

typedef struct bv_extent {
    float least, most; /* one is NaN if any value is */
} bv_extent;

typedef struct bv_row_kernels {
    /* A row of floats adds fma(weight, x, sum), and one of codes fma(weight * scale, q, sum +
     * weight * bias). An empty bag gives 0. */
    void (*sum)(const bv_row_format *format, const bv_bags *bags);
    void (*max)(const bv_row_format *format, const bv_bags *bags);
    bv_extent (*extent)(const float *values, int64_t count);
    /* Packs round((x - bias) * inverse), clamped to the codes' range. */
    void (*encode)(const float *values, int64_t count, float bias, float inverse, int bits,
                   uint8_t *codes);
} bv_row_kernels;

/* On single rows of float32. */
typedef struct bv_step_kernels {
    void (*divide)(float *values, int64_t count, float divisor);
    void (*multiply)(float *values, int64_t count, float factor);
    float (*dot)(const float *a, const float *b, int64_t count);
    void (*descend)(float *weights, const float *gradient, int64_t count, float rate);
    void (*adagrad)(float *weights, const float *gradient, float *state, int64_t count, float rate,
                    float epsilon);
    /* Clamps finite values to the range of type `half`. */
    void (*saturate)(bv_type half, float *values, int64_t count);
    /* Saturates, and moves each value to a neighbour of that type: the further from 0 with a chance
     * of its own distance from the nearer. */
    void (*dither)(bv_type half, float *values, const uint16_t *noise, int64_t count);
} bv_step_kernels;

#endif

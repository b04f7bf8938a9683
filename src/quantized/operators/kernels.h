/* The kernels of the quantized operators. reference.c has their formulas. Like the rest of the
 * family they think in uint8, and none works in place. */
#ifndef BEVEL_QUANTIZED_OPERATORS_KERNELS_H
#define BEVEL_QUANTIZED_OPERATORS_KERNELS_H

#include "quantized/kernels.h"

/* A buffer that is called padded has this many more elements, which a kernel may read and write. */
enum { BV_PADDING = 64 };

/* How a tensor's bytes stand for values. */
typedef struct bv_coding {
    float scale;
    int32_t zero_point; /* 0 to 255 */
    uint8_t flip;
    uint8_t lowest; /* of an output: 0, or under a ReLU its zero point */
} bv_coding;

/* ---- Lookup ---- */

typedef struct bv_clamping {
    uint8_t x_flip, low, high, out_flip;
} bv_clamping;

typedef struct bv_lookup_kernels {
    void (*lookup)(const uint8_t table[256], const uint8_t *x, int64_t count, uint8_t *out);
    /* What many tables come to. */
    void (*clamp)(bv_clamping clamping, const uint8_t *x, int64_t count, uint8_t *out);
} bv_lookup_kernels;

/* ---- Arithmetic ---- */

typedef struct bv_binary {
    bv_coding a, b, out;
    bool multiplies;
    float factor; /* from the sum of the values, or the product of the steps, to steps of out */
} bv_binary;

typedef struct bv_arithmetic_kernels {
    void (*combine)(const bv_binary *binary, const uint8_t *a, const uint8_t *b, int64_t count,
                    uint8_t *out);
    /* Row r of `to`, which is padded, gets from[r] throughout if `fills`, and else a copy of
     * `from`. */
    void (*repeat)(const uint8_t *from, bool fills, int64_t rows, int64_t columns, uint8_t *to);
} bv_arithmetic_kernels;

/* ---- Pooling ---- */

/* A window along one dimension. */
typedef struct bv_span {
    int64_t first, count; /* of the taps that lie inside the image */
    int64_t share;        /* its factor in the divisor of an average */
} bv_span;

/* One row of outputs, channels-last. Its windows all cover the same rows of the input. */
typedef struct bv_pool_row {
    const uint8_t **rows;
    int64_t row_count, row_share;
    int64_t width, channels;
    const bv_span *spans;
    int64_t out_width, dilation;
    int64_t divisor; /* 0 for the product of the shares */
    bv_coding coding;
    void *buffer; /* width * channels uint16, padded */
} bv_pool_row;

static inline float bv_pool_factor(const bv_pool_row *row, bv_span span) {
    return 1 / (float)(row->divisor ? row->divisor : bv_product(row->row_share, span.share));
}

/* The vector kernels sum a column of a window in 16 bits, and the window in 32. */
enum { BV_MOST_TAPS_IN_16_BITS = 65535 / 255, BV_MOST_TAPS_IN_32_BITS = INT32_MAX / 255 };

typedef struct bv_pooling_kernels {
    void (*maximum)(const bv_pool_row *row, uint8_t *out);
    void (*average)(const bv_pool_row *row, uint8_t *out);
    /* to[c][r] = from[r][c]. Memory may be read up to `from_end`. */
    void (*transpose)(const uint8_t *from, int64_t from_stride, const uint8_t *from_end,
                      int64_t rows, int64_t columns, uint8_t *to, int64_t to_stride);
} bv_pooling_kernels;

/* ---- Resizing ---- */

enum { BV_SHUFFLE_BYTES = 16 };

/* out[to + i] = row[from + picks[i]]. The next one may overwrite the end. */
typedef struct bv_shuffle {
    uint8_t picks[BV_SHUFFLE_BYTES];
    int64_t from, to;
} bv_shuffle;

/* Picks pixels out of a row. */
typedef struct bv_gather {
    const int64_t *sources; /* in bytes, never decreasing */
    int64_t pixels, channels;
    const bv_shuffle *shuffles; /* the same thing, for pixels smaller than a shuffle */
    int64_t shuffle_count;
} bv_gather;

typedef struct bv_resize_kernels {
    /* From the rows at x + offsets[r] to dense ones. Memory may be read up to `x_end`, and written
     * up to `out_end`. */
    void (*gather)(const bv_gather *gather, const uint8_t *x, const uint8_t *x_end,
                   const int64_t *offsets, int64_t rows, uint8_t *out, const uint8_t *out_end);
    /* Interpolates two rows of codes to one of steps. All four are padded. */
    void (*blend_codes)(const uint8_t *left, const uint8_t *right, const float *weights,
                        int64_t count, bv_coding coding, float *steps);
    /* And two padded rows of steps to one of codes, with `room` bytes that may be written. */
    void (*blend_steps)(const float *top, const float *bottom, float weight, int64_t count,
                        bv_coding coding, uint8_t *out, int64_t room);
} bv_resize_kernels;

#endif

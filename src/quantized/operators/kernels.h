/* The kernels of the quantized operators. reference.c has their formulas. Like the rest of the
 * family they think in uint8, and none works in place. */
#ifndef BEVEL_QUANTIZED_OPERATORS_KERNELS_H
#define BEVEL_QUANTIZED_OPERATORS_KERNELS_H

#include "quantized/kernels.h"

/* A buffer that is called padded has this many more elements, which a kernel may read and write. */
enum { BV_PADDING = 64 };

/* ---- Lookup ---- */

typedef struct bv_clamping {
    uint8_t x_flip, low, high, out_flip;
} bv_clamping;

typedef struct bv_lookup_kernels {
    /* From dense rows to rows that are `out_stride` apart. */
    void (*lookup)(const uint8_t table[256], const uint8_t *x, int64_t rows, int64_t columns,
                   uint8_t *out, int64_t out_stride);
    /* What many tables come to. */
    void (*clamp)(bv_clamping clamping, const uint8_t *x, int64_t count, uint8_t *out);
} bv_lookup_kernels;

/* ---- Arithmetic ---- */

typedef struct bv_terms {
    const float *gains, *offsets;
} bv_terms;

/* Steps of x go through fma(steps, gain, offset) with their row's terms, and then with their
 * column's, which are padded. Either may be missing. If `rectifies`, the gains of one of the two
 * are instead the slopes of a leaky ReLU. */
typedef struct bv_scaling {
    bv_coding x, out;
    bv_terms of_rows, of_columns;
    bool rectifies;
} bv_scaling;

typedef struct bv_arithmetic_kernels {
    void (*combine)(const bv_binary *binary, const uint8_t *a, const uint8_t *b, int64_t count,
                    uint8_t *out);
    /* Row r of `to`, which is padded, gets from[r] throughout if `fills`, and else a copy of
     * `from`. */
    void (*repeat)(const uint8_t *from, bool fills, int64_t rows, int64_t columns, uint8_t *to);
    void (*scale)(const bv_scaling *scaling, const uint8_t *x, int64_t rows, int64_t columns,
                  uint8_t *out);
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
    int64_t out_width, dilation, most_taps;
    int64_t divisor; /* 0 for the product of the shares */
    bv_coding coding;
    bool direct;     /* the windows are small and hardly overlap: read each on its own */
    void *buffer;    /* width * channels uint16, padded */
    int64_t *totals; /* as many, if a window has more than BV_MOST_TAPS_IN_16_BITS taps */
} bv_pool_row;

static inline float bv_pool_factor(const bv_pool_row *row, bv_span span) {
    return 1 / (float)(row->divisor ? row->divisor : bv_product(row->row_share, span.share));
}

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

/* ---- Reductions ---- */

/* So that a kernel's sums of squares fit 32 bits, and those down a column fit 16. */
enum { BV_MOST_SUMMED_COLUMNS = 16 << 10, BV_MOST_SUMMED_ROWS = 256 };

/* Rows of a matrix. Memory may be read up to `end`. */
typedef struct bv_rows {
    const uint8_t *codes, *end;
    int64_t count, columns, stride;
    uint8_t flip;
} bv_rows;

/* Sums of codes ^ flip, and of their squares unless that is NULL. */
typedef struct bv_moments {
    int64_t *sums, *squares;
} bv_moments;

/* exp(x - highest) is 2^t, for t = steps * rate. It is scaled by 2^30, so that a sum of integers,
 * which has no order, can stand for the sum of the terms. A floor under t keeps the products clear
 * of subnormals. */
typedef struct bv_softmax {
    float rate, inverse_scale;
    bv_coding out;
    float *buffer; /* a padded row, or BV_PADDING columns */
} bv_softmax;

enum { BV_SOFTMAX_POINT = 30, BV_SOFTMAX_FLOOR = -100, BV_LONGEST_SOFTMAX_COLUMN = 1000 };

/* The series of 2^f, for f within 1/2 of 0: ln(2)^n / n!, from n = 6 down. */
static const float bv_exp2_series[] = {
    1.5403530e-4F, 1.3333558e-3F, 9.6181291e-3F, 5.5504109e-2F, 2.4022651e-1F, 6.9314718e-1F, 1};

typedef struct bv_reduce_kernels {
    void (*sum_rows)(const bv_rows *rows, bv_moments of_rows);
    /* Adds to what is there. */
    void (*sum_columns)(const bv_rows *rows, bv_moments of_columns);
    /* The rows are dense, as are those of `out`. */
    void (*softmax_rows)(const bv_rows *rows, const bv_softmax *softmax, uint8_t *out);
    /* Down the columns of up to BV_LONGEST_SOFTMAX_COLUMN rows. `out` has their stride. */
    void (*softmax_columns)(const bv_rows *rows, const bv_softmax *softmax, uint8_t *out);
    /* Lists in order the places of the `k` highest of one row, the earliest among equals. */
    void (*select)(const bv_rows *row, int64_t k, int64_t *places);
} bv_reduce_kernels;

/* ---- Grids ---- */

/* The parameters of a run of floats. */
typedef struct bv_grid_run {
    const float *scales, *zero_points;
    bool per_element; /* otherwise the first of each serves the whole run */
    bool divides, shifts_first;
    float lowest, highest;
    uint8_t code_mask, sign_bit; /* of packed codes */
} bv_grid_run;

/* Element i of a run adds to sum i % BV_GRADIENT_SUMS, on every tier. */
enum { BV_GRADIENT_SUMS = 16 };

typedef struct bv_gradient_sums {
    float scale[BV_GRADIENT_SUMS];
    float clamped[BV_GRADIENT_SUMS]; /* of the gradients that did not pass */
} bv_gradient_sums;

typedef struct bv_grid_kernels {
    /* To and from a padded buffer with one code in each byte. */
    void (*encode)(const bv_grid_run *run, const float *x, int64_t count, uint8_t *codes);
    void (*decode)(const bv_grid_run *run, const uint8_t *codes, int64_t count, float *x);
    /* Joins `count` pairs of bytes that hold `bits` bits each, and the reverse. */
    void (*join)(const uint8_t *pairs, int64_t count, int bits, uint8_t *joined);
    void (*split)(const uint8_t *joined, int64_t count, int bits, uint8_t *pairs);
    /* `mask` and `sums` may be NULL. */
    void (*snap)(const bv_grid_run *run, const float *x, int64_t count, float *out, uint8_t *mask);
    void (*gradients)(const bv_grid_run *run, const float *x, const float *grad_out, int64_t count,
                      float *grad_x, bv_gradient_sums *sums);
} bv_grid_kernels;

#endif

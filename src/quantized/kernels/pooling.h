/* Max and average pooling of one output row. */
#pragma once

#include "image/pooling.h"
#include "quantized/kernels/codes.h"

/* One row of outputs, channels-last. Its windows all cover the same rows of the input. */
typedef struct bv_qpool_row {
    const uint8_t **rows;
    int64_t row_count, row_share;
    int64_t width, channels;
    const bv_pool_span *spans;
    int64_t out_width, dilation, most_taps;
    int64_t divisor; /* 0 for the product of the shares */
    bv_qparams qparams;
    bool direct;     /* the windows are small and hardly overlap: read each on its own */
    void *buffer;    /* width * channels uint16, padded */
    int64_t *totals; /* as many, if a window has more than BV_MOST_TAPS_IN_16_BITS taps */
} bv_qpool_row;

static inline float bv_pool_factor(const bv_qpool_row *row, bv_pool_span span) {
    return 1 / (float)(row->divisor ? row->divisor : bv_product(row->row_share, span.share));
}

enum { BV_MOST_TAPS_IN_16_BITS = 65535 / 255, BV_MOST_TAPS_IN_32_BITS = INT32_MAX / 255 };

typedef struct bv_pooling_kernels {
    void (*maximum)(const bv_qpool_row *row, uint8_t *out);
    void (*average)(const bv_qpool_row *row, uint8_t *out);
} bv_pooling_kernels;

/* Attention's operands as int16. Each token gets a scale of its own, so its codes depend on no
 * other token. A word holds two codes, the first in its low half. */
#pragma once

#include "dense/kernels/matmul.h"

/* Feature i of a query or key shares its word with feature i + bv_feature_pairs(size). */
static inline int64_t bv_feature_pairs(int64_t size) { return bv_ceil_div(size, 2); }

typedef struct bv_token_rows {
    const float *x;
    int64_t count, size, stride;
    int64_t ahead;   /* in bytes, from each row to one that is prefetched */
    float most_code; /* which a row's largest magnitude becomes */
    float *scales;   /* the results, which are NaN for a row that is not finite */
} bv_token_rows;

typedef struct bv_attention_rounding_kernels {
    /* Into [count][bv_feature_pairs(size)]. */
    void (*pair_features)(const bv_token_rows *rows, float *words);
    /* Into panels of [count / 2, rounded up][size]. An even token shares words with the next. */
    void (*pair_tokens)(const bv_token_rows *rows, float *panels, int64_t panel_stride);
} bv_attention_rounding_kernels;

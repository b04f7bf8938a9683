/* Attention for one head and a block of queries.
 *
 * Every sum, the softmax's too, is one chain in order of the keys or the features. So the bits
 * depend on neither the tier nor the keys whose weight is zero, wherever those lie.
 *
 * With int16 operands, as attention_rounding.h makes them, both products are exact integer sums.
 * A key's weight is multiplied by its value's scale, and rounded as finely as that sum allows. */
#pragma once

#include "dense/kernels/attention_product.h"

enum {
    BV_QUERY_BLOCK = 2 * BV_PANEL,
    /* Weights below 2^-16 of the largest round to 0, and more keys could make those count. */
    BV_MOST_INT16_KEYS = 4096,
    BV_MOST_VALUE_CODE = 4095,
    /* Of a query's weights, with room for their rounding. */
    BV_MOST_WEIGHT_SUM = INT32_MAX / BV_MOST_VALUE_CODE - BV_MOST_INT16_KEYS,
};

/* The rows whose result is 0 in place of NaN. */
typedef enum bv_zeroed_rows {
    BV_ZERO_NO_ROWS,
    BV_ZERO_MASKED_ROWS, /* whose scores are all -inf */
    BV_ZERO_NAN_ROWS,    /* whose softmax is NaN for any reason */
} bv_zeroed_rows;

/* score = softcap(scale q.k) + bias + key_bias */
typedef struct bv_scoring {
    float scale;
    float softcap;      /* c tanh(x / c), unless c is 0 */
    bool bias_replaces; /* the score, where it is not 0 */
    bv_zeroed_rows zeroed;
} bv_scoring;

/* Strides count floats. Panels are as dense/panels.h says. */
typedef struct bv_attention_block {
    int64_t queries, keys, size, value_size;
    bv_scoring scoring;
    const bv_attention_product *product; /* of the kernel's width. The reference needs none */
    const float *q;                      /* panels of [size][queries] */
    const float *k;                      /* [keys][size] */
    const float *v;                      /* panels of [keys][value_size] */
    int64_t v_panel_stride;
    /* Or NULL. With these the three hold words of int16, and `size` counts those. There is a scale
     * for each key, and for each of BV_QUERY_BLOCK queries. */
    const float *q_scales, *k_scales, *v_scales;
    const float *bias;     /* panels of [keys][queries], or NULL */
    const float *key_bias; /* [keys], or NULL */
    int64_t key_bias_stride;
    float *out; /* [queries][value_size] */
    int64_t out_stride;
    float *scores; /* room for [keys][BV_QUERY_BLOCK] */
    float *sums;   /* room for [BV_QUERY_BLOCK][value_size, in whole panels] */
} bv_attention_block;

typedef struct bv_attention_kernel {
    void (*attend)(const bv_attention_block *block);
} bv_attention_kernel;

static inline bool bv_zeroes_row(bv_zeroed_rows zeroed, float total_weight) {
    return zeroed != BV_ZERO_NO_ROWS &&
           (total_weight == 0 || (zeroed == BV_ZERO_NAN_ROWS && total_weight != total_weight));
}

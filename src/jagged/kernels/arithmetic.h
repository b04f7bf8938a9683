/* Small dense arithmetic on one segment. A table's pointers are to its own element type, and its
 * strides count elements. */
#pragma once

#include "core/types.h"

/* C = A B, or C += A B. Each element is one chain of fused multiply-adds, in order of depth. */
typedef struct bv_segment_product {
    int64_t rows, columns, depth;
    const void *a;
    int64_t a_row_stride, a_depth_stride;
    const void *b;
    int64_t b_stride;
    void *c;
    int64_t c_stride;
    bool accumulates;
} bv_segment_product;

enum { BV_SCORE_COLUMNS = 32 };

/* [keys][BV_SCORE_COLUMNS], with a query in each column, so that a softmax needs no horizontal
 * reduction. Column q sees the keys up to `last_seen` + q. */
typedef struct bv_score_block {
    void *scores;
    int64_t keys, queries, last_seen;
    double scale;
} bv_score_block;

typedef struct bv_segment_arithmetic {
    void (*multiply)(const bv_segment_product *product);
    /* out = x + y, or x * y. A NULL `y` stands for zeros, and then a product is 0 for any x. */
    void (*combine)(bool multiplies, const void *x, const void *y, int64_t count, void *out);
    /* Turns products into weights. */
    void (*softmax)(const bv_score_block *block);
    /* Given the weights, turns their `gradient` into that of the products. */
    void (*softmax_backward)(const bv_score_block *weights, void *gradient);
} bv_segment_arithmetic;

/* FusedAttention(q, kT, v, operands...) is MatMul(Softmax(scores, axis), v), where the scores are
 * MatMul(q, kT) after each of `steps` in turn, and each step takes the next operands. With
 * `flattens`, the softmax takes all axes from `axis` on as one. With `zero_nan`, NaN weights become
 * 0. With `int16`, which Attention has too, the two products may be those of
 * dense/kernels/attention.h. Bevel's own files store these numbers. */
#pragma once

typedef enum bv_score_step {
    /* Before the product. */
    BV_MULTIPLY_QUERIES = 0,
    BV_DIVIDE_QUERIES = 1,
    BV_MULTIPLY_KEYS = 2,
    BV_DIVIDE_KEYS = 3,
    /* After it. */
    BV_MULTIPLY_SCORES = 4,
    BV_DIVIDE_SCORES = 5,
    BV_ADD_TO_SCORES = 6,
    BV_FILL_WHERE_TRUE = 7, /* takes a condition and a value */
    BV_FILL_WHERE_FALSE = 8,
    BV_RESHAPE_SCORES = 9,
    BV_RESHAPE_SCORES_ALLOWING_ZERO = 10,
} bv_score_step;

static inline int bv_score_step_operands(bv_score_step step) {
    return step == BV_FILL_WHERE_TRUE || step == BV_FILL_WHERE_FALSE ? 2 : 1;
}

/* What the kinds of attention share. */
#pragma once

#include "dense/attention.h"
#include "network/value.h"

/* Float32 [samples][heads][tokens][size]. Keys and values may have fewer heads. The biases may be
 * left out, and broadcast to the scores. */
typedef struct bv_attention_values {
    bv_value q, k, v, bias, key_bias;
    bv_scoring scoring;
    bool allows_int16;
    /* Or left out. With a bv_jagged_tokens for each sample, q, k, v and the result are
     * [1][heads][rows][size], and the scores [samples][heads][longest][longest]. */
    bv_value segments;
    int64_t longest;
} bv_attention_values;

/* With axes of size 1 in front, up to `ndim`, and size 1 along every axis that only repeats. */
bv_value bv_without_repeats(const bv_value *x, int ndim);

/* `bias` where the boolean `mask` equals `when`, and elsewhere `otherwise`, or with NULL 0. */
bevel_status bv_bias_where(bv_planner *planner, const bv_value *mask, bool when, float bias,
                           const bv_value *otherwise, bv_value *out);

/* Adds a term of at most four dimensions to the scores. */
bevel_status bv_add_to_scores(bv_planner *planner, const bv_value *term, bv_attention_values *a);

/* The result is [samples][heads][queries][size], with the heads of a query together in memory. */
bevel_status bv_attend(bv_planner *planner, const bv_attention_values *values, bv_value *out);

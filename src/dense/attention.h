/* softmax(scores) V for a batch of heads, a block of queries at a time. */
#pragma once

#include "core/scratch.h"
#include "dense/attention_mask.h"
#include "dense/kernels/attention.h"
#include "dense/kernels/attention_rounding.h"

/* The tokens that a jagged operand holds of one sample, and the row of the first of them. */
typedef struct bv_jagged_tokens {
    bv_token_span span;
    int64_t row;
} bv_jagged_tokens;

typedef struct bv_attention {
    int64_t samples, heads, queries, keys; /* none is 0 */
    int64_t size, value_size;              /* of a head */
    int64_t group;                         /* of heads that share their keys and values */
    bv_scoring scoring;
    bool allows_int16; /* for the products of each head that sees few enough keys */
} bv_attention;

/* Views of float32 [samples][heads][tokens][size], with any strides but the last of `out`. */
typedef struct bv_attention_operands {
    const bv_view *q, *k, *v, *out;
    bv_attention_mask mask;
    /* Or NULL. With these, q and out, or k and v, are [1][heads][rows][size]. The mask stays whole.
     * A sample with queries has keys. */
    const bv_jagged_tokens *jagged_queries, *jagged_keys;
} bv_attention_operands;

typedef struct bv_attention_plan {
    bv_attention attention;
    const bv_attention_kernel *kernel;
    const bv_attention_product *float_product, *int16_product;
    const bv_attention_rounding_kernels *rounding; /* or NULL */
    int workers, mask_workers;
    int64_t blocks;           /* of queries */
    int64_t visible_shape[3]; /* samples, heads and blocks, or 1 where they share their keys */
    bv_slot visible, packed_heads, workspaces;
    bv_slot q, k, v, bias, scores, sums;                 /* in a worker's workspace */
    bv_slot rows, q_words, q_scales, k_scales, v_scales; /* likewise, for rounding */
    int64_t workspace_bytes, scratch;
} bv_attention_plan;

/* The mask needs no data. A part of it that is left out has no dimensions. */
void bv_plan_attention(const bevel_context *context, const bv_attention *attention,
                       bv_attention_mask mask, bool is_jagged, bv_attention_plan *plan);
void bv_run_attention(bevel_context *context, const bv_attention_plan *plan,
                      bv_attention_operands operands, void *scratch);

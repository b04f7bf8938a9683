/* Self-attention within each segment, and its backward pass. */
#pragma once

#include "bevel/jagged.h"
#include "core/scratch.h"
#include "jagged/arithmetic.h"

typedef struct bv_jagged_attention_plan {
    const bv_segment_arithmetic *kernels;
    bv_type type;
    int64_t rows, heads, size, value_size;
    double scale;
    bool causal;
    int workers;
    bv_slot transposed, scores, score_gradients; /* in a worker's workspace */
    int64_t workspace_bytes, scratch;
} bv_jagged_attention_plan;

/* q and v are [rows, heads, size] or [rows, size]. No segment will be longer than `longest`. */
void bv_plan_jagged_attention(const bevel_context *context, const bv_view *q, const bv_view *v,
                              int64_t longest, const bevel_attention_options *options,
                              bv_jagged_attention_plan *plan);

/* Dense, and of the plan's type. */
typedef struct bv_jagged_attention_data {
    const char *q, *k, *v;
    char *out; /* which the backward pass reads as its gradient */
    char *grad_q, *grad_k, *grad_v;
} bv_jagged_attention_data;

/* The offsets are private, and cover the rows. With `grad_q` this is the backward pass. */
void bv_run_jagged_attention(bevel_context *context, const bv_jagged_attention_plan *plan,
                             const bv_indices *offsets, const bv_jagged_attention_data *data,
                             void *scratch);

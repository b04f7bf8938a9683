/* Which keys an additive attention mask hides. */
#pragma once

#include "core/view.h"

/* A key with a bias this low weighs exactly 0 beside one with half of it, for any scores below
 * 10^29. Exporters write -inf or the lowest float. */
#define BV_HIDING_BIAS (-0x1p100F)

typedef struct bv_token_span {
    int64_t begin, end;
} bv_token_span;

/* The sum of two float32 views of [samples][heads][queries][keys], either of which may have no
 * data. The second is the same for all queries. */
typedef struct bv_attention_mask {
    const bv_view *bias, *key_bias;
} bv_attention_mask;

static inline bool bv_mask_varies(bv_attention_mask mask, int axis) {
    return (mask.bias->ndim > 0 && mask.bias->strides[axis] != 0) ||
           (mask.key_bias->ndim > 0 && mask.key_bias->strides[axis] != 0);
}

/* Trims from `keys` those at either end whose bias is at most `hiding` for all of these queries.
 * It trims none if some query may see no other key. */
bv_token_span bv_visible_keys(bv_attention_mask mask, int64_t sample, int64_t head,
                              bv_token_span queries, bv_token_span keys, float hiding);

/* What the passes over quantized files share. Such a file puts float operators between
 * DequantizeLinear and QuantizeLinear. The passes keep every rounding that it asks for, and only
 * the order of float32 operations may change. */
#pragma once

#include "network/passes/layer.h"

/* The inputs of QuantizeLinear or DequantizeLinear. */
typedef struct bv_coded {
    bv_edge *x, *scale, *zero_point;
} bv_coded;

static inline bv_coded bv_coded_at(const bv_node *node, int first) {
    return (bv_coded){node->inputs[first], node->inputs[first + 1],
                      bv_input_or_null(node, first + 2)};
}

/* Whether the edge, which may be NULL, is `count` constants of one of `types`. */
static inline bool bv_is_constant(const bv_edge *edge, unsigned types, int64_t count) {
    return edge && edge->constant && edge->constant->type & types && edge->constant->count == count;
}

/* NULL unless the edge comes from a DequantizeLinear that gives float32. */
bv_node *bv_dequantizer_of(const bv_edge *edge);

/* Whether the node is of that kind, with 8-bit codes, and with one constant zero point and usable
 * scale. It may be NULL. */
bool bv_has_fixed_qparams(const bv_node *node, const char *kind);

/* Folding leaves these alone until the passes have had their codes. */
bool bv_holds_constant_codes(const bv_node *node);

/* The nodes up to `last` compute a layer in the form of quantized/rotation.h. */
typedef struct bv_rotated_layer {
    bv_edge *x, *codes, *scales, *terms;
    bv_node *last;
} bv_rotated_layer;

/* From its MatMulInteger. `last` is NULL if that is part of no such layer. */
bevel_status bv_read_rotated_layer(const bv_rewriter *r, const bv_node *product,
                                   bv_rotated_layer *layer);

/* Attention's two matrix products, a register tile's width of columns at a time. */
#pragma once

#include "dense/kernels/matmul.h"

/* C = A B, or C += A B. Elements are floats, or words of two int16 whose sums are int32. */
typedef struct bv_tile_product {
    int64_t rows, columns, depth;
    const float *a; /* [rows][depth], or if transposed [depth][the tile's width] */
    const float *b; /* in panels */
    int64_t panel_stride;
    float *c;
    int64_t c_stride;
    bool is_transposed, accumulates; /* the latter only with the former */
} bv_tile_product;

typedef struct bv_attention_product {
    void (*multiply)(const bv_tile_product *product);
} bv_attention_product;

#ifdef BV_HAS_VECTORS
#include "simd/simd.h"

enum {
    TILE_ROWS = V_LANES == 16 ? 8 : 6,
    TILE_WIDTH = V_LANES == 16 ? 2 * BV_PANEL : BV_PANEL,
    TILE_VECTORS = TILE_WIDTH / V_LANES,
    PANEL_VECTORS = BV_PANEL / V_LANES,
};

BV_INLINE vf32 load_across_panels(const float *row, int64_t panel_stride, int64_t vector) {
    return vf32_load(row + vector / PANEL_VECTORS * panel_stride +
                     vector % PANEL_VECTORS * V_LANES);
}
#endif

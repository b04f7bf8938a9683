/* The packed form of a matrix product's B[depth][columns]. It is the same on every tier, and
 * Bevel's own files store it: float32 [ceil(columns / 16)][depth][16], where B[k][n] lies at
 * [n / 16][k][n % 16] and the last panel is padded with zeros. */
#pragma once

#include "core/copy.h"
#include "dense/kernels/matmul.h"

static inline int64_t bv_panel_count(int64_t columns) { return bv_ceil_div(columns, BV_PANEL); }

static inline int64_t bv_panel_floats(int64_t depth, int64_t columns) {
    return bv_product(bv_product(bv_panel_count(columns), BV_PANEL), depth);
}

/* Packs each matrix of float32 b[...][depth][columns], which may have any strides, one after
 * another in C order. */
void bv_pack_panels(bevel_context *context, const bv_view *b, float *panels);

/* Packs one matrix on the calling thread, so that workers may use it. The panels lie `panel_stride`
 * floats apart, so a deeper matrix can be filled a run of k at a time. */
void bv_pack_matrix(const bevel_context *context, int64_t depth, int64_t columns, bv_matrix b,
                    float *panels, int64_t panel_stride);

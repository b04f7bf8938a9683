/* Arithmetic on one segment, an element at a time. It also serves float64 on every tier. */
#include <math.h>

#include "core/element.h"
#include "jagged/kernels/arithmetic.h"

static real fused(real a, real b, real c) {
    return sizeof(real) == 4 ? fmaf((float)a, (float)b, (float)c) : (real)fma(a, b, c);
}

static void multiply(const bv_segment_product *p) {
    const real *a = p->a, *b = p->b;
    for (int64_t row = 0; row < p->rows; row++) {
        real *c = (real *)p->c + row * p->c_stride;
        for (int64_t column = 0; column < p->columns && !p->accumulates; column++)
            c[column] = 0;
        for (int64_t k = 0; k < p->depth; k++)
            for (int64_t column = 0; column < p->columns; column++)
                c[column] = fused(a[row * p->a_row_stride + k * p->a_depth_stride],
                                  b[k * p->b_stride + column], c[column]);
    }
}

static void combine(bool multiplies, const void *x, const void *y, int64_t count, void *out) {
    const real *a = x, *b = y;
    for (int64_t i = 0; i < count; i++)
        ((real *)out)[i] = !b ? (multiplies ? 0 : a[i]) : multiplies ? a[i] * b[i] : a[i] + b[i];
}

static void softmax(const bv_score_block *block) {
    for (int64_t query = 0; query < block->queries; query++) {
        real *column = (real *)block->scores + query, most = -INFINITY, total = 0;
        const int64_t seen = bv_min(block->keys, block->last_seen + query + 1);
        for (int64_t at = 0; at < seen * BV_SCORE_COLUMNS; at += BV_SCORE_COLUMNS) {
            column[at] *= (real)block->scale;
            most = column[at] > most ? column[at] : most;
        }
        for (int64_t at = 0; at < seen * BV_SCORE_COLUMNS; at += BV_SCORE_COLUMNS)
            total += column[at] = (real)exp((double)(column[at] - most));
        for (int64_t key = 0; key < block->keys; key++)
            column[key * BV_SCORE_COLUMNS] =
                key < seen ? column[key * BV_SCORE_COLUMNS] / total : 0;
    }
}

static void softmax_backward(const bv_score_block *weights, void *gradient) {
    const int64_t end = weights->keys * BV_SCORE_COLUMNS;
    for (int64_t query = 0; query < weights->queries; query++) {
        const real *w = (const real *)weights->scores + query;
        real *g = (real *)gradient + query, mean = 0;
        for (int64_t at = 0; at < end; at += BV_SCORE_COLUMNS)
            mean = fused(w[at], g[at], mean);
        for (int64_t at = 0; at < end; at += BV_SCORE_COLUMNS)
            g[at] = w[at] * (real)weights->scale * (g[at] - mean);
    }
}

const bv_segment_arithmetic BV_TIERED(BV_TYPED(bv_segment_arithmetic)) = {
    multiply, combine, softmax, softmax_backward};

/* Segments are mostly a few dozen rows, which would not repay packing. So the product reads both
 * operands where they lie, and masks its last columns. */
#include "jagged/kernels/arithmetic.h"

#include "simd/math.h"

enum {
    TILE_ROWS = 6,
    TILE_VECTORS = 2,
    TILE_COLUMNS = TILE_VECTORS * V_LANES,
    DEPTH_RUN = 128, /* of which a tile's columns of B stay in L1 */
};

/* `p` is one tile. Unless it `is_whole`, its last vector is partial. */
BV_INLINE void multiply_tile(const bv_segment_product *p, int rows, int vectors, bool is_whole) {
    const int64_t row_stride = p->a_row_stride, depth_stride = p->a_depth_stride;
    const int64_t b_stride = p->b_stride, c_stride = p->c_stride, depth = p->depth;
    const int64_t last = is_whole ? V_LANES : p->columns - (int64_t)(vectors - 1) * V_LANES;
    const float *a = p->a, *b = p->b;
    float *c = p->c;
    vf32 sums[TILE_ROWS][TILE_VECTORS] = {0};
    BV_UNROLL
    for (int r = 0; r < rows; r++) {
        BV_UNROLL
        for (int64_t v = 0; v < vectors; v++)
            if (p->accumulates)
                sums[r][v] = vf32_load_part(c + r * c_stride + v * V_LANES,
                                            v + 1 < vectors ? V_LANES : last);
    }
    for (int64_t k = 0; k < depth; k++, a += depth_stride, b += b_stride) {
        vf32 row[TILE_VECTORS];
        BV_UNROLL
        for (int64_t v = 0; v < vectors; v++)
            row[v] = vf32_load_part(b + v * V_LANES, v + 1 < vectors ? V_LANES : last);
        BV_UNROLL
        for (int r = 0; r < rows; r++) {
            const vf32 factor = vf32_splat(a[r * row_stride]);
            BV_UNROLL
            for (int v = 0; v < vectors; v++)
                sums[r][v] = vf32_fma(factor, row[v], sums[r][v]);
        }
    }
    BV_UNROLL
    for (int r = 0; r < rows; r++) {
        BV_UNROLL
        for (int64_t v = 0; v < vectors; v++)
            vf32_store_part(c + r * c_stride + v * V_LANES, sums[r][v],
                            v + 1 < vectors ? V_LANES : last);
    }
}

/* `strip` is one tile wide. */
BV_INLINE void multiply_strip(bv_segment_product strip, int vectors, bool is_whole) {
    for (int64_t left = strip.rows, rows; left > 0; left -= rows) {
        rows = left >= TILE_ROWS ? TILE_ROWS : left >= 4 ? 4 : left >= 2 ? 2 : 1;
        if (rows == TILE_ROWS)
            multiply_tile(&strip, TILE_ROWS, vectors, is_whole);
        else if (rows == 4)
            multiply_tile(&strip, 4, vectors, is_whole);
        else if (rows == 2)
            multiply_tile(&strip, 2, vectors, is_whole);
        else
            multiply_tile(&strip, 1, vectors, is_whole);
        strip.a = (const float *)strip.a + rows * strip.a_row_stride;
        strip.c = (float *)strip.c + rows * strip.c_stride;
    }
}

static void multiply(const bv_segment_product *p) {
    bv_segment_product strip = *p;
    for (int64_t k = 0; k == 0 || k < p->depth; k += DEPTH_RUN, strip.accumulates = true) {
        strip.depth = bv_min(DEPTH_RUN, p->depth - k);
        strip.a = (const float *)p->a + k * p->a_depth_stride;
        for (int64_t column = 0; column < p->columns; column += TILE_COLUMNS) {
            strip.columns = bv_min(TILE_COLUMNS, p->columns - column);
            strip.b = (const float *)p->b + k * p->b_stride + column;
            strip.c = (float *)p->c + column;
            if (strip.columns == TILE_COLUMNS)
                multiply_strip(strip, TILE_VECTORS, true);
            else if (strip.columns > V_LANES)
                multiply_strip(strip, TILE_VECTORS, false);
            else
                multiply_strip(strip, 1, false);
        }
    }
}

static void combine(bool multiplies, const void *x, const void *y, int64_t count, void *out) {
    for (int64_t i = 0; i < count; i += V_LANES) {
        vf32 result =
            !y && multiplies ? (vf32){0} : vf32_load_part((const float *)x + i, count - i);
        if (y) {
            const vf32 other = vf32_load_part((const float *)y + i, count - i);
            result = multiplies ? result * other : result + other;
        }
        vf32_store_part((float *)out + i, result, count - i);
    }
}

/* Lanes past the last query are loaded as zeros, so that stale subnormals cost no time. */
static void softmax(const bv_score_block *block) {
    static const float lanes[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const int64_t end = block->keys * BV_SCORE_COLUMNS;
    const float scale = (float)block->scale;
    for (int64_t query = 0; query < block->queries; query += V_LANES) {
        float *column = (float *)block->scores + query;
        vf32 most = vf32_splat(-INFINITY), total = {0};
        for (int64_t key = 0; key < block->keys; key++) {
            const int64_t first_lane = key - block->last_seen - query; /* that sees it */
            float *at = column + key * BV_SCORE_COLUMNS;
            vf32 score = vf32_load_part(at, block->queries - query) * scale;
            if (first_lane > 0)
                score = vf32_select(vf32_load(lanes) >= (float)first_lane, score,
                                    vf32_splat(-INFINITY));
            most = vf32_max(score, most);
            vf32_store(at, score);
        }
        for (int64_t at = 0; at < end; at += BV_SCORE_COLUMNS) {
            const vf32 weight = vf32_exp_nonpositive(vf32_load(column + at) - most);
            total += weight;
            vf32_store(column + at, weight);
        }
        const vf32 share = 1 / total;
        for (int64_t at = 0; at < end; at += BV_SCORE_COLUMNS)
            vf32_store(column + at, vf32_load(column + at) * share);
    }
}

static void softmax_backward(const bv_score_block *weights, void *gradient) {
    const int64_t end = weights->keys * BV_SCORE_COLUMNS;
    const float scale = (float)weights->scale;
    for (int64_t query = 0; query < weights->queries; query += V_LANES) {
        const int64_t count = weights->queries - query;
        const float *w = (const float *)weights->scores + query;
        float *g = (float *)gradient + query;
        vf32 mean = {0};
        for (int64_t at = 0; at < end; at += BV_SCORE_COLUMNS)
            mean = vf32_fma(vf32_load(w + at), vf32_load_part(g + at, count), mean);
        for (int64_t at = 0; at < end; at += BV_SCORE_COLUMNS)
            vf32_store(g + at, vf32_load(w + at) * scale * (vf32_load_part(g + at, count) - mean));
    }
}

const bv_segment_arithmetic BV_TIERED(bv_segment_arithmetic_f32) = {multiply, combine, softmax,
                                                                    softmax_backward};

/* The scalar tier compiles this with one lane. */
#include "dense/kernels/lines.h"

#include "simd/lanes.h"

enum { VECTORS = BV_PARTIALS / V_LANES };

BV_INLINE vf32 identity_of(bv_line_reduction reduction) {
    return vf32_splat(reduction == BV_LINE_PRODUCT ? 1
                      : reduction == BV_LINE_MAX   ? -INFINITY
                      : reduction == BV_LINE_MIN   ? INFINITY
                                                   : 0);
}

/* A lane of ones is a NaN, so an extreme keeps one from either side. */
BV_INLINE vf32 merge(bv_line_reduction reduction, vf32 a, vf32 b) {
    if (reduction == BV_LINE_MAX || reduction == BV_LINE_MIN)
        return (vf32)((vi32)(reduction == BV_LINE_MAX ? vf32_max(b, a) : vf32_min(b, a)) |
                      vf32_is_nan(b));
    return reduction == BV_LINE_PRODUCT ? a * b : a + b;
}

BV_INLINE vf32 accumulate(bv_line_reduction reduction, vf32 partial, vf32 x, vf32 center) {
    if (reduction == BV_LINE_SQUARES)
        return vf32_fma(x - center, x - center, partial);
    return merge(reduction, partial, reduction == BV_LINE_MAGNITUDES ? vf32_abs(x) : x);
}

BV_INLINE float fold_partials(bv_line_reduction reduction, vf32 partials[VECTORS]) {
    BV_UNROLL
    for (int half = VECTORS / 2; half > 0; half /= 2) {
        BV_UNROLL
        for (int v = 0; v < half; v++)
            partials[v] = merge(reduction, partials[v], partials[v + half]);
    }
    vf32 all = partials[0];
    BV_UNROLL
    for (int half = V_LANES / 2; half > 0; half /= 2)
        all = merge(reduction, all, vf32_swap_lanes(all, half));
    return all[0];
}

/* Several rows at once hide the latency of their chains. */
BV_INLINE void reduce_rows(bv_line_reduction reduction, int rows, const bv_line_block *block,
                           const float *x, const float *centers, float *results) {
    static const int32_t places[BV_PARTIALS] = {0, 1, 2,  3,  4,  5,  6,  7,
                                                8, 9, 10, 11, 12, 13, 14, 15};
    const int64_t rest = block->length % BV_PARTIALS, whole = block->length - rest,
                  stride = block->stride;
    vf32 partials[4][VECTORS], center[4];
    BV_UNROLL
    for (int r = 0; r < rows; r++) {
        center[r] = vf32_splat(reduction == BV_LINE_SQUARES ? centers[r] : 0);
        BV_UNROLL
        for (int v = 0; v < VECTORS; v++)
            partials[r][v] = identity_of(reduction);
    }
    for (int64_t i = 0; i < whole; i += BV_PARTIALS) {
        BV_UNROLL
        for (int64_t k = 0; k < (int64_t)rows * VECTORS; k++) {
            const int64_t r = k / VECTORS, v = k % VECTORS;
            partials[r][v] = accumulate(reduction, partials[r][v],
                                        vf32_load(x + r * stride + i + v * V_LANES), center[r]);
        }
    }
    BV_UNROLL
    for (int r = 0; r < rows; r++) {
#ifdef BV_HAS_VECTORS
        BV_UNROLL
#else
#pragma GCC unroll 1 /* sixteen copies for each reduction would only be large */
#endif
        for (int64_t v = 0; v < VECTORS; v++)
            if (v * V_LANES < rest) {
                const vf32 last =
                    vf32_load_part(x + r * stride + whole + v * V_LANES, rest - v * V_LANES);
                partials[r][v] = vf32_select((vi32)vf32_load(places + v * V_LANES) < (int32_t)rest,
                                             accumulate(reduction, partials[r][v], last, center[r]),
                                             partials[r][v]);
            }
        results[r] = fold_partials(reduction, partials[r]);
    }
}

/* Adds every 16th row from `first` on to `vectors` partials, which have `count` lanes each. */
BV_INLINE void add_rows(bv_line_reduction reduction, int vectors, int64_t count, const float *x,
                        int64_t stride, int64_t first, int64_t end, const float *centers,
                        vf32 *partials) {
    vf32 held[V_GROUP], center[V_GROUP];
    V_EACH(v, vectors) {
        held[v] = first < BV_PARTIALS ? identity_of(reduction) : partials[v];
        center[v] = vf32_load_part(centers + v * V_LANES, count);
    }
    for (int64_t i = first; i < end; i += BV_PARTIALS) {
        V_EACH(v, vectors)
        held[v] = accumulate(reduction, held[v],
                             vf32_load_part(x + i * stride + v * V_LANES, count), center[v]);
    }
    V_EACH(v, vectors) partials[v] = held[v];
}

/* A partial stays in a register for a few rows, but no more than the prefetcher can follow. Those
 * that a short line never reaches would change nothing. */
BV_INLINE void reduce_columns(bv_line_reduction reduction, const bv_line_block *block,
                              const float *x, const float *centers, float *results) {
    enum { BAND = 4 * BV_PARTIALS, WIDTH = V_GROUP * V_LANES };
    const int64_t lines = block->lines, length = block->length, stride = block->stride;
    const int64_t vectors = bv_ceil_div(lines, V_LANES), used = bv_clamp(length, 1, BV_PARTIALS);
    vf32 partials[BV_PARTIALS * BV_MOST_LINES / V_LANES];
    for (int64_t band = 0; band < bv_max(length, 1); band += BAND)
        for (int64_t k = 0, end = bv_min(band + BAND, length); k < used; k++) {
            vf32 *partial = partials + k * vectors;
            int64_t at = 0;
            for (; V_GROUP > 1 && at + WIDTH <= lines; at += WIDTH, partial += V_GROUP)
                add_rows(reduction, V_GROUP, V_LANES, x + at, stride, band + k, end, centers + at,
                         partial);
            for (; at < lines; at += V_LANES, partial++)
                add_rows(reduction, 1, lines - at, x + at, stride, band + k, end, centers + at,
                         partial);
        }
    for (int64_t half = BV_PARTIALS / 2; half > 0; half /= 2)
        for (int64_t v = 0; v < bv_min(half, used - half) * vectors; v++)
            partials[v] = merge(reduction, partials[v], partials[v + half * vectors]);
    memcpy(results, partials, lines * sizeof *results);
}

BV_INLINE vf32 sum_every_16th(bv_line_block block, const float *x, int64_t first, int64_t count) {
    vf32 sum = {0};
    for (int64_t i = first; i < block.length; i += BV_PARTIALS)
        sum += vf32_load_part(x + i * block.stride, count);
    return sum;
}

/* The same sums, with the tree in registers: those of a sample's features or experts. */
static void sum_short_columns(bv_line_block b, const float *x, float *results) {
    for (int64_t left = b.lines; left > 0; left -= V_LANES, x += V_LANES, results += V_LANES) {
        vf32 quarters[4];
        V_EACH(k, 4) {
            quarters[k] = sum_every_16th(b, x, k, left);
            if (b.length > 4)
                quarters[k] =
                    (quarters[k] + sum_every_16th(b, x, k + 8, left)) +
                    (sum_every_16th(b, x, k + 4, left) + sum_every_16th(b, x, k + 12, left));
        }
        vf32_store_part(results, (quarters[0] + quarters[2]) + (quarters[1] + quarters[3]), left);
    }
}

BV_INLINE void reduce_as(bv_line_reduction reduction, const bv_line_block *block, const float *x,
                         const float *centers, float *results) {
    enum { MOST_SHORT_FLOATS = 4 << 10 };
    if (block->are_columns && V_LANES > 1 && reduction == BV_LINE_SUM &&
        block->length * block->stride <= MOST_SHORT_FLOATS) {
        sum_short_columns(*block, x, results);
        return;
    }
    if (block->are_columns) {
        reduce_columns(reduction, block, x, centers, results);
        return;
    }
    const bool is_hot = V_LANES > 1 && (reduction == BV_LINE_SUM || reduction == BV_LINE_SQUARES ||
                                        reduction == BV_LINE_MAX);
    int64_t row = 0;
    for (; is_hot && VECTORS == 1 && row + 4 <= block->lines; row += 4)
        reduce_rows(reduction, 4, block, x + row * block->stride, centers + row, results + row);
    for (; is_hot && row + 2 <= block->lines; row += 2)
        reduce_rows(reduction, 2, block, x + row * block->stride, centers + row, results + row);
    for (; row < block->lines; row++)
        reduce_rows(reduction, 1, block, x + row * block->stride, centers + row, results + row);
}

static void reduce(bv_line_reduction reduction, const bv_line_block *block, const float *x,
                   const float *centers, float *results) {
    BV_ASSERT(block->lines <= BV_MOST_LINES && centers);
#define CASE(constant)                                                                             \
    case constant:                                                                                 \
        reduce_as(constant, block, x, centers, results);                                           \
        break
    switch (reduction) {
        CASE(BV_LINE_SUM);
        CASE(BV_LINE_MAGNITUDES);
        CASE(BV_LINE_SQUARES);
        CASE(BV_LINE_PRODUCT);
        CASE(BV_LINE_MAX);
        CASE(BV_LINE_MIN);
    }
#undef CASE
}

/* A parameter that varies along the matrix's rows, or else from one row to the next. */
BV_INLINE vf32 parameter(const float *values, bool is_along, int64_t row, int64_t i,
                         int64_t count) {
    return is_along ? vf32_load_part(values + i, count) : vf32_splat(values[row]);
}

BV_INLINE vf32 transformed(bool are_columns, bool has_scales, bv_line_affine a, vf32 x, int64_t row,
                           int64_t i, int64_t count) {
    const vf32 deviation = x - parameter(a.centers, are_columns, row, i, count);
    const vf32 factor = parameter(a.factors, are_columns, row, i, count);
    if (!has_scales)
        return vf32_fma(deviation, factor, parameter(a.shifts, are_columns, row, i, count));
    return vf32_fma(deviation * factor, parameter(a.scales, !are_columns, row, i, count),
                    a.biases ? parameter(a.biases, !are_columns, row, i, count) : vf32_splat(-0.F));
}

BV_INLINE void transform_as(bool are_columns, bool has_scales, bv_line_block block, const float *x,
                            bv_line_affine a, float *y) {
    const int64_t rows = are_columns ? block.length : block.lines,
                  columns = are_columns ? block.lines : block.length;
    for (int64_t row = 0; row < rows; row++) {
        const float *from = x + row * block.stride;
        float *to = y + row * block.stride;
        int64_t i = 0;
        for (; i + V_LANES <= columns; i += V_LANES)
            vf32_store(to + i, transformed(are_columns, has_scales, a, vf32_load(from + i), row, i,
                                           V_LANES));
        if (i < columns)
            vf32_store_part(to + i,
                            transformed(are_columns, has_scales, a,
                                        vf32_load_part(from + i, columns - i), row, i, columns - i),
                            columns - i);
    }
}

static void transform(const bv_line_block *block, const float *x, const bv_line_affine *affine,
                      float *y) {
    if (block->are_columns)
        transform_as(true, affine->scales, *block, x, *affine, y);
    else if (affine->scales)
        transform_as(false, true, *block, x, *affine, y);
    else
        transform_as(false, false, *block, x, *affine, y);
}

static void exponentiate(float *x, int64_t count) {
    int64_t i = 0;
    for (; i + (int64_t)V_GROUP * V_LANES <= count; i += (int64_t)V_GROUP * V_LANES) {
        vf32 group[V_GROUP];
        vf32_load_group(group, x + i);
        vf32_group_exp_nonpositive(group, V_GROUP);
        vf32_store_group(x + i, group);
    }
    for (; i < count; i += V_LANES)
        vf32_store_part(x + i, vf32_exp_nonpositive(vf32_load_part(x + i, count - i)), count - i);
}

const bv_lines_kernel BV_TIERED(bv_lines_kernel) = {reduce, transform, exponentiate};

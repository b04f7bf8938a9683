#include "dense/kernels/pixels.h"

#include "simd/math.h"

/* A block of channels is this many vectors, whose chains overlap. What is left goes one by one. */
enum { BLOCK = 4, BLOCK_LANES = BLOCK * V_LANES };

/* ---- Pooling ---- */

BV_INLINE void pool_block(bool is_max, int vectors, int64_t lanes, const bv_float_pool_row *row,
                          bv_pool_span span, const float *first, float *out) {
    const int64_t step = row->columns->dilation * row->pixel_stride;
    vf32 results[BLOCK];
    BV_UNROLL
    for (int v = 0; v < vectors; v++)
        results[v] = vf32_splat(is_max ? -INFINITY : 0);
    for (int64_t z = 0; z < row->slices; z++)
        for (int64_t y = 0; y < row->rows; y++)
            for (int64_t t = 0; t < span.count; t++) {
                const float *pixel = first + z * row->slice_stride + y * row->row_stride + t * step;
                BV_UNROLL
                for (int64_t v = 0; v < vectors; v++) {
                    const vf32 x = vf32_load_part(pixel + v * V_LANES, lanes);
                    /* All ones is a NaN, which later maxima keep. */
                    results[v] = is_max ? (vf32)((vi32)vf32_max(x, results[v]) | vf32_is_nan(x))
                                        : results[v] + x;
                }
            }
    const float divisor = (float)row->share * (float)span.share;
    BV_UNROLL
    for (int64_t v = 0; v < vectors; v++)
        vf32_store_part(out + v * V_LANES, is_max ? results[v] : results[v] / divisor, lanes);
}

BV_INLINE void pool(bool is_max, const bv_float_pool_row *given) {
    const bv_float_pool_row row = *given; /* which no store can then alias */
    for (int64_t i = 0; i < row.width; i++) {
        const bv_pool_span span = row.columns->spans[i];
        const float *first = row.first + span.first * row.pixel_stride;
        float *out = row.out + i * row.channels;
        int64_t c = 0;
        for (; c + BLOCK_LANES <= row.channels; c += BLOCK_LANES)
            pool_block(is_max, BLOCK, V_LANES, &row, span, first + c, out + c);
        for (; c < row.channels; c += V_LANES)
            pool_block(is_max, 1, row.channels - c, &row, span, first + c, out + c);
    }
}

static void max_pool(const bv_float_pool_row *row) { pool(true, row); }
static void average_pool(const bv_float_pool_row *row) { pool(false, row); }

/* ---- Weighted sums ---- */

/* Tap t is at pixels[t], or without those at `row` + indices[t] * channels. */
typedef struct tap_list {
    const float *const *pixels;
    const float *row;
    const int64_t *indices;
    const float *weights;
    int64_t count, channels;
} tap_list;

BV_INLINE const float *tap_at(bool is_indexed, const tap_list *taps, int64_t t) {
    return is_indexed ? taps->row + taps->indices[t] * taps->channels : taps->pixels[t];
}

/* Adding to -0 changes nothing, so one tap with a weight of 1 is a copy. */
BV_INLINE float empty_sum(const tap_list *taps) { return taps->count > 0 ? -0.0F : 0; }

BV_INLINE void blend_block(bool is_indexed, int vectors, const tap_list *taps, int64_t c,
                           float *out) {
    vf32 sums[BLOCK];
    BV_UNROLL
    for (int v = 0; v < vectors; v++)
        sums[v] = vf32_splat(empty_sum(taps));
    for (int64_t t = 0; t < taps->count; t++) {
        const float *pixel = tap_at(is_indexed, taps, t) + c;
        BV_UNROLL
        for (int64_t v = 0; v < vectors; v++)
            sums[v] =
                vf32_fma(vf32_splat(taps->weights[t]), vf32_load(pixel + v * V_LANES), sums[v]);
    }
    BV_UNROLL
    for (int64_t v = 0; v < vectors; v++)
        vf32_store(out + c + v * V_LANES, sums[v]);
}

BV_INLINE void blend_taps(bool is_indexed, const tap_list *taps, float *out) {
    int64_t c = 0;
    for (; c + BLOCK_LANES <= taps->channels; c += BLOCK_LANES)
        blend_block(is_indexed, BLOCK, taps, c, out);
    for (; c < taps->channels && taps->channels >= V_LANES; c += V_LANES) /* the last overlaps */
        blend_block(is_indexed, 1, taps, bv_min(c, taps->channels - V_LANES), out);
    /* Planar and RGB images have only these, and partial vectors would cost them more. */
    for (; c < taps->channels; c++) {
        float sum = empty_sum(taps);
        for (int64_t t = 0; t < taps->count; t++)
            sum = fmaf(taps->weights[t], tap_at(is_indexed, taps, t)[c], sum);
        out[c] = sum;
    }
}

static void blend(const float *const *pixels, const float *weights, int64_t taps, int64_t channels,
                  float *out) {
    blend_taps(false, &(tap_list){pixels, NULL, NULL, weights, taps, channels}, out);
}

BV_INLINE void filter_pixels(const bv_filter *filter, int64_t count, const float *row,
                             int64_t channels, float *out) {
    tap_list taps = {NULL, row, filter->indices, filter->weights, count, channels};
    for (int64_t i = 0, outputs = filter->count; i < outputs; i++) {
        blend_taps(true, &taps, out + i * channels);
        taps.indices += count;
        taps.weights += count;
    }
}

/* With one channel the loops would cost more than their work, unless their counts are known. */
static void filter_row(const bv_filter *filter, const float *row, int64_t channels, float *out) {
    if (channels == 1 && filter->taps == 1)
        filter_pixels(filter, 1, row, 1, out);
    else if (channels == 1 && filter->taps == 2)
        filter_pixels(filter, 2, row, 1, out);
    else if (channels == 1 && filter->taps == 4)
        filter_pixels(filter, 4, row, 1, out);
    else
        filter_pixels(filter, filter->taps, row, channels, out);
}

/* ---- Bilinear samples. Here lanes are points. ---- */

/* The two neighbours of a coordinate. One that is outside has an offset and a weight of 0. */
typedef struct neighbours {
    vi32 is_inside[2], offsets[2];
    vf32 weights[2];
} neighbours;

BV_INLINE neighbours neighbours_of(const float *coordinates, const int32_t *sizes,
                                   const int32_t *strides) {
    const vi32 size = (vi32)vf32_load(sizes), stride = (vi32)vf32_load(strides);
    const vf32 exact = ((vf32_load(coordinates) + 1) * vf32_from_i32(size) - 1) * 0.5F;
    const vf32 x = vf32_min(vf32_max(exact, vf32_splat(-2)), vf32_from_i32(size));
    vi32 index = __builtin_convertvector(x, vi32);
    index += vf32_from_i32(index) > x;
    const vf32 fraction = x - vf32_from_i32(index);
    neighbours n;
    BV_UNROLL
    for (int side = 0; side < 2; side++) {
        n.is_inside[side] = (index + side >= 0) & (index + side < size);
        n.offsets[side] = ((index + side) & n.is_inside[side]) * stride;
        const vi32 weight = (vi32)(side ? fraction : 1 - fraction) & n.is_inside[side];
        n.weights[side] = (vf32)(weight | vf32_is_nan(exact));
    }
    return n;
}

static void attend(const bv_point_images *images, const bv_query_points *points, float *out) {
    const float *pixels[4 * BV_MOST_QUERY_POINTS];
    float weights[4 * BV_MOST_QUERY_POINTS];
    int64_t taps = 0;
    for (int64_t first = 0; first < images->count; first += V_LANES) {
        const neighbours x =
            neighbours_of(points->x + first, images->widths + first, images->pixel_strides + first);
        const neighbours y =
            neighbours_of(points->y + first, images->heights + first, images->row_strides + first);
        vi32 offsets[4], counts[4];
        vf32 products[4];
        BV_UNROLL
        for (int corner = 0; corner < 4; corner++) {
            const int column = corner & 1, row = corner >> 1;
            offsets[corner] = y.offsets[row] + x.offsets[column];
            products[corner] =
                y.weights[row] * x.weights[column] * vf32_load(points->weights + first);
            counts[corner] =
                (y.is_inside[row] & x.is_inside[column]) | vf32_is_nan(products[corner]);
        }
        /* The taps that count are packed without a branch. */
        for (int64_t lane = 0; lane < bv_min(V_LANES, images->count - first); lane++) {
            BV_UNROLL
            for (int corner = 0; corner < 4; corner++) {
                pixels[taps] = points->images[first + lane] + offsets[corner][lane];
                weights[taps] = products[corner][lane];
                taps -= counts[corner][lane];
            }
        }
    }
    blend(pixels, weights, taps, images->channels, out);
}

const bv_pixel_kernels BV_TIERED(bv_pixel_kernels) = {max_pool, average_pool, blend, filter_row,
                                                      attend};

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

enum { FEW_CHANNELS = 7 }; /* which are loaded one by one */

/* The two neighbours of a coordinate. One that is outside has an offset and a weight of 0. */
typedef struct neighbours {
    vi32 is_inside[2], offsets[2];
    vf32 weights[2];
} neighbours;

BV_INLINE vf32 between_edges(vf32 coordinates, vi32 size) {
    return ((coordinates + 1) * vf32_from_i32(size) - 1) * 0.5F;
}

BV_INLINE neighbours neighbours_of(vf32 exact, vi32 size, vi32 stride) {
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

typedef struct corners {
    vi32 offsets[4], counts[4]; /* a corner counts if it is inside, or its weight is NaN */
    vf32 weights[4];
} corners;

BV_INLINE corners corners_of(const neighbours *x, const neighbours *y, vf32 scale) {
    corners c;
    BV_UNROLL
    for (int i = 0; i < 4; i++) {
        const int column = i & 1, row = i >> 1;
        c.offsets[i] = y->offsets[row] + x->offsets[column];
        c.weights[i] = y->weights[row] * x->weights[column] * scale;
        c.counts[i] = (y->is_inside[row] & x->is_inside[column]) | vf32_is_nan(c.weights[i]);
    }
    return c;
}

/* Adds a point's corners that count to a list of taps, without a branch. Returns its new length. */
BV_INLINE int64_t list_corners(const corners *c, int64_t lane, const float *image,
                               const float **pixels, float *weights, int64_t taps) {
    BV_UNROLL
    for (int i = 0; i < 4; i++) {
        pixels[taps] = image + c->offsets[i][lane];
        weights[taps] = c->weights[i][lane];
        taps -= c->counts[i][lane];
    }
    return taps;
}

BV_INLINE neighbours neighbours_in_levels(const float *coordinates, const int32_t *sizes,
                                          const int32_t *strides) {
    const vi32 size = (vi32)vf32_load(sizes);
    return neighbours_of(between_edges(vf32_load(coordinates), size), size,
                         (vi32)vf32_load(strides));
}

static void attend(const bv_point_images *images, const bv_query_points *points, float *out) {
    const float *pixels[4 * BV_MOST_QUERY_POINTS];
    float weights[4 * BV_MOST_QUERY_POINTS];
    int64_t taps = 0;
    for (int64_t first = 0; first < images->count; first += V_LANES) {
        const neighbours x = neighbours_in_levels(points->x + first, images->widths + first,
                                                  images->pixel_strides + first);
        const neighbours y = neighbours_in_levels(points->y + first, images->heights + first,
                                                  images->row_strides + first);
        const corners c = corners_of(&x, &y, vf32_load(points->weights + first));
        for (int64_t lane = 0; lane < bv_min(V_LANES, images->count - first); lane++)
            taps = list_corners(&c, lane, points->images[first + lane], pixels, weights, taps);
    }
    blend(pixels, weights, taps, images->channels, out);
}

BV_INLINE neighbours neighbours_along(const bv_sampled_image *image, int axis, vf32 coordinates) {
    const vi32 size = (vi32){0} + image->sizes[axis];
    const float last = (float)image->sizes[axis] - 1;
    const vf32 exact =
        image->aligns_corners ? (coordinates + 1) * 0.5F * last : between_edges(coordinates, size);
    return neighbours_of(image->clamps ? vf32_clamp(exact, 0, last) : exact, size,
                         (vi32){0} + image->strides[axis]);
}

/* One channel of all the points. */
BV_INLINE vf32 blend_corners(const corners *c, const float *channel) {
    vf32 sum = {0};
    BV_UNROLL
    for (int i = 0; i < 4; i++) {
        vf32 x = {0};
        BV_UNROLL
        for (int lane = 0; lane < V_LANES; lane++)
            x[lane] = channel[c->offsets[i][lane]];
        sum = vf32_fma(c->weights[i], (vf32)((vi32)x & c->counts[i]), sum);
    }
    return sum;
}

static void sample(const bv_sampled_image *image, const float *pairs, int64_t count, float *out) {
    const int64_t channels = image->channels;
    for (; count > 0; count -= V_LANES) {
        const int64_t lanes = bv_min(V_LANES, count);
        vf32 across = {0}, down = {0};
        for (int64_t lane = 0; lane < lanes; lane++, pairs += 2) {
            across[lane] = pairs[0];
            down[lane] = pairs[1];
        }
        const neighbours x = neighbours_along(image, 0, across);
        const neighbours y = neighbours_along(image, 1, down);
        const corners c = corners_of(&x, &y, vf32_splat(1));
        for (int64_t channel = 0; channel < channels && channels <= FEW_CHANNELS; channel++) {
            const vf32 sums = blend_corners(&c, image->pixels + channel);
            for (int64_t lane = 0; lane < lanes; lane++)
                out[lane * channels + channel] = sums[lane];
        }
        for (int64_t lane = 0; lane < lanes && channels > FEW_CHANNELS; lane++) {
            const float *pixels[4];
            float weights[4];
            const int64_t taps = list_corners(&c, lane, image->pixels, pixels, weights, 0);
            blend(pixels, weights, taps, channels, out + lane * channels);
        }
        out += lanes * channels;
    }
}

const bv_pixel_kernels BV_TIERED(bv_pixel_kernels) = {max_pool,   average_pool, blend,
                                                      filter_row, attend,       sample};

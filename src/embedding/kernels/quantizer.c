/* Rows are taken in groups, a step at a time. So their scales are found one in each lane, and the
 * latencies of their reductions and divisions overlap. */
#include "embedding/kernels/quantizer.h"

#include "embedding/kernels/row_vectors.h"
#include "simd/bytes.h"
#include "simd/lanes.h"

/* A group stays in L1 from its extents to its codes. */
enum { GROUP_VALUES = 4096, GROUP_ROWS = 32 };

/* Encoding reads only what is in L1, so it has time to fetch the values of later calls. */
enum { PREFETCH_BYTES = 8 << 10 };

static float largest_magnitude(const float *values, int64_t count) {
    vf32 largest[4] = {0};
    int64_t i = 0;
    for (; i + V_BYTES <= count; i += V_BYTES) {
        BV_UNROLL
        for (int k = 0; k < 4; k++)
            largest[k] =
                vf32_larger_magnitude(largest[k], vf32_abs(vf32_load(values + i + k * V_LANES)));
    }
    vf32 all = vf32_larger_magnitude(vf32_larger_magnitude(largest[0], largest[1]),
                                     vf32_larger_magnitude(largest[2], largest[3]));
    for (; i < count; i += V_LANES)
        all = vf32_larger_magnitude(all, vf32_abs(vf32_load_part(values + i, count - i)));
    return vf32_largest_magnitude(all);
}

BV_INLINE bv_row_extent extent_of(const float *row, int64_t dim) {
    vf32 least =
        __builtin_expect(dim >= V_LANES, 1)
            ? vf32_load(row + dim - V_LANES)
            : (vf32)vi32_keep_first((vi32)vf32_load_part(row, dim), dim, vi32_broadcast(row));
    vf32 most = least;
    int64_t i = 0;
    for (; i + 2 * V_LANES < dim; i += 2 * V_LANES) {
        const vf32 x = vf32_load(row + i), y = vf32_load(row + i + V_LANES);
        least = vf32_min(vf32_min(x, y), least);
        most = vf32_max(vf32_max(x, y), most);
    }
    if (i + V_LANES < dim) {
        least = vf32_min(vf32_load(row + i), least);
        most = vf32_max(vf32_load(row + i), most);
    }
    BV_UNROLL
    for (int stride = V_LANES / 2; stride > 0; stride /= 2) {
        least = vf32_min(vf32_swap_lanes(least, stride), least);
        most = vf32_max(vf32_swap_lanes(most, stride), most);
    }
    return (bv_row_extent){least[0], most[0]};
}

typedef struct group {
    float least[GROUP_ROWS], most[GROUP_ROWS];
    float scale[GROUP_ROWS], bias[GROUP_ROWS], inverse[GROUP_ROWS];
    uint32_t halves[GROUP_ROWS]; /* the scale and the bias, if the format stores them so */
} group;

/* As bv_choose_row_scale, for a vector of rows from `i` on. */
BV_INLINE void choose_scales(bool half_scale, float top, group *g, int64_t i) {
    const vf32 most = vf32_load(g->most + i) + 0.0F;
    vf32 bias = vf32_load(g->least + i) + 0.0F, scale, inverse;
    if (half_scale) {
        const vu16_half half_bias = vf32_to_f16(bias);
        bias = vf32_from_f16(half_bias);
        scale = vf32_from_f16(vf32_to_f16((most - bias) / top));
        scale = (vf32)vi32_select(scale == 0, (vi32)vf32_splat(1), (vi32)scale);
        inverse = 1 / scale;
        vu32_store(g->halves + i, vu32_from_u16(vf32_to_f16(scale)) | vu32_from_u16(half_bias)
                                                                          << 16);
    } else {
        scale = (most - bias) / top;
        inverse = top / (most - bias + BV_ROW_RANGE_EPSILON);
    }
    vf32_store(g->scale + i, scale);
    vf32_store(g->bias + i, bias);
    vf32_store(g->inverse + i, inverse);
}

/* Of V_BYTES values, or of the `count` that are left. No product leaves int32: a bias in float16
 * is within 16 of the least value, and an inverse at most 2^24. */
BV_INLINE void encode(int bits, const float *values, int64_t count, vf32 bias, vf32 inverse,
                      char *to) {
    vi32 rounded[4] = {0};
    BV_UNROLL
    for (int k = 0; k < 4; k++)
        if (k * V_LANES < count)
            rounded[k] = vf32_round(
                (vf32_load_part(values + k * V_LANES, count - k * V_LANES) - bias) * inverse);
    vu8 codes = vu8_pack(rounded);
    if (bits < 8) {
        codes = vu8_min(codes, vu8_splat((1 << bits) - 1));
        if (count < V_BYTES)
            codes &= vu8_first(count);
        /* A lane holds four codes, a byte apart. Shifts bring them together. */
        const vu32 pairs = (vu32)codes | (vu32)codes >> (8 - bits);
        const uint32_t pair_mask = (1 << 2 * bits) - 1;
        const vu32 quads = (pairs & pair_mask) | (pairs >> 16 & pair_mask) << 2 * bits;
        const vu16_half words = vu32_to_u16(quads);
        if (bits == 4)
            memcpy(&codes, &words, sizeof words);
        else
            codes = vu8_pack((vi32[4]){(vi32)quads});
    }
    if (count >= V_BYTES)
        memcpy(to, &codes, V_BYTES * bits / 8);
    else
        vu8_store_part(to, codes, (count * bits + 7) / 8);
}

BV_INLINE void encode_rows(int bits, const bv_row_format *f, const float *values, int64_t count,
                           const group *g, char *row, int64_t stride) {
    const int64_t dim = f->dim, codes_at = f->codes_at, scale_at = f->scale_at;
    const bool half_scale = bits < 8 || f->half_scale;
    for (int64_t i = 0; i < count; i++, row += stride) {
        const vf32 bias = vf32_splat(g->bias[i]), inverse = vf32_splat(g->inverse[i]);
        char *to = row + codes_at;
        int64_t left = dim;
        for (; left >= V_BYTES; left -= V_BYTES, values += V_BYTES, to += V_BYTES * bits / 8) {
            BV_UNROLL
            for (int at = 0; at < 4 * V_BYTES; at += BV_CACHE_LINE)
                __builtin_prefetch((const char *)values + PREFETCH_BYTES + at);
            encode(bits, values, V_BYTES, bias, inverse, to);
        }
        if (left > 0)
            encode(bits, values, left, bias, inverse, to);
        values += left;
        if (half_scale)
            memcpy(row + scale_at, &g->halves[i], 4);
        else
            memcpy(row + scale_at, (float[]){g->scale[i], g->bias[i]}, 8);
    }
}

static void quantize(const bv_row_format *f, const float *values, int64_t count, char *rows,
                     int64_t stride) {
    BV_ASSERT(f->bits == 8 || (f->half_scale && (f->bits == 4 || f->bits == 2)));
    const int64_t dim = f->dim, most_rows = bv_clamp(GROUP_VALUES / dim, 1, GROUP_ROWS);
    group g;
    memset(g.least, 0, sizeof g.least); /* for the lanes past the last row */
    memset(g.most, 0, sizeof g.most);
    for (int64_t first = 0; first < count; first += most_rows) {
        const int64_t taken = bv_min(most_rows, count - first);
        const float *from = values + first * dim;
        for (int64_t i = 0; i < taken; i++) {
            const bv_row_extent e = extent_of(from + i * dim, dim);
            g.least[i] = e.least;
            g.most[i] = e.most;
        }
        for (int64_t i = 0; i < taken; i += V_LANES)
            choose_scales(f->half_scale, (float)((1 << f->bits) - 1), &g, i);
        if (f->bits == 8)
            encode_rows(8, f, from, taken, &g, rows + first * stride, stride);
        else if (f->bits == 4)
            encode_rows(4, f, from, taken, &g, rows + first * stride, stride);
        else
            encode_rows(2, f, from, taken, &g, rows + first * stride, stride);
    }
}

BV_INLINE void decode(int bits, const char *codes, int64_t count, vf32 scale, vf32 bias,
                      float *to) {
    const vf32 x = vf32_fma(scale, load_row_values(BV_U8, bits, codes, count), bias);
    vf32_store_part(to, bits < 8 ? vf32_order_fields(x, bits) : x, count);
}

BV_INLINE void decode_rows(int bits, const bv_row_format *f, const char *row, int64_t stride,
                           int64_t count, float *values) {
    const int64_t dim = f->dim, codes_at = f->codes_at, scale_at = f->scale_at;
    const bool half_scale = bits < 8 || f->half_scale;
    for (int64_t i = 0; i < count; i++, row += stride) {
        vf32 scale, bias;
        broadcast_scale_and_bias(half_scale, row + scale_at, &scale, &bias);
        const char *codes = row + codes_at;
        int64_t left = dim;
        for (; left >= V_BYTES; left -= V_BYTES) {
            BV_UNROLL
            for (int k = 0; k < 4; k++, codes += V_LANES * bits / 8, values += V_LANES)
                decode(bits, codes, V_LANES, scale, bias, values);
        }
        for (int64_t at = 0; at < left; at += V_LANES, codes += V_LANES * bits / 8)
            decode(bits, codes, left - at, scale, bias, values + at);
        values += left;
    }
}

static void dequantize(const bv_row_format *f, const char *rows, int64_t stride, int64_t count,
                       float *values) {
    if (f->bits == 8)
        decode_rows(8, f, rows, stride, count, values);
    else if (f->bits == 4)
        decode_rows(4, f, rows, stride, count, values);
    else
        decode_rows(2, f, rows, stride, count, values);
}

const bv_quantizer_kernels BV_TIERED(bv_quantizer_kernels) = {largest_magnitude, quantize,
                                                              dequantize};

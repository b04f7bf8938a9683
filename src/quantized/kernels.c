/* The quantized family on the vector layer. reference.c has the formulas. */
#include "quantized/kernels.h"

#include <math.h>

#include "simd/simd.h"

enum { INFINITY_BITS = 0x7f800000, MAGNITUDE_BITS = 0x7fffffff };

/* Clamps before it converts, since the conversion of a huge value has the wrong sign on x86. */
BV_INLINE vi32 to_codes(vf32 steps, vi32 zero_point) {
    const vf32 low = vf32_from_i32(-zero_point), high = vf32_from_i32(255 - zero_point);
    return vf32_round(vf32_min(vf32_max(steps, low), high)) + zero_point;
}

/* Up to V_BYTES elements from `at`. */
BV_INLINE void quantize_vectors(const float *x, int64_t at, int64_t count, bv_affine affine,
                                vf32 scale, vf32 inverse, vi32 zero_point, uint8_t *codes) {
    vi32 lanes[4] = {0};
    BV_UNROLL
    for (int v = 0; v < 4; v++) {
        const int64_t i = at + v * V_LANES, left = count - v * V_LANES;
        if (left <= 0)
            break;
        if (affine.per_element) {
            scale = vf32_load_part(affine.scales + i, left);
            inverse = 1 / scale;
            zero_point = (vi32)vf32_load_part(affine.zero_points + i, left);
        }
        const vf32 values = vf32_load_part(x + i, left);
        lanes[v] = to_codes(affine.divide ? values / scale : values * inverse, zero_point);
    }
    vu8_store_part(codes + at, vu8_pack(lanes) ^ affine.flip, count);
}

BV_INLINE void quantize_run(const float *x, int64_t count, bv_affine affine, bool per_element,
                            bool divide, uint8_t *codes) {
    affine.per_element = per_element;
    affine.divide = divide;
    const vf32 scale = vf32_splat(affine.scales[0]), inverse = vf32_splat(1 / affine.scales[0]);
    const vi32 zero_point = vi32_splat(affine.zero_points[0]);
    int64_t at = 0;
    for (; at + V_BYTES <= count; at += V_BYTES)
        quantize_vectors(x, at, V_BYTES, affine, scale, inverse, zero_point, codes);
    if (at < count)
        quantize_vectors(x, at, count - at, affine, scale, inverse, zero_point, codes);
}

static void quantize(const float *x, int64_t count, const bv_affine *affine, uint8_t *codes) {
    if (affine->per_element && affine->divide)
        quantize_run(x, count, *affine, true, true, codes);
    else if (affine->per_element)
        quantize_run(x, count, *affine, true, false, codes);
    else if (affine->divide)
        quantize_run(x, count, *affine, false, true, codes);
    else
        quantize_run(x, count, *affine, false, false, codes);
}

BV_INLINE void dequantize_run(const uint8_t *codes, int64_t count, bv_affine affine,
                              bool per_element, float *x) {
    const vf32 scale = vf32_splat(affine.scales[0]);
    const vi32 zero_point = vi32_splat(affine.zero_points[0]), flip = vi32_splat(affine.flip);
    int64_t i = 0;
    for (; i + V_LANES <= count; i += V_LANES) {
        const vi32 steps = (vi32_load_u8(codes + i) ^ flip) -
                           (per_element ? vi32_load(affine.zero_points + i) : zero_point);
        vf32_store(x + i,
                   vf32_from_i32(steps) * (per_element ? vf32_load(affine.scales + i) : scale));
    }
    for (; i < count; i++)
        x[i] = (float)((codes[i] ^ affine.flip) - affine.zero_points[per_element ? i : 0]) *
               affine.scales[per_element ? i : 0];
}

static void dequantize(const uint8_t *codes, int64_t count, const bv_affine *affine, float *x) {
    if (affine->per_element)
        dequantize_run(codes, count, *affine, true, x);
    else
        dequantize_run(codes, count, *affine, false, x);
}

/* On the floats' bits: the signed maximum is the highest value, and the unsigned one the lowest if
 * any is negative. Unlike the float instructions these take one cycle, and cannot miss a NaN. */
static bv_range range(const float *x, int64_t count) {
    vi32 highs = {0};
    vu32 lows = {0};
    int64_t i = 0;
#pragma GCC unroll 4
    for (; i + V_LANES <= count; i += V_LANES) {
        highs = vi32_max(highs, vi32_load(x + i));
        lows = vu32_max(lows, vu32_load(x + i));
    }
    if (i < count) {
        const vf32 last = vf32_load_part(x + i, count - i);
        highs = vi32_max(highs, (vi32)last);
        lows = vu32_max(lows, (vu32)last);
    }
    int32_t high = 0;
    uint32_t low = 0;
    for (int lane = 0; lane < V_LANES; lane++) {
        high = highs[lane] > high ? highs[lane] : high;
        low = lows[lane] > low ? lows[lane] : low;
    }
    return (bv_range){.low = low > MAGNITUDE_BITS ? bv_bits_float(low) : 0,
                      .high = bv_bits_float((uint32_t)high),
                      .finite = high < INFINITY_BITS && (low & MAGNITUDE_BITS) < INFINITY_BITS};
}

static bool cover(const float *x, int64_t count, float *lows, float *highs) {
    vu32 largest = {0};
    for (int64_t i = 0; i < count; i += V_LANES) {
        const int64_t left = count - i;
        const vf32 values = vf32_load_part(x + i, left);
        vf32_store_part(lows + i, vf32_min(values, vf32_load_part(lows + i, left)), left);
        vf32_store_part(highs + i, vf32_max(values, vf32_load_part(highs + i, left)), left);
        largest = vu32_max(largest, (vu32)values & MAGNITUDE_BITS);
    }
    return vu32_sum((vu32)(largest >= INFINITY_BITS)) == 0;
}

static void flip_codes(const uint8_t *from, int64_t count, uint8_t flip, uint8_t *to) {
    for (int64_t i = 0; i < count; i += V_BYTES)
        vu8_store_part(to + i, vu8_load_part(from + i, count - i) ^ flip, count - i);
}

static uint32_t sum_codes(const uint8_t *codes, int64_t count, uint8_t flip) {
    vu32 sums = {0};
    for (int64_t i = 0; i < count; i += V_BYTES)
        sums += vu8_partial_sums(vu8_load_part(codes + i, count - i) ^ flip);
    return vu32_sum(sums) - (uint32_t)(-count & (V_BYTES - 1)) * flip; /* the tail's padding */
}

BV_INLINE vi32 true_sums(const bv_column_terms *columns, const bv_row_terms *row,
                         const uint32_t *raw, int64_t column) {
    vu32 sums = vu32_load(raw) - row->zero_point * vu32_load(columns->sums + column);
    if (columns->zero_points)
        sums -= vu32_load(columns->zero_points + column) * row->centred_sum;
    return (vi32)sums;
}

BV_INLINE vf32 real_values(const bv_output_stage *stage, const bv_row_terms *row, vi32 sums,
                           int64_t column) {
    const vf32 scale = row->scale * vf32_load(stage->columns.scales + column);
    const vf32 y = vf32_from_i32(sums) * scale + vf32_load(stage->columns.bias + column);
    return vf32_max(vf32_splat(stage->relu ? 0 : -INFINITY), y);
}

/* One row of a strip, which is at most four vectors wide. */
BV_INLINE void finish_row(const bv_output_stage *stage, bv_type type, bv_row_terms row,
                          const uint32_t *raw, int64_t column, int64_t columns, char *out) {
    vi32 codes[4] = {0};
    BV_UNROLL
    for (int v = 0; v < 4; v++) {
        const int64_t n = v * V_LANES;
        if (n >= columns)
            break;
        const vi32 sums = true_sums(&stage->columns, &row, raw + n, column + n);
        if (type == BV_I32)
            vf32_store_part(out + 4 * n, (vf32)(stage->relu ? vi32_max(sums, (vi32){0}) : sums),
                            columns - n);
        else if (type == BV_F32)
            vf32_store_part(out + 4 * n, real_values(stage, &row, sums, column + n), columns - n);
        else
            codes[v] = to_codes(real_values(stage, &row, sums, column + n) * stage->inverse_scale,
                                vi32_splat(stage->zero_point));
    }
    if (type == BV_U8)
        vu8_store_part(out, vu8_pack(codes) ^ bv_flip_of(stage->type), columns);
}

/* The structs come by value, so that stores to the output cannot be thought to change them. */
BV_INLINE void finish_rows(bv_output_stage stage, bv_type type, bv_raw_sums raw, int64_t columns) {
    for (int64_t r = 0; r < raw.rows; r++) {
        const int64_t at = (raw.row + r) * stage.out_stride + raw.column;
        finish_row(&stage, type, raw.row_terms[r], raw.sums + r * raw.stride, raw.column, columns,
                   stage.out + at * bv_type_size(type));
    }
}

BV_INLINE void finish_as(const bv_output_stage *stage, bv_type type, const bv_raw_sums *raw) {
    /* Symmetric weights in a strip of either whole width are what matters. */
    bv_output_stage symmetric = *stage;
    symmetric.columns.zero_points = NULL;
    if (!stage->columns.zero_points && raw->columns == 2 * V_LANES)
        finish_rows(symmetric, type, *raw, 2 * V_LANES);
    else if (!stage->columns.zero_points && raw->columns == 4 * V_LANES)
        finish_rows(symmetric, type, *raw, 4 * V_LANES);
    else
        finish_rows(*stage, type, *raw, raw->columns);
}

static void finish(const bv_output_stage *stage, const bv_raw_sums *raw) {
    if (stage->type == BV_F32)
        finish_as(stage, BV_F32, raw);
    else if (stage->type == BV_I32)
        finish_as(stage, BV_I32, raw);
    else
        finish_as(stage, BV_U8, raw);
}

const bv_quantized_kernels BV_TIERED(bv_quantized_kernels) = {
    quantize, dequantize, range, cover, flip_codes, sum_codes, finish,
};

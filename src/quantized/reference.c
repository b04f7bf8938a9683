/* The formulas of the quantized family, one element at a time. */
#include <math.h>

#include "quantized/kernels.h"

static uint8_t to_code(float steps, int32_t zero_point, uint8_t flip) {
    const float low = (float)-zero_point, high = (float)(255 - zero_point);
    const float clamped = steps > high ? high : steps > low ? steps : low; /* NaN is neither */
    return (uint8_t)((lrintf(clamped) + zero_point) ^ flip);
}

static void quantize(const float *x, int64_t count, const bv_affine *affine, uint8_t *codes) {
    for (int64_t i = 0; i < count; i++) {
        const int64_t p = affine->per_element ? i : 0;
        const float scale = affine->scales[p];
        codes[i] = to_code(affine->divide ? x[i] / scale : x[i] * (1 / scale),
                           affine->zero_points[p], affine->flip);
    }
}

static void dequantize(const uint8_t *codes, int64_t count, const bv_affine *affine, float *x) {
    for (int64_t i = 0; i < count; i++) {
        const int64_t p = affine->per_element ? i : 0;
        x[i] = (float)((codes[i] ^ affine->flip) - affine->zero_points[p]) * affine->scales[p];
    }
}

static bool cover(const float *x, int64_t count, float *lows, float *highs) {
    bool finite = true;
    for (int64_t i = 0; i < count; i++) {
        lows[i] = x[i] < lows[i] ? x[i] : lows[i];
        highs[i] = x[i] > highs[i] ? x[i] : highs[i];
        finite &= isfinite(x[i]) != 0;
    }
    return finite;
}

static bv_range range(const float *x, int64_t count) {
    bv_range found = {0, 0, true};
    for (int64_t i = 0; i < count; i++)
        found.finite &= cover(x + i, 1, &found.low, &found.high);
    return found;
}

static void flip_codes(const uint8_t *from, int64_t count, uint8_t flip, uint8_t *to) {
    for (int64_t i = 0; i < count; i++)
        to[i] = from[i] ^ flip;
}

static uint32_t sum_codes(const uint8_t *codes, int64_t count, uint8_t flip) {
    uint32_t sum = 0;
    for (int64_t i = 0; i < count; i++)
        sum += codes[i] ^ flip;
    return sum;
}

static void finish_one(const bv_output_stage *stage, uint32_t raw, const bv_row_terms *row,
                       int64_t column, int64_t at) {
    const bv_column_terms *columns = &stage->columns;
    const uint32_t weight_zero_point = columns->zero_points ? columns->zero_points[column] : 0;
    const int32_t sum = (int32_t)(raw - row->zero_point * columns->sums[column] -
                                  weight_zero_point * row->centred_sum);
    if (stage->type == BV_I32) {
        ((int32_t *)stage->out)[at] = stage->relu && sum < 0 ? 0 : sum;
        return;
    }
    float y = (float)sum * (row->scale * columns->scales[column]) + columns->bias[column];
    if (stage->relu && y < 0)
        y = 0;
    if (stage->type == BV_F32)
        ((float *)stage->out)[at] = y;
    else
        ((uint8_t *)stage->out)[at] =
            to_code(y * stage->inverse_scale, stage->zero_point, bv_flip_of(stage->type));
}

static void finish(const bv_output_stage *stage, const bv_raw_sums *raw) {
    for (int64_t r = 0; r < raw->rows; r++)
        for (int64_t n = 0; n < raw->columns; n++)
            finish_one(stage, raw->sums[r * raw->stride + n], &raw->row_terms[r], raw->column + n,
                       (raw->row + r) * stage->out_stride + raw->column + n);
}

const bv_quantized_kernels bv_quantized_kernels_scalar = {
    quantize, dequantize, range, cover, flip_codes, sum_codes, finish,
};

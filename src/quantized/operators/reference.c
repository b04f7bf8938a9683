/* The formulas of the quantized operators, one element at a time. */
#include <math.h>

#include "quantized/operators/kernels.h"

static float steps_of(uint8_t code, bv_coding coding) {
    return (float)((code ^ coding.flip) - coding.zero_point);
}

static uint8_t code_of(float steps, bv_coding coding) {
    const float low = (float)(coding.lowest - coding.zero_point);
    const float high = (float)(255 - coding.zero_point);
    const float clamped = steps > high ? high : steps > low ? steps : low; /* NaN is neither */
    return (uint8_t)((lrintf(clamped) + coding.zero_point) ^ coding.flip);
}

/* ---- Lookup ---- */

static void lookup(const uint8_t table[256], const uint8_t *x, int64_t count, uint8_t *out) {
    for (int64_t i = 0; i < count; i++)
        out[i] = table[x[i]];
}

static void clamp(bv_clamping c, const uint8_t *x, int64_t count, uint8_t *out) {
    for (int64_t i = 0; i < count; i++)
        out[i] = (uint8_t)(bv_clamp(x[i] ^ c.x_flip, c.low, c.high) ^ c.out_flip);
}

const bv_lookup_kernels bv_lookup_kernels_scalar = {lookup, clamp};

/* ---- Arithmetic ---- */

static void combine(const bv_binary *binary, const uint8_t *a, const uint8_t *b, int64_t count,
                    uint8_t *out) {
    for (int64_t i = 0; i < count; i++) {
        const float p = steps_of(a[i], binary->a), q = steps_of(b[i], binary->b);
        const float y = binary->multiplies ? p * q : p * binary->a.scale + q * binary->b.scale;
        out[i] = code_of(y * binary->factor, binary->out);
    }
}

static void repeat(const uint8_t *from, bool fills, int64_t rows, int64_t columns, uint8_t *to) {
    for (int64_t r = 0; r < rows; r++)
        for (int64_t c = 0; c < columns; c++)
            *to++ = from[fills ? r : c];
}

const bv_arithmetic_kernels bv_arithmetic_kernels_scalar = {combine, repeat};

/* ---- Pooling ---- */

static uint8_t pool_window(const bv_pool_row *row, bv_span span, int64_t channel, bool averages) {
    int64_t highest = 0, sum = 0;
    for (int64_t r = 0; r < row->row_count; r++)
        for (int64_t tap = 0; tap < span.count; tap++) {
            const int64_t at = (span.first + tap * row->dilation) * row->channels + channel;
            const int code = row->rows[r][at] ^ row->coding.flip;
            highest = bv_max(highest, code);
            sum += code - row->coding.zero_point;
        }
    return averages ? code_of((float)sum * bv_pool_factor(row, span), row->coding)
                    : (uint8_t)(highest ^ row->coding.flip);
}

static void pool(const bv_pool_row *row, bool averages, uint8_t *out) {
    for (int64_t pixel = 0; pixel < row->out_width; pixel++)
        for (int64_t channel = 0; channel < row->channels; channel++)
            *out++ = pool_window(row, row->spans[pixel], channel, averages);
}

static void maximum(const bv_pool_row *row, uint8_t *out) { pool(row, false, out); }
static void average(const bv_pool_row *row, uint8_t *out) { pool(row, true, out); }

static void transpose(const uint8_t *from, int64_t from_stride, const uint8_t *from_end,
                      int64_t rows, int64_t columns, uint8_t *to, int64_t to_stride) {
    for (int64_t r = 0; r < rows; r++)
        for (int64_t c = 0; c < columns; c++)
            to[c * to_stride + r] = from[r * from_stride + c];
}

const bv_pooling_kernels bv_pooling_kernels_scalar = {maximum, average, transpose};

/* ---- Resizing ---- */

static void gather(const bv_gather *g, const uint8_t *x, const uint8_t *x_end,
                   const int64_t *offsets, int64_t rows, uint8_t *out, const uint8_t *out_end) {
    for (int64_t r = 0; r < rows; r++)
        for (int64_t pixel = 0; pixel < g->pixels; pixel++)
            for (int64_t channel = 0; channel < g->channels; channel++)
                *out++ = x[offsets[r] + g->sources[pixel] + channel];
}

static float blend(float a, float b, float weight) { return fmaf(b - a, weight, a); }

static void blend_codes(const uint8_t *left, const uint8_t *right, const float *weights,
                        int64_t count, bv_coding coding, float *steps) {
    for (int64_t i = 0; i < count; i++)
        steps[i] = blend(steps_of(left[i], coding), steps_of(right[i], coding), weights[i]);
}

static void blend_steps(const float *top, const float *bottom, float weight, int64_t count,
                        bv_coding coding, uint8_t *out, int64_t room) {
    for (int64_t i = 0; i < count; i++)
        out[i] = code_of(blend(top[i], bottom[i], weight), coding);
}

const bv_resize_kernels bv_resize_kernels_scalar = {gather, blend_codes, blend_steps};

/* The formulas of the quantized operators, one element at a time. */
#include <math.h>

#include "quantized/operators/kernels.h"

/* ---- Lookup ---- */

static void lookup(const uint8_t table[256], const uint8_t *x, int64_t rows, int64_t columns,
                   uint8_t *out, int64_t out_stride) {
    for (int64_t r = 0; r < rows; r++)
        for (int64_t c = 0; c < columns; c++)
            out[r * out_stride + c] = table[*x++];
}

static void clamp(bv_clamping c, const uint8_t *x, int64_t count, uint8_t *out) {
    for (int64_t i = 0; i < count; i++)
        out[i] = (uint8_t)(bv_clamp(x[i] ^ c.x_flip, c.low, c.high) ^ c.out_flip);
}

const bv_lookup_kernels bv_lookup_kernels_scalar = {lookup, clamp};

/* ---- Arithmetic ---- */

static void combine(const bv_binary *binary, const uint8_t *a, const uint8_t *b, int64_t count,
                    uint8_t *out) {
    for (int64_t i = 0; i < count; i++)
        out[i] = bv_combined(*binary, a[i], b[i]);
}

static void repeat(const uint8_t *from, bool fills, int64_t rows, int64_t columns, uint8_t *to) {
    for (int64_t r = 0; r < rows; r++)
        for (int64_t c = 0; c < columns; c++)
            *to++ = from[fills ? r : c];
}

static float apply_terms(const bv_scaling *s, bv_terms terms, int64_t index, float steps) {
    if (!terms.gains)
        return steps;
    if (!s->rectifies)
        return fmaf(steps, terms.gains[index], terms.offsets[index]);
    const float x = steps * s->x.scale;
    return (x < 0 ? x * terms.gains[index] : x) * (1 / s->out.scale);
}

static void scale(const bv_scaling *s, const uint8_t *x, int64_t rows, int64_t columns,
                  uint8_t *out) {
    for (int64_t r = 0; r < rows; r++)
        for (int64_t c = 0; c < columns; c++) {
            const float steps = apply_terms(s, s->of_rows, r, bv_steps_of(*x++, s->x));
            *out++ = bv_code_of(apply_terms(s, s->of_columns, c, steps), s->out);
        }
}

const bv_arithmetic_kernels bv_arithmetic_kernels_scalar = {combine, repeat, scale};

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
    return averages ? bv_code_of((float)sum * bv_pool_factor(row, span), row->coding)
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
        steps[i] = blend(bv_steps_of(left[i], coding), bv_steps_of(right[i], coding), weights[i]);
}

static void blend_steps(const float *top, const float *bottom, float weight, int64_t count,
                        bv_coding coding, uint8_t *out, int64_t room) {
    for (int64_t i = 0; i < count; i++)
        out[i] = bv_code_of(blend(top[i], bottom[i], weight), coding);
}

const bv_resize_kernels bv_resize_kernels_scalar = {gather, blend_codes, blend_steps};

/* ---- Reductions ---- */

static int code_at(const bv_rows *rows, int64_t r, int64_t c) {
    return rows->codes[r * rows->stride + c] ^ rows->flip;
}

static void add_code(bv_moments moments, int64_t index, int code) {
    moments.sums[index] += code;
    if (moments.squares)
        moments.squares[index] += code * code;
}

static void sum_rows(const bv_rows *rows, bv_moments of_rows) {
    for (int64_t r = 0; r < rows->count; r++) {
        of_rows.sums[r] = 0;
        if (of_rows.squares)
            of_rows.squares[r] = 0;
        for (int64_t c = 0; c < rows->columns; c++)
            add_code(of_rows, r, code_at(rows, r, c));
    }
}

static void sum_columns(const bv_rows *rows, bv_moments of_columns) {
    for (int64_t r = 0; r < rows->count; r++)
        for (int64_t c = 0; c < rows->columns; c++)
            add_code(of_columns, c, code_at(rows, r, c));
}

static float softmax_term(int steps, float rate) {
    const float t = fmaxf((float)steps * rate, BV_SOFTMAX_FLOOR), whole = nearbyintf(t);
    float power = bv_exp2_series[0];
    for (int n = 1; n < BV_COUNT(bv_exp2_series); n++)
        power = fmaf(power, t - whole, bv_exp2_series[n]);
    return ldexpf(power, (int)whole + BV_SOFTMAX_POINT);
}

/* Of `count` codes that are `step` apart. */
static void softmax_line(const uint8_t *codes, int64_t count, int64_t step, uint8_t flip,
                         const bv_softmax *s, uint8_t *out) {
    int64_t highest = 0, sum = 0;
    for (int64_t i = 0; i < count; i++)
        highest = bv_max(highest, codes[i * step] ^ flip);
    for (int64_t i = 0; i < count; i++) {
        s->buffer[i] = softmax_term((codes[i * step] ^ flip) - (int)highest, s->rate);
        sum += lrintf(s->buffer[i]);
    }
    for (int64_t i = 0; i < count; i++)
        out[i * step] = bv_code_of(s->buffer[i] * (s->inverse_scale / (float)sum), s->out);
}

static void softmax_rows(const bv_rows *rows, const bv_softmax *s, uint8_t *out) {
    for (int64_t at = 0; at < rows->count * rows->columns; at += rows->columns)
        softmax_line(rows->codes + at, rows->columns, 1, rows->flip, s, out + at);
}

static void softmax_columns(const bv_rows *rows, const bv_softmax *s, uint8_t *out) {
    for (int64_t c = 0; c < rows->columns; c++)
        softmax_line(rows->codes + c, rows->count, rows->stride, rows->flip, s, out + c);
}

static void select_highest(const bv_rows *row, int64_t k, int64_t *places) {
    int64_t counts[256] = {0}, ties = k;
    for (int64_t c = 0; c < row->columns; c++)
        counts[code_at(row, 0, c)]++;
    int least = 255;
    for (; counts[least] < ties; least--)
        ties -= counts[least];
    for (int64_t c = 0; c < row->columns; c++)
        if (code_at(row, 0, c) > least || (code_at(row, 0, c) == least && ties-- > 0))
            *places++ = c;
}

const bv_reduce_kernels bv_reduce_kernels_scalar = {sum_rows, sum_columns, softmax_rows,
                                                    softmax_columns, select_highest};

/* ---- Grids ---- */

typedef struct grid_point {
    float scale, zero_point, code;
    bool inside;
} grid_point;

static grid_point parameters_at(const bv_grid_run *run, int64_t i) {
    const int64_t p = run->per_element ? i : 0;
    return (grid_point){.scale = run->scales[p], .zero_point = run->zero_points[p]};
}

static grid_point nearest_point(const bv_grid_run *run, int64_t i, float x) {
    grid_point p = parameters_at(run, i);
    const float steps = run->divides ? x / p.scale : x * (1 / p.scale);
    const float code =
        run->shifts_first ? nearbyintf(steps + p.zero_point) : nearbyintf(steps) + p.zero_point;
    p.inside = code >= run->lowest && code <= run->highest;
    p.code = code >= run->highest ? run->highest : code > run->lowest ? code : run->lowest;
    return p;
}

static float value_of(grid_point p) { return (p.code - p.zero_point) * p.scale; }

static void encode(const bv_grid_run *run, const float *x, int64_t count, uint8_t *codes) {
    for (int64_t i = 0; i < count; i++)
        codes[i] = (int)nearest_point(run, i, x[i]).code & run->code_mask;
}

static void decode(const bv_grid_run *run, const uint8_t *codes, int64_t count, float *x) {
    for (int64_t i = 0; i < count; i++) {
        grid_point p = parameters_at(run, i);
        p.code = (float)((codes[i] ^ run->sign_bit) - run->sign_bit);
        x[i] = value_of(p);
    }
}

static void join(const uint8_t *pairs, int64_t count, int bits, uint8_t *joined) {
    for (int64_t i = 0; i < count; i++)
        joined[i] = (uint8_t)(pairs[2 * i] | pairs[2 * i + 1] << bits);
}

static void split(const uint8_t *joined, int64_t count, int bits, uint8_t *pairs) {
    for (int64_t i = 0; i < count; i++) {
        pairs[2 * i] = joined[i] & ((1 << bits) - 1);
        pairs[2 * i + 1] = joined[i] >> bits;
    }
}

static void snap(const bv_grid_run *run, const float *x, int64_t count, float *out, uint8_t *mask) {
    for (int64_t i = 0; i < count; i++) {
        const grid_point p = nearest_point(run, i, x[i]);
        out[i] = value_of(p);
        if (mask)
            mask[i] = p.inside;
    }
}

static void gradients(const bv_grid_run *run, const float *x, const float *grad_out, int64_t count,
                      float *grad_x, bv_gradient_sums *sums) {
    if (sums)
        *sums = (bv_gradient_sums){0};
    for (int64_t i = 0; i < count; i++) {
        const grid_point p = nearest_point(run, i, x[i]);
        grad_x[i] = p.inside ? grad_out[i] : 0;
        if (!sums)
            continue;
        const float slope = p.inside ? (value_of(p) - x[i]) * (1 / p.scale) : p.code - p.zero_point;
        sums->scale[i % BV_GRADIENT_SUMS] += grad_out[i] * slope;
        sums->clamped[i % BV_GRADIENT_SUMS] += p.inside ? 0 : grad_out[i];
    }
}

const bv_grid_kernels bv_grid_kernels_scalar = {encode, decode, join, split, snap, gradients};

#include <math.h>

#include "quantized/kernels/softmax.h"

static float softmax_term(int steps, float rate) {
    const float t = fmaxf((float)steps * rate, BV_SOFTMAX_FLOOR), whole = nearbyintf(t);
    float power = bv_exp2_series[0];
    for (int n = 1; n < BV_COUNT(bv_exp2_series); n++)
        power = fmaf(power, t - whole, bv_exp2_series[n]);
    return ldexpf(power, (int)whole + BV_SOFTMAX_POINT);
}

/* Of `count` codes that are `step` apart. */
static void softmax_line(const uint8_t *codes, int64_t count, int64_t step, uint8_t flip,
                         const bv_softmax_constants *s, uint8_t *out) {
    int64_t highest = 0, sum = 0;
    for (int64_t i = 0; i < count; i++)
        highest = bv_max(highest, codes[i * step] ^ flip);
    for (int64_t i = 0; i < count; i++) {
        s->buffer[i] = softmax_term((int)bv_min((codes[i * step] ^ flip) - highest, 0), s->rate);
        sum += lrintf(s->buffer[i]);
    }
    for (int64_t i = 0; i < count; i++)
        out[i * step] = bv_code_of(s->buffer[i] * (s->inverse_scale / (float)sum), s->out);
}

static void softmax_rows(const bv_code_rows *rows, const bv_softmax_constants *s, uint8_t *out) {
    for (int64_t at = 0; at < rows->count * rows->columns; at += rows->columns)
        softmax_line(rows->codes + at, rows->columns, 1, rows->flip, s, out + at);
}

static void softmax_columns(const bv_code_rows *rows, const bv_softmax_constants *s, uint8_t *out) {
    for (int64_t c = 0; c < rows->columns; c++)
        softmax_line(rows->codes + c, rows->count, rows->stride, rows->flip, s, out + c);
}

const bv_softmax_kernels bv_softmax_kernels_scalar = {softmax_rows, softmax_columns};

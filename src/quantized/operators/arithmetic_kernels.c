/* Elementwise arithmetic on the vector layer. */
#include "quantized/operators/codes.h"

/* `plain` says that there is no flip or ReLU to do, and that the steps fit an int32. */
BV_INLINE vu8 combine_vector(const bv_binary *binary, bool multiplies, bool plain, vu8 a, vu8 b) {
    vf32 p[4], q[4];
    to_steps(plain ? a : a ^ binary->a.flip, biased(binary->a.zero_point), p);
    to_steps(plain ? b : b ^ binary->b.flip, biased(binary->b.zero_point), q);
    BV_UNROLL
    for (int v = 0; v < 4; v++)
        p[v] = (multiplies ? p[v] * q[v] : p[v] * binary->a.scale + q[v] * binary->b.scale) *
               binary->factor;
    const vu8 codes = to_codes(p, plain, binary->out.zero_point);
    return plain ? codes : finished(codes, binary->out);
}

BV_INLINE void combine_run(bv_binary binary, bool multiplies, bool plain, const uint8_t *a,
                           const uint8_t *b, int64_t count, uint8_t *out) {
    int64_t at = 0;
    for (; at + V_BYTES <= count; at += V_BYTES)
        vu8_store(out + at,
                  combine_vector(&binary, multiplies, plain, vu8_load(a + at), vu8_load(b + at)));
    if (at < count) {
        at = vector_start(at, count);
        const vu8 p = vu8_load_part(a + at, count), q = vu8_load_part(b + at, count);
        vu8_store_part(out + at, combine_vector(&binary, multiplies, plain, p, q), count);
    }
}

static void combine(const bv_binary *binary, const uint8_t *a, const uint8_t *b, int64_t count,
                    uint8_t *out) {
    const float most = binary->multiplies ? 256 * 256 : 256 * (binary->a.scale + binary->b.scale);
    const bool plain = most * binary->factor < 0x1p30F &&
                       !(binary->a.flip | binary->b.flip | binary->out.flip | binary->out.lowest);
    if (binary->multiplies && plain)
        combine_run(*binary, true, true, a, b, count, out);
    else if (binary->multiplies)
        combine_run(*binary, true, false, a, b, count, out);
    else if (plain)
        combine_run(*binary, false, true, a, b, count, out);
    else
        combine_run(*binary, false, false, a, b, count, out);
}

/* A row's last vector runs into the next row, which is written after it. */
static void repeat(const uint8_t *from, bool fills, int64_t rows, int64_t columns, uint8_t *to) {
    const int64_t whole = (columns - 1) / V_BYTES * V_BYTES;
    if (fills) {
        for (int64_t r = 0; r < rows; r++, to += columns)
            for (int64_t c = 0, code = from[r]; c < columns; c += V_BYTES)
                vu8_store(to + c, vu8_splat((uint8_t)code));
        return;
    }
    const vu8 last = vu8_load_part(from + whole, columns - whole);
    for (int64_t r = 0; r < rows; r++)
        vu8_store(to + r * columns + whole, last);
    for (int64_t c = 0; c < whole; c += V_BYTES) {
        const vu8 codes = vu8_load(from + c);
        for (int64_t r = 0; r < rows; r++)
            vu8_store(to + r * columns + c, codes);
    }
}

BV_INLINE vf32 rectified(const bv_scaling *s, vf32 steps, vf32 slope, float inverse_scale) {
    const vf32 x = steps * s->x.scale;
    return (vf32)vi32_select(x < 0, (vi32)(x * slope), (vi32)x) * inverse_scale;
}

/* Here too a row's last vector runs into the next. */
BV_INLINE void scale_rows(bv_scaling s, bool by_row, bool by_column, bool rectifies,
                          const uint8_t *x, int64_t rows, int64_t columns, uint8_t *out) {
    const float inverse_scale = 1 / s.out.scale;
    for (int64_t r = 0, left = rows * columns; r < rows;
         r++, x += columns, out += columns, left -= columns) {
        const vf32 gain = vf32_splat(by_row ? s.of_rows.gains[r] : 0);
        const vf32 offset = vf32_splat(by_row && !rectifies ? s.of_rows.offsets[r] : 0);
        for (int64_t c = 0; c < columns; c += V_BYTES) {
            const vu8 bytes = vu8_load_part(x + c, left - c) ^ s.x.flip;
            vf32 steps[4];
            to_steps(by_column ? vu8_spread_32(bytes) : bytes, biased(s.x.zero_point), steps);
            BV_UNROLL
            for (int v = 0; v < 4; v++) {
                const int64_t at = c + v * V_LANES;
                if (rectifies)
                    steps[v] =
                        rectified(&s, steps[v], by_row ? gain : vf32_load(s.of_columns.gains + at),
                                  inverse_scale);
                if (by_row && !rectifies)
                    steps[v] = vf32_fma(steps[v], gain, offset);
                if (by_column && !rectifies)
                    steps[v] = vf32_fma(steps[v], vf32_load(s.of_columns.gains + at),
                                        vf32_load(s.of_columns.offsets + at));
            }
            const vu8 codes = finished(to_codes(steps, false, s.out.zero_point), s.out);
            vu8_store_part(out + c, by_column ? vu8_unspread_32(codes) : codes, left - c);
        }
    }
}

static void scale(const bv_scaling *s, const uint8_t *x, int64_t rows, int64_t columns,
                  uint8_t *out) {
    if (s->rectifies && s->of_rows.gains)
        scale_rows(*s, true, false, true, x, rows, columns, out);
    else if (s->rectifies)
        scale_rows(*s, false, true, true, x, rows, columns, out);
    else if (!s->of_columns.gains)
        scale_rows(*s, true, false, false, x, rows, columns, out);
    else if (!s->of_rows.gains)
        scale_rows(*s, false, true, false, x, rows, columns, out);
    else
        scale_rows(*s, true, true, false, x, rows, columns, out);
}

const bv_arithmetic_kernels BV_TIERED(bv_arithmetic_kernels) = {combine, repeat, scale};

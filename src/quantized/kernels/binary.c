#include "quantized/kernels/binary.h"

#include "quantized/kernels/codes_simd.h"

/* `plain` says that there is no flip or ReLU to do, and that the steps fit an int32. */
BV_INLINE vu8 combine_vector(const bv_binary_formula *formula, bool multiplies, bool plain, vu8 a,
                             vu8 b) {
    vf32 p[4], q[4];
    to_steps(plain ? a : a ^ formula->a.flip, biased(formula->a.zero_point), p);
    to_steps(plain ? b : b ^ formula->b.flip, biased(formula->b.zero_point), q);
    BV_UNROLL
    for (int v = 0; v < 4; v++)
        p[v] = (multiplies ? p[v] * q[v] : p[v] * formula->a.scale + q[v] * formula->b.scale) *
               formula->factor;
    const vu8 codes = to_codes(p, plain, formula->out.zero_point);
    return plain ? codes : finished(codes, formula->out);
}

BV_INLINE void combine_run(bv_binary_formula formula, bool multiplies, bool plain, const uint8_t *a,
                           const uint8_t *b, int64_t count, uint8_t *out) {
    int64_t at = 0;
    for (; at + V_BYTES <= count; at += V_BYTES)
        vu8_store(out + at,
                  combine_vector(&formula, multiplies, plain, vu8_load(a + at), vu8_load(b + at)));
    if (at < count) {
        at = vector_start(at, count);
        const vu8 p = vu8_load_part(a + at, count), q = vu8_load_part(b + at, count);
        vu8_store_part(out + at, combine_vector(&formula, multiplies, plain, p, q), count);
    }
}

static void combine(const bv_binary_formula *formula, const uint8_t *a, const uint8_t *b,
                    int64_t count, uint8_t *out) {
    const float most =
        formula->multiplies ? 256 * 256 : 256 * (formula->a.scale + formula->b.scale);
    const bool plain =
        most * formula->factor < 0x1p30F &&
        !(formula->a.flip | formula->b.flip | formula->out.flip | formula->out.lowest);
    if (formula->multiplies && plain)
        combine_run(*formula, true, true, a, b, count, out);
    else if (formula->multiplies)
        combine_run(*formula, true, false, a, b, count, out);
    else if (plain)
        combine_run(*formula, false, true, a, b, count, out);
    else
        combine_run(*formula, false, false, a, b, count, out);
}

/* A row's last vector runs into the next row, which is written after it. */
static void repeat(const uint8_t *from, bool fills, int64_t rows, int64_t columns, uint8_t *to) {
    BV_ASSERT(rows > 0 && columns > 0);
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

const bv_binary_kernels BV_TIERED(bv_binary_kernels) = {combine, repeat};

#include "quantized/kernels/softmax.h"

#include "quantized/kernels/codes_simd.h"

enum { MOST_TERMS = 16 << 10 };

BV_INLINE vf32 softmax_terms(vf32 steps, float rate) {
    /* Adding this rounds to a whole number, and leaves the exponent to add in the low bits. */
    const float shifter = 0x1.8p23F + BV_SOFTMAX_POINT;
    const vf32 t = vf32_max(steps * rate, vf32_splat(BV_SOFTMAX_FLOOR)), shifted = t + shifter;
    const vf32 fraction = t - (shifted - shifter);
    vf32 power = vf32_splat(bv_exp2_series[0]);
    BV_UNROLL
    for (int n = 1; n < BV_COUNT(bv_exp2_series); n++)
        power = vf32_fma(power, fraction, vf32_splat(bv_exp2_series[n]));
    return (vf32)((vu32)power + ((vu32)shifted << 23));
}

/* The 16-bit halves of the integers are summed apart, so that their sums fit 32 bits. */
BV_INLINE int64_t sum_terms(const bv_code_rows *rows, const uint8_t *codes, int64_t count,
                            uint8_t highest, float rate, float *terms) {
    BV_ASSERT(count <= MOST_TERMS);
    vu32 lows = {0}, highs = {0};
    for (int64_t c = 0; c < count; c += V_BYTES) {
        vf32 steps[4];
        const vu8 bytes = vu8_load_part(codes + c, rows->end - codes - c) ^ rows->flip;
        to_steps(vu8_spread_32(vu8_min(bytes, vu8_splat(highest))), biased(highest), steps);
        BV_UNROLL
        for (int v = 0; v < 4; v++) {
            const int64_t at = c + v * V_LANES;
            if (at >= count)
                break;
            const vf32 some = softmax_terms(steps[v], rate);
            vu32 whole = (vu32)vf32_round(some);
            if (count - at < V_LANES)
                whole &= (vu32)vu8_first(4 * (count - at));
            lows += whole & 0xffff;
            highs += whole >> 16;
            vf32_store(terms + at, some);
        }
    }
    return vu32_total(lows) + ((int64_t)vu32_total(highs) << 16);
}

static void softmax_rows(const bv_code_rows *given, const bv_softmax_constants *constants,
                         uint8_t *out) {
    BV_ASSERT(given->stride == given->columns);
    const bv_code_rows rows = *given;
    const bv_softmax_constants s = *constants;
    for (int64_t at = 0, end = rows.count * rows.columns; at < end; at += rows.columns) {
        const uint8_t highest = highest_of(&rows, rows.codes + at);
        int64_t sum = 0;
        for (int64_t c = 0; c < rows.columns; c += MOST_TERMS)
            sum += sum_terms(&rows, rows.codes + at + c, bv_min(rows.columns - c, MOST_TERMS),
                             highest, s.rate, s.buffer + c);
        const float factor = s.inverse_scale / (float)sum;
        for (int64_t c = 0; c < rows.columns; c += V_BYTES) {
            vf32 steps[4];
            BV_UNROLL
            for (int v = 0; v < 4; v++)
                steps[v] = vf32_load(s.buffer + c + v * V_LANES) * factor;
            const vu8 codes = vu8_unspread_32(to_codes(steps, false, s.out.zero_point));
            vu8_store_part(out + at + c, codes ^ s.out.flip, end - at - c);
        }
    }
}

/* A vector of columns at a time, each in a lane of its own. */
static void softmax_columns(const bv_code_rows *given, const bv_softmax_constants *constants,
                            uint8_t *out) {
    BV_ASSERT(given->count <= BV_LONGEST_SOFTMAX_COLUMN);
    const bv_code_rows rows = *given;
    const bv_softmax_constants s = *constants;
    for (int64_t next = 0; next < rows.columns; next += V_BYTES) {
        const int64_t c = vector_start(next, rows.columns), end = c + rows.count * rows.stride;
        vu8 highest = {0};
        for (int64_t at = c; at < end; at += rows.stride)
            highest = vu8_max(highest, load_codes(&rows, rows.codes + at, rows.columns));
        vu32 lows[4] = {0}, highs[4] = {0};
        vf32 steps[4], factors[4];
        float *terms = s.buffer;
        for (int64_t at = c; at < end; at += rows.stride, terms += V_BYTES) {
            to_steps(load_codes(&rows, rows.codes + at, rows.columns) + ~highest, biased(255),
                     steps);
            BV_UNROLL
            for (int v = 0; v < 4; v++) {
                const vf32 some = softmax_terms(steps[v], s.rate);
                lows[v] += (vu32)vf32_round(some) & 0xffff;
                highs[v] += (vu32)vf32_round(some) >> 16;
                vf32_store(terms + v * V_LANES, some);
            }
        }
        BV_UNROLL
        for (int v = 0; v < 4; v++) /* both halves are exact as floats, so their sum rounds once */
            factors[v] =
                s.inverse_scale / (vf32_from_i32((vi32)(highs[v] + (lows[v] >> 16))) * 0x1p16F +
                                   vf32_from_i32((vi32)(lows[v] & 0xffff)));
        terms = s.buffer;
        for (int64_t at = c; at < end; at += rows.stride, terms += V_BYTES) {
            BV_UNROLL
            for (int v = 0; v < 4; v++)
                steps[v] = vf32_load(terms + v * V_LANES) * factors[v];
            vu8_store_part(out + at, to_codes(steps, false, s.out.zero_point) ^ s.out.flip,
                           rows.columns);
        }
    }
}

const bv_softmax_kernels BV_TIERED(bv_softmax_kernels) = {softmax_rows, softmax_columns};

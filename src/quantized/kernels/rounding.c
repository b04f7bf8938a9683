/* rounding_reference.c on the vector layer. */
#include "quantized/kernels/rounding.h"

#include "simd/codes.h"
#include "simd/math.h"

/* Of the `count` channels from c. Vectors past them are 0. */
BV_INLINE void load_scaled(const float *x, const float *factors, int64_t c, int64_t count,
                           vf32 values[4]) {
    V_EACH(v, 4) {
        const int64_t at = c + v * V_LANES;
        values[v] = count > v * V_LANES
                        ? vf32_load_part(x + at, count - v * V_LANES) * vf32_load(factors + at)
                        : (vf32){0};
    }
}

BV_INLINE vu8 round_some(const bv_float_rows *rows, const float *x, int64_t c, int64_t count,
                         vf32 *nothing) {
    vf32 steps[4];
    vi32 codes[4];
    load_scaled(x, rows->factors, c, count, steps);
    V_EACH(v, 4) {
        nothing[v] = vf32_fma(steps[v], (vf32){0}, nothing[v]);
        codes[v] = vf32_round_any(steps[v]) + vi32_load(rows->zero_points + c + v * V_LANES);
    }
    return vu8_pack(codes) ^ rows->flip;
}

static bool round_rows(const bv_float_rows *given) {
    const bv_float_rows rows = *given;
    vf32 nothing[4] = {0}; /* or NaN */
    for (int64_t r = 0; r < rows.rows; r++) {
        const float *x = rows.x + r * rows.stride;
        uint8_t *to = rows.to + r * rows.to_stride;
        int64_t c = 0;
        for (; c + V_BYTES <= rows.channels; c += V_BYTES)
            vu8_store(to + c, round_some(&rows, x, c, V_BYTES, nothing));
        if (c < rows.channels)
            vu8_store_part(to + c, round_some(&rows, x, c, rows.channels - c, nothing),
                           rows.to_end - to - c);
    }
    return !vu8_signs((vu8)vf32_is_nan(nothing[0] + nothing[1] + nothing[2] + nothing[3]));
}

/* Lanes that together hold a row's extremes. As integers, the bits of floats of either sign order
 * their magnitudes, with NaN above all. So the signed maximum finds the highest value, the unsigned
 * one the lowest, and one of them any NaN. */
BV_INLINE void find_extremes(const bv_float_rows *rows, const float *x, vf32 *low, vf32 *high) {
    vi32 highest = {0};
    vu32 lowest = (vu32){0} + 0x80000000U;
    int64_t c = 0;
#pragma GCC unroll 2
    for (; c < rows->channels; c += V_LANES) {
        const vf32 value = vf32_load_part(x + c, rows->channels - c) * vf32_load(rows->factors + c);
        highest = vi32_max(highest, (vi32)value);
        lowest = vu32_max(lowest, (vu32)value);
    }
    *low = (vf32)lowest;
    *high = (vf32)highest;
}

static bv_value_range range_of(const bv_float_rows *given) {
    const bv_float_rows rows = *given;
    vf32 lows = -(vf32){0}, highs = {0}, low, high;
    for (int64_t r = 0; r < rows.rows; r++) {
        find_extremes(&rows, rows.x + r * rows.stride, &low, &high);
        lows = (vf32)vu32_max((vu32)lows, (vu32)low);
        highs = (vf32)vi32_max((vi32)highs, (vi32)high);
    }
    bv_value_range range = {0, 0, true};
    for (int lane = 0; lane < V_LANES; lane++)
        range = (bv_value_range){lows[lane] < range.low ? lows[lane] : range.low,
                                 highs[lane] > range.high ? highs[lane] : range.high,
                                 range.finite && isfinite(lows[lane]) && isfinite(highs[lane])};
    return range;
}

/* bv_qparams_of_pixel for a vector of rows. A transposition does all their reductions at once. */
BV_INLINE void choose_qparams(vf32 *lows, vf32 *highs, int top_code, vf32 *scales, vf32 *inverses,
                              vi32 *zeros) {
    vf32_transpose(lows);
    vf32_transpose(highs);
    vf32 low = lows[0], high = highs[0];
    V_EACH(i, V_LANES - 1) {
        low = (vf32)vu32_max((vu32)low, (vu32)lows[i + 1]);
        high = (vf32)vi32_max((vi32)high, (vi32)highs[i + 1]);
    }
    const vf32 width = high - low,
               scale = vf32_max(width, vf32_splat(0x1p-100F)) * (1 / (float)top_code);
    const vi32 is_finite = width < INFINITY;
    *inverses = 1 / scale;
    *scales = vf32_select(is_finite, scale, vf32_splat(NAN));
    *zeros = vf32_round_any(-low * *inverses) & is_finite;
}

BV_INLINE vu8 round_scaled(const bv_float_rows *rows, const float *x, int64_t c, int64_t count,
                           float inverse_scale, int32_t zero_point) {
    vf32 steps[4];
    load_scaled(x, rows->factors, c, count, steps);
    V_EACH(v, 4) steps[v] *= inverse_scale;
    return vu8_unspread_32(vu8_round_pack(steps, (int16_t)zero_point)) ^ rows->flip;
}

static void round_by_row(const bv_float_rows *given, int top_code, bv_qparams *qparams) {
    const bv_float_rows rows = *given;
    BV_ASSERT(rows.rows <= BV_MOST_RANGED_ROWS);
    for (int64_t first = 0; first < rows.rows; first += V_LANES) {
        const int64_t count = bv_min(V_LANES, rows.rows - first);
        vf32 lows[V_LANES], highs[V_LANES], scales, inverses;
        vi32 zeros;
        for (int64_t i = 0; i < count; i++)
            find_extremes(&rows, rows.x + (first + i) * rows.stride, &lows[i], &highs[i]);
        for (int64_t i = count; i < V_LANES; i++)
            lows[i] = highs[i] = (vf32){0};
        choose_qparams(lows, highs, top_code, &scales, &inverses, &zeros);
        for (int64_t i = 0; i < count; i++) {
            const float *x = rows.x + (first + i) * rows.stride;
            uint8_t *to = rows.to + (first + i) * rows.to_stride;
            qparams[first + i] = bv_qparams_of(scales[i], zeros[i], 0);
            int64_t c = 0;
            for (; c + V_BYTES <= rows.channels; c += V_BYTES)
                vu8_store(to + c, round_scaled(&rows, x, c, V_BYTES, inverses[i], zeros[i]));
            if (c < rows.channels)
                vu8_store_part(to + c,
                               round_scaled(&rows, x, c, rows.channels - c, inverses[i], zeros[i]),
                               rows.to_end - to - c);
        }
    }
}

const bv_rounding_kernels BV_TIERED(bv_rounding_kernels) = {round_rows, range_of, round_by_row};

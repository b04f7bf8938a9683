#include "quantized/kernels/quantize.h"

#include "simd/simd.h"

enum { INFINITY_BITS = 0x7f800000, MAGNITUDE_BITS = 0x7fffffff };

/* Clamps before it converts, since the conversion of a huge value has the wrong sign on x86. */
BV_INLINE vi32 to_codes(vf32 steps, vi32 zero_point) {
    const vf32 low = vf32_from_i32(-zero_point), high = vf32_from_i32(255 - zero_point);
    return vf32_round(vf32_min(vf32_max(steps, low), high)) + zero_point;
}

/* Up to V_BYTES elements from `at`. */
BV_INLINE void quantize_vectors(const float *x, int64_t at, int64_t count, bv_qparams_run run,
                                vf32 scale, vf32 inverse, vi32 zero_point, uint8_t *codes) {
    vi32 lanes[4] = {0};
    BV_UNROLL
    for (int v = 0; v < 4; v++) {
        const int64_t i = at + v * V_LANES, left = count - v * V_LANES;
        if (left <= 0)
            break;
        if (run.per_element) {
            scale = vf32_load_part(run.scales + i, left);
            inverse = 1 / scale;
            zero_point = (vi32)vf32_load_part(run.zero_points + i, left);
        }
        const vf32 values = vf32_load_part(x + i, left);
        lanes[v] = to_codes(run.divide ? values / scale : values * inverse, zero_point);
    }
    vu8_store_part(codes + at, vu8_pack(lanes) ^ run.flip, count);
}

BV_INLINE void quantize_run(const float *x, int64_t count, bv_qparams_run run, bool per_element,
                            bool divide, uint8_t *codes) {
    run.per_element = per_element;
    run.divide = divide;
    const vf32 scale = vf32_splat(run.scales[0]), inverse = vf32_splat(1 / run.scales[0]);
    const vi32 zero_point = vi32_splat(run.zero_points[0]);
    int64_t at = 0;
    for (; at + V_BYTES <= count; at += V_BYTES)
        quantize_vectors(x, at, V_BYTES, run, scale, inverse, zero_point, codes);
    if (at < count)
        quantize_vectors(x, at, count - at, run, scale, inverse, zero_point, codes);
}

static void quantize(const float *x, int64_t count, const bv_qparams_run *run, uint8_t *codes) {
    BV_ASSERT(run->zero_points[0] >= 0 && run->zero_points[0] <= 255);
    if (run->per_element && run->divide)
        quantize_run(x, count, *run, true, true, codes);
    else if (run->per_element)
        quantize_run(x, count, *run, true, false, codes);
    else if (run->divide)
        quantize_run(x, count, *run, false, true, codes);
    else
        quantize_run(x, count, *run, false, false, codes);
}

BV_INLINE void dequantize_run(const uint8_t *codes, int64_t count, bv_qparams_run run,
                              bool per_element, float *x) {
    const vf32 scale = vf32_splat(run.scales[0]);
    const vi32 zero_point = vi32_splat(run.zero_points[0]), flip = vi32_splat(run.flip);
    int64_t i = 0;
    for (; i + V_LANES <= count; i += V_LANES) {
        const vi32 steps = (vi32_load_u8(codes + i) ^ flip) -
                           (per_element ? vi32_load(run.zero_points + i) : zero_point);
        vf32_store(x + i, vf32_from_i32(steps) * (per_element ? vf32_load(run.scales + i) : scale));
    }
    for (; i < count; i++)
        x[i] = (float)((codes[i] ^ run.flip) - run.zero_points[per_element ? i : 0]) *
               run.scales[per_element ? i : 0];
}

static void dequantize(const uint8_t *codes, int64_t count, const bv_qparams_run *run, float *x) {
    if (run->per_element)
        dequantize_run(codes, count, *run, true, x);
    else
        dequantize_run(codes, count, *run, false, x);
}

/* On the floats' bits: the signed maximum is the highest value, and the unsigned one the lowest if
 * any is negative. Unlike the float instructions these take one cycle, and cannot miss a NaN. */
static bv_value_range range(const float *x, int64_t count) {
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
    return (bv_value_range){.low = low > MAGNITUDE_BITS ? bv_bits_float(low) : 0,
                            .high = bv_bits_float((uint32_t)high),
                            .finite =
                                high < INFINITY_BITS && (low & MAGNITUDE_BITS) < INFINITY_BITS};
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

const bv_quantize_kernels BV_TIERED(bv_quantize_kernels) = {
    quantize, dequantize, range, cover, flip_codes, sum_codes,
};

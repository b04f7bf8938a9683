/* Depthwise sums of a vector of bytes. Products are of 16-bit values, so none saturates. */
#include "quantized/depthwise_kernel.h"

#include "quantized/output_tile.h"
#include "simd/words.h"

#ifdef __aarch64__

enum { WIDEST_GROUP = 1 }; /* the matrix kernels have cheaper products here */

BV_INLINE void add_group_tap(vu32 sums[4], vu8 x, int group, const int16_t *weights) {}

BV_INLINE void add_tap(vu32 sums[4], vu8 x, int16x8_t low_weights, int16x8_t high_weights) {
    const int16x8_t low = (int16x8_t)vmovl_u8(vget_low_u8(x)), high = (int16x8_t)vmovl_high_u8(x);
    sums[0] = (vu32)vmlal_s16((int32x4_t)sums[0], vget_low_s16(low), vget_low_s16(low_weights));
    sums[1] = (vu32)vmlal_high_s16((int32x4_t)sums[1], low, low_weights);
    sums[2] = (vu32)vmlal_s16((int32x4_t)sums[2], vget_low_s16(high), vget_low_s16(high_weights));
    sums[3] = (vu32)vmlal_high_s16((int32x4_t)sums[3], high, high_weights);
}

BV_INLINE void add_taps(vu32 sums[4], vu8 a, vu8 b, bool both, const int16_t *weights) {
    const int16x8x2_t low = vld2q_s16(weights), high = vld2q_s16(weights + V_BYTES);
    add_tap(sums, a, low.val[0], high.val[0]);
    if (both)
        add_tap(sums, b, low.val[1], high.val[1]);
}

#else

enum { WIDEST_GROUP = 16 };

/* Each two inputs are widened and broadcast within their 128 bits, by one shuffle. */
BV_INLINE void add_group_tap(vu32 sums[4], vu8 x, int group, const int16_t *weights) {
    BV_UNROLL
    for (int input = 0; input < 16; input += 2) {
        const vu8 picks = (vu8)((vu32){0} + (0x80018000U + 0x10001U * input));
        const vi16 pair = (vi16)vu8_shuffle_16(x, picks);
        BV_UNROLL
        for (int v = 0; v < group / 4; v++, weights += V_BYTES / 2) {
            vu32 *to = &sums[input / group * (group / 4) + v];
            *to = vi16_dot_add(*to, pair, (vi16)vu8_load(weights));
        }
    }
}

BV_INLINE void add_taps(vu32 sums[4], vu8 a, vu8 b, bool both, const int16_t *weights) {
    const vu8 zeros = {0};
    const vu8 halves[2] = {vu8_zip_low(a, b), vu8_zip_high(a, b)};
    BV_UNROLL
    for (int v = 0; v < 4; v++) {
        const vu8 pairs =
            v % 2 ? vu8_zip_high(halves[v / 2], zeros) : vu8_zip_low(halves[v / 2], zeros);
        sums[v] = vi16_dot_add(sums[v], (vi16)pairs, (vi16)vu8_load(weights + v * V_BYTES / 2));
    }
}

#endif

BV_INLINE void sum_pixel(const uint8_t *const *taps, int64_t count, int group, int64_t at,
                         uint8_t flip, const int16_t *weights, vu32 sums[4]) {
    if (WIDEST_GROUP > 1 && group > 1) {
        for (int64_t tap = 0; tap < count; tap++, weights += group * V_BYTES)
            add_group_tap(sums, vu8_load(taps[tap] + at) ^ flip, group, weights);
        return;
    }
#pragma GCC unroll 4
    for (int64_t tap = 0; tap + 1 < count; tap += 2)
        add_taps(sums, vu8_load(taps[tap] + at) ^ flip, vu8_load(taps[tap + 1] + at) ^ flip, true,
                 weights + tap * V_BYTES);
    if (count % 2)
        add_taps(sums, vu8_load(taps[count - 1] + at) ^ flip, (vu8){0}, false,
                 weights + (count - 1) * V_BYTES);
}

BV_INLINE void sum_runs(const bv_depthwise_strip *strip, int group, uint32_t *to) {
    for (int64_t run = 0; run < strip->runs; run++)
        for (int64_t pixel = 0; pixel < strip->run_pixels[run]; pixel++, to += V_BYTES) {
            vu32 sums[4] = {0};
            sum_pixel(strip->run_taps + run * strip->taps, strip->taps, group,
                      strip->channel + pixel * strip->step, strip->flip, strip->weights, sums);
            vu32_store_unzipped(to, sums);
        }
}

static void sum(const bv_depthwise_strip *strip, uint32_t *to) {
    if (strip->group == 1)
        sum_runs(strip, 1, to);
    else if (strip->group == 4)
        sum_runs(strip, 4, to);
    else if (strip->group == 8)
        sum_runs(strip, 8, to);
    else
        sum_runs(strip, 16, to);
}

/* The structs come by value, so that stores to the output cannot be thought to change them. */
BV_INLINE void make_codes(bv_depthwise_strip strip, bv_output_stage stage, const strip_terms *terms,
                          char *out, int64_t columns, int64_t taps, uint8_t flip) {
    for (int64_t run = 0; run < strip.runs; run++, strip.run_taps += taps) {
        const int64_t end = strip.channel + strip.run_pixels[run] * strip.step;
        for (int64_t at = strip.channel; at < end; at += strip.step, out += stage.out_stride) {
            vu32 sums[4] = {0};
            vf32 y[4];
            sum_pixel(strip.run_taps, taps, 1, at, flip, strip.weights, sums);
            to_values(terms, sums, 4, 4, y);
            to_steps(&stage, terms, 4, y);
            vu8_store_part(out,
                           vu8_round_pack(y, (int16_t)stage.zero_point) ^ bv_flip_of(stage.type),
                           columns);
        }
    }
}

static void to_codes(const bv_depthwise_strip *strip, const bv_output_stage *stage,
                     const bv_raw_sums *place) {
    strip_terms terms;
    set_bounds(stage, BV_U8, &terms);
    scale_terms(&stage->columns, place->row_terms, place->column, 4, &terms);
    zip_lanes(terms.offsets);
    zip_lanes(terms.scales);
    zip_lanes(terms.bias);
    char *out = stage->out + place->row * stage->out_stride + place->column;
    if (strip->taps == 9 && !strip->flip)
        make_codes(*strip, *stage, &terms, out, place->columns, 9, 0);
    else if (!strip->flip)
        make_codes(*strip, *stage, &terms, out, place->columns, strip->taps, 0);
    else
        make_codes(*strip, *stage, &terms, out, place->columns, strip->taps, 0x80);
}

const bv_depthwise_kernel BV_TIERED(bv_depthwise_kernel) = {sum, to_codes, V_BYTES, WIDEST_GROUP};

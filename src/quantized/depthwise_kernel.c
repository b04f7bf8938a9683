/* Depthwise sums of a vector of bytes. Products are of 16-bit values, so none saturates. */
#include "quantized/depthwise_kernel.h"

#include "simd/words.h"

#ifdef __aarch64__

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

BV_INLINE void add_taps(vu32 sums[4], vu8 a, vu8 b, bool both, const int16_t *weights) {
    const vu8 zeros = {0};
    const vu8 halves[2] = {vu8_zip_low(a, both ? b : zeros), vu8_zip_high(a, both ? b : zeros)};
    BV_UNROLL
    for (int v = 0; v < 4; v++) {
        const vu8 pairs =
            v % 2 ? vu8_zip_high(halves[v / 2], zeros) : vu8_zip_low(halves[v / 2], zeros);
        sums[v] = vi16_dot_add(sums[v], (vi16)pairs, (vi16)vu8_load(weights + v * V_BYTES / 2));
    }
}

#endif

BV_INLINE void add_taps_at(const bv_depthwise_strip *strip, int64_t r, int64_t tap, bool both,
                           vu32 sums[4]) {
    const uint8_t *const *pixels = strip->pixels + tap * strip->rows + r;
    const vu8 a = vu8_load(pixels[0] + strip->channel) ^ strip->flip;
    const vu8 b = both ? vu8_load(pixels[strip->rows] + strip->channel) ^ strip->flip : a;
    add_taps(sums, a, b, both, strip->weights + tap * V_BYTES);
}

BV_INLINE void sum_rows(bv_depthwise_strip strip, int64_t taps, uint8_t flip) {
    strip.flip = flip;
    for (int64_t r = 0; r < strip.rows; r++) {
        vu32 sums[4] = {0};
#pragma GCC unroll 4
        for (int64_t tap = 0; tap + 1 < taps; tap += 2)
            add_taps_at(&strip, r, tap, true, sums);
        if (taps % 2)
            add_taps_at(&strip, r, taps - 1, false, sums);
        vu32_store_unzipped(strip.sums + r * V_BYTES, sums);
    }
}

static void sum(const bv_depthwise_strip *strip) {
    if (strip->taps == 9 && !strip->flip)
        sum_rows(*strip, 9, 0);
    else if (strip->taps == 9)
        sum_rows(*strip, 9, 0x80);
    else if (!strip->flip)
        sum_rows(*strip, strip->taps, 0);
    else
        sum_rows(*strip, strip->taps, 0x80);
}

const bv_depthwise_kernel BV_TIERED(bv_depthwise_kernel) = {sum, V_BYTES};

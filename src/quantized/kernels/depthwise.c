/* Depthwise sums of a vector of bytes. Products are of 16-bit values, or VNNI's, so none saturates.
 */
#include "quantized/kernels/depthwise.h"

#include "quantized/kernels/qgemm_epilogue.h"
#include "simd/dot.h"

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
    vu8 halves[2], pairs[2];
    vu8_interleave(a, b, halves);
    BV_UNROLL
    for (int v = 0; v < 4; v++) {
        vu8_interleave(halves[v / 2], (vu8){0}, pairs);
        sums[v] =
            vi16_dot_add(sums[v], (vi16)pairs[v % 2], (vi16)vu8_load(weights + v * V_BYTES / 2));
    }
}

#endif

#ifdef V_HAS_BYTE_DOT

enum { TAKES_BYTES = true };

BV_INLINE void add_four_taps(vu32 sums[4], const vu8 x[4], const char *weights) {
    vu8 first[2], second[2];
    vu8_interleave(x[0], x[1], first);
    vu8_interleave(x[2], x[3], second);
    BV_UNROLL
    for (int v = 0; v < 4; v++) {
        vi32 fours[2];
        vu16_interleave((vu16)first[v / 2], (vu16)second[v / 2], fours);
        sums[v] = vu8_dot_add(sums[v], (vu8)fours[v % 2], vu8_load(weights + v * V_BYTES));
    }
}

#else

enum { TAKES_BYTES = false };

BV_INLINE void add_four_taps(vu32 sums[4], const vu8 x[4], const char *weights) {}

#endif

/* What a vector of outputs reads. With `halves`, it is of two pixels. */
typedef struct window {
    const uint8_t *const *taps;
    int64_t count, at, second_at;
    bool halves;
    uint8_t flip;
} window;

BV_INLINE vu8 load_tap(window w, int64_t tap) {
    const uint8_t *x = w.taps[tap];
    return (w.halves ? vu8_load_halves(x + w.at, x + w.second_at) : vu8_load(x + w.at)) ^ w.flip;
}

BV_INLINE void sum_in_bytes(window w, const char *weights, vu32 sums[4]) {
    int64_t tap = 0;
#pragma GCC unroll 2
    for (; tap + 4 <= w.count; tap += 4) {
        const vu8 x[4] = {load_tap(w, tap), load_tap(w, tap + 1), load_tap(w, tap + 2),
                          load_tap(w, tap + 3)};
        add_four_taps(sums, x, weights + tap * V_BYTES);
    }
    if (w.count - tap == 1) { /* as for every odd square */
        const vu8 x[4] = {load_tap(w, tap)};
        add_four_taps(sums, x, weights + tap * V_BYTES);
    } else if (tap < w.count) {
        const vu8 x[4] = {load_tap(w, tap), load_tap(w, tap + 1), load_tap(w, w.count - 1)};
        add_four_taps(sums, x, weights + tap * V_BYTES);
    }
}

BV_INLINE void sum_window(window w, bv_depthwise_form form, const char *packed, vu32 sums[4]) {
    const int16_t *weights = (const int16_t *)packed;
    if (TAKES_BYTES && form.in_bytes) {
        sum_in_bytes(w, packed, sums);
        return;
    }
    if (WIDEST_GROUP > 1 && form.group > 1) {
        for (int64_t tap = 0; tap < w.count; tap++, weights += form.group * V_BYTES)
            add_group_tap(sums, load_tap(w, tap), form.group, weights);
        return;
    }
#pragma GCC unroll 4
    for (int64_t tap = 0; tap + 1 < w.count; tap += 2)
        add_taps(sums, load_tap(w, tap), load_tap(w, tap + 1), true, weights + tap * V_BYTES);
    if (w.count % 2)
        add_taps(sums, load_tap(w, w.count - 1), (vu8){0}, false,
                 weights + (w.count - 1) * V_BYTES);
}

BV_INLINE void sum_runs(const bv_depthwise_strip *strip, int group, bool in_bytes, uint32_t *to) {
    for (int64_t run = 0; run < strip->runs; run++)
        for (int64_t pixel = 0; pixel < strip->run_pixels[run]; pixel++, to += V_BYTES) {
            const window w = {.taps = strip->run_taps + run * strip->taps,
                              .count = strip->taps,
                              .at = strip->channel + pixel * strip->step,
                              .flip = strip->flip};
            vu32 sums[4] = {0};
            sum_window(w, (bv_depthwise_form){group, in_bytes}, strip->weights, sums);
            vu32_store_unzipped(to, sums);
        }
}

static void sum(const bv_depthwise_strip *strip, uint32_t *to) {
    if (TAKES_BYTES && strip->form.in_bytes)
        sum_runs(strip, 1, true, to);
    else if (strip->form.group == 1)
        sum_runs(strip, 1, false, to);
    else if (strip->form.group == 4)
        sum_runs(strip, 4, false, to);
    else if (strip->form.group == 8)
        sum_runs(strip, 8, false, to);
    else
        sum_runs(strip, 16, false, to);
}

/* The structs come by value, so that stores to the output cannot be thought to change them. */
BV_INLINE void make_codes(bv_depthwise_strip strip, bv_qgemm_epilogue epilogue,
                          const strip_terms *terms, char *out, int64_t columns, bool in_bytes,
                          window w) {
    for (int64_t run = 0; run < strip.runs; run++, w.taps += w.count) {
        const int64_t end = strip.channel + strip.run_pixels[run] * strip.step;
        for (w.at = strip.channel; w.at < end; w.at += strip.step, out += epilogue.out_stride) {
            /* A run's odd pixel is in both halves. */
            const bool has_second = w.halves && w.at + strip.step < end;
            w.second_at = has_second ? w.at + strip.step : w.at;
            vu32 sums[4] = {terms->starts[0], terms->starts[1], terms->starts[2], terms->starts[3]};
            vf32 y[4];
            sum_window(w, (bv_depthwise_form){1, in_bytes}, strip.weights, sums);
            to_values(terms, sums, 4, 4, y);
            to_steps(&epilogue, terms, 4, y);
            const vu8 codes =
                vu8_round_pack(y, (int16_t)epilogue.zero_point) ^ bv_flip_of(epilogue.type);
            char *second = has_second ? out + epilogue.out_stride : out;
            if (w.halves)
                vu8_store_halves(out, second, codes, columns);
            else
                vu8_store_part(out, codes, columns);
            w.at = w.second_at;
            out = second;
        }
    }
}

BV_INLINE void to_codes_as(const bv_depthwise_strip *strip, const bv_qgemm_epilogue *epilogue,
                           const bv_raw_sums *place, bool in_bytes, bool halves) {
    strip_terms terms;
    set_bounds(epilogue, BV_U8, &terms);
    scale_terms(&epilogue->columns, place->row_terms, place->column, 4, &terms);
    for (int v = 2; v < 4 && halves; v++) {
        terms.starts[v] = terms.starts[v - 2];
        terms.scales[v] = terms.scales[v - 2];
        terms.bias[v] = terms.bias[v - 2];
    }
    zip_lanes(terms.starts);
    zip_lanes(terms.scales);
    zip_lanes(terms.bias);
    char *out = epilogue->out + place->row * epilogue->out_stride + place->column;
    window w = {.taps = strip->run_taps, .count = strip->taps, .halves = halves};
    if (strip->flip) {
        w.flip = 0x80;
        make_codes(*strip, *epilogue, &terms, out, place->columns, in_bytes, w);
    } else if (w.count == 9) {
        w.count = 9; /* as a constant */
        make_codes(*strip, *epilogue, &terms, out, place->columns, in_bytes, w);
    } else {
        make_codes(*strip, *epilogue, &terms, out, place->columns, in_bytes, w);
    }
}

static void to_codes(const bv_depthwise_strip *strip, const bv_qgemm_epilogue *epilogue,
                     const bv_raw_sums *place) {
    const bool in_bytes = TAKES_BYTES && strip->form.in_bytes;
    if (in_bytes && place->columns <= V_BYTES / 2)
        to_codes_as(strip, epilogue, place, true, true);
    else if (in_bytes)
        to_codes_as(strip, epilogue, place, true, false);
    else if (place->columns <= V_BYTES / 2)
        to_codes_as(strip, epilogue, place, false, true);
    else
        to_codes_as(strip, epilogue, place, false, false);
}

const bv_depthwise_kernel BV_TIERED(bv_depthwise_kernel) = {sum, to_codes, V_BYTES, WIDEST_GROUP,
                                                            TAKES_BYTES};

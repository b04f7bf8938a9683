#include "quantized/kernels/resize.h"

#include "quantized/kernels/codes_simd.h"

enum { LARGE_PIXEL = 384 }; /* worth a call to memcpy */

/* By moves of `unit` bytes, a quad or a vector. Each pixel's last move overlaps the one before. */
BV_INLINE void copy_pixels(bv_pixel_gather g, size_t unit, const uint8_t *row, uint8_t *out) {
    BV_ASSERT(g.channels >= (int64_t)unit);
    const int64_t last = g.channels - (int64_t)unit;
    for (int64_t pixel = 0; pixel < g.pixels; pixel++, out += g.channels) {
        const uint8_t *from = row + g.sources[pixel];
        for (int64_t c = 0; c < last; c += (int64_t)unit)
            if (unit == V_BYTES)
                vu8_store(out + c, vu8_load(from + c));
            else
                quad_store(out + c, quad_load(from + c));
        if (unit == V_BYTES)
            vu8_store(out + last, vu8_load(from + last));
        else
            quad_store(out + last, quad_load(from + last));
    }
}

BV_INLINE void shuffle_pixels(bv_pixel_gather g, const uint8_t *row, int64_t readable, uint8_t *out,
                              int64_t room) {
    const bv_byte_shuffle *s = g.shuffles, *end = s + g.shuffle_count, *whole = end;
    while (whole > s &&
           (whole[-1].from + QUAD_BYTES > readable || whole[-1].to + QUAD_BYTES > room))
        whole--;
    for (; s < whole; s++)
        quad_store(out + s->to, quad_shuffle(quad_load(row + s->from), quad_load(s->picks)));
    for (; s < end; s++) {
        const int64_t count = (s + 1 < end ? s[1].to : g.pixels * g.channels) - s->to;
        for (int64_t i = 0; i < count; i++)
            out[s->to + i] = row[s->from + s->picks[i]];
    }
}

static void gather(const bv_pixel_gather *given, const uint8_t *x, const uint8_t *x_end,
                   const int64_t *offsets, int64_t rows, uint8_t *out, const uint8_t *out_end) {
    BV_ASSERT(given->channels >= QUAD_BYTES || given->shuffle_count > 0);
    const bv_pixel_gather g = *given;
    for (int64_t r = 0; r < rows; r++, out += g.pixels * g.channels) {
        const uint8_t *row = x + offsets[r];
        if (g.channels < QUAD_BYTES)
            shuffle_pixels(g, row, x_end - row, out, out_end - out);
        else if (g.channels >= LARGE_PIXEL)
            for (int64_t pixel = 0; pixel < g.pixels; pixel++)
                memcpy(out + pixel * g.channels, row + g.sources[pixel], g.channels);
        else if (g.channels >= V_BYTES)
            copy_pixels(g, V_BYTES, row, out);
        else
            copy_pixels(g, QUAD_BYTES, row, out);
    }
}

BV_INLINE vf32 blend(vf32 a, vf32 b, vf32 weight) { return vf32_fma(b - a, weight, a); }

static void blend_codes(const uint8_t *left, const uint8_t *right, const float *weights,
                        int64_t count, bv_qparams qparams, float *steps) {
    for (int64_t at = 0; at < count; at += V_BYTES) {
        vf32 a[4], b[4];
        to_steps(vu8_spread_32(vu8_load(left + at) ^ qparams.flip), biased(qparams.zero_point), a);
        to_steps(vu8_spread_32(vu8_load(right + at) ^ qparams.flip), biased(qparams.zero_point), b);
        BV_UNROLL
        for (int v = 0; v < 4; v++)
            vf32_store(steps + at + v * V_LANES,
                       blend(a[v], b[v], vf32_load(weights + at + v * V_LANES)));
    }
}

static void blend_steps(const float *top, const float *bottom, float weight, int64_t count,
                        bv_qparams qparams, uint8_t *out, int64_t room) {
    BV_ASSERT(room >= count);
    for (int64_t at = 0; at < count; at += V_BYTES) {
        vf32 steps[4];
        BV_UNROLL
        for (int v = 0; v < 4; v++)
            steps[v] = blend(vf32_load(top + at + v * V_LANES),
                             vf32_load(bottom + at + v * V_LANES), vf32_splat(weight));
        const vu8 codes = to_codes(steps, true, qparams.zero_point);
        vu8_store_part(out + at, vu8_unspread_32(codes) ^ qparams.flip, room - at);
    }
}

const bv_resize_kernels BV_TIERED(bv_resize_kernels) = {gather, blend_codes, blend_steps};

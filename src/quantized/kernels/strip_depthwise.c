/* A register tile is a run of outputs along a row, by one vector of channels, as in
 * dense/kernels/depthwise.c. Here pixels lie a constant apart, so addresses cost nothing. */
#include "quantized/kernels/strip_depthwise.h"

#include "dense/kernels/activate.h"
#include "dense/panels.h"
#include "simd/codes.h"
#include "simd/parts.h"

enum { RUN = 7, WIDEST = 5, VECTORS = 4, PIXEL_FLOATS = VECTORS * V_LANES };

/* A run's window, cut to the lines inside the image. */
typedef struct window {
    uintptr_t x;                   /* its first column, which may be in the padding */
    const float *weights[VECTORS]; /* of its first line */
    const float *bias;
    int64_t lines, line_bytes, vectors;
    uint32_t inside; /* a bit for each column */
    bv_activation activation;
} window;

/* Columns with a bit in `sure` are known to be inside. */
BV_INLINE void add_line(uintptr_t x, const float *taps, uint32_t inside, uint32_t sure, int width,
                        int stride, vf32 *sums) {
    vf32 weights[WIDEST];
    V_EACH(j, width) weights[j] = vf32_load(taps + j * BV_PANEL);
    __asm__ volatile("" : "+r"(inside)); /* or the compiler keeps each bit apart, in memory */
    V_EACH(column, (RUN - 1) * stride + width) {
        if (!(sure >> column & 1) && !(inside >> column & 1))
            continue;
        // NOLINTNEXTLINE(performance-no-int-to-ptr)
        const vf32 value = vf32_load((const float *)(x + column * PIXEL_FLOATS * sizeof(float)));
        V_EACH(i, RUN) {
            if (column >= i * stride && column < i * stride + width)
                sums[i] = vf32_fma(value, weights[column - i * stride], sums[i]);
        }
    }
}

BV_INLINE void convolve_run(const window *w, uint32_t sure, int width, int stride,
                            vf32 values[][RUN]) {
    const bv_activation a = w->activation;
    for (int64_t v = 0; v < w->vectors; v++) {
        vf32 sums[RUN];
        V_EACH(i, RUN) sums[i] = vf32_load(w->bias + v * V_LANES);
        uintptr_t x = w->x + v * V_BYTES;
        const float *taps = w->weights[v];
        for (int64_t line = 0; line < w->lines; line++, x += w->line_bytes)
            add_line(x, taps + line * width * BV_PANEL, w->inside, sure, width, stride, sums);
        if (a.kind == BV_ACTIVATION_CLAMP)
            vf32_group_activate(BV_ACTIVATION_CLAMP, a.alpha, a.beta, sums, RUN);
        else if (a.kind == BV_ACTIVATION_HARD_SWISH)
            vf32_group_activate(BV_ACTIVATION_HARD_SWISH, a.alpha, a.beta, sums, RUN);
        V_EACH(i, RUN) values[v][i] = sums[i];
    }
    if (a.kind != BV_ACTIVATION_CLAMP && a.kind != BV_ACTIVATION_HARD_SWISH)
        activate_vectors(a, values[0], w->vectors * RUN);
}

/* Another core may have read these lines, and stores would wait for it to give up each in turn. */
BV_INLINE void claim_next_strip(const float *strip) {
    V_EACH(line, VECTORS * V_BYTES / BV_CACHE_LINE) {
        const uintptr_t next =
            (uintptr_t)strip + PIXEL_FLOATS * sizeof(float) + line * BV_CACHE_LINE;
#ifdef __x86_64__
        __asm__ volatile("prefetchw (%0)" : : "r"(next));
#else
        __builtin_prefetch((const void *)next, 1); // NOLINT(performance-no-int-to-ptr)
#endif
    }
}

BV_INLINE void store_run(const bv_strip_layer *layer, const bv_depthwise_band *band, int64_t at,
                         int64_t pixels, int vectors, vf32 values[][RUN], vf32 *row_sums) {
    const int64_t stride = layer->conv.out_channels, channels = band->channels;
    if (!layer->inverse_scales) {
        float *out = (float *)band->image + at;
#pragma GCC unroll 1
        for (int64_t i = 0; i < pixels; i++, out += stride) {
            claim_next_strip(out);
            V_EACH(v, vectors) row_sums[v] += values[v][i];
            V_EACH(v, vectors)
            vf32_store_part(out + v * V_LANES, values[v][i],
                            v + 1 < vectors ? V_LANES : channels - v * V_LANES);
        }
        return;
    }
    vf32 inverse_scales[VECTORS];
    vi32 zero_points[VECTORS];
    V_EACH(v, vectors) {
        inverse_scales[v] = vf32_load(layer->inverse_scales + band->channel + v * V_LANES);
        zero_points[v] = vi32_load(layer->zero_points + band->channel + v * V_LANES);
    }
    char *out = band->image + at;
#pragma GCC unroll 1
    for (int64_t i = 0; i < pixels; i++, out += stride) {
        vi32 codes[VECTORS] = {0};
        V_EACH(v, vectors)
        codes[v] = vf32_round_any(values[v][i] * inverse_scales[v]) + zero_points[v];
        vu8_store_some(out, vu8_pack(codes), channels);
    }
}

static __attribute__((noinline)) void store_any_run(const bv_strip_layer *layer,
                                                    const bv_depthwise_band *band, int64_t at,
                                                    int64_t pixels, vf32 values[][RUN],
                                                    vf32 *restrict row_sums) {
    if (band->channels > 3 * V_LANES)
        store_run(layer, band, at, pixels, 4, values, row_sums);
    else if (band->channels > 2 * V_LANES)
        store_run(layer, band, at, pixels, 3, values, row_sums);
    else if (band->channels > V_LANES)
        store_run(layer, band, at, pixels, 2, values, row_sums);
    else
        store_run(layer, band, at, pixels, 1, values, row_sums);
}

BV_INLINE void convolve_band(const bv_strip_layer *given_layer, const bv_depthwise_band *given_band,
                             int width, int stride) {
    /* Copies, so that stores cannot be thought to change them. */
    const bv_strip_layer layer = *given_layer;
    const bv_depthwise_band band = *given_band;
    const bv_float_conv *c = &layer.conv;
    const int columns = (RUN - 1) * stride + width;
    /* With the usual padding, a whole run can miss only the columns at its ends. */
    const uint32_t usual = (1U << (columns - width / 2)) - (1U << width / 2);
    window w = {.bias = layer.bias + band.channel,
                .line_bytes = c->in[1] * PIXEL_FLOATS * (int64_t)sizeof(float),
                .vectors = bv_ceil_div(band.channels, V_LANES),
                .activation = c->activation};
    for (int64_t y = band.row; y < band.row + band.rows; y++) {
        const int64_t top = y * c->stride[0] - c->padding[0], above = bv_max(-top, 0);
        w.lines = bv_min(c->kernel[0], c->in[0] - top) - above;
        for (int64_t v = 0; v < w.vectors; v++) {
            const uint64_t n = band.channel + v * V_LANES;
            w.weights[v] = layer.weights + n % BV_PANEL +
                           (n / BV_PANEL * c->kernel[0] + above) * width * BV_PANEL;
        }
        vf32 row_sums[VECTORS] = {0};
        for (int64_t x = 0; x < c->out[1]; x += RUN) {
            const int64_t left = x * stride - c->padding[1], pixels = bv_min(RUN, c->out[1] - x);
            const int64_t at = (y * c->out[1] + x) * c->out_channels + band.channel;
            vf32 values[VECTORS][RUN];
            w.inside = (1U << bv_min(c->in[1] - left, columns)) - (1U << bv_max(-left, 0));
            w.x = (uintptr_t)band.x + (top + above - band.line) * w.line_bytes +
                  left * PIXEL_FLOATS * sizeof(float);
            if ((w.inside & usual) == usual)
                convolve_run(&w, usual, width, stride, values);
            else
                convolve_run(&w, 0, width, stride, values);
            store_any_run(given_layer, given_band, at, pixels, values, row_sums);
        }
        if (band.row_means)
            claim_next_strip(band.row_means + y * c->out_channels + band.channel);
        V_EACH(v, VECTORS) {
            if (band.row_means && v < w.vectors)
                vf32_store_part(band.row_means + y * c->out_channels + band.channel + v * V_LANES,
                                row_sums[v] * (1 / (float)c->out[1]), band.channels - v * V_LANES);
        }
    }
}

static void convolve(const bv_strip_layer *layer, const bv_depthwise_band *band) {
    const bv_float_conv *c = &layer->conv;
    BV_ASSERT(bv_suits_strips(c) && band->channel % V_LANES == 0 && band->channels <= PIXEL_FLOATS);
    if (c->kernel[1] == 3 && c->stride[1] == 1)
        convolve_band(layer, band, 3, 1);
    else if (c->kernel[1] == 3)
        convolve_band(layer, band, 3, 2);
    else if (c->stride[1] == 1)
        convolve_band(layer, band, 5, 1);
    else
        convolve_band(layer, band, 5, 2);
}

const bv_strip_depthwise_kernel BV_TIERED(bv_strip_depthwise_kernel) = {convolve, PIXEL_FLOATS};

/* A register tile is a run of outputs along a row, by one vector of channels. For the usual widths
 * and strides a row of weights stays in registers, and each input is loaded once for all the
 * outputs that it reaches. */
#include "dense/kernels/depthwise.h"

#include "dense/kernels/conv_epilogue.h"
#include "dense/kernels/matmul.h"
#include "image/window.h"

enum {
    RUN = 7, /* with a row of weights, it fills AVX2's registers */
    WIDEST = 7,
    CACHED_FLOATS = 216 << 10, /* an input this small is in the workers' L2 already */
};

/* A run's window, cut to the rows inside the image. */
typedef struct window {
    const float *x;       /* the first of those rows */
    const float *weights; /* likewise */
    const float *bias;
    int64_t rows, row_stride, panel_stride;
    int64_t left; /* the first column, which may be in the padding */
    bv_output_run run;
    bool prefetches;
    uintptr_t next_x, next_y; /* for the next row of outputs, so they may pass the end */
} window;

BV_INLINE const float *weights_at(const window *w, uint64_t channel) {
    return w->weights + channel / BV_PANEL * w->panel_stride + channel % BV_PANEL;
}

/* A pass over the channels strides from pixel to pixel, which defeats the hardware's prefetcher. So
 * each tile prefetches its share of the next row into L2. */
BV_INLINE void prefetch_share(uintptr_t *next, int vectors) {
    BV_UNROLL
    for (int at = 0; at < vectors * V_BYTES; at += BV_CACHE_LINE)
        __builtin_prefetch((const void *)(*next + at), 0, 2); // NOLINT(performance-no-int-to-ptr)
    *next += (uintptr_t)vectors * V_BYTES;
}

/* `inside` has a bit for each column that is in the image, and `sure` for each that is known to be.
 * The front end limits this loop, so every test and address that it spares counts. */
BV_INLINE void slide_columns(window *given, int64_t first, int64_t end, int width, int stride,
                             uint32_t inside, uint32_t sure) {
    window w = *given;
    const uintptr_t pixel = w.run.conv->x_pixel * sizeof(float);
    const uintptr_t row_bytes = w.row_stride * sizeof(float);
    const uintptr_t corner = (uintptr_t)w.x + w.left * pixel; /* which may be in the padding */
    w.run.pixels = sure ? RUN : w.run.pixels;
    for (int64_t c = first; c < end; c += V_LANES) {
        const vf32 bias = w.bias ? vf32_load(w.bias + c) : (vf32){0};
        vf32 sums[RUN], weights[WIDEST];
        BV_UNROLL
        for (int i = 0; i < RUN; i++)
            sums[i] = bias;
        if (w.prefetches) {
            prefetch_share(&given->next_x, RUN * stride * stride);
            prefetch_share(&given->next_y, RUN);
        }
        const float *taps = weights_at(&w, c);
        uintptr_t line = corner + c * sizeof(float);
        for (int64_t row = w.rows; row > 0; row--, line += row_bytes) {
            uintptr_t at = line;
            BV_UNROLL
            for (int j = 0; j < width; j++, taps += BV_PANEL)
                weights[j] = vf32_load(taps);
            __asm__("" : "+r"(inside)); /* or the compiler keeps each bit apart, in memory */
            BV_UNROLL
            for (int column = 0; column < (RUN - 1) * stride + width; column++, at += pixel) {
                __asm__("" : "+r"(at)); /* and likewise each column's address */
                if (!(sure >> column & 1) && __builtin_expect(!(inside >> column & 1), 0))
                    continue;
                const vf32 value = vf32_load((const void *)at); // NOLINT(performance-no-int-to-ptr)
                BV_UNROLL
                for (int i = 0; i < RUN; i++)
                    if (column >= i * stride && column < i * stride + width)
                        sums[i] = vf32_fma(value, weights[column - i * stride], sums[i]);
            }
        }
        finish_pixels(&w.run, c, sums, RUN);
    }
}

/* With the usual padding, a whole run can miss only the columns at its ends. */
BV_INLINE void slide(window *w, int64_t first, int64_t end, int width, int stride) {
    const int columns = (RUN - 1) * stride + width;
    const int64_t begin = bv_clamp(-w->left, 0, columns);
    const int64_t past = bv_clamp(w->run.conv->in[1] - w->left, begin, columns);
    const uint32_t inside = (1U << past) - (1U << begin);
    const uint32_t middle = (1U << (columns - width / 2)) - (1U << width / 2);
    if (w->run.pixels == RUN && (inside & middle) == middle)
        slide_columns(w, first, end, width, stride, inside, middle);
    else
        slide_columns(w, first, end, width, stride, inside, 0);
}

/* Whole vectors of channels. Returns false for other shapes. */
static bool convolve_usual(window *w, int64_t first, int64_t end) {
    const bv_float_conv *conv = w->run.conv;
    const int64_t width = conv->kernel[1], stride = conv->stride[1];
    if (conv->dilation[1] > 1)
        return false;
    if (width == 3 && stride == 1)
        slide(w, first, end, 3, 1);
    else if (width == 3 && stride == 2)
        slide(w, first, end, 3, 2);
    else if (width == 5 && stride == 1)
        slide(w, first, end, 5, 1);
    else if (width == 5 && stride == 2)
        slide(w, first, end, 5, 2);
    else if (width == 7 && stride == 1)
        slide(w, first, end, 7, 1);
    else if (width == 7 && stride == 2)
        slide(w, first, end, 7, 2);
    else
        return false;
    return true;
}

static void convolve_any(const window *w, int64_t first, int64_t end) {
    const bv_float_conv *conv = w->run.conv;
    for (int64_t c = first; c < end; c += V_LANES) {
        const vf32 bias = w->bias ? vf32_load_part(w->bias + c, end - c) : (vf32){0};
        vf32 sums[RUN];
        BV_UNROLL
        for (int i = 0; i < RUN; i++)
            sums[i] = bias;
        const float *taps = weights_at(w, c);
        for (int64_t row = 0; row < w->rows; row++)
            for (int64_t j = 0; j < conv->kernel[1]; j++, taps += BV_PANEL) {
                const float *x = w->x + row * w->row_stride + c;
                const vf32 weight = vf32_load(taps);
                int64_t column = w->left + j * conv->dilation[1];
                BV_UNROLL
                for (int i = 0; i < RUN; i++, column += conv->stride[1])
                    if ((uint64_t)column < (uint64_t)conv->in[1])
                        sums[i] = vf32_fma(vf32_load_part(x + column * conv->x_pixel, end - c),
                                           weight, sums[i]);
            }
        finish_pixels(&w->run, c, sums, RUN);
    }
}

static void convolve_row(const bv_float_conv *conv, const bv_float_conv_operands *o, int64_t row,
                         int64_t first, int64_t end) {
    BV_ASSERT(first % BV_PANEL == 0 && (end % BV_PANEL == 0 || end == conv->out_channels));
    const int64_t image = row / conv->out[0], pitch = conv->in[1] * conv->x_pixel;
    const int64_t top = row % conv->out[0] * conv->stride[0] - conv->padding[0];
    const int64_t above = bv_taps_before(0, top, conv->dilation[0], conv->kernel[0]);
    window w = {.x = o->x,
                .weights = o->weights + above * conv->kernel[1] * BV_PANEL,
                .bias = o->bias,
                .rows =
                    bv_taps_before(conv->in[0], top, conv->dilation[0], conv->kernel[0]) - above,
                .row_stride = conv->dilation[0] * pitch,
                .panel_stride = bv_conv_taps(conv) * BV_PANEL,
                .prefetches = conv->images * conv->in[0] * pitch > CACHED_FLOATS};
    if (w.rows > 0)
        w.x += (image * conv->in[0] + top + above * conv->dilation[0]) * pitch;
    const int64_t skipped = first * conv->out[1];
    w.next_x = (uintptr_t)w.x + sizeof(float) * (w.rows * w.row_stride +
                                                 skipped * conv->stride[1] * conv->stride[1]);
    w.next_y =
        (uintptr_t)o->y + sizeof(float) * ((row + 1) * conv->out[1] * conv->out_channels + skipped);
    const int64_t whole = end - end % V_LANES;
    for (int64_t x = 0; x < conv->out[1]; x += RUN) {
        w.left = x * conv->stride[1] - conv->padding[1];
        w.run = output_run_at(conv, o, row * conv->out[1] + x, bv_min(RUN, conv->out[1] - x));
        const int64_t done = convolve_usual(&w, first, whole) ? whole : first;
        if (done < end)
            convolve_any(&w, done, end);
    }
}

const bv_float_depthwise_kernel BV_TIERED(bv_float_depthwise_kernel) = {convolve_row};

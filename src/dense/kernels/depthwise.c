/* A register tile is a run of outputs along a row, by one vector of channels. For the usual widths
 * and strides a row of weights stays in registers, and each input is loaded once for all the
 * outputs that it reaches: as a vector in a depthwise layer, broadcast in a narrow one, and
 * broadcast within each group where groups share a vector. */
#include "dense/kernels/depthwise.h"

#include "dense/kernels/conv_epilogue.h"
#include "dense/kernels/matmul.h"
#include "image/window.h"

enum {
    RUN = 7, /* with a row of weights, it fills AVX2's registers */
    WIDEST = 7,
    CACHED_FLOATS = 216 << 10, /* an input this small is in the workers' L2 already */
};

/* One row of taps, in bytes from a window's x and weights. */
typedef struct tap_row {
    int64_t x, weights;
} tap_row;

/* A run's window, cut to the rows inside the image. */
typedef struct window {
    const float *x;       /* the first of those rows */
    const float *weights; /* likewise */
    const float *bias;
    int64_t rows, row_stride, panel_stride;
    const tap_row *listed;  /* a depthwise layer's rows, unless they are too many */
    int64_t depth, columns; /* a group's input and output channels */
    int64_t left;           /* the first column, which may be in the padding */
    bv_output_run run;
    bool prefetches;
    uintptr_t next_x, next_y; /* for the next row of outputs, so they may pass the end */
} window;

/* Constants that select a variant. */
typedef struct sliding {
    int width, stride;
    bool is_narrow;
    uint32_t sure; /* a bit for each column known to be in the image. With any, the run is whole */
    const vu8 *picks; /* where groups share a vector, the input that each lane takes; or NULL */
} sliding;

BV_INLINE int columns_of(sliding s) { return (RUN - 1) * s.stride + s.width; }

BV_INLINE const float *weights_at(const window *w, uint64_t channel) {
    return w->weights + channel / BV_PANEL * w->panel_stride + channel % BV_PANEL;
}

BV_INLINE void start_sums(const window *w, int64_t channel, int64_t count, vf32 *sums) {
    const vf32 bias = w->bias ? vf32_load_part(w->bias + channel, count) : (vf32){0};
    BV_UNROLL
    for (int i = 0; i < RUN; i++)
        sums[i] = bias;
}

/* A pass over the channels strides from pixel to pixel, which defeats the hardware's prefetcher. So
 * each tile prefetches its share of the next row into L2. */
BV_INLINE void prefetch_share(uintptr_t *next, int vectors) {
    BV_UNROLL
    for (int at = 0; at < vectors * V_BYTES; at += BV_CACHE_LINE)
        __builtin_prefetch((const void *)(*next + at), 0, 2); // NOLINT(performance-no-int-to-ptr)
    *next += (uintptr_t)vectors * V_BYTES;
}

/* One row of taps, from an address that may be in the padding. `inside` has a bit for each column
 * that is not. The front end limits this, so every test and address that it spares counts. */
BV_INLINE void add_row(sliding s, uint32_t inside, uintptr_t at, uintptr_t pixel, const float *taps,
                       int64_t tap_stride, vf32 *sums) {
    vf32 weights[WIDEST];
    BV_UNROLL
    for (int j = 0; j < s.width; j++)
        weights[j] = vf32_load(taps + j * tap_stride);
    __asm__ volatile("" : "+r"(inside)); /* or the compiler keeps each bit apart, in memory */
    BV_UNROLL
    for (int column = 0; column < columns_of(s); column++, at += pixel) {
        __asm__("" : "+r"(at)); /* and likewise each column's address */
        if (!(s.sure >> column & 1) && __builtin_expect(!(inside >> column & 1), 0))
            continue;
        const float *x = (const float *)at; // NOLINT(performance-no-int-to-ptr)
        const vf32 value = s.picks       ? (vf32)vu8_shuffle_16(vu8_load(x), *s.picks)
                           : s.is_narrow ? vf32_splat(*x)
                                         : vf32_load(x);
        BV_UNROLL
        for (int i = 0; i < RUN; i++)
            if (column >= i * s.stride && column < i * s.stride + s.width)
                sums[i] = vf32_fma(value, weights[column - i * s.stride], sums[i]);
    }
}

BV_INLINE void slide_depthwise(window *given, int64_t first, int64_t end, sliding s,
                               uint32_t inside) {
    window w = *given;
    const uintptr_t pixel = w.run.conv->x_strides[3] * sizeof(float);
    w.run.pixels = s.sure ? RUN : w.run.pixels;
    for (int64_t c = first; c < end; c += V_LANES) {
        vf32 sums[RUN];
        start_sums(&w, c, V_LANES, sums);
        if (w.prefetches) {
            prefetch_share(&given->next_x, RUN * s.stride * s.stride);
            prefetch_share(&given->next_y, RUN);
        }
        const char *taps = (const char *)weights_at(&w, c);
        const uintptr_t corner = (uintptr_t)w.x + c * sizeof(float) + w.left * pixel;
        for (const tap_row *row = w.listed; row < w.listed + w.rows; row++)
            add_row(s, inside, corner + row->x, pixel, (const float *)(taps + row->weights),
                    BV_PANEL, sums);
        finish_pixels(&w.run, c, sums, RUN);
    }
}

BV_INLINE void slide_narrow(window *given, int64_t first, int64_t end, sliding s, uint32_t inside) {
    window w = *given;
    const uintptr_t pixel = w.run.conv->x_strides[3] * sizeof(float);
    const uintptr_t plane = w.run.conv->x_strides[1] * sizeof(float);
    const int64_t tap_stride = w.depth * BV_PANEL, packed = bv_round_up(w.columns, BV_PANEL);
    /* end_run_at would test this for each group, which costs grouped layers about 3%. */
    const bool is_light = w.run.in_registers > 0;
    /* A stem reads more streams than the hardware follows, and each miss stalls many broadcasts. */
    const uintptr_t ahead = w.run.conv->stride[0] * w.run.conv->x_strides[2] * sizeof(float);
    w.run.pixels = s.sure ? RUN : w.run.pixels;
    for (int64_t group = first ? first / w.columns : 0, c = first; c < end;
         group++, c = w.run.end) {
        const uintptr_t corner = (uintptr_t)w.x + w.left * pixel + group * w.depth * plane;
        w.run.end = bv_min(end, (group + 1) * w.columns);
        w.run.in_registers = is_light ? w.run.end - V_LANES + 1 : 0;
        for (; c < w.run.end; c += V_LANES) {
            vf32 sums[RUN];
            start_sums(&w, c, w.run.end - c, sums);
            prefetch_share(&given->next_y, RUN);
            const float *taps = weights_at(&w, c + group * (packed - w.columns));
            for (int64_t row = 0; row < w.rows; row++, taps += (s.width - 1) * tap_stride) {
                uintptr_t line = corner + row * w.row_stride * sizeof(float);
                for (const float *past = taps + tap_stride; taps < past;
                     taps += BV_PANEL, line += plane) {
                    // NOLINTNEXTLINE(performance-no-int-to-ptr)
                    __builtin_prefetch((const void *)(line + ahead));
                    add_row(s, inside, line, pixel, taps, tap_stride, sums);
                }
            }
            finish_pixels(&w.run, c, sums, RUN);
        }
    }
}

BV_INLINE uint32_t columns_inside(const window *w, sliding s) {
    const int64_t begin = bv_clamp(-w->left, 0, columns_of(s));
    const int64_t past = bv_clamp(w->run.conv->in[1] - w->left, begin, columns_of(s));
    return (1U << past) - (1U << begin);
}

/* With the usual padding, a whole run can miss only the columns at its ends. */
BV_INLINE void slide(window *w, int64_t first, int64_t end, sliding s) {
    const uint32_t inside = columns_inside(w, s);
    const sliding usual = {s.width, s.stride, s.is_narrow,
                           (1U << (columns_of(s) - s.width / 2)) - (1U << s.width / 2)};
    const bool is_usual = w->run.pixels == RUN && (inside & usual.sure) == usual.sure;
    if (s.is_narrow && is_usual)
        slide_narrow(w, first, end, usual, inside);
    else if (s.is_narrow)
        slide_narrow(w, first, end, s, inside);
    else if (is_usual)
        slide_depthwise(w, first, end, usual, inside);
    else
        slide_depthwise(w, first, end, s, inside);
}

static __attribute__((noinline)) void convolve_narrow(window *w, int64_t first, int64_t end) {
    if (w->run.conv->stride[1] == 1)
        slide(w, first, end, (sliding){3, 1, true});
    else
        slide(w, first, end, (sliding){3, 2, true});
}

/* Groups of 2 or 4 lie within 16 bytes, where a shuffle is cheap. */
static __attribute__((noinline)) void convolve_shared(window *given, int64_t first, int64_t end) {
    const window w = *given;
    const uintptr_t pixel = w.run.conv->x_strides[3] * sizeof(float);
    const int64_t tap_stride = w.depth * BV_PANEL;
    const int stride = (int)w.run.conv->stride[1];
    const uint32_t inside = columns_inside(&w, (sliding){3, stride});
    vu8 starts; /* the bytes of each group's first input */
    for (int i = 0; i < V_BYTES; i++)
        starts[i] = (uint8_t)(i % 16);
    starts &= (uint8_t)(w.depth == 2 ? 0xb : 0x3);
    for (int64_t c = first; c < end; c += V_LANES) {
        vf32 sums[RUN];
        start_sums(&w, c, V_LANES, sums);
        if (w.prefetches) {
            prefetch_share(&given->next_x, RUN);
            prefetch_share(&given->next_y, RUN);
        }
        const float *taps = weights_at(&w, c);
        uintptr_t line = (uintptr_t)w.x + c * sizeof(float) + w.left * pixel;
        for (int64_t row = w.rows; row > 0; row--, line += w.row_stride * sizeof(float)) {
            vu8 picks = starts;
            for (int64_t k = 0; k < tap_stride; k += BV_PANEL, picks += (uint8_t)sizeof(float))
                if (stride == 1)
                    add_row((sliding){3, 1, .picks = &picks}, inside, line, pixel, taps + k,
                            tap_stride, sums);
                else
                    add_row((sliding){3, 2, .picks = &picks}, inside, line, pixel, taps + k,
                            tap_stride, sums);
            taps += 3 * tap_stride;
        }
        finish_pixels(&w.run, c, sums, RUN);
    }
}

/* Whole vectors of channels. Returns false for other shapes. */
static bool convolve_usual(window *w, int64_t first, int64_t end) {
    const bv_float_conv *conv = w->run.conv;
    const int64_t width = conv->kernel[1], stride = conv->stride[1];
    if (conv->dilation[1] > 1 || !w->listed)
        return false;
    if (width == 3 && stride == 1)
        slide(w, first, end, (sliding){3, 1});
    else if (width == 3 && stride == 2)
        slide(w, first, end, (sliding){3, 2});
    else if (width == 5 && stride == 1)
        slide(w, first, end, (sliding){5, 1});
    else if (width == 5 && stride == 2)
        slide(w, first, end, (sliding){5, 2});
    else if (width == 7 && stride == 1)
        slide(w, first, end, (sliding){7, 1});
    else
        return false;
    return true;
}

/* Only the taps for which the run reaches into the padding test their columns. */
static void convolve_any(const window *w, int64_t first, int64_t end) {
    const bv_float_conv *conv = w->run.conv;
    const int64_t width = conv->kernel[1], dilation = conv->dilation[1], stride = conv->stride[1];
    const int64_t pixel = conv->x_strides[3], step = stride * pixel;
    const uint64_t starts = bv_max(conv->in[1] - (RUN - 1) * stride, 0);
    for (int64_t c = first; c < end; c += V_LANES) {
        vf32 sums[RUN];
        start_sums(w, c, end - c, sums);
        /* Lanes past the channels may read the next pixel's, if there is one. */
        const uint64_t inside = c + V_LANES <= end           ? starts
                                : pixel >= V_LANES && starts ? starts - 1
                                                             : 0;
        for (int64_t row = 0; row < w->rows; row++) {
            const int64_t size = sizeof(float);
            const float *line =
                w->x + c + (w->listed ? w->listed[row].x / size : row * w->row_stride);
            const float *taps = weights_at(w, c) + (w->listed ? w->listed[row].weights / size
                                                              : row * width * BV_PANEL);
            for (int64_t j = 0; j < width; j++, taps += BV_PANEL) {
                const float *x = line;
                const vf32 weight = vf32_load(taps);
                int64_t column = w->left + j * dilation;
                if (__builtin_expect((uint64_t)column < inside, 1)) {
                    x += column * pixel;
                    V_EACH(i, RUN) sums[i] = vf32_fma(vf32_load(x + i * step), weight, sums[i]);
                    continue;
                }
                BV_UNROLL
                for (int i = 0; i < RUN; i++, column += stride)
                    if ((uint64_t)column < (uint64_t)conv->in[1])
                        sums[i] =
                            vf32_fma(vf32_load_part(x + column * pixel, end - c), weight, sums[i]);
            }
        }
        finish_pixels(&w->run, c, sums, RUN);
    }
}

/* The lines of a volume's window are not evenly spaced, and any of them may be missing. */
static void list_volume_rows(const bv_float_conv *conv, int64_t image, int64_t top, window *w,
                             tap_row *rows) {
    w->rows = 0;
    for (int64_t i = 0, at; i < conv->kernel[0]; i++)
        if (bv_find_line(conv, image, top + i * conv->dilation[0], &at))
            rows[w->rows++] = (tap_row){at * (int64_t)sizeof(float),
                                        i * conv->kernel[1] * (int64_t)sizeof(float[BV_PANEL])};
}

static void convolve_row(const bv_float_conv *conv, const bv_float_conv_operands *o, int64_t row,
                         int64_t first, int64_t end) {
    const bool is_narrow = bv_is_narrow(conv), is_shared = bv_shares_vectors(conv);
    BV_ASSERT((is_narrow && !is_shared) || first % BV_PANEL == 0);
    const int64_t *strides = conv->x_strides, depth = conv->in_channels / conv->groups;
    const int64_t top = row % conv->out[0] * conv->stride[0] - conv->padding[0];
    const int64_t above = bv_taps_before(0, top, conv->dilation[0], conv->kernel[0]);
    window w = {.x = o->x,
                .weights = o->weights + above * conv->kernel[1] * depth * BV_PANEL,
                .bias = o->bias,
                .rows =
                    bv_taps_before(conv->in[0], top, conv->dilation[0], conv->kernel[0]) - above,
                .row_stride = bv_min(conv->dilation[0], conv->in[0]) * strides[2],
                .panel_stride = bv_conv_taps(conv) * depth * BV_PANEL,
                .depth = depth,
                .columns = conv->out_channels / conv->groups,
                .prefetches = conv->images * conv->in[0] * strides[2] > CACHED_FLOATS};
    tap_row rows[BV_MOST_VOLUME_ROWS];
    if (!is_narrow && conv->kernel[0] <= BV_MOST_VOLUME_ROWS)
        w.listed = rows;
    for (int64_t i = 0; i < w.rows && w.listed; i++)
        rows[i] = (tap_row){i * w.row_stride * (int64_t)sizeof(float),
                            i * conv->kernel[1] * (int64_t)sizeof(float[BV_PANEL])};
    if (conv->slices.kernel) {
        w.weights = o->weights;
        w.prefetches = false;
        list_volume_rows(conv, row / conv->out[0], top, &w, rows);
    } else if (w.rows > 0) {
        w.x += row / conv->out[0] * strides[0] + (top + above * conv->dilation[0]) * strides[2];
    }
    const uintptr_t skipped = first * conv->out[1];
    w.next_x = (uintptr_t)w.x + sizeof(float) * (w.rows * w.row_stride +
                                                 skipped * conv->stride[1] * conv->stride[1]);
    w.next_y =
        (uintptr_t)o->y + sizeof(float) * ((row + 1) * conv->out[1] * conv->out_channels + skipped);
    for (int64_t x = 0, whole = end - end % V_LANES; x < conv->out[1]; x += RUN) {
        w.left = x * conv->stride[1] - conv->padding[1];
        w.run = output_run_at(conv, o, row * conv->out[1] + x, bv_min(RUN, conv->out[1] - x));
        const bool is_deferred = defer_activation(&w.run, end - first);
        if (is_shared) {
            convolve_shared(&w, first, end);
        } else if (is_narrow) {
            convolve_narrow(&w, first, end);
        } else {
            const int64_t done = convolve_usual(&w, first, whole) ? whole : first;
            if (done < end)
                convolve_any(&w, done, end);
        }
        if (is_deferred)
            activate_stored(&w.run, first, end - first);
    }
}

const bv_float_depthwise_kernel BV_TIERED(bv_float_depthwise_kernel) = {convolve_row};

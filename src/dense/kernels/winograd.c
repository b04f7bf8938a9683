/* Each transform runs down the columns of a patch and then along its rows, for a chunk of channels
 * that stays in L1. The scalar tier compiles this with one lane. */
#include "dense/kernels/winograd.h"

#include "dense/kernels/conv_epilogue.h"

enum { MOST = BV_LARGEST_PATCH, CHUNK = 64 };

static const float zeros[CHUNK];

/* The next tile is along the row, so a pixel's counterpart is `floats` on. It may pass the end. */
BV_INLINE void prefetch_next(const float *pixel, int64_t floats, int64_t count) {
    const uintptr_t next = (uintptr_t)pixel + floats * sizeof(float);
    for (uint64_t at = 0; at < count * sizeof(float); at += BV_CACHE_LINE)
        __builtin_prefetch((const void *)(next + at), 0, 2); // NOLINT(performance-no-int-to-ptr)
}

BV_INLINE vf32 add_times(vf32 sum, float factor, vf32 x) {
    return factor == 1 ? sum + x : factor == -1 ? sum - x : vf32_fma(vf32_splat(factor), x, sum);
}

/* ---- Inputs ---- */

/* The product of (z - a^2) over the pairs but `omitted`, with d[2 i] for each power z^i. */
BV_INLINE vf32 apply_factors(int side, int omitted, const vf32 *d) {
    float coefficients[MOST / 2] = {1}; /* the highest power first */
    int degree = 0;
    BV_UNROLL
    for (int pair = 0; pair < side / 2 - 1; pair++) {
        const float a = bv_winograd_point(side, pair);
        if (pair == omitted)
            continue;
        degree++;
        BV_UNROLL
        for (int i = MOST / 2 - 1; i > 0; i--)
            coefficients[i] -= a * a * coefficients[i - 1];
    }
    vf32 sum = d[degree + degree];
    BV_UNROLL
    for (int i = 1; i < MOST / 2; i++)
        if (i <= degree)
            sum = add_times(sum, coefficients[i], d[degree + degree - i - i]);
    return sum;
}

/* A point's row of B^T is the polynomial whose roots are the other points. */
BV_INLINE void spread_line(int side, const vf32 *d, float *to, int64_t stride) {
    vf32_store(to, apply_factors(side, -1, d));
    BV_UNROLL
    for (int pair = 0; pair < side / 2 - 1; pair++) {
        const float a = bv_winograd_point(side, pair);
        const vf32 odd = apply_factors(side, pair, d + 1), even = apply_factors(side, pair, d + 2);
        vf32_store(to += stride, add_times(even, a, odd));
        vf32_store(to += stride, add_times(even, -a, odd));
    }
    vf32_store(to + stride, apply_factors(side, -1, d + 1));
}

BV_INLINE void spread_column(int side, const float *const *pixels, int64_t c, int64_t count,
                             float *to) {
    vf32 d[MOST];
    BV_UNROLL
    for (int i = 0; i < side; i++)
        d[i] = vf32_load_part(pixels[i] + c, count);
    spread_line(side, d, to + c, (int64_t)side * CHUNK);
}

BV_INLINE void spread_tile(int side, const bv_float_conv *conv, const float *x, int64_t channels,
                           bv_conv_position at, float *points, int64_t stride) {
    _Alignas(BV_CACHE_LINE) float half[MOST * MOST * CHUNK];
    const int64_t top = at.y - conv->padding[0], left = at.x - conv->padding[1];
    const int64_t height = conv->in[0], width = conv->in[1], pixel = conv->x_pixel;
    const int64_t step = conv->dilation[0];
    for (int64_t first = 0; first < channels; first += CHUNK) {
        const int64_t count = bv_min(CHUNK, channels - first);
        for (int64_t j = 0; j < side; j++) {
            const int64_t column = left + j * step;
            const uint64_t rows = (uint64_t)column < (uint64_t)width ? height : 0;
            int64_t offset = ((at.image * height + top) * width + column) * pixel + first, c = 0;
            const float *pixels[MOST];
            BV_UNROLL
            for (int i = 0; i < side; i++, offset += step * width * pixel)
                pixels[i] = (uint64_t)(top + i * step) < rows ? x + offset : zeros;
            for (int64_t i = side - conv->tile; i < side && j >= side - conv->tile; i++)
                prefetch_next(pixels[i], conv->tile * step * pixel, count);
            for (; c + V_LANES <= count; c += V_LANES)
                spread_column(side, pixels, c, V_LANES, half + j * CHUNK);
            if (c < count)
                spread_column(side, pixels, c, count - c, half + j * CHUNK);
        }
        for (int64_t i = 0; i < side; i++)
            for (int64_t c = 0; c < count; c += V_LANES) {
                vf32 d[MOST];
                BV_UNROLL
                for (int64_t j = 0; j < side; j++)
                    d[j] = vf32_load(half + (i * side + j) * CHUNK + c);
                spread_line(side, d, points + i * side * stride + first + c, stride);
            }
    }
}

static void spread_segments(const bv_float_conv *conv, const float *x, int64_t channels,
                            bv_conv_position at, float *points, int64_t stride) {
    const int64_t y = at.y - conv->padding[0], step = conv->dilation[1];
    const uint64_t width = y >= 0 && y < conv->in[0] ? conv->in[1] : 0;
    const int64_t line = (at.image * conv->in[0] + y) * conv->in[1];
    for (int64_t tap = 0; tap < conv->kernel[1]; tap += BV_SEGMENT_TAPS, points += channels)
        for (int64_t first = 0; first < channels; first += CHUNK) {
            const float *pixels[BV_LINE_POINTS];
            V_EACH(j, BV_LINE_POINTS) {
                const int64_t column = at.x - conv->padding[1] + (tap + j) * step;
                pixels[j] =
                    (uint64_t)column < width ? x + (line + column) * conv->x_pixel + first : zeros;
            }
            const int64_t count = bv_min(CHUNK, channels - first);
#pragma GCC unroll 1 /* or a chunk's few vectors would each get code of their own */
            for (int64_t c = 0; c < count; c += V_LANES) {
                vf32 d[MOST];
                V_EACH(j, BV_LINE_POINTS) d[j] = vf32_load(pixels[j] + c);
                spread_line(BV_LINE_POINTS, d, points + first + c, stride);
            }
        }
}

static void transform_input(const bv_float_conv *conv, const float *x, int64_t channels,
                            bv_conv_position at, float *points, int64_t stride) {
    if (bv_is_line_kernel(conv->kernel))
        spread_segments(conv, x, channels, at, points, stride);
    else if (bv_patch_side(conv) == 4)
        spread_tile(4, conv, x, channels, at, points, stride);
    else if (bv_patch_side(conv) == 6)
        spread_tile(6, conv, x, channels, at, points, stride);
    else
        spread_tile(8, conv, x, channels, at, points, stride);
}

/* ---- Outputs ---- */

/* Row i of A^T is the i-th power of each point. */
BV_INLINE void gather_line(int side, int tile, const float *from, int64_t stride, vf32 *y) {
    y[0] = vf32_load(from);
    BV_UNROLL
    for (int pair = 0; pair < side / 2 - 1; pair++) {
        const vf32 plus = vf32_load(from += stride), minus = vf32_load(from += stride);
        float power = 1;
        BV_UNROLL
        for (int i = 0; i < tile; i++, power *= bv_winograd_point(side, pair)) {
            const vf32 term = i % 2 ? plus - minus : plus + minus;
            y[i] = pair == 0 && i > 0 ? term * power : add_times(y[i], power, term);
        }
    }
    y[tile - 1] += vf32_load(from + stride);
}

BV_INLINE int64_t count_inside(int tile, int64_t step, int64_t room) {
    return (tile - 1) * step < room ? tile : bv_ceil_div(room, step);
}

BV_INLINE void gather_tile(int side, int tile, const bv_float_conv *conv,
                           const bv_float_conv_operands *o, bv_conv_position at, int64_t first,
                           int64_t end, const float *points, int64_t stride) {
    _Alignas(BV_CACHE_LINE) float half[MOST * MOST / 2 * CHUNK];
    const int64_t step = conv->dilation[0];
    const int64_t rows = count_inside(tile, step, conv->out[0] - at.y);
    const int64_t columns = count_inside(tile, step, conv->out[1] - at.x);
    const int64_t pixel = (at.image * conv->out[0] + at.y) * conv->out[1] + at.x;
    const float *bias = o->bias;
    vf32 y[MOST / 2];
    for (; first < end; first += CHUNK, points += CHUNK) {
        const int64_t count = bv_min(CHUNK, end - first);
        for (int64_t j = 0; j < side; j++)
            for (int64_t c = 0; c < count; c += V_LANES) {
                gather_line(side, tile, points + j * stride + c, side * stride, y);
                BV_UNROLL
                for (int64_t i = 0; i < tile; i++)
                    vf32_store(half + (i * side + j) * CHUNK + c, y[i]);
            }
        for (int64_t i = 0; i < rows; i++) {
            bv_output_run run = output_run_at(conv, o, pixel + i * step * conv->out[1], columns);
            end_run_at(&run, end);
            run.y_step *= step;
            run.residual_step *= step;
            const bool is_deferred = defer_activation(&run, count);
            for (int64_t j = 0; j < tile; j++)
                prefetch_next(run.y + first, (tile + j) * run.y_step, count);
            for (int64_t c = 0; c < count; c += V_LANES) {
                const vf32 shift = bias ? vf32_load_part(bias + first + c, count - c) : (vf32){0};
                gather_line(side, tile, half + i * side * CHUNK + c, CHUNK, y);
                BV_UNROLL
                for (int j = 0; j < tile; j++)
                    y[j] += shift;
                finish_pixels(&run, first + c, y, tile);
            }
            if (is_deferred)
                activate_stored(&run, first, count);
        }
    }
}

static void gather_segments(const bv_float_conv *conv, const bv_float_conv_operands *o,
                            bv_conv_position at, int64_t first, int64_t end, const float *points,
                            int64_t stride) {
    const int64_t step = conv->dilation[1];
    bv_output_run run =
        output_run_at(conv, o, (at.image * conv->out[0] + at.y) * conv->out[1] + at.x,
                      count_inside(BV_LINE_TILE, step, conv->out[1] - at.x));
    end_run_at(&run, end);
    run.y_step *= step;
    run.residual_step *= step;
    const bool is_deferred = defer_activation(&run, end - first);
    for (int64_t c = first; c < end; c += V_LANES) {
        const vf32 shift = o->bias ? vf32_load_part(o->bias + c, end - c) : (vf32){0};
        vf32 y[BV_LINE_TILE];
        gather_line(BV_LINE_POINTS, BV_LINE_TILE, points + c - first, stride, y);
        V_EACH(j, BV_LINE_TILE) y[j] += shift;
        finish_pixels(&run, c, y, BV_LINE_TILE);
    }
    if (is_deferred)
        activate_stored(&run, first, end - first);
}

static void transform_output(const bv_float_conv *conv, const bv_float_conv_operands *operands,
                             bv_conv_position at, int64_t first, int64_t end, const float *points,
                             int64_t stride) {
    BV_ASSERT(bv_is_line_kernel(conv->kernel) || bv_has_winograd_tile(conv->kernel[0], conv->tile));
    if (bv_is_line_kernel(conv->kernel))
        gather_segments(conv, operands, at, first, end, points, stride);
    else if (conv->tile == 4)
        gather_tile(6, 4, conv, operands, at, first, end, points, stride);
    else if (bv_patch_side(conv) == 4)
        gather_tile(4, 2, conv, operands, at, first, end, points, stride);
    else if (bv_patch_side(conv) == 6)
        gather_tile(6, 2, conv, operands, at, first, end, points, stride);
    else
        gather_tile(8, 2, conv, operands, at, first, end, points, stride);
}

const bv_float_winograd_kernels BV_TIERED(bv_float_winograd_kernels) = {transform_input,
                                                                        transform_output, V_LANES};

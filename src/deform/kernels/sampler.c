/* The deformable family on the vector layer. sampler_reference.c has the formulas. Lanes are rows
 * where positions are worked out, and channels where pixels are read. */
#include "deform/kernels/samples.h"
#include "simd/real.h"

enum {
    SLICE_VECTORS = BV_CACHE_LINE / V_BYTES,
    /* Ahead, at least, to hide L3. A whole slice ahead is slower on Zen 3. */
    PREFETCH_SAMPLES = 32
};

BV_INLINE vreal coordinate(const int32_t *origin, double tap, const real *offset, double scale) {
    return (vreal_from_index(vindex_load(origin)) + (real)tap) + vreal_load(offset) * (real)scale;
}

BV_INLINE void locate_rows(bv_deform_tap tap, const bv_tile_origins *origins, const real *dy,
                           const real *dx, const real *mask, int64_t rows, bool for_gradients,
                           bv_tap_samples *samples) {
    const int32_t pitch = (int32_t)(samples->pitch = bv_level_pitch(tap.level));
    samples->rows = bv_round_up(rows, R_LANES);
    for (int64_t r = 0; r < rows; r += R_LANES) {
        vreal y = coordinate(origins->y + r, tap.y, dy + r, tap.scale_y);
        vreal x = coordinate(origins->x + r, tap.x, dx + r, tap.scale_x);
        const vmask inside = (for_gradients ? (y >= -1) & (x >= -1) : (y > -1) & (x > -1)) &
                             (y < (real)tap.level.height) & (x < (real)tap.level.width);
        y = vreal_where(inside, y);
        x = vreal_where(inside, x);
        const vindex top = vreal_floor(y), left = vreal_floor(x);
        const vindex pixels =
            vindex_load(origins->first_pixel + r) + tap.level.first_pixel +
            (((top + 2) * pitch + left + 1) & __builtin_convertvector(inside, vindex));
        memcpy(samples->pixels + r, &pixels, sizeof pixels);

        /* Lines that are read in place go on with the next tile's. */
        __builtin_prefetch(dy + r + BV_SAMPLER_ROWS, 0, 2);
        __builtin_prefetch(dx + r + BV_SAMPLER_ROWS, 0, 2);
        if (mask)
            __builtin_prefetch(mask + r + BV_SAMPLER_ROWS, 0, 2);

        const vreal down = y - vreal_from_index(top), right = x - vreal_from_index(left);
        const vreal factor = mask ? vreal_load(mask + r) : vreal_splat(1);
        const vreal upper = factor * (1 - down), lower = factor * down;
        vreal_store(samples->weights[0] + r, upper * (1 - right));
        vreal_store(samples->weights[1] + r, upper * right);
        vreal_store(samples->weights[2] + r, lower * (1 - right));
        vreal_store(samples->weights[3] + r, lower * right);
        if (for_gradients) {
            vreal_store(samples->down + r, down);
            vreal_store(samples->right + r, right);
            vreal_store(samples->mask + r, factor);
        }
    }
}

static void locate(const bv_deform_tap *tap, const bv_tile_origins *origins, const void *dy,
                   const void *dx, const void *mask, int64_t rows, bool for_gradients,
                   bv_tap_samples *samples) {
    BV_ASSERT(rows <= BV_SAMPLER_ROWS);
    if (for_gradients)
        locate_rows(*tap, origins, dy, dx, mask, rows, true, samples);
    else
        locate_rows(*tap, origins, dy, dx, mask, rows, false, samples);
}

/* One sample, ready for any of its channels. */
typedef struct corners {
    real *at[4];
    vreal weight[4];
} corners;

BV_INLINE corners corners_of(bv_padded_plane plane, const bv_tap_samples *samples,
                             int64_t row_bytes, int64_t row) {
    char *top = plane.data + samples->pixels[row] * plane.pixel_bytes;
    corners c;
    BV_UNROLL
    for (int i = 0; i < 4; i++) {
        c.at[i] = (real *)(top + i / 2 * row_bytes + i % 2 * plane.pixel_bytes);
        c.weight[i] = vreal_splat(samples->weights[i][row]);
    }
    return c;
}

BV_INLINE vreal blend(const corners *c, int64_t channel) {
    vreal sum = c->weight[0] * vreal_load(c->at[0] + channel);
    BV_UNROLL
    for (int i = 1; i < 4; i++)
        sum = vreal_fma(c->weight[i], vreal_load(c->at[i] + channel), sum);
    return sum;
}

/* Row by row, since the taps of a row read neighbouring pixels. */
BV_INLINE void sample_channels(bv_padded_plane plane, int64_t channels,
                               const bv_tap_samples *samples, int64_t taps, int64_t rows,
                               bv_real_rows to) {
    const int64_t row_bytes = samples->pitch * plane.pixel_bytes;
    for (int64_t r = 0; r < rows; r++) {
        real *out = bv_real_row(to, r);
        for (const bv_tap_samples *tap = samples; tap < samples + taps;
             tap++, out += plane.channels) {
            const corners c = corners_of(plane, tap, row_bytes, r);
            for (int64_t channel = 0; channel < channels; channel += R_LANES)
                vreal_store(out + channel, blend(&c, channel));
        }
    }
}

/* Narrow planes get loops of their own, since there loop overhead equals the work. */
static void sample(bv_padded_plane plane, const bv_tap_samples *samples, int64_t taps, int64_t rows,
                   bv_real_rows to) {
    BV_ASSERT(taps == 0 || samples[taps - 1].pitch == samples->pitch);
    BV_ASSERT(rows <= BV_SAMPLER_ROWS);
    if (plane.channels <= R_LANES)
        sample_channels(plane, R_LANES, samples, taps, rows, to);
    else if (plane.channels <= 2 * R_LANES)
        sample_channels(plane, 2 * R_LANES, samples, taps, rows, to);
    else
        sample_channels(plane, plane.channels, samples, taps, rows, to);
}

/* The vector of rows whose corners are prefetched, and the pixels that it samples. */
typedef struct later_rows {
    int64_t row;
    char *data;
} later_rows;

/* A square is a vector of channels for a vector of rows. Its weights take as many loads as its
 * pixels, so the `count` squares of a cache line share them. */
BV_INLINE void sample_squares(bv_padded_plane plane, int count, const bv_tap_samples *samples,
                              int64_t row_bytes, int64_t row, later_rows later, bv_real_rows to) {
    const bv_padded_plane later_plane = {later.data, plane.pixel_bytes};
    vreal squares[SLICE_VECTORS][R_LANES];
    BV_UNROLL
    for (int r = 0; r < R_LANES; r++) {
        const corners c = corners_of(plane, samples, row_bytes, row + r);
        const corners wanted = corners_of(later_plane, samples, row_bytes, later.row + r);
        BV_UNROLL
        for (int i = 0; i < 4; i += (count > 1 ? 1 : 2)) /* one for every two loads */
            __builtin_prefetch(wanted.at[i], 0, 2);
        BV_UNROLL
        for (int v = 0; v < count; v++)
            squares[v][r] = blend(&c, v * R_LANES);
    }
    BV_UNROLL
    for (int v = 0; v < count; v++) {
        vreal_transpose(squares[v]);
        BV_UNROLL
        for (int i = 0; i < R_LANES; i++)
            if (v * R_LANES + i < plane.channels)
                vreal_store(bv_real_row(to, v * R_LANES + i), squares[v][i]);
    }
}

static void sample_across(bv_padded_plane plane, int64_t to_next, const bv_tap_samples *samples,
                          int64_t taps, int64_t first, int64_t end, bv_real_rows to) {
    BV_ASSERT(first % R_LANES == 0 && end <= samples->rows && taps > 0);
    const int64_t row_bytes = samples->pitch * plane.pixel_bytes;
    const bool is_slice = SLICE_VECTORS > 1 && plane.channels == SLICE_VECTORS * R_LANES;
    const int64_t lead =
        bv_min(bv_round_up(bv_ceil_div(PREFETCH_SAMPLES, taps), R_LANES), samples->rows);
    for (int64_t row = first; row < end; row += R_LANES) {
        const later_rows later =
            row + lead < samples->rows
                ? (later_rows){row + lead, plane.data}
                : (later_rows){row + lead - samples->rows, plane.data + to_next};
        for (int64_t tap = 0; tap < taps; tap++) {
            bv_real_rows lines = {bv_real_row(to, tap) + row - first, taps * to.stride};
            if (is_slice && plane.pixel_bytes == BV_CACHE_LINE) {
                /* Most planes have this width, and as a constant it halves the addressing. */
                const bv_padded_plane narrow = {plane.data, BV_CACHE_LINE, plane.channels};
                sample_squares(narrow, SLICE_VECTORS, &samples[tap], row_bytes, row, later, lines);
            } else if (is_slice) {
                sample_squares(plane, SLICE_VECTORS, &samples[tap], row_bytes, row, later, lines);
            } else {
                for (bv_padded_plane rest = plane; rest.channels > 0; rest.channels -= R_LANES) {
                    sample_squares(rest, 1, &samples[tap], row_bytes, row, later, lines);
                    rest.data += V_BYTES;
                    lines.data = bv_real_row(lines, R_LANES);
                }
            }
        }
    }
}

static void pair_lines(void *lines, int64_t count, int64_t width) {
    BV_ASSERT((int)R_LANES == (int)V_LANES && width % V_LANES == 0);
    float *floats = lines;
    for (int64_t line = 0; line < count; line += 2)
        for (int64_t at = 0; at < width; at += V_LANES) {
            const float *from = floats + line * width + at;
            const vf32 second = line + 1 < count ? vf32_load(from + width) : vf32_splat(0);
            vu32_store(floats + line / 2 * width + at,
                       vu32_from_u16(vf32_to_bf16(vf32_load(from))) |
                           vu32_from_u16(vf32_to_bf16(second)) << 16);
        }
}

BV_INLINE void gather_vectors(bv_padded_plane plane, int64_t channel, int vectors,
                              const bv_tap_samples *samples, int64_t taps, int64_t rows,
                              bv_real_rows to) {
    plane.data += channel * (int64_t)sizeof(real);
    for (int64_t r = 0; r < rows; r++) {
        real *out = bv_real_row(to, r) + channel;
        vreal sums[4];
        BV_UNROLL
        for (int v = 0; v < vectors; v++)
            sums[v] = vreal_load(out + v * R_LANES);
        for (const bv_tap_samples *tap = samples; tap < samples + taps; tap++) {
            const corners c = corners_of(plane, tap, tap->pitch * plane.pixel_bytes, r);
            BV_UNROLL
            for (int v = 0; v < vectors; v++)
                sums[v] += blend(&c, v * R_LANES);
        }
        BV_UNROLL
        for (int v = 0; v < vectors; v++)
            vreal_store(out + v * R_LANES, sums[v]);
    }
}

static void gather(bv_padded_plane plane, const bv_tap_samples *samples, int64_t taps, int64_t rows,
                   bv_real_rows to) {
    BV_ASSERT(rows <= BV_SAMPLER_ROWS);
    int64_t channel = 0;
    for (; plane.channels - channel > 3 * R_LANES; channel += 4 * R_LANES)
        gather_vectors(plane, channel, 4, samples, taps, rows, to);
    for (; plane.channels - channel > R_LANES; channel += 2 * R_LANES)
        gather_vectors(plane, channel, 2, samples, taps, rows, to);
    if (channel < plane.channels)
        gather_vectors(plane, channel, 1, samples, taps, rows, to);
}

BV_INLINE void scatter_vector(const corners *c, const real *gradient, int64_t channel,
                              int64_t count) {
    const vreal g = vreal_load_part(gradient + channel, count);
    BV_UNROLL
    for (int i = 0; i < 4; i++) {
        real *at = c->at[i] + channel;
        vreal_store_part(at, vreal_fma(c->weight[i], g, vreal_load_part(at, count)), count);
    }
}

/* The channels from `first`, `count` at a time. */
BV_INLINE void scatter_channels(bv_padded_plane plane, int64_t first, int64_t end, int64_t count,
                                const bv_tap_samples *samples, int64_t taps, int64_t rows,
                                bv_real_rows gradient, int64_t tap_stride) {
    for (int64_t r = 0; r < rows; r++)
        for (int64_t t = 0; t < taps; t++) {
            const corners c =
                corners_of(plane, &samples[t], samples[t].pitch * plane.pixel_bytes, r);
            const real *g = bv_real_row((bv_real_rows){bv_real_row(gradient, r), tap_stride}, t);
            for (int64_t channel = first; channel < end; channel += count)
                scatter_vector(&c, g, channel, count);
        }
}

static void scatter(bv_padded_plane plane, const bv_tap_samples *samples, int64_t taps,
                    int64_t rows, bv_real_rows gradient, int64_t tap_stride) {
    BV_ASSERT(rows <= BV_SAMPLER_ROWS);
    const int64_t whole = plane.channels / R_LANES * R_LANES;
    if (whole > 0)
        scatter_channels(plane, 0, whole, R_LANES, samples, taps, rows, gradient, tap_stride);
    if (whole < plane.channels)
        scatter_channels(plane, whole, plane.channels, plane.channels - whole, samples, taps, rows,
                         gradient, tap_stride);
}

/* Horizontal sums are slow, so R_LANES rows share one transposed reduction. */
static void dot_corners(bv_padded_plane plane, const bv_tap_samples *samples, int64_t rows,
                        bv_real_rows gradient, void *dots) {
    BV_ASSERT(rows <= BV_SAMPLER_ROWS);
    real(*totals)[BV_SAMPLER_ROWS] = dots;
    const int64_t row_bytes = samples->pitch * plane.pixel_bytes;
    const int64_t whole = plane.channels / R_LANES * R_LANES;
    vreal lane_numbers;
    for (int lane = 0; lane < R_LANES; lane++)
        lane_numbers[lane] = (real)lane;
    const vmask in_tail = lane_numbers < (real)(plane.channels - whole);

    for (int64_t first = 0; first < rows; first += R_LANES) {
        vreal lanes[4][R_LANES];
        for (int64_t i = 0; i < R_LANES; i++) {
            const int64_t r = bv_min(first + i, rows - 1);
            const corners c = corners_of(plane, samples, row_bytes, r);
            const real *g = bv_real_row(gradient, r);
            vreal sums[4] = {0};
            for (int64_t channel = 0; channel < whole; channel += R_LANES) {
                __builtin_prefetch(g + plane.channels + channel, 0, 2); /* the next call's */
                BV_UNROLL
                for (int corner = 0; corner < 4; corner++)
                    sums[corner] = vreal_fma(vreal_load(g + channel),
                                             vreal_load(c.at[corner] + channel), sums[corner]);
            }
            BV_UNROLL
            for (int corner = 0; corner < 4; corner++) {
                if (whole < plane.channels)
                    sums[corner] += vreal_where(in_tail, vreal_load(g + whole) *
                                                             vreal_load(c.at[corner] + whole));
                lanes[corner][i] = sums[corner];
            }
        }
        for (int corner = 0; corner < 4; corner++)
            vreal_store(totals[corner] + first,
                        vreal_load(totals[corner] + first) + vreal_row_sums(lanes[corner]));
    }
}

static void differentiate(const bv_deform_tap *tap, const bv_tap_samples *samples, const void *dots,
                          int64_t rows, void *grad_dy, void *grad_dx, void *grad_mask) {
    BV_ASSERT(rows <= BV_SAMPLER_ROWS);
    for (int64_t r = 0; r < rows; r += R_LANES) {
        vreal dot[4];
        BV_UNROLL
        for (int corner = 0; corner < 4; corner++)
            dot[corner] = vreal_load((const real *)dots + corner * BV_SAMPLER_ROWS + r);
        const vreal down = vreal_load(samples->down + r), right = vreal_load(samples->right + r);
        const vreal mask = vreal_load(samples->mask + r);
        const vreal top = (1 - right) * dot[0] + right * dot[1];
        const vreal bottom = (1 - right) * dot[2] + right * dot[3];
        const vreal across = (1 - down) * (dot[1] - dot[0]) + down * (dot[3] - dot[2]);
        vreal_store((real *)grad_dy + r, mask * (real)tap->scale_y * (bottom - top));
        vreal_store((real *)grad_dx + r, mask * (real)tap->scale_x * across);
        vreal_store((real *)grad_mask + r, (1 - down) * top + down * bottom);
    }
}

BV_INLINE void multiply_add_vector(const real *a, const real *b, bool multiplies, real *to,
                                   int64_t at, int64_t count) {
    const vreal x = vreal_load_part(a + at, count), sum = vreal_load_part(to + at, count);
    vreal_store_part(
        to + at, multiplies ? vreal_fma(x, vreal_load_part(b + at, count), sum) : x + sum, count);
}

BV_INLINE void multiply_add_rows(int64_t rows, int64_t count, bv_real_rows a, bv_real_rows b,
                                 bool multiplies, bv_real_rows to) {
    const int64_t whole = count / R_LANES * R_LANES;
    for (int64_t r = 0; r < rows; r++)
        for (int64_t at = 0; at < whole; at += R_LANES)
            multiply_add_vector(bv_real_row(a, r), multiplies ? bv_real_row(b, r) : NULL,
                                multiplies, bv_real_row(to, r), at, R_LANES);
    for (int64_t r = 0; r < rows && whole < count; r++)
        multiply_add_vector(bv_real_row(a, r), multiplies ? bv_real_row(b, r) : NULL, multiplies,
                            bv_real_row(to, r), whole, count - whole);
}

static void multiply_add(int64_t rows, int64_t count, bv_real_rows a, bv_real_rows b,
                         bv_real_rows to) {
    if (b.data)
        multiply_add_rows(rows, count, a, b, true, to);
    else
        multiply_add_rows(rows, count, a, b, false, to);
}

const bv_sampler_kernels BV_TIERED(BV_TYPED(bv_sampler_kernels)) = {
    sizeof(bv_tap_samples),
    R_LANES,
    locate,
    sample,
    sample_across,
    pair_lines,
    gather,
    scatter,
    dot_corners,
    differentiate,
    multiply_add,
};

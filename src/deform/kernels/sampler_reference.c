/* The deformable family's kernels, one element at a time. */
#include <math.h>

#include "core/types.h"
#include "deform/kernels/samples.h"

static void locate(const bv_deform_tap *tap, const bv_tile_origins *origins, const void *dy,
                   const void *dx, const void *mask, int64_t rows, bool for_gradients,
                   bv_tap_samples *samples) {
    const bv_image_level level = tap->level;
    samples->pitch = bv_level_pitch(level);
    for (int64_t r = 0; r < rows; r++) {
        const real y =
            ((real)origins->y[r] + (real)tap->y) + ((const real *)dy)[r] * (real)tap->scale_y;
        const real x =
            ((real)origins->x[r] + (real)tap->x) + ((const real *)dx)[r] * (real)tap->scale_x;
        const bool inside = (for_gradients ? y >= -1 && x >= -1 : y > -1 && x > -1) &&
                            y < (real)level.height && x < (real)level.width;
        const real top = inside ? (real)floor(y) : -2, left = inside ? (real)floor(x) : -1;
        const real down = inside ? y - top : 0, right = inside ? x - left : 0;
        const real factor = mask ? ((const real *)mask)[r] : 1;
        samples->pixels[r] = (int32_t)(origins->first_pixel[r] + level.first_pixel +
                                       ((int64_t)top + 2) * samples->pitch + (int64_t)left + 1);
        for (int corner = 0; corner < 4; corner++)
            samples->weights[corner][r] =
                factor * (corner / 2 ? down : 1 - down) * (corner % 2 ? right : 1 - right);
        samples->down[r] = down;
        samples->right[r] = right;
        samples->mask[r] = factor;
    }
}

static real blend(bv_padded_plane plane, const bv_tap_samples *samples, int64_t row,
                  int64_t channel) {
    real sum = 0;
    for (int corner = 0; corner < 4; corner++)
        sum += samples->weights[corner][row] * bv_corner_of(plane, samples, row, corner)[channel];
    return sum;
}

static void sample(bv_padded_plane plane, const bv_tap_samples *samples, int64_t taps, int64_t rows,
                   bv_real_rows to) {
    for (int64_t r = 0; r < rows; r++)
        for (int64_t t = 0; t < taps; t++)
            for (int64_t c = 0; c < plane.channels; c++)
                bv_real_row(to, r)[t * plane.channels + c] = blend(plane, &samples[t], r, c);
}

static void sample_across(bv_padded_plane plane, int64_t to_next, const bv_tap_samples *samples,
                          int64_t taps, int64_t first, int64_t end, bv_real_rows to) {
    for (int64_t r = first; r < end; r++)
        for (int64_t t = 0; t < taps; t++)
            for (int64_t c = 0; c < plane.channels; c++)
                bv_real_row(to, c * taps + t)[r - first] = blend(plane, &samples[t], r, c);
}

static void pair_lines(void *lines, int64_t count, int64_t width) {
    float *floats = lines;
    for (int64_t line = 0; line < count; line += 2)
        for (int64_t at = 0; at < width; at++) {
            const float *from = floats + line * width + at;
            const uint16_t pair[] = {bv_to_bf16(*from),
                                     line + 1 < count ? bv_to_bf16(from[width]) : 0};
            memcpy(floats + line / 2 * width + at, pair, sizeof pair);
        }
}

static void gather(bv_padded_plane plane, const bv_tap_samples *samples, int64_t taps, int64_t rows,
                   bv_real_rows to) {
    for (int64_t r = 0; r < rows; r++)
        for (int64_t t = 0; t < taps; t++)
            for (int64_t c = 0; c < plane.channels; c++)
                bv_real_row(to, r)[c] += blend(plane, &samples[t], r, c);
}

static void scatter(bv_padded_plane plane, const bv_tap_samples *samples, int64_t taps,
                    int64_t rows, bv_real_rows gradient, int64_t tap_stride) {
    for (int64_t r = 0; r < rows; r++)
        for (int64_t t = 0; t < taps; t++) {
            const real *g = bv_real_row((bv_real_rows){bv_real_row(gradient, r), tap_stride}, t);
            for (int corner = 0; corner < 4; corner++)
                for (int64_t c = 0; c < plane.channels; c++)
                    bv_corner_of(plane, &samples[t], r, corner)[c] +=
                        samples[t].weights[corner][r] * g[c];
        }
}

static void dot_corners(bv_padded_plane plane, const bv_tap_samples *samples, int64_t rows,
                        bv_real_rows gradient, void *dots) {
    real(*sums)[BV_SAMPLER_ROWS] = dots;
    for (int64_t r = 0; r < rows; r++)
        for (int corner = 0; corner < 4; corner++)
            for (int64_t c = 0; c < plane.channels; c++)
                sums[corner][r] +=
                    bv_corner_of(plane, samples, r, corner)[c] * bv_real_row(gradient, r)[c];
}

static void differentiate(const bv_deform_tap *tap, const bv_tap_samples *samples, const void *dots,
                          int64_t rows, void *grad_dy, void *grad_dx, void *grad_mask) {
    const real *top_left = dots, *top_right = top_left + BV_SAMPLER_ROWS;
    const real *bottom_left = top_right + BV_SAMPLER_ROWS,
               *bottom_right = bottom_left + BV_SAMPLER_ROWS;
    for (int64_t r = 0; r < rows; r++) {
        const real down = samples->down[r], right = samples->right[r];
        const real top = (1 - right) * top_left[r] + right * top_right[r];
        const real bottom = (1 - right) * bottom_left[r] + right * bottom_right[r];
        const real across =
            (1 - down) * (top_right[r] - top_left[r]) + down * (bottom_right[r] - bottom_left[r]);
        ((real *)grad_dy)[r] = samples->mask[r] * (real)tap->scale_y * (bottom - top);
        ((real *)grad_dx)[r] = samples->mask[r] * (real)tap->scale_x * across;
        ((real *)grad_mask)[r] = (1 - down) * top + down * bottom;
    }
}

static void multiply_add(int64_t rows, int64_t count, bv_real_rows a, bv_real_rows b,
                         bv_real_rows to) {
    for (int64_t r = 0; r < rows; r++)
        for (int64_t i = 0; i < count; i++)
            bv_real_row(to, r)[i] += bv_real_row(a, r)[i] * (b.data ? bv_real_row(b, r)[i] : 1);
}

const bv_sampler_kernels BV_TIERED(BV_TYPED(bv_sampler_kernels)) = {
    sizeof(bv_tap_samples),
    1,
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

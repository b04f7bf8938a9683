/* The kernels of the deformable family. Pointers to void are to `real`, and strides are in bytes.
 *
 * They sample a plane: some channels of an image, stored pixel by pixel, with two rows of zeros
 * above it and one pixel of zeros on the other sides. So a sample is one index and four weights,
 * without a branch: its corners are at `pixel`, `pixel + 1` and the same a row below, and one that
 * is outside the image points at the zeros in the top left. */
#ifndef BEVEL_DEFORM_KERNELS_SAMPLER_H
#define BEVEL_DEFORM_KERNELS_SAMPLER_H

#include "core/base.h"

/* Kernels take at most this many output positions, called rows, at a time. */
enum { BV_SAMPLER_ROWS = 64 };

/* The size of one level of an image, and where it starts among the padded pixels of that image. */
typedef struct bv_image_level {
    int32_t height, width, first_pixel;
} bv_image_level;

static inline int64_t bv_level_pitch(bv_image_level level) { return (int64_t)level.width + 2; }
static inline int64_t bv_padded_pixels(bv_image_level level) {
    return (level.height + 3) * bv_level_pitch(level);
}

/* A tap samples at (origin + y) + offset * scale_y, and likewise in x. */
typedef struct bv_deform_tap {
    double y, x, scale_y, scale_x;
    bv_image_level level;
} bv_deform_tap;

typedef struct bv_tile_origins {
    int32_t y[BV_SAMPLER_ROWS], x[BV_SAMPLER_ROWS], first_pixel[BV_SAMPLER_ROWS];
} bv_tile_origins;

/* One tap's samples for a tile of rows: see samples.h. */
typedef struct bv_tap_samples bv_tap_samples;
enum { BV_MOST_SAMPLES_SIZE = 8 * sizeof(double[BV_SAMPLER_ROWS]) };

typedef struct bv_padded_plane {
    char *data;
    int64_t pixel_bytes;
    int64_t channels; /* to work on, from `data` */
} bv_padded_plane;

typedef struct bv_real_rows {
    void *data;
    int64_t stride;
} bv_real_rows;

typedef struct bv_sampler_kernels {
    int64_t samples_size, lanes;
    /* `dy`, `dx` and `mask`, which may be NULL, have room for whole vectors. A sample at exactly -1
     * is 0 but has a slope, so it is inside only `for_gradients`. */
    void (*locate)(const bv_deform_tap *tap, const bv_tile_origins *origins, const void *dy,
                   const void *dx, const void *mask, int64_t rows, bool for_gradients,
                   bv_tap_samples *samples);
    /* Each row of `to` gets its samples, tap after tap. May read and
     * write up to a vector past the channels. */
    void (*sample)(bv_padded_plane plane, const bv_tap_samples *samples, int64_t taps, int64_t rows,
                   bv_real_rows to);
    /* Likewise for rows [first, end), but as columns: line `channel * taps + tap` of `to` gets
     * those samples. Whole vectors of rows are written. Later rows are prefetched, and
     * after the last the first again, from the pixels `to_next` bytes on. */
    void (*sample_across)(bv_padded_plane plane, int64_t to_next, const bv_tap_samples *samples,
                          int64_t taps, int64_t first, int64_t end, bv_real_rows to);
    /* Rounds dense lines of `width` floats to bfloat16, and interleaves each two into one, in
     * place. */
    void (*pair_lines)(void *lines, int64_t count, int64_t width);
    /* to += the sum of a row's samples. May overrun likewise. */
    void (*gather)(bv_padded_plane plane, const bv_tap_samples *samples, int64_t taps, int64_t rows,
                   bv_real_rows to);
    /* plane += each sample's gradient, shared among its corners; row by row, then tap by tap. */
    void (*scatter)(bv_padded_plane plane, const bv_tap_samples *samples, int64_t taps,
                    int64_t rows, bv_real_rows gradient, int64_t tap_stride);
    /* dots[corner][row] += gradient . corner, with dots as [4][BV_SAMPLER_ROWS]. May read past the
     * channels. */
    void (*dot_corners)(bv_padded_plane plane, const bv_tap_samples *samples, int64_t rows,
                        bv_real_rows gradient, void *dots);
    /* From those dots over all the channels, the gradients of the offsets and the mask. */
    void (*differentiate)(const bv_deform_tap *tap, const bv_tap_samples *samples, const void *dots,
                          int64_t rows, void *grad_dy, void *grad_dx, void *grad_mask);
    /* to += a * b, or to += a if b is NULL, row after row. Any stride may be 0. */
    void (*multiply_add)(int64_t rows, int64_t count, bv_real_rows a, bv_real_rows b,
                         bv_real_rows to);
} bv_sampler_kernels;

#endif

/* The kernels of the deformable family. Pointers to void are to `real`, and strides are in bytes.
 *
 * They sample a plane: some channels of an image, stored pixel by pixel, with two rows of zeros
 * above it and one pixel of zeros on the other sides. So a sample is one index and four weights,
 * without a branch: its corners are at `pixel`, `pixel + 1` and the same a row below, and one that
 * is outside the image points at the zeros in the top left. */
#ifndef BEVEL_DEFORM_KERNELS_H
#define BEVEL_DEFORM_KERNELS_H

#include "core/base.h"

/* Kernels take at most this many output positions, called rows, at a time. */
enum { BV_TILE_ROWS = 64 };

/* The size of one level of an image, and where it starts among the padded pixels of that image. */
typedef struct bv_level {
    int32_t height, width, first_pixel;
} bv_level;

static inline int64_t bv_pitch(bv_level level) { return (int64_t)level.width + 2; }
static inline int64_t bv_padded_pixels(bv_level level) {
    return (level.height + 3) * bv_pitch(level);
}

/* A tap samples at (origin + y) + offset * scale_y, and likewise in x. */
typedef struct bv_tap {
    double y, x, scale_y, scale_x;
    bv_level level;
} bv_tap;

typedef struct bv_origins {
    int32_t y[BV_TILE_ROWS], x[BV_TILE_ROWS], first_pixel[BV_TILE_ROWS];
} bv_origins;

/* One tap's samples for a tile of rows: see samples.h. */
typedef struct bv_samples bv_samples;
enum { BV_MOST_SAMPLES_SIZE = 8 * sizeof(double[BV_TILE_ROWS]) };

typedef struct bv_plane {
    char *data;
    int64_t pixel_bytes;
    int64_t channels; /* to work on, from `data` */
} bv_plane;

typedef struct bv_rows {
    void *data;
    int64_t stride;
} bv_rows;

typedef struct bv_deform_kernels {
    int64_t samples_size, lanes;
    /* `dy`, `dx` and `mask`, which may be NULL, have room for a whole tile. A sample at exactly -1
     * is 0 but has a slope, so it is inside only `for_gradients`. */
    void (*locate)(const bv_tap *tap, const bv_origins *origins, const void *dy, const void *dx,
                   const void *mask, int64_t rows, bool for_gradients, bv_samples *samples);
    /* Each row of `to` gets its samples, tap after tap; the taps are of one level. May read and
     * write up to a vector past the channels. */
    void (*sample)(bv_plane plane, const bv_samples *samples, int64_t taps, int64_t rows,
                   bv_rows to);
    /* Likewise for rows [first, end), but as columns: line `channel * taps + tap` of `to` gets
     * those samples. `first` is a multiple of `lanes`, and whole vectors of rows are written. */
    void (*sample_across)(bv_plane plane, const bv_samples *samples, int64_t taps, int64_t first,
                          int64_t end, bv_rows to);
    /* Rounds dense lines of `width` floats to bfloat16, and interleaves each two into one, in
     * place. `width` is a multiple of `lanes`. It is for float32 alone. */
    void (*pair_lines)(void *lines, int64_t count, int64_t width);
    /* to += the sum of a row's samples. May overrun likewise. */
    void (*gather)(bv_plane plane, const bv_samples *samples, int64_t taps, int64_t rows,
                   bv_rows to);
    /* plane += each sample's gradient, shared among its corners; row by row, then tap by tap. */
    void (*scatter)(bv_plane plane, const bv_samples *samples, int64_t taps, int64_t rows,
                    bv_rows gradient, int64_t tap_stride);
    /* dots[corner][row] += gradient . corner, with dots as [4][BV_TILE_ROWS]. May read past the
     * channels. */
    void (*dot_corners)(bv_plane plane, const bv_samples *samples, int64_t rows, bv_rows gradient,
                        void *dots);
    /* From those dots over all the channels, the gradients of the offsets and the mask. */
    void (*differentiate)(const bv_tap *tap, const bv_samples *samples, const void *dots,
                          int64_t rows, void *grad_dy, void *grad_dx, void *grad_mask);
    /* to += a * b, or to += a if b is NULL, row after row. Any stride may be 0. */
    void (*multiply_add)(int64_t rows, int64_t count, bv_rows a, bv_rows b, bv_rows to);
} bv_deform_kernels;

#endif

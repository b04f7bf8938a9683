/* What `locate` leaves for the other kernels. Only they see it, since it is made of `real`. */
#ifndef BEVEL_DEFORM_KERNELS_SAMPLES_H
#define BEVEL_DEFORM_KERNELS_SAMPLES_H

#include "core/element.h"
#include "deform/kernels/sampler.h"

struct bv_tap_samples {
    _Alignas(BV_CACHE_LINE) int32_t pixels[BV_SAMPLER_ROWS]; /* of the top left corner */
    real weights[4][BV_SAMPLER_ROWS];                        /* of the corners, times the mask */
    int64_t pitch;
    int64_t rows; /* located, in whole vectors; the reference leaves it unset */
    /* Set only for gradients. */
    _Alignas(BV_CACHE_LINE) real down[BV_SAMPLER_ROWS], right[BV_SAMPLER_ROWS],
        mask[BV_SAMPLER_ROWS];
};

_Static_assert(sizeof(bv_tap_samples) <= BV_MOST_SAMPLES_SIZE, "workspaces are sized by this");

/* Corners go top left, top right, bottom left, bottom right. */
BV_INLINE real *bv_corner_of(bv_padded_plane plane, const bv_tap_samples *samples, int64_t row,
                             int corner) {
    const int64_t pixel = samples->pixels[row] + corner / 2 * samples->pitch + corner % 2;
    return (real *)(plane.data + pixel * plane.pixel_bytes);
}

BV_INLINE real *bv_real_row(bv_real_rows rows, int64_t row) {
    return (real *)((char *)rows.data + row * rows.stride);
}

#endif

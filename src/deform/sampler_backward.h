/* The backward pass of the sampler. It goes through the rows in waves whose size depends on the
 * shapes alone. For each wave the operator supplies the gradient of every sample, and the sampler
 * passes it on to the offsets, the mask and the image. Workers never add to the same value, and
 * each value is summed in a fixed order. */
#ifndef BEVEL_DEFORM_SAMPLER_BACKWARD_H
#define BEVEL_DEFORM_SAMPLER_BACKWARD_H

#include "bevel/deform.h"
#include "deform/sampler.h"

typedef struct bv_backward_wave {
    const bv_sampler *sampler;
    int64_t row, rows;
    void *samples; /* [tiles][groups][taps] */
    /* For the operator to fill: the gradient of the sample of a row, a plane and a tap. */
    char *gradient;
    int64_t row_stride, plane_stride, tap_stride;
} bv_backward_wave;

static inline int64_t bv_wave_tiles(const bv_backward_wave *wave) {
    return bv_ceil_div(wave->rows, BV_SAMPLER_ROWS);
}

static inline int64_t bv_wave_tile_rows(const bv_backward_wave *wave, int64_t tile) {
    return bv_min(BV_SAMPLER_ROWS, wave->rows - tile * BV_SAMPLER_ROWS);
}

static inline bv_tap_samples *bv_wave_samples(const bv_backward_wave *wave, int64_t tile,
                                              int64_t group, int64_t tap) {
    const bv_sampler *s = wave->sampler;
    return bv_samples_at(s, wave->samples, (tile * s->groups + group) * s->tap_count + tap);
}

static inline bv_real_rows bv_wave_gradient(const bv_backward_wave *wave, int64_t tile,
                                            int64_t plane, int64_t tap) {
    return (bv_real_rows){wave->gradient + tile * BV_SAMPLER_ROWS * wave->row_stride +
                              plane * wave->plane_stride + tap * wave->tap_stride,
                          wave->row_stride};
}

typedef struct bv_backward {
    bv_deform_field input, offset, mask; /* where their gradients go; any may be absent */
    bool taps_share_gradient;
    /* Runs once the wave's samples are located. It fills `gradient` unless that is NULL. */
    bevel_status (*on_wave)(bevel_context *context, void *job, const bv_backward_wave *wave);
    void *job;
} bv_backward;

enum { BV_MOST_WAVE_ROWS = 1024 };

bevel_status bv_sampler_backward(bevel_context *context, const bv_sampler *sampler,
                                 const bv_backward *backward);

/* Checks a gradient against the input that it is for. NULL gives a view without data. */
bevel_status bv_view_gradient(bevel_context *context, const bevel_tensor *tensor, const char *name,
                              const bv_view *of, bv_view *view);

/* bv_field_to_write for such a view. */
bevel_status bv_gradient_field(bevel_context *context, const bv_view *view, bv_field_layout layout,
                               bv_deform_field *field);

#endif

/* The backward pass of the sampler. It goes through the rows in waves whose size depends on the
 * shapes alone. For each wave the operator supplies the gradient of every sample, and the sampler
 * passes it on to the offsets, the mask and the image. Workers never add to the same value, and
 * each value is summed in a fixed order. */
#ifndef BEVEL_DEFORM_SAMPLER_BACKWARD_H
#define BEVEL_DEFORM_SAMPLER_BACKWARD_H

#include "bevel/deform.h"
#include "deform/sampler.h"

enum { BV_MOST_WAVE_ROWS = 1024 };

typedef struct bv_wanted_gradients {
    bool input, offset, mask, weight, bias;
} bv_wanted_gradients;

typedef struct bv_wave_plan {
    bv_wanted_gradients wanted;
    int workers;
    int64_t rows; /* of each wave but the last */
    /* Of the gradient of the sample of a row, a plane and a tap. */
    int64_t row_stride, plane_stride, tap_stride;
    /* The image's gradient is summed in planes, each of which is a slice of one of the input's. */
    bv_sampler_plan sums;
    int64_t slices;
    bv_slot samples, gradient;
} bv_wave_plan;

typedef struct bv_backward_wave {
    const bv_wave_plan *plan;
    const bv_sampler *sampler;
    int64_t row, rows;
    void *samples;  /* [tiles][groups][taps] */
    char *gradient; /* for the operator to fill, unless it is NULL */
} bv_backward_wave;

static inline bool bv_wants_sample_gradients(bv_wanted_gradients wanted) {
    return wanted.input || wanted.offset || wanted.mask;
}

static inline int64_t bv_wave_tiles(const bv_backward_wave *wave) {
    return bv_ceil_div(wave->rows, BV_SAMPLER_ROWS);
}

static inline int64_t bv_wave_tile_rows(const bv_backward_wave *wave, int64_t tile) {
    return bv_min(BV_SAMPLER_ROWS, wave->rows - tile * BV_SAMPLER_ROWS);
}

static inline bv_tap_samples *bv_wave_samples(const bv_backward_wave *wave, int64_t tile,
                                              int64_t group, int64_t tap) {
    const bv_sampler_plan *s = wave->sampler->plan;
    return bv_samples_at(s, wave->samples, (tile * s->groups + group) * s->tap_count + tap);
}

static inline bv_real_rows bv_wave_gradient(const bv_backward_wave *wave, int64_t tile,
                                            int64_t plane, int64_t tap) {
    return (bv_real_rows){wave->gradient + tile * BV_SAMPLER_ROWS * wave->plan->row_stride +
                              plane * wave->plan->plane_stride + tap * wave->plan->tap_stride,
                          wave->plan->row_stride};
}

/* Plans the sampler too, and adds to an operator's `scratch`. */
void bv_plan_waves(const bevel_context *context, bv_sampler_plan *sampler,
                   bv_wanted_gradients wanted, bool taps_share_gradient, bv_wave_plan *plan,
                   int64_t *scratch);

/* Runs once a wave's samples are located. */
typedef void bv_wave_function(bevel_context *context, void *job, const bv_backward_wave *wave);

void bv_run_waves(bevel_context *context, const bv_wave_plan *plan, const bv_sampler *sampler,
                  const bv_deform_fields *gradients, bv_wave_function *on_wave, void *job,
                  void *scratch);

/* ---- For the public calls ---- */

/* Checks a gradient against the input that it is for. NULL gives a view without data. */
bevel_status bv_view_deform_gradient(bevel_context *context, const bevel_tensor *tensor,
                                     const char *name, const bv_view *of, bv_view *view);

/* Reads `given` into `gradients`, and checks the sampler's three. */
bevel_status bv_view_deform_gradients(bevel_context *context, const bevel_deform_gradients *given,
                                      const bv_deform_views *inputs,
                                      bevel_deform_gradients *gradients, bv_deform_views *views);

static inline bv_wanted_gradients bv_wanted_of(const bevel_deform_gradients *g) {
    return (bv_wanted_gradients){g->input != NULL, g->offset != NULL, g->mask != NULL,
                                 g->weight != NULL, g->bias != NULL};
}

bevel_status bv_write_deform_fields(bevel_context *context, const bv_sampler_plan *plan,
                                    const bv_deform_views *views, bv_deform_fields *fields);

#endif

/* The epilogue of kernels that hold one vector of channels for each of a run of pixels. */
#pragma once

#include "dense/kernels/activate.h"
#include "dense/kernels/conv.h"

enum { BV_MOST_RUN_PIXELS = 8 };

typedef struct bv_output_run {
    const bv_float_conv *conv;
    int64_t pixels;
    const float *residual; /* or NULL */
    float *y;
    int64_t y_step, residual_step; /* between the run's pixels */
    bv_activation activation;
    int64_t end;          /* of the channels that may be written */
    int64_t in_registers; /* the channels whose epilogue needs no spill */
} bv_output_run;

BV_INLINE bv_output_run output_run_at(const bv_float_conv *conv, const bv_float_conv_operands *o,
                                      int64_t pixel, int64_t pixels) {
    const bv_activation_kind kind = conv->activation.kind;
    const bool is_light = !o->residual && conv->after.kind == BV_ACTIVATION_NONE &&
                          (kind == BV_ACTIVATION_NONE || kind == BV_ACTIVATION_CLAMP ||
                           kind == BV_ACTIVATION_HARD_SWISH);
    const int64_t channels = conv->out_channels;
    return (bv_output_run){conv,
                           pixels,
                           o->residual ? o->residual + pixel * conv->residual_pixel : NULL,
                           o->y + pixel * channels,
                           channels,
                           conv->residual_pixel,
                           conv->activation,
                           channels,
                           is_light ? channels & -V_LANES : 0};
}

/* For a group's channels, which need not start at a whole vector. */
BV_INLINE void end_run_at(bv_output_run *run, int64_t end) {
    run->end = end;
    run->in_registers = run->in_registers > 0 ? end - V_LANES + 1 : 0;
}

/* An exponential takes twice as long on a few vectors at a time. So where nothing follows it, it
 * can wait until `count` channels of the run are stored. The caller then owes activate_stored. */
BV_INLINE bool defer_activation(bv_output_run *run, int64_t count) {
    if (run->in_registers > 0 || run->residual || run->conv->after.kind != BV_ACTIVATION_NONE ||
        (count % V_LANES != 0 && count != run->y_step))
        return false;
    run->activation.kind = BV_ACTIVATION_NONE;
    run->in_registers = run->end - V_LANES + 1;
    return true;
}

BV_INLINE void activate_stored(const bv_output_run *run, int64_t first, int64_t count) {
    const int64_t together = count == run->y_step ? run->pixels : 1;
    for (int64_t i = 0; i < run->pixels; i += together) {
        float *y = run->y + i * run->y_step + first;
        BV_TIERED(bv_activate_floats)(run->conv->activation, y, together * count);
    }
}

static __attribute__((noinline)) void finish_spilled_pixels(const bv_output_run *run,
                                                            int64_t channel, vf32 *sums) {
    const bv_float_conv *conv = run->conv;
    const int64_t left = run->end - channel;
    activate_vectors(run->activation, sums, run->pixels);
    for (int64_t i = 0; i < run->pixels && run->residual; i++)
        sums[i] += vf32_load_part(run->residual + i * run->residual_step + channel, left);
    activate_vectors(conv->after, sums, run->pixels);
    for (int64_t i = 0; i < run->pixels; i++)
        vf32_store_part(run->y + i * run->y_step + channel, sums[i], left);
}

BV_INLINE void activate_pixels(bv_activation_kind kind, bv_activation a, vf32 *sums, int most) {
    if (a.kind != kind)
        return;
    BV_UNROLL
    for (int i = 0; i < most; i++)
        sums[i] = vf32_activate(kind, a.alpha, a.beta, sums[i]);
}

/* `most` is a constant, and at least the run's pixels. The scalar tier gains nothing from
 * registers. */
BV_INLINE void finish_pixels(const bv_output_run *run, int64_t channel, vf32 *sums, int most) {
    if (V_LANES == 1 || __builtin_expect(channel >= run->in_registers, 0)) {
        vf32 spilled[BV_MOST_RUN_PIXELS];
        BV_UNROLL
        for (int i = 0; i < most; i++)
            spilled[i] = sums[i];
        const bv_output_run copy = *run; /* so that the caller's can stay in registers */
        finish_spilled_pixels(&copy, channel, spilled);
        return;
    }
    const int64_t step = run->y_step, pixels = run->pixels;
    activate_pixels(BV_ACTIVATION_CLAMP, run->activation, sums, most);
    activate_pixels(BV_ACTIVATION_HARD_SWISH, run->activation, sums, most);
    float *y = run->y + channel;
    BV_UNROLL
    for (int i = 0; i < most; i++, y += step)
        if (i < pixels)
            vf32_store(y, sums[i]);
}

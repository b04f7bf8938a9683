/* The sums of a depthwise convolution, a strip of channels at a time. */
#ifndef BEVEL_QUANTIZED_DEPTHWISE_KERNEL_H
#define BEVEL_QUANTIZED_DEPTHWISE_KERNEL_H

#include "quantized/layer_kernels.h"

/* The outputs come in runs, within which every tap moves on by `step` bytes. */
typedef struct bv_depthwise_strip {
    int64_t runs, taps, step;
    const int64_t *run_pixels;
    const uint8_t *const *run_taps; /* [runs][taps]: channel 0 of what a run's first output reads */
    int64_t channel;                /* the first; a whole strip is read from there */
    uint8_t flip;
    const int16_t *weights; /* less their zero points, at bv_depthwise_slot */
} bv_depthwise_strip;

typedef struct bv_depthwise_kernel {
    void (*sum)(const bv_depthwise_strip *strip, uint32_t *sums); /* as [outputs][width] */
    /* That and `finish` at once, for an 8-bit output without a residual; or NULL. Of `place` it
     * reads all but the sums. */
    void (*to_codes)(const bv_depthwise_strip *strip, const bv_output_stage *stage,
                     const bv_raw_sums *place);
    int width; /* a multiple of 16 */
} bv_depthwise_kernel;

/* Taps go in twos, and channels in the order in which widening within 128 bits leaves them. */
static inline int64_t bv_depthwise_slot(int width, int64_t tap, int64_t channel) {
    const int64_t lane = channel / 4 % 4 * (width / 4) + channel / 16 * 4 + channel % 4;
    return (tap / 2 * width + lane) * 2 + tap % 2;
}

#endif

/* The sums of a depthwise convolution, a strip of channels at a time. Groups of 4, 8 or 16
 * channels, with as many outputs, are summed in the same way: they too stay within 128 bits. */
#ifndef BEVEL_QUANTIZED_DEPTHWISE_KERNEL_H
#define BEVEL_QUANTIZED_DEPTHWISE_KERNEL_H

#include "quantized/layer_kernels.h"

/* The outputs come in runs, within which every tap moves on by `step` bytes. */
typedef struct bv_depthwise_strip {
    int64_t runs, taps, step;
    int group; /* 1, 4, 8 or 16 */
    const int64_t *run_pixels;
    const uint8_t *const *run_taps; /* [runs][taps]: channel 0 of what a run's first output reads */
    int64_t channel;                /* the first; a whole strip is read from there */
    uint8_t flip;
    const int16_t *weights; /* less their zero points, at bv_depthwise_slot */
} bv_depthwise_strip;

typedef struct bv_depthwise_kernel {
    void (*sum)(const bv_depthwise_strip *strip, uint32_t *sums); /* as [outputs][width] */
    /* That and `finish` at once, for groups of 1 and an 8-bit output without a residual; or NULL.
     * Of `place` it reads all but the sums. */
    void (*to_codes)(const bv_depthwise_strip *strip, const bv_output_stage *stage,
                     const bv_raw_sums *place);
    int width; /* a multiple of 16 */
    int widest_group;
} bv_depthwise_kernel;

static inline int64_t bv_depthwise_strip_weights(int width, int group, int64_t taps) {
    return (group == 1 ? bv_round_up(taps, 2) : taps * group) * width;
}

/* Where a strip has the weight from channel `input` to channel `output`. A lane holds two weights,
 * of two taps or of two inputs, and outputs are in the order that widening within 128 bits leaves.
 */
static inline int64_t bv_depthwise_slot(int width, int group, int64_t tap, int64_t input,
                                        int64_t output) {
    const int64_t lane = output / 16 * 4 + output % 4, quarter = output / 4 % 4;
    const int64_t vector = group == 1
                               ? tap / 2 * 4 + quarter
                               : (tap * 8 + input % 16 / 2) * (group / 4) + quarter % (group / 4);
    return (vector * (width / 4) + lane) * 2 + (group == 1 ? tap : input) % 2;
}

#endif

/* The sums of a depthwise convolution, a strip of channels at a time. Groups of 4, 8 or 16
 * channels, with as many outputs, are summed in the same way: they too stay within 128 bits. */
#ifndef BEVEL_QUANTIZED_KERNELS_DEPTHWISE_H
#define BEVEL_QUANTIZED_KERNELS_DEPTHWISE_H

#include "quantized/kernels/qgemm.h"

typedef struct bv_depthwise_form {
    int group;     /* 1, 4, 8 or 16 */
    bool in_bytes; /* weights are int8 rather than int16; only for groups of 1 */
} bv_depthwise_form;

/* The outputs come in runs, within which every tap moves on by `step` bytes. */
typedef struct bv_depthwise_strip {
    int64_t runs, taps, step;
    bv_depthwise_form form;
    const int64_t *run_pixels;
    const uint8_t *const *run_taps; /* [runs][taps]: channel 0 of what a run's first output reads */
    int64_t channel;                /* the first; a whole strip is read from there */
    uint8_t flip;
    /* Less their zero points, at bv_depthwise_slot. If the channels end within the first half of a
     * strip, its second half repeats the first, so that a kernel can give each an output. */
    const char *weights;
} bv_depthwise_strip;

typedef struct bv_depthwise_kernel {
    void (*sum)(const bv_depthwise_strip *strip, uint32_t *sums); /* as [outputs][width] */
    /* That and `finish` at once, for groups of 1 and an 8-bit output without a residual; or NULL.
     * Of `place` it reads all but the sums. */
    void (*to_codes)(const bv_depthwise_strip *strip, const bv_qgemm_epilogue *epilogue,
                     const bv_raw_sums *place);
    int width; /* a multiple of 16 */
    int widest_group;
    bool takes_bytes;
} bv_depthwise_kernel;

static inline int64_t bv_depthwise_strip_bytes(int width, bv_depthwise_form form, int64_t taps) {
    if (form.in_bytes)
        return bv_round_up(taps, 4) * width;
    return (form.group == 1 ? bv_round_up(taps, 2) : taps * form.group) * width * 2;
}

/* The index in a strip of the weight from channel `input` to channel `output`. A lane of 32 bits
 * holds the weights of neighbouring taps, or in a group of neighbouring inputs. Outputs are in the
 * order that widening within 128 bits leaves. */
static inline int64_t bv_depthwise_slot(int width, bv_depthwise_form form, int64_t tap,
                                        int64_t input, int64_t output) {
    const int group = form.group, in_lane = form.in_bytes ? 4 : 2;
    const int64_t lane = output / 16 * 4 + output % 4, quarter = output / 4 % 4;
    const int64_t vector = group == 1
                               ? tap / in_lane * 4 + quarter
                               : (tap * 8 + input % 16 / 2) * (group / 4) + quarter % (group / 4);
    return (vector * (width / 4) + lane) * in_lane + (group == 1 ? tap : input) % in_lane;
}

#endif

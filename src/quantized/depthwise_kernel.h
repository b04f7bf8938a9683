/* The sums of a depthwise convolution, a strip of channels at a time. */
#ifndef BEVEL_QUANTIZED_DEPTHWISE_KERNEL_H
#define BEVEL_QUANTIZED_DEPTHWISE_KERNEL_H

#include "core/base.h"

typedef struct bv_depthwise_strip {
    const uint8_t *const *pixels; /* [taps][rows]: channel 0 of what each output reads */
    int64_t taps, rows;
    int64_t channel; /* the first; a whole strip is read from there */
    uint8_t flip;
    const int16_t *weights; /* less their zero points, at bv_depthwise_slot */
    uint32_t *sums;         /* [rows][width] */
} bv_depthwise_strip;

typedef struct bv_depthwise_kernel {
    void (*sum)(const bv_depthwise_strip *strip);
    int width; /* a multiple of 16 */
} bv_depthwise_kernel;

/* Taps go in twos, and channels in the order in which widening within 128 bits leaves them. */
static inline int64_t bv_depthwise_slot(int width, int64_t tap, int64_t channel) {
    const int64_t lane = channel / 4 % 4 * (width / 4) + channel / 16 * 4 + channel % 4;
    return (tap / 2 * width + lane) * 2 + tap % 2;
}

#endif

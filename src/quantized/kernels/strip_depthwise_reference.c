#include <math.h>

#include "dense/panels.h"
#include "quantized/kernels/quantize.h"
#include "quantized/kernels/strip_depthwise.h"

enum { PIXEL_FLOATS = 16 };

static float output_at(const bv_strip_layer *layer, const bv_depthwise_band *band, int64_t y,
                       int64_t x, int64_t channel) {
    const bv_float_conv *c = &layer->conv;
    const float *weights =
        layer->weights + channel / BV_PANEL * bv_conv_taps(c) * BV_PANEL + channel % BV_PANEL;
    float sum = layer->bias[channel];
    for (int64_t tap = 0; tap < bv_conv_taps(c); tap++) {
        const int64_t line = y * c->stride[0] - c->padding[0] + tap / c->kernel[1];
        const int64_t column = x * c->stride[1] - c->padding[1] + tap % c->kernel[1];
        if (line < 0 || line >= c->in[0] || column < 0 || column >= c->in[1])
            continue;
        const float *pixel = band->x + ((line - band->line) * c->in[1] + column) * PIXEL_FLOATS;
        sum = fmaf(pixel[channel - band->channel], weights[tap * BV_PANEL], sum);
    }
    return bv_activate(c->activation, sum);
}

static void convolve_row(const bv_strip_layer *layer, const bv_depthwise_band *band, int64_t y,
                         int64_t n) {
    const bv_float_conv *c = &layer->conv;
    float sum = 0;
    for (int64_t x = 0; x < c->out[1]; x++) {
        const int64_t at = (y * c->out[1] + x) * c->out_channels + n;
        const float value = output_at(layer, band, y, x, n);
        sum += value;
        if (layer->inverse_scales)
            ((uint8_t *)band->image)[at] =
                bv_to_code(value * layer->inverse_scales[n], layer->zero_points[n], 0);
        else
            ((float *)band->image)[at] = value;
    }
    if (band->row_means)
        band->row_means[y * c->out_channels + n] = sum * (1 / (float)c->out[1]);
}

static void convolve(const bv_strip_layer *layer, const bv_depthwise_band *band) {
    for (int64_t y = band->row; y < band->row + band->rows; y++)
        for (int64_t n = band->channel; n < band->channel + band->channels; n++)
            convolve_row(layer, band, y, n);
}

const bv_strip_depthwise_kernel bv_strip_depthwise_kernel_scalar = {convolve, PIXEL_FLOATS};

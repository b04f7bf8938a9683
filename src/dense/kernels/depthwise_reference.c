#include <math.h>

#include "dense/kernels/depthwise.h"
#include "dense/kernels/matmul.h"

static float sum_at(const bv_float_conv *conv, const bv_float_conv_operands *o, bv_conv_position at,
                    int64_t c) {
    const int64_t *s = conv->x_strides, depth = conv->in_channels / conv->groups;
    const int64_t columns = conv->out_channels / conv->groups;
    const bool has_own_panels = bv_is_narrow(conv) && !bv_shares_vectors(conv);
    const int64_t packed =
        has_own_panels ? c / columns * bv_round_up(columns, BV_PANEL) + c % columns : c;
    const float *w =
        o->weights + packed / BV_PANEL * bv_conv_taps(conv) * depth * BV_PANEL + packed % BV_PANEL;
    float sum = o->bias ? o->bias[c] : 0;
    for (int64_t i = 0; i < conv->kernel[0]; i++)
        for (int64_t k = 0; k < depth; k++)
            for (int64_t j = 0; j < conv->kernel[1]; j++) {
                const int64_t y = at.y * conv->stride[0] - conv->padding[0] + i * conv->dilation[0];
                const int64_t x = at.x * conv->stride[1] - conv->padding[1] + j * conv->dilation[1];
                int64_t line;
                if (x >= 0 && x < conv->in[1] && bv_find_line(conv, at.image, y, &line))
                    sum = fmaf(o->x[line + (c / columns * depth + k) * s[1] + x * s[3]],
                               w[((i * conv->kernel[1] + j) * depth + k) * BV_PANEL], sum);
            }
    return sum;
}

static void convolve_row(const bv_float_conv *conv, const bv_float_conv_operands *o, int64_t row,
                         int64_t first, int64_t end) {
    for (int64_t pixel = row * conv->out[1]; pixel < (row + 1) * conv->out[1]; pixel++) {
        const bv_conv_position at = bv_conv_position_of(conv->out, pixel);
        for (int64_t c = first; c < end; c++) {
            float y = bv_activate(conv->activation, sum_at(conv, o, at, c));
            if (o->residual)
                y += o->residual[pixel * conv->residual_pixel + c];
            o->y[pixel * conv->out_channels + c] = bv_activate(conv->after, y);
        }
    }
}

const bv_float_depthwise_kernel BV_TIERED(bv_float_depthwise_kernel) = {convolve_row};

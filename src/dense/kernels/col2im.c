/* A row of outputs stays in cache while each tap adds to it. The scalar tier compiles this with one
 * lane. */
#include "dense/kernels/col2im.h"

#include "dense/kernels/activate.h"

BV_INLINE void add_floats(const float *from, int64_t count, float *to) {
    int64_t c = 0;
    for (; c + V_LANES <= count; c += V_LANES)
        vf32_store(to + c, vf32_load(to + c) + vf32_load(from + c));
    /* The second bound keeps the compiler from vectorizing so few. */
    for (int i = 1; i < V_LANES && c < count; i++, c++)
        to[c] += from[c];
}

/* From row i of the taps of a row of inputs. In the usual case, neighbouring taps land on
 * neighbouring pixels, and so are one run however few the channels. Each output gets its taps in
 * order, since the inputs go from right to left. */
static void add_taps(const bv_float_conv *conv, const float *products, int64_t i, float *y) {
    const int64_t channels = conv->out_channels, each = channels / conv->groups;
    const int64_t taps = bv_conv_taps(conv), width = conv->kernel[1], pixels = conv->out[1];
    const int64_t together = conv->groups == 1 && conv->dilation[1] == 1 ? width : 1;
    for (int64_t j = 0; j < width; j += together)
        for (int64_t x = conv->in[1] - 1; x >= 0; x--) {
            const int64_t to = x * conv->stride[1] - conv->padding[1] + j * conv->dilation[1];
            const int64_t first = bv_max(-to, 0), end = bv_min(together, pixels - to);
            for (int64_t c = 0; c < channels && first < end; c += each)
                add_floats(products + (x * channels + c) * taps + (i * width + j + first) * each,
                           (end - first) * each, y + (to + first) * channels + c);
        }
}

/* Likewise from the inputs themselves, in a depthwise layer. Each product is rounded, as those of
 * the other layers are. */
static void add_weighted_taps(const bv_float_conv *conv, const float *inputs, const float *weights,
                              float *y) {
    const int64_t channels = conv->out_channels;
    for (int64_t x = conv->in[1] - 1; x >= 0; x--)
        for (int64_t j = 0; j < conv->kernel[1]; j++) {
            const int64_t to = x * conv->stride[1] - conv->padding[1] + j * conv->dilation[1];
            if (to < 0 || to >= conv->out[1])
                continue;
            const float *from = inputs + x * conv->x_pixel, *tap = weights + j * channels;
            float *sums = y + to * channels;
            int64_t c = 0;
            for (; c + V_LANES <= channels; c += V_LANES)
                vf32_store(sums + c,
                           vf32_load(sums + c) + vf32_load(from + c) * vf32_load(tap + c));
            for (int i = 1; i < V_LANES && c < channels; i++, c++)
                sums[c] += from[c] * tap[c];
        }
}

static void sum_row(const bv_float_conv *conv, const bv_float_conv_operands *o, int64_t row) {
    const int64_t channels = conv->out_channels, count = conv->out[1] * channels;
    float *y = memset(o->y + row * count, 0, channels * sizeof(float));
    if (o->bias)
        add_floats(o->bias, channels, y);
    for (int64_t filled = channels; filled < count; filled *= 2)
        memcpy(y + filled, y, bv_min(filled, count - filled) * sizeof(float));
    for (int64_t i = 0; i < conv->kernel[0]; i++) {
        const int64_t reach = row % conv->out[0] + conv->padding[0] - i * conv->dilation[0];
        if (reach < 0 || reach % conv->stride[0] != 0 || reach / conv->stride[0] >= conv->in[0])
            continue;
        const int64_t from = row / conv->out[0] * conv->in[0] + reach / conv->stride[0];
        if (o->weights)
            add_weighted_taps(conv, o->x + from * conv->in[1] * conv->x_pixel,
                              o->weights + i * conv->kernel[1] * channels, y);
        else
            add_taps(conv, o->x + from * conv->in[1] * bv_conv_taps(conv) * channels, i, y);
    }
    BV_TIERED(bv_activate_floats)(conv->activation, y, count);
    for (int64_t x = 0; x < conv->out[1] && o->residual; x++)
        add_floats(o->residual + (row * conv->out[1] + x) * conv->residual_pixel, channels,
                   y + x * channels);
    BV_TIERED(bv_activate_floats)(conv->after, y, count);
}

const bv_col2im_kernel BV_TIERED(bv_col2im_kernel) = {sum_row};

/* A row of outputs stays in cache while each tap adds to it. The scalar tier compiles this with one
 * lane. */
#include "dense/kernels/col2im.h"

#include "dense/kernels/conv_epilogue.h"

BV_INLINE void add_channels(const float *from, int64_t count, float *to) {
    int64_t c = 0;
    for (; c + V_LANES <= count; c += V_LANES)
        vf32_store(to + c, vf32_load(to + c) + vf32_load(from + c));
    for (; c < count; c++)
        to[c] += from[c];
}

/* From the tap in column j of a row of inputs. */
static void add_tap(const bv_float_conv *conv, const float *products, int64_t j, float *y) {
    const int64_t channels = conv->out_channels, each = channels / conv->groups;
    const int64_t taps = bv_conv_taps(conv);
    for (int64_t x = 0; x < conv->in[1]; x++) {
        const int64_t to = x * conv->stride[1] - conv->padding[1] + j * conv->dilation[1];
        for (int64_t c = 0; c < channels && to >= 0 && to < conv->out[1]; c += each)
            add_channels(products + (x * channels + c) * taps, each, y + to * channels + c);
    }
}

static void finish_row(const bv_float_conv *conv, const bv_float_conv_operands *o, int64_t row) {
    const int64_t channels = conv->out_channels, width = conv->out[1];
    for (int64_t x = 0; x < width; x += BV_MOST_RUN_PIXELS) {
        const bv_output_run run =
            output_run_at(conv, o, row * width + x, bv_min(BV_MOST_RUN_PIXELS, width - x));
        for (int64_t c = 0; c < channels; c += V_LANES) {
            vf32 sums[BV_MOST_RUN_PIXELS];
            for (int64_t i = 0; i < run.pixels; i++)
                sums[i] = vf32_load_part(run.y + i * channels + c, channels - c);
            finish_spilled_pixels(&run, c, sums);
        }
    }
}

static void sum_row(const bv_float_conv *conv, const bv_float_conv_operands *o, int64_t row) {
    const int64_t channels = conv->out_channels, each = channels / conv->groups;
    float *y =
        memset(o->y + row * conv->out[1] * channels, 0, conv->out[1] * channels * sizeof(float));
    for (int64_t x = 0; x < conv->out[1] && o->bias; x++)
        add_channels(o->bias, channels, y + x * channels);
    for (int64_t i = 0; i < conv->kernel[0]; i++) {
        const int64_t reach = row % conv->out[0] + conv->padding[0] - i * conv->dilation[0];
        if (reach < 0 || reach % conv->stride[0] != 0 || reach / conv->stride[0] >= conv->in[0])
            continue;
        const int64_t from = row / conv->out[0] * conv->in[0] + reach / conv->stride[0];
        const float *line = o->x + from * conv->in[1] * bv_conv_taps(conv) * channels;
        for (int64_t j = 0; j < conv->kernel[1]; j++)
            add_tap(conv, line + (i * conv->kernel[1] + j) * each, j, y);
    }
    if (conv->activation.kind != BV_ACTIVATION_NONE || o->residual ||
        conv->after.kind != BV_ACTIVATION_NONE)
        finish_row(conv, o, row);
}

const bv_col2im_kernel BV_TIERED(bv_col2im_kernel) = {sum_row};

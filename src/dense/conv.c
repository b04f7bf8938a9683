#include "dense/conv.h"

#include "core/context.h"

enum { RGB = 3, MOST_STEM_CHANNELS = 15, COPIED_PER_TASK = 8 << 10 };

typedef struct conv_job {
    const bv_direct_conv_plan *plan;
    const bv_view *x;
    float *copy;
    const float *zeros;
} conv_job;

bool bv_is_stem(const bv_float_conv *conv) {
    return conv->groups == 1 && conv->in_channels > 0 && conv->in_channels <= MOST_STEM_CHANNELS &&
           !conv->tile && conv->kernel[1] > 1 && conv->dilation[1] == 1 &&
           conv->stride[0] <= conv->kernel[0] && conv->stride[1] <= conv->kernel[1];
}

/* ---- Stems ---- */

BV_INLINE void interleave(const char *from, const int64_t *strides, int64_t channels, int64_t width,
                          float *to) {
    const int64_t channel_step = strides[1], step = strides[3];
    for (int64_t x = 0; x < width; x++, from += step)
        for (int64_t c = 0; c < channels; c++)
            *to++ = *(const float *)(from + c * channel_step);
}

static void copy_rows(int64_t begin, int64_t end, void *argument) {
    const conv_job *job = argument;
    const bv_float_conv *conv = &job->plan->conv;
    const int64_t *padded = job->plan->padded, *strides = job->x->strides;
    const int64_t channels = conv->in_channels, pitch = padded[1] * channels;
    const int64_t width = bv_min(conv->in[1], padded[1] - conv->padding[1]);
    for (int64_t row = begin; row < end; row++) {
        const int64_t y = row % padded[0] - conv->padding[0];
        float *line = memset(job->copy + row * pitch, 0, pitch * sizeof(float));
        if (y < 0 || y >= conv->in[0] || width <= 0)
            continue;
        const char *from = job->x->data + row / padded[0] * strides[0] + y * strides[2];
        if (channels == RGB)
            interleave(from, strides, RGB, width, line + conv->padding[1] * channels);
        else
            interleave(from, strides, channels, width, line + conv->padding[1] * channels);
    }
}

static void locate_rows(const void *argument, int64_t group, int64_t row, int64_t rows,
                        const float **runs) {
    const conv_job *job = argument;
    const bv_float_conv conv = job->plan->conv;
    const int64_t height = job->plan->padded[0], pitch = job->plan->padded[1] * conv.in_channels;
    bv_conv_position at = bv_conv_position_of(conv.out, row);
    const int64_t step = conv.stride[1] * conv.in_channels;
    while (rows > 0) {
        const int64_t count = bv_min(rows, conv.out[1] - at.x);
        const float *line = job->copy + (at.image * height + at.y * conv.stride[0]) * pitch;
        for (int64_t i = 0; i < conv.kernel[0]; i++)
            for (int64_t x = 0; x < count; x++)
                runs[x * conv.kernel[0] + i] =
                    line + i * conv.dilation[0] * pitch + (at.x + x) * step;
        runs += count * conv.kernel[0];
        rows -= count;
        at.x += count - 1;
        bv_next_conv_position(conv.out, &at);
    }
}

/* ---- Other layers ---- */

static void locate_taps(const void *argument, int64_t group, int64_t row, int64_t rows,
                        const float **runs) {
    const conv_job *job = argument;
    const bv_float_conv conv = job->plan->conv;
    const float *first = (const float *)job->x->data;
    const int64_t channel = group * (conv.in_channels / conv.groups);
    bv_conv_position at = bv_conv_position_of(conv.out, row);
    for (; rows > 0; rows--, bv_next_conv_position(conv.out, &at))
        for (int64_t i = 0; i < conv.kernel[0]; i++) {
            const int64_t y = at.y * conv.stride[0] - conv.padding[0] + i * conv.dilation[0];
            const uint64_t width = y >= 0 && y < conv.in[0] ? conv.in[1] : 0;
            int64_t x = at.x * conv.stride[1] - conv.padding[1];
            for (int64_t j = 0; j < conv.kernel[1]; j++, x += conv.dilation[1])
                *runs++ = (uint64_t)x < width
                              ? first + channel +
                                    ((at.image * conv.in[0] + y) * conv.in[1] + x) * conv.x_pixel
                              : job->zeros;
        }
}

static bool is_pointwise(const bv_float_conv *conv) {
    for (int d = 0; d < 2; d++)
        if (conv->kernel[d] > 1 || conv->stride[d] > 1 || conv->out[d] != conv->in[d])
            return false;
    return true;
}

bv_matmul bv_conv_as_matmul(const bv_float_conv *conv) {
    const int64_t columns = conv->out_channels / conv->groups;
    const int64_t depth = conv->in_channels / conv->groups * bv_conv_taps(conv);
    return (bv_matmul){.products = conv->groups,
                       .rows = bv_conv_pixels(conv),
                       .columns = columns,
                       .depth = depth,
                       .c = {conv->out_channels, columns},
                       .residual = {conv->residual_pixel, columns},
                       .b_stride = bv_panel_floats(depth, columns),
                       .bias_stride = columns,
                       .activation = conv->activation,
                       .after = conv->after,
                       .skips_zeros = conv->skips_zeros};
}

void bv_plan_direct_conv(const bevel_context *context, const bv_float_conv *conv,
                         bv_direct_conv_plan *plan) {
    *plan = (bv_direct_conv_plan){.conv = *conv};
    bv_matmul m = bv_conv_as_matmul(conv);
    if (bv_is_stem(conv)) {
        for (int d = 0; d < 2; d++)
            plan->padded[d] = (conv->out[d] - 1) * conv->stride[d] +
                              (conv->kernel[d] - 1) * conv->dilation[d] + 1;
        plan->copy =
            bv_reserve(&plan->scratch, bv_product(conv->images, plan->padded[0] * plan->padded[1]),
                       conv->in_channels * (int64_t)sizeof(float));
        m.locate = locate_rows;
        m.runs = conv->kernel[0];
    } else if (is_pointwise(conv)) {
        m.a = (bv_matmul_strides){conv->x_pixel, m.depth};
    } else if (m.depth > 0) {
        plan->zeros = bv_reserve(&plan->scratch, conv->in_channels / conv->groups, sizeof(float));
        m.locate = locate_taps;
        m.runs = bv_conv_taps(conv);
    }
    bv_plan_matmul(context, &m, &plan->matmul);
    plan->product = bv_reserve(&plan->scratch, plan->matmul.scratch, 1);
}

void bv_run_direct_conv(bevel_context *context, const bv_direct_conv_plan *plan, const bv_view *x,
                        bv_float_conv_operands o, void *scratch) {
    const bv_float_conv *conv = &plan->conv;
    conv_job job = {plan, x, bv_slot_at(scratch, plan->copy),
                    memset(bv_slot_at(scratch, plan->zeros), 0, plan->zeros.bytes)};
    if (bv_is_stem(conv))
        bv_parallel_ranges(context, conv->images * plan->padded[0],
                           bv_ceil_div(COPIED_PER_TASK, plan->padded[1] * conv->in_channels),
                           copy_rows, &job);
    bv_run_matmul(context, &plan->matmul,
                  (bv_matmul_operands){o.x, o.weights, o.bias, o.residual, o.y, &job,
                                       conv->skips_padding && plan->zeros.bytes ? job.zeros : NULL},
                  bv_slot_at(scratch, plan->product));
}

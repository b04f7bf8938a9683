/* The scalar tier compiles this with one lane. */
#include "deform/kernels/bilinear_rows.h"

#include "simd/math.h"

typedef struct sample_point {
    const float *corners[4]; /* top left, top right, bottom left, bottom right */
    float weights[4];
} sample_point;

/* A point that is outside the image, or not a number, samples zeros. */
BV_INLINE sample_point locate(const bv_float_conv *conv, const float *image, const float *zeros,
                              float y, float x, float factor) {
    const int64_t height = conv->in[0], width = conv->in[1];
    if (!(y > -1 && x > -1 && y < (float)height && x < (float)width))
        return (sample_point){{zeros, zeros, zeros, zeros}, {factor, factor, factor, factor}};
    const int64_t top = (int64_t)y - (y < 0), left = (int64_t)x - (x < 0);
    const float down = y - (float)top, right = x - (float)left;
    const float upper = factor * (1 - down), lower = factor * down;
    sample_point point = {
        .weights = {upper * (1 - right), upper * right, lower * (1 - right), lower * right}};
    BV_UNROLL
    for (int i = 0; i < 4; i++) {
        const int64_t row = top + i / 2, column = left + i % 2;
        const bool is_inside =
            (uint64_t)row < (uint64_t)height && (uint64_t)column < (uint64_t)width;
        point.corners[i] = is_inside ? image + (row * width + column) * conv->x_pixel : zeros;
    }
    return point;
}

BV_INLINE void blend(const sample_point *point, int64_t c, int64_t count, float *to) {
    vf32 sum = vf32_load_part(point->corners[0] + c, count) * point->weights[0];
    BV_UNROLL
    for (int i = 1; i < 4; i++)
        sum = vf32_fma(vf32_load_part(point->corners[i] + c, count), vf32_splat(point->weights[i]),
                       sum);
    vf32_store_part(to + c, sum, count);
}

BV_INLINE const float *field_at(const bv_strided_field *field, bv_conv_position at,
                                int64_t channel) {
    const int64_t *s = field->strides;
    return field->data + at.image * s[0] + channel * s[1] + at.y * s[2] + at.x * s[3];
}

static void sample(const bv_bilinear_rows *rows, const bv_bilinear_block *block) {
    const bv_float_conv conv = *rows->conv;
    const bv_bilinear_block b = *block;
    const int64_t group = b.channel / (conv.in_channels / rows->offset_groups);
    const int64_t first = group * bv_conv_taps(&conv) + b.tap;
    const int64_t first_i = b.tap / conv.kernel[1], first_j = b.tap % conv.kernel[1];
    const int64_t offset_step = rows->offsets.strides[1], mask_step = rows->mask.strides[1];
    const float *zeros = rows->zeros;
    bv_conv_position at = bv_conv_position_of(conv.out, b.pixel);
    for (int64_t pixel = 0; pixel < b.pixels; pixel++, bv_next_conv_position(conv.out, &at)) {
        const float *image =
            rows->x + at.image * conv.in[0] * conv.in[1] * conv.x_pixel + b.channel;
        const float *offsets = field_at(&rows->offsets, at, 2 * first);
        const float *mask = rows->mask.data ? field_at(&rows->mask, at, first) : NULL;
        const int64_t top = at.y * conv.stride[0] - conv.padding[0];
        const int64_t left = at.x * conv.stride[1] - conv.padding[1];
        for (int64_t tap = 0, i = first_i, j = first_j; tap < b.taps; tap++) {
            const sample_point point =
                locate(&conv, image, zeros,
                       (float)(top + i * conv.dilation[0]) + offsets[2 * tap * offset_step],
                       (float)(left + j * conv.dilation[1]) + offsets[(2 * tap + 1) * offset_step],
                       mask ? mask[tap * mask_step] : 1);
            float *to = b.to + pixel * b.pixel_stride + tap * b.tap_stride;
            int64_t c = 0;
            for (; c + V_LANES <= b.channels; c += V_LANES)
                blend(&point, c, V_LANES, to);
            if (c < b.channels)
                blend(&point, c, b.channels - c, to);
            if (++j == conv.kernel[1]) {
                j = 0;
                i++;
            }
        }
    }
}

const bv_bilinear_rows_kernel BV_TIERED(bv_bilinear_rows_kernel) = {sample};

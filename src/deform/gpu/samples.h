/* For kernels: what deform_locate leaves for the others, and how they read an image with it. */
#ifndef BEVEL_DEFORM_GPU_SAMPLES_H
#define BEVEL_DEFORM_GPU_SAMPLES_H

#include "gpu/dialect/elements.h"

#include "deform/gpu/layout.h"

/* Corners go top left, top right, bottom left, bottom right. */
typedef struct sample {
    int32_t pixel;   /* of the top left corner */
    uint32_t inside; /* a bit for each corner */
    float down, right, mask;
} sample;

/* It is stored in one quad. The fractions are from 0 to 1, which leaves two top bits in each. */
#define FRACTION_BITS 0x3fffffffU

BV_INLINE uint4 pack_sample(sample s) {
    return make_uint4((uint32_t)s.pixel, (bv_float_bits(s.down) & FRACTION_BITS) | s.inside << 30,
                      (bv_float_bits(s.right) & FRACTION_BITS) | s.inside >> 2 << 30,
                      bv_float_bits(s.mask));
}

BV_INLINE sample unpack_sample(uint4 packed) {
    sample s;
    s.pixel = (int32_t)packed.x;
    s.inside = packed.y >> 30 | packed.z >> 30 << 2;
    s.down = bv_bits_float(packed.y & FRACTION_BITS);
    s.right = bv_bits_float(packed.z & FRACTION_BITS);
    s.mask = bv_bits_float(packed.w);
    return s;
}

BV_INLINE int64_t sample_index(bv_sample_layout s, int row, int slot) {
    return (int64_t)row * s.row_step + (int64_t)slot * s.slot_step;
}

/* The inverse, for samples of that many rows. */
BV_INLINE void find_sample(bv_sample_layout s, int rows, int64_t index, int *row, int *slot) {
    const int length = s.rows_inner ? rows : s.slots, outer = (int)(index / length);
    const int inner = (int)(index - (int64_t)outer * length);
    *row = s.rows_inner ? inner : outer;
    *slot = s.rows_inner ? outer : inner;
}

BV_INLINE int64_t place_of(bv_field_strides at, int row, int group, int channel) {
    const int image = row / at.positions;
    return image * at.image + (row - image * at.positions) * at.position + group * at.group +
           channel * at.channel;
}

BV_INLINE bool has_corner(sample s, int corner) { return s.inside >> corner & 1; }

BV_INLINE int corner_pixel(sample s, int corner, int width) {
    return s.pixel + corner / 2 * width + corner % 2;
}

BV_INLINE float corner_weight(sample s, int corner) {
    return s.mask * (corner / 2 ? s.down : 1 - s.down) * (corner % 2 ? s.right : 1 - s.right);
}

BV_INLINE float4 splat(float x) { return make_float4(x, x, x, x); }

BV_INLINE float4 multiply_add(float4 a, float4 b, float4 sum) {
    return make_float4(fmaf(a.x, b.x, sum.x), fmaf(a.y, b.y, sum.y), fmaf(a.z, b.z, sum.z),
                       fmaf(a.w, b.w, sum.w));
}

/* `image` points at the quad in the first pixel. */
BV_INLINE float4 blend(GLOBAL const float4 *image, int pixel_quads, int width, uint4 packed) {
    const sample s = unpack_sample(packed);
    float4 corners[4], sum = splat(0);
    const int64_t top_left = (int64_t)s.pixel * pixel_quads, below = (int64_t)width * pixel_quads;
    BV_UNROLL
    for (int i = 0; i < 4; i++) {
        corners[i] = splat(0);
        if (has_corner(s, i))
            corners[i] = image[top_left + i / 2 * below + i % 2 * pixel_quads];
    }
    BV_UNROLL
    for (int i = 0; i < 4; i++)
        sum = multiply_add(splat(corner_weight(s, i)), corners[i], sum);
    return sum;
}

#endif

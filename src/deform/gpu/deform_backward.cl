/* Passes the gradient of each sample on to its offsets, its mask and the image. */
#include "deform/gpu/samples.h"
#include "deform/gpu/sums.h"

#define TEAM BV_SAMPLE_TEAM

BV_INLINE uint32_t larger(uint32_t magnitude, uint32_t bits) {
    bits &= 0x7fffffffU;
    return bits < INFINITY_BITS && bits > magnitude ? bits : magnitude;
}

BV_INLINE uint32_t larger_in_word(uint32_t magnitude, int type, uint32_t word) {
    if (type == BV_F32)
        return larger(magnitude, word);
    return larger(larger(magnitude, bv_float_bits(from_half(type, word))),
                  bv_float_bits(from_upper_half(type, word)));
}

/* Raises each image's entry for `factor`. The masks come from samples, and the rest from tables. */
BV_INLINE void deform_largest(GLOBAL const uint4 *vectors, int type, bv_image_lines at, int factor,
                              GLOBAL uint32_t *largest, LOCAL uint32_t *found) {
    const int64_t per_image = at.lines * at.length,
                  chunks = bv_ceil_div(per_image, BV_LARGEST_CHUNK);
    const int t = thread_in_group();
    for (int64_t index = group_index(); index < at.images * chunks; index += group_count()) {
        const int64_t image = index / chunks, begin = index % chunks * BV_LARGEST_CHUNK;
        const int64_t end = bv_min(begin + BV_LARGEST_CHUNK, per_image);
        uint32_t most = 0;
        for (int64_t i = begin + t; i < end; i += THREADS) {
            const int64_t line = at.lines > 1 ? i / at.length : 0;
            const uint4 q = vectors[image * at.image_step + line * (at.line_step - at.length) + i];
            const uint32_t words[] = {q.x, q.y, q.z, q.w};
            BV_UNROLL
            for (int k = 0; k < 4; k++)
                most = factor != BV_LARGEST_MASK ? larger_in_word(most, type, words[k]) : most;
            if (factor == BV_LARGEST_MASK && unpack_sample(q).inside)
                most = larger(most, q.w);
        }
        found[t] = most;
        sync_group();
        if (t < TEAM) {
            for (int i = t; i < THREADS; i += TEAM)
                most = larger(most, found[i]);
            raise_to(largest + image * BV_LARGEST_FACTORS + factor, most);
        }
        sync_group();
    }
}

/* From the products of the gradient with the four corners, over all the channels. */
BV_INLINE void differentiate(sample s, float4 dots, bv_gpu_tap tap, float *dy, float *dx,
                             float *mask) {
    const float top = (1 - s.right) * dots.x + s.right * dots.y;
    const float bottom = (1 - s.right) * dots.z + s.right * dots.w;
    *dy = s.mask * tap.scale_y * (bottom - top);
    *dx = s.mask * tap.scale_x * ((1 - s.down) * (dots.y - dots.x) + s.down * (dots.w - dots.z));
    *mask = (1 - s.down) * top + s.down * bottom;
}

/* As bits, so that nothing waits for them before the atomics are on their way. */
BV_INLINE void load_corners(GLOBAL const void *image, int type, int channels, int channel, sample s,
                            int width, bool are_wanted, uint32_t *corners) {
    BV_UNROLL
    for (int i = 0; i < 4; i++) {
        const int64_t at = (int64_t)corner_pixel(s, i, width) * channels + channel;
        corners[i] = 0;
        if (are_wanted && has_corner(s, i) && type == BV_F32)
            corners[i] = ((GLOBAL const uint32_t *)image)[at];
        if (are_wanted && has_corner(s, i) && type != BV_F32)
            corners[i] = ((GLOBAL const uint16_t *)image)[at];
    }
}

/* A team takes a sample, and its threads neighbouring channels, so that their atomics fill whole
 * sectors. `weights`, `sums`, `grad_offset` and `grad_mask` may each be NULL. */
BV_INLINE void deform_backward(GLOBAL const void *RESTRICT image, bv_quad_shape shape,
                               GLOBAL const uint4 *RESTRICT samples,
                               GLOBAL const bv_gpu_tap *RESTRICT taps, bv_sample_layout sampling,
                               GLOBAL const float *RESTRICT gradient, bv_gradient_rows wave,
                               GLOBAL const float *RESTRICT weights, GLOBAL uint64_t *sums,
                               GLOBAL const uint32_t *largest, int term_bits,
                               GLOBAL void *grad_offset, bv_field_strides offset_at, bool x_first,
                               GLOBAL void *grad_mask, bv_field_strides mask_at,
                               LOCAL float4 *shares) {
    const int64_t count = (int64_t)wave.rows * sampling.slots;
    const int width = 4 * sampling.pixel_quads, group_width = 4 * sampling.group_quads;
    const int member = thread_in_group() % TEAM;
    const bool wants_dots = grad_offset || grad_mask;
    for (int64_t first = group_index() * (THREADS / TEAM); first < count;
         first += group_count() * (THREADS / TEAM)) {
        const int64_t index = first + thread_in_group() / TEAM;
        int row, slot;
        find_sample(sampling, wave.rows, bv_min(index, count - 1), &row, &slot);
        const int group = slot / sampling.taps, t = slot % sampling.taps;
        GLOBAL const float *own = gradient + row * wave.row_step + t * wave.tap_step;
        row += wave.first_row;
        const sample s = unpack_sample(samples[sample_index(sampling, row, slot)]);
        const bv_gpu_tap tap = taps[t];
        const float scale = sums ? scale_of(largest, term_bits, row / sampling.positions) : 0;
        const int end = index < count ? (group + 1) * group_width : 0;

        float dots[4] = {0, 0, 0, 0};
        for (int plane = group * group_width; plane < end; plane += 4 * shape.plane_quads)
            for (int c = plane + member; c < plane + shape.plane_channels; c += TEAM) {
                float g = weights ? 0 : own[c];
                uint32_t corners[4];
                BV_UNROLL_BY(1)
                for (int copy = 0; weights && copy < wave.copies; copy++)
                    g = fmaf(own[copy * width + c],
                             weights[(int64_t)(copy * sampling.taps + t) * width + c], g);
                load_corners(image, shape.type, width, c, s, tap.width, wants_dots, corners);
                BV_UNROLL
                for (int i = 0; i < 4; i++)
                    if (sums && has_corner(s, i))
                        add_term(sums + (int64_t)corner_pixel(s, i, tap.width) * width + c,
                                 corner_weight(s, i) * g * scale);
                BV_UNROLL
                for (int i = 0; i < 4; i++)
                    dots[i] = fmaf(shape.type == BV_F32 ? bv_bits_float(corners[i])
                                                        : from_half(shape.type, corners[i]),
                                   g, dots[i]);
            }

        shares[thread_in_group()] = make_float4(dots[0], dots[1], dots[2], dots[3]);
        sync_group();
        if (member == 0 && index < count && wants_dots) {
            float4 total = splat(0);
            for (int i = 0; i < TEAM; i++)
                total = multiply_add(splat(1), shares[thread_in_group() + i], total);
            float dy, dx, mask;
            differentiate(s, total, tap, &dy, &dx, &mask);
            if (grad_offset) {
                const int64_t pair = place_of(offset_at, row, group, 2 * t);
                store_float(grad_offset, offset_at.type, pair, x_first ? dx : dy);
                store_float(grad_offset, offset_at.type, pair + offset_at.channel,
                            x_first ? dy : dx);
            }
            if (grad_mask)
                store_float(grad_mask, mask_at.type, place_of(mask_at, row, group, t), mask);
        }
        sync_group();
    }
}

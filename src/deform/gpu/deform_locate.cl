/* Turns offsets and masks into samples, once for all their channels. `mask` may be NULL. */
#include "deform/gpu/samples.h"

BV_INLINE sample sample_at(float y, float x, bv_gpu_tap tap, int first_pixel, bool for_gradients) {
    sample s = {0, 0, 0, 0, 1};
    if (!((for_gradients ? y >= -1 && x >= -1 : y > -1 && x > -1) && y < (float)tap.height &&
          x < (float)tap.width))
        return s;
    const int top = (int)floorf(y), left = (int)floorf(x);
    const uint32_t columns = (left >= 0 ? 1 : 0) | (left + 1 < tap.width ? 2 : 0);
    s.pixel = first_pixel + tap.first_pixel + top * tap.width + left;
    s.inside = (top >= 0 ? columns : 0) | (top + 1 < tap.height ? columns << 2 : 0);
    s.down = y - floorf(y);
    s.right = x - floorf(x);
    return s;
}

BV_INLINE void deform_locate(GLOBAL const void *offset, bv_field_strides offset_at,
                             GLOBAL const void *mask, bv_field_strides mask_at,
                             GLOBAL const bv_gpu_tap *taps, bv_sample_layout sampling,
                             bv_origin_grid grid, bool for_gradients, GLOBAL uint4 *samples) {
    const int64_t count = (int64_t)sampling.rows * sampling.slots;
    for (int64_t i = thread_index(); i < count; i += thread_count()) {
        int row, slot;
        find_sample(sampling, sampling.rows, i, &row, &slot);
        const int group = slot / sampling.taps, t = slot % sampling.taps;
        const int image = row / sampling.positions, position = row % sampling.positions;
        const int64_t pair = place_of(offset_at, row, group, 2 * t);
        const float first = load_float(offset, offset_at.type, pair);
        const float second = load_float(offset, offset_at.type, pair + offset_at.channel);
        const bv_gpu_tap tap = taps[t];
        const int top = position / grid.width * grid.stride_y;
        const int left = position % grid.width * grid.stride_x;
        const float y = ((float)top + tap.y) + (grid.x_first ? second : first) * tap.scale_y;
        const float x = ((float)left + tap.x) + (grid.x_first ? first : second) * tap.scale_x;
        sample s = sample_at(y, x, tap, image * grid.image_pixels, for_gradients);
        if (mask)
            s.mask = load_float(mask, mask_at.type, place_of(mask_at, row, group, t));
        samples[i] = pack_sample(s);
    }
}

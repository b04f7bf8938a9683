/* The Philox kernels that are plain loops, which the compiler vectorises for each tier. */
#ifndef BEVEL_CORE_KERNELS_PHILOX_ROWS_H
#define BEVEL_CORE_KERNELS_PHILOX_ROWS_H

#include "core/kernels/philox.h"
#include "core/variates.h"

static inline void bv_uniform_row(const uint32_t *restrict words, int64_t count,
                                  const bv_variate_map *map, float *restrict out) {
    const float scale = (float)map->scale, shift = (float)map->shift, end = (float)map->end;
    for (int64_t i = 0; i < count; i++)
        out[i] = bv_uniform_float(words[i], scale, shift, end);
}

BV_INLINE void bv_interleave_by(const bv_philox_blocks *blocks, int64_t count, int width,
                                uint32_t *out) {
    for (int64_t i = 0; i < count; i++) {
        BV_UNROLL
        for (int word = 0; word < width; word++)
            out[i * width + word] = blocks[word / 4].lanes[word % 4][i];
    }
}

static inline void bv_interleave_words(const bv_philox_blocks *restrict blocks, int64_t count,
                                       int width, uint32_t *restrict out) {
    BV_ASSERT(width == 2 || width == 4 || width == 8);
    if (width == 2)
        bv_interleave_by(blocks, count, 2, out);
    else if (width == 4)
        bv_interleave_by(blocks, count, 4, out);
    else
        bv_interleave_by(blocks, count, 8, out);
}

#endif

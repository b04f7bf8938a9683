/* The plain loops of softmax, which the reference and the vector kernels share. */
#ifndef BEVEL_JAGGED_KERNELS_SOFTMAX_H
#define BEVEL_JAGGED_KERNELS_SOFTMAX_H

#include "core/element.h"
#include "jagged/kernels/reduce.h"

/* out = values - or / their segment's row. */
BV_INLINE void apply_per_segment(const element *values, int64_t width, const int64_t *bounds,
                                 int64_t count, const element *restrict of_segments, bool divides,
                                 element *out) {
    for (int64_t i = 0; i < count; i++, of_segments += width) {
        if (width == 1)
            for (int64_t at = bounds[i]; at < bounds[i + 1]; at++)
                out[at] = divides ? values[at] / of_segments[0] : values[at] - of_segments[0];
        else
            for (int64_t at = bounds[i] * width; at < bounds[i + 1] * width; at += width)
                for (int64_t c = 0; c < width; c++)
                    out[at + c] =
                        divides ? values[at + c] / of_segments[c] : values[at + c] - of_segments[c];
    }
}

static void divide(int64_t width, const int64_t *bounds, int64_t count, const void *of_segments,
                   void *out) {
    apply_per_segment(out, width, bounds, count, of_segments, true, out);
}

#endif

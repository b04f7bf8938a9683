/* The geometry of a kernel that slides over an image. Pairs are {vertical, horizontal}. */
#pragma once

#include "bevel/window.h"
#include "core/integers.h"

/* float32 holds every whole coordinate up to here. */
enum { BV_LONGEST_SIDE = 1 << 24 };

/* Fills in the defaults and checks the result for a kernel of that size. */
bevel_status bv_read_window(bevel_context *context, const bevel_window *given,
                            const int64_t kernel[2], bevel_window *window);

bevel_status bv_window_output(bevel_context *context, const bevel_window *window,
                              const int64_t kernel[2], const int64_t image[2], int64_t out[2]);

/* How many of the taps at origin, origin + dilation, ... lie before `limit`. */
static inline int64_t bv_taps_before(int64_t limit, int64_t origin, int64_t dilation,
                                     int64_t taps) {
    if (origin >= limit)
        return 0;
    return origin + (taps - 1) * dilation < limit ? taps : bv_ceil_div(limit - origin, dilation);
}

/* The geometry of a kernel that slides over an image. Pairs are {vertical, horizontal}. */
#ifndef BEVEL_CORE_WINDOW_H
#define BEVEL_CORE_WINDOW_H

#include "bevel/deform.h"

/* float32 holds every whole coordinate up to here. */
enum { BV_LONGEST_SIDE = 1 << 24 };

/* Fills in the defaults and checks the result for a kernel of that size. */
bevel_status bv_read_window(bevel_context *context, const bevel_window *given,
                            const int64_t kernel[2], bevel_window *window);

bevel_status bv_window_output(bevel_context *context, const bevel_window *window,
                              const int64_t kernel[2], const int64_t image[2], int64_t out[2]);

#endif

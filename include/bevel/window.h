/* How a kernel slides over an image, for convolutions of every kind. */
#ifndef BEVEL_WINDOW_H
#define BEVEL_WINDOW_H

#include "bevel/core.h"

/* Each pair is {vertical, horizontal}. */
typedef struct bevel_window {
    size_t size;
    int32_t stride[2];
    int32_t padding_before[2], padding_after[2];
    int32_t dilation[2];
} bevel_window;

static inline bevel_window bevel_window_defaults(void) {
    bevel_window window = {sizeof window, {1, 1}, {0, 0}, {0, 0}, {1, 1}};
    return window;
}

#endif

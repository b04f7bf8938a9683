/* The geometry of pooling and resizing, for any element type.
 *
 * They work on the last `dims` dimensions, 1 to 3, of `x`, which is [N, C, ...] or [C, ...]. The
 * arrays have an entry for each of those dimensions. The fields mean what they do in torch. */
#ifndef BEVEL_IMAGE_H
#define BEVEL_IMAGE_H

#include "bevel/core.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct bevel_pool_windows {
    size_t size;
    int32_t dims;
    bool adaptive; /* then `output_size` sets the windows, and the other fields are not read */
    bool ceil_mode;
    bool count_include_pad;
    int64_t output_size[3], kernel_size[3], stride[3], padding[3], dilation[3];
    int64_t divisor; /* 0 divides an average by the size of its window */
} bevel_pool_windows;

/* Windows of one size in each dimension, side by side. */
static inline bevel_pool_windows bevel_pool_windows_of(int32_t dims, int64_t window) {
    bevel_pool_windows pooling = {sizeof pooling,
                                  dims,
                                  false,
                                  false,
                                  true,
                                  {1, 1, 1},
                                  {window, window, window},
                                  {window, window, window},
                                  {0, 0, 0},
                                  {1, 1, 1},
                                  0};
    return pooling;
}

/* The shape of `x`, with the number of windows for each pooled dimension. */
BEVEL_API bevel_status bevel_pool_output_shape(bevel_context *context, const bevel_tensor *x,
                                               const bevel_pool_windows *pooling,
                                               bevel_shape *shape);

typedef enum bevel_resize_mode {
    BEVEL_RESIZE_NEAREST = 0,
    BEVEL_RESIZE_NEAREST_EXACT = 1,
    BEVEL_RESIZE_LINEAR = 2, /* in one or two dimensions */
} bevel_resize_mode;

typedef struct bevel_resizing {
    size_t size;
    int32_t dims;
    int32_t mode;           /* a bevel_resize_mode */
    double scale_factor[3]; /* what maps coordinates; 0 takes the ratio of the sizes */
    bool align_corners;     /* for BEVEL_RESIZE_LINEAR */
} bevel_resizing;

static inline bevel_resizing bevel_resizing_of(int32_t dims, bevel_resize_mode mode) {
    bevel_resizing resizing = {
        BEVEL_SIZE_THROUGH(bevel_resizing, align_corners), dims, mode, {0, 0, 0}, false};
    return resizing;
}

/* The shape of `x` with each size multiplied by its scale factor, and rounded down. */
BEVEL_API bevel_status bevel_resize_output_shape(bevel_context *context, const bevel_tensor *x,
                                                 const bevel_resizing *resizing,
                                                 bevel_shape *shape);

#ifdef __cplusplus
}
#endif

#endif

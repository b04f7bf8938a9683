/* Images of any element type, planar or channels-last, as dense memory. */
#pragma once

#include "core/axes.h"

/* [count][depth][height][width][channels]. Planar images are C times as many, of one channel. */
typedef struct bv_images {
    int64_t count, sizes[3], channels;
} bv_images;

static inline int64_t bv_image_elements(const bv_images *images) {
    return images->sizes[0] * images->sizes[1] * images->sizes[2] * images->channels;
}

/* Checks that `x` is [N, C, ...] or [C, ...], with 1 to 3 `dims` that are not empty. */
bevel_status bv_check_images(bevel_context *context, const bv_view *x, int32_t dims);

/* Permutes two such views, which are not empty, to the layout that `x` has, and describes them. */
void bv_order_images(bv_view *x, bv_view *out, int dims, bv_images *from, bv_images *to);

/* Likewise for two views of one shape [N, C, ...], which is split around its channels. */
bv_split_shape bv_order_channels(bv_view *x, bv_view *out);

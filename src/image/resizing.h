/* The source coordinates and weights of nearest and linear resizing, for any element type. */
#pragma once

#include "bevel/image.h"
#include "image/layout.h"

/* Checks a caller's `given` against `x`. */
bevel_status bv_read_resizing(bevel_context *context, const bevel_resizing *given, const bv_view *x,
                              bevel_resizing *r);

bool bv_resize_is_identity(const bevel_resizing *r, const bv_images *x, const bv_images *out);

/* The two neighbours in the input of each index of the output, along one dimension. In scratch. */
typedef struct bv_resize_axis {
    int64_t *before, *after; /* offsets in elements; the nearest modes take `before` */
    float *weights;          /* of `after` */
} bv_resize_axis;

/* `axis` is 0 for depth, 1 for height and 2 for width. */
bevel_status bv_plan_resize_axis(bevel_context *context, const bevel_resizing *r,
                                 const bv_images *x, const bv_images *out, int axis,
                                 bv_resize_axis *map);

/* For a nearest mode, the offset of the source of each of an image's depth * height rows. */
bevel_status bv_plan_nearest_rows(bevel_context *context, const bevel_resizing *r,
                                  const bv_images *x, const bv_images *out, int64_t **offsets);

/* Samples of float32 images at given points. Images are [N, C, ...] with dense channels, and all
 * other strides are free. Nothing is empty. */
#pragma once

#include "dense/kernels/pixels.h"

typedef enum bv_grid_mode { BV_GRID_LINEAR, BV_GRID_NEAREST, BV_GRID_CUBIC } bv_grid_mode;
typedef enum bv_grid_padding { BV_GRID_ZEROS, BV_GRID_BORDER, BV_GRID_REFLECT } bv_grid_padding;

enum { BV_MOST_GRID_DIMS = 3, BV_MOST_SAMPLED_LEVELS = 8 };

typedef struct bv_grid_sample_plan {
    bv_grid_mode mode;
    bv_grid_padding padding;
    bool align_corners;
} bv_grid_sample_plan;

/* The weight of cubic convolution at that distance. */
static inline double bv_cubic_weight(double distance, double a) {
    const double x = distance < 0 ? -distance : distance;
    return x <= 1  ? ((a + 2) * x - (a + 3)) * x * x + 1
           : x < 2 ? (((x - 5) * x + 8) * x - 4) * a
                   : 0;
}

/* `grid` is dense [N, points, dims], the last axis of x first, and `out` dense [N, points, C]. */
void bv_run_grid_sample(bevel_context *context, const bv_grid_sample_plan *plan, const bv_view *x,
                        const bv_view *grid, float *out);

/* Deformable attention: for each query, the weighted sum of bilinear samples of several levels.
 * Level l is images[l], [N, C, H, W], at grids[l], [N, Q, points, 2]. */
typedef struct bv_level_sum_plan {
    int levels;
    bv_point_images points;
} bv_level_sum_plan;

/* False if there are too many points, or an image is too large. */
bool bv_add_level(bv_level_sum_plan *plan, const bv_view *image, int64_t points);

/* `weights` is [N, 1, Q, the points of all levels], and `out` dense [Q, N, C]. */
void bv_run_level_sum(bevel_context *context, const bv_level_sum_plan *plan, const bv_view *images,
                      const bv_view *grids, const bv_view *weights, float *out);

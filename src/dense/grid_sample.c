#include "dense/grid_sample.h"

#include <math.h>
#include <stdlib.h>

#include "core/context.h"
#include "dispatch/pixel_kernels.h"
#include "image/window.h"

enum {
    MOST_TAPS = 4 * 4 * 4,
    CHANNELS_PER_TASK = 16 << 10,
    POINT_OVERHEAD = 32, /* the cost of a point's geometry, in channels */
    /* A task's heads lie side by side in memory, and its queries look at places near each other. */
    TILE_IMAGES = 8,
    TILE_QUERIES = 16,
};

/* ---- Single samples ---- */

typedef struct sample_job {
    const bv_grid_sample_plan *plan;
    const bv_pixel_kernels *kernels;
    const bv_view *x, *grid;
    float *out;
} sample_job;

/* Those along one axis that are not padded with zeros. */
typedef struct axis_taps {
    int count;
    int64_t indices[4];
    float weights[4];
} axis_taps;

static int64_t reflection_period(const bv_grid_sample_plan *plan, int64_t size) {
    return bv_max(2 * (size - plan->align_corners), 1);
}

static void add_tap(const bv_grid_sample_plan *plan, int64_t size, int64_t index, float weight,
                    axis_taps *taps) {
    if (index < 0 || index >= size) {
        if (plan->padding == BV_GRID_ZEROS)
            return;
        if (plan->padding == BV_GRID_REFLECT) {
            const int64_t period = reflection_period(plan, size);
            index = (index % period + period) % period;
            index = index < size ? index : period - index - !plan->align_corners;
        }
    }
    taps->indices[taps->count] = bv_clamp(index, 0, size - 1);
    taps->weights[taps->count++] = weight;
}

static axis_taps taps_along(const bv_grid_sample_plan *plan, int64_t size, float coordinate) {
    const float length = (float)size;
    float x = plan->align_corners ? (coordinate + 1) * 0.5F * (length - 1)
                                  : ((coordinate + 1) * length - 1) * 0.5F;
    /* Brings it near the image, so that it fits an integer. */
    if (x < -4 || x > length + 4)
        x = plan->padding == BV_GRID_REFLECT ? fmodf(x, (float)reflection_period(plan, size))
            : x < 0                          ? -4
                                             : length + 4;
    if (x != x)
        return (axis_taps){1, {0}, {x}};
    axis_taps taps = {0};
    const int64_t index = (int64_t)x - ((float)(int64_t)x > x);
    const float fraction = x - (float)index;
    if (plan->mode == BV_GRID_NEAREST) {
        add_tap(plan, size, (int64_t)nearbyintf(x), 1, &taps);
    } else if (plan->mode == BV_GRID_LINEAR) {
        add_tap(plan, size, index, 1 - fraction, &taps);
        add_tap(plan, size, index + 1, fraction, &taps);
    } else {
        for (int t = -1; t < 3; t++)
            add_tap(plan, size, index + t, (float)bv_cubic_weight((double)fraction - t, -0.75),
                    &taps);
    }
    return taps;
}

static void sample_points(int64_t begin, int64_t end, void *argument) {
    const sample_job *job = argument;
    const bv_view *x = job->x;
    const int dims = x->ndim - 2;
    const int64_t channels = x->shape[1], per_image = job->grid->count / dims / x->shape[0];
    const float *pixels[MOST_TAPS];
    float weights[MOST_TAPS];
    for (int64_t point = begin; point < end; point++) {
        const float *coordinates = (const float *)job->grid->data + point * dims;
        int count = 1;
        pixels[0] = (const float *)(x->data + point / per_image * x->strides[0]);
        weights[0] = 1;
        for (int d = 0; d < dims; d++) {
            const int axis = x->ndim - 1 - d;
            const int64_t stride = x->strides[axis] / (int64_t)sizeof(float);
            const axis_taps along = taps_along(job->plan, x->shape[axis], coordinates[d]);
            for (int t = along.count - 1; t >= 0; t--)
                for (int i = 0; i < count; i++) {
                    pixels[t * count + i] = pixels[i] + along.indices[t] * stride;
                    weights[t * count + i] = weights[i] * along.weights[t];
                }
            count *= along.count;
        }
        job->kernels->blend(pixels, weights, count, channels, job->out + point * channels);
    }
}

static bool has_small_offsets(const bv_view *image) {
    for (int axis = 2; axis < 4; axis++)
        if (image->shape[axis] > BV_LONGEST_SIDE ||
            bv_product(image->shape[axis], llabs(image->strides[axis]) / (int64_t)sizeof(float)) >
                INT32_MAX / 2)
            return false;
    return true;
}

static void sample_bilinear(int64_t begin, int64_t end, void *argument) {
    const sample_job *job = argument;
    const bv_view *x = job->x;
    const int64_t per_image = job->grid->count / 2 / x->shape[0];
    bv_sampled_image image = {.channels = x->shape[1],
                              .aligns_corners = job->plan->align_corners,
                              .clamps = job->plan->padding == BV_GRID_BORDER};
    for (int d = 0; d < 2; d++) {
        image.sizes[d] = (int32_t)x->shape[3 - d];
        image.strides[d] = (int32_t)(x->strides[3 - d] / (int64_t)sizeof(float));
    }
    for (int64_t n = begin / per_image; begin < end; begin = ++n * per_image) {
        image.pixels = (const float *)(x->data + n * x->strides[0]);
        job->kernels->sample(&image, (const float *)job->grid->data + 2 * begin,
                             bv_min(end, (n + 1) * per_image) - begin,
                             job->out + begin * image.channels);
    }
}

void bv_run_grid_sample(bevel_context *context, const bv_grid_sample_plan *plan, const bv_view *x,
                        const bv_view *grid, float *out) {
    BV_ASSERT(x->ndim > 2 && x->ndim <= 2 + BV_MOST_GRID_DIMS);
    const bool is_bilinear = x->ndim == 4 && plan->mode == BV_GRID_LINEAR &&
                             plan->padding != BV_GRID_REFLECT && has_small_offsets(x);
    bv_parallel_ranges(context, grid->count / (x->ndim - 2),
                       bv_ceil_div(CHANNELS_PER_TASK, x->shape[1] + POINT_OVERHEAD),
                       is_bilinear ? sample_bilinear : sample_points,
                       &(sample_job){plan, bv_pixel_kernels_for(context->tiers), x, grid, out});
}

/* ---- Sums over levels ---- */

typedef struct level_job {
    const bv_level_sum_plan *plan;
    const bv_pixel_kernels *kernels;
    const bv_view *images, *grids, *weights;
    float *out;
} level_job;

bool bv_add_level(bv_level_sum_plan *plan, const bv_view *image, int64_t points) {
    bv_point_images *all = &plan->points;
    const int64_t height = image->shape[2], width = image->shape[3];
    const int64_t row_stride = image->strides[2] / (int64_t)sizeof(float);
    const int64_t pixel_stride = image->strides[3] / (int64_t)sizeof(float);
    if (points > BV_MOST_QUERY_POINTS - all->count || !has_small_offsets(image))
        return false;
    for (const int64_t end = all->count + points; all->count < end; all->count++) {
        all->heights[all->count] = (int32_t)height;
        all->widths[all->count] = (int32_t)width;
        all->row_strides[all->count] = (int32_t)row_stride;
        all->pixel_strides[all->count] = (int32_t)pixel_stride;
    }
    all->channels = image->shape[1];
    plan->levels++;
    return true;
}

static void gather_points(const level_job *job, int64_t n, int64_t query, bv_query_points *points) {
    const int64_t *strides = job->weights->strides;
    const char *weights = job->weights->data + n * strides[0] + query * strides[2];
    for (int64_t level = 0, t = 0; level < job->plan->levels; level++) {
        const bv_view *image = &job->images[level], *grid = &job->grids[level];
        const float *pixels = (const float *)(image->data + n * image->strides[0]);
        const char *pairs = grid->data + n * grid->strides[0] + query * grid->strides[1];
        for (int64_t i = 0; i < grid->shape[2]; i++, t++) {
            points->images[t] = pixels;
            points->x[t] = *(const float *)(pairs + i * grid->strides[2]);
            points->y[t] = *(const float *)(pairs + i * grid->strides[2] + grid->strides[3]);
            points->weights[t] = *(const float *)(weights + t * strides[3]);
        }
    }
}

static void sum_tiles(int64_t begin, int64_t end, void *argument) {
    const level_job *job = argument;
    const bv_point_images *images = &job->plan->points;
    const int64_t count = job->weights->shape[0], queries = job->weights->shape[2];
    const int64_t across = bv_ceil_div(queries, TILE_QUERIES);
    bv_query_points points[TILE_IMAGES] = {0};
    for (int64_t tile = begin; tile < end; tile++) {
        const int64_t first = tile / across * TILE_IMAGES, start = tile % across * TILE_QUERIES;
        const int64_t heads = bv_min(TILE_IMAGES, count - first);
        for (int64_t query = start; query < bv_min(start + TILE_QUERIES, queries); query++) {
            /* All first, since a vector load of fresh scalar stores would stall. */
            for (int64_t n = 0; n < heads; n++)
                gather_points(job, first + n, query, &points[n]);
            for (int64_t n = 0; n < heads; n++)
                job->kernels->attend(images, &points[n],
                                     job->out + (query * count + first + n) * images->channels);
        }
    }
}

void bv_run_level_sum(bevel_context *context, const bv_level_sum_plan *plan, const bv_view *images,
                      const bv_view *grids, const bv_view *weights, float *out) {
    const int64_t tiles =
        bv_ceil_div(weights->shape[0], TILE_IMAGES) * bv_ceil_div(weights->shape[2], TILE_QUERIES);
    bv_parallel_ranges(
        context, tiles, 1, sum_tiles,
        &(level_job){plan, bv_pixel_kernels_for(context->tiers), images, grids, weights, out});
}

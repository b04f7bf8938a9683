/* Kernels that combine whole pixels of channels-last float32 images, for pooling, resizing and
 * sampling. Lanes are channels, so every tier does the same sums. Strides are in floats. */
#pragma once

#include "image/pooling.h"

/* A row of windows, which all cover the same slices and rows of the image. */
typedef struct bv_float_pool_row {
    const float *first; /* the first of those rows */
    int64_t slices, slice_stride, rows, row_stride, share;
    const bv_pool_axis *columns;
    int64_t width, pixel_stride, channels;
    float *out;
} bv_float_pool_row;

/* Output i is the sum over t of weights[i][t] * input[indices[i][t]]. */
typedef struct bv_filter {
    int64_t size, count, taps; /* of the input, of the output, and for each output */
    int64_t *indices;
    float *weights;
} bv_filter;

enum { BV_MOST_QUERY_POINTS = 64 };

/* The image of each point of a query. Its offsets fit int32, and the entries past `count` are 0. */
typedef struct bv_point_images {
    int64_t count, channels;
    int32_t widths[BV_MOST_QUERY_POINTS], heights[BV_MOST_QUERY_POINTS];
    int32_t row_strides[BV_MOST_QUERY_POINTS], pixel_strides[BV_MOST_QUERY_POINTS];
} bv_point_images;

/* Coordinates run from -1 to 1 between an image's outer edges. */
typedef struct bv_query_points {
    const float *images[BV_MOST_QUERY_POINTS];
    float x[BV_MOST_QUERY_POINTS], y[BV_MOST_QUERY_POINTS], weights[BV_MOST_QUERY_POINTS];
} bv_query_points;

/* Pairs are {horizontal, vertical}, as a grid's are. Its offsets fit int32. */
typedef struct bv_sampled_image {
    const float *pixels;
    int64_t channels;
    int32_t sizes[2], strides[2];
    bool aligns_corners; /* -1 and 1 are the centres of the outer pixels */
    bool clamps;         /* to the border, in place of zeros around the image */
} bv_sampled_image;

typedef struct bv_pixel_kernels {
    void (*max_pool)(const bv_float_pool_row *row);
    void (*average_pool)(const bv_float_pool_row *row);
    /* The weighted sum of `taps` pixels, as one chain of fused multiply-adds. */
    void (*blend)(const float *const *pixels, const float *weights, int64_t taps, int64_t channels,
                  float *out);
    /* Likewise for each output of a filter, along a row of dense pixels. */
    void (*filter_row)(const bv_filter *filter, const float *row, int64_t channels, float *out);
    /* The weighted sum of bilinear samples, with zeros around the images. */
    void (*attend)(const bv_point_images *images, const bv_query_points *points, float *out);
    /* A bilinear sample at each of `count` pairs. */
    void (*sample)(const bv_sampled_image *image, const float *pairs, int64_t count, float *out);
} bv_pixel_kernels;

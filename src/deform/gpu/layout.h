/* What the host tells the deformable family's GPU kernels. Both sides include this.
 *
 * Kernels work on tables, with a row for each position of each image and the channels along it. A
 * quad is four channels, and each plane is padded with zeros to a multiple of 16 bytes. Tables are
 * float32, except for the 16-bit factors of tensor cores. */
#ifndef BEVEL_DEFORM_GPU_LAYOUT_H
#define BEVEL_DEFORM_GPU_LAYOUT_H

#include "gpu/divider.h"

enum {
    BV_RELAY_TILE = 32,     /* rows and columns */
    BV_PRODUCT_STEP = 16,   /* of the sum, between two barriers */
    BV_PRODUCT_SPAN = 64,   /* a tile is SPANS of these across */
    BV_TILE_PADDING = 4,    /* floats, which move each line of a tile to other banks */
    BV_SAMPLE_TEAM = 8,     /* threads that share the channels of a sample going backward */
    BV_LARGEST_CHUNK = 2048 /* vectors */
};

/* On tensor cores. A stage has room for either layout of x and of y, in padded lines of chunks of
 * 16 bytes. */
enum {
    BV_TENSOR_THREADS = 256,
    BV_TENSOR_X_TILE = 64,
    BV_TENSOR_Y_TILE = 128,
    BV_TENSOR_STEP_BYTES = 128, /* of the sum */
    BV_TENSOR_X_CHUNKS = BV_TENSOR_X_TILE * (BV_TENSOR_STEP_BYTES / 16 + 1),
    BV_TENSOR_STAGE_CHUNKS =
        (BV_TENSOR_X_TILE + BV_TENSOR_Y_TILE) * (BV_TENSOR_STEP_BYTES / 16 + 1),
};

/* A bv_deform_field, with strides in elements. */
typedef struct bv_field_strides {
    int64_t image, position, group, channel;
    int32_t type, positions;
} bv_field_strides;

/* A table's row is [copies][planes][4 * plane_quads]. Channel c of copy m is the tensor's channel
 * c * copies + m, as the outputs of a depthwise layer are. */
typedef struct bv_quad_shape {
    int32_t rows, copies, planes, plane_channels, plane_quads, type;
} bv_quad_shape;

/* A bv_deform_tap. Its pixels are counted without a border. */
typedef struct bv_gpu_tap {
    float y, x, scale_y, scale_x;
    int32_t height, width, first_pixel;
} bv_gpu_tap;

/* A row has a slot for each tap of each offset group. The samples are [slots][rows] if
 * `rows_inner`, and otherwise [rows][slots], whichever is nearer to the order of the offsets. */
typedef struct bv_sample_layout {
    int32_t rows, positions, slots, taps, rows_inner, row_step, slot_step;
    int32_t pixel_quads, group_quads; /* of the image, and of one offset group of it */
} bv_sample_layout;

typedef struct bv_origin_grid {
    int32_t width, stride_y, stride_x, image_pixels, x_first;
} bv_origin_grid;

/* With S the samples, W the weights and G the gradient of the output, of one group: */
enum { BV_CONV_OUTPUT /* S W' */, BV_SAMPLE_GRADIENT /* G W */, BV_WEIGHT_GRADIENT /* G' S */ };

/* A group's depth is [taps][input_quads]. The sum is cut into `splits` parts of `split_length`,
 * each with a result of its own. */
typedef struct bv_deform_product {
    int32_t rows, groups, columns, column_quads, input_quads, depth_quads, image_width;
    int32_t splits, split_length;
    bv_divider by_input_quads, by_group_quads;
} bv_deform_product;

/* Where tensor cores put a product: x is a row of the field, and y a channel. */
typedef struct bv_product_result {
    bv_field_strides at;
    int64_t split_step;
    int32_t along_x; /* neighbours in memory lie that way */
} bv_product_result;

/* The gradient of the sample of a row and a tap starts at (row - first_row) * row_step +
 * tap * tap_step. A depthwise layer sums it over its `copies`, times their weights. */
typedef struct bv_gradient_rows {
    int64_t row_step, tap_step;
    int32_t first_row, rows, copies;
} bv_gradient_rows;

/* Some vectors of 16 bytes of each image: [lines][length], from image * image_step + line *
 * line_step. */
typedef struct bv_image_lines {
    int64_t images, image_step, lines, line_step, length;
} bv_image_lines;

/* What bounds the gradient of an image: the bits of each factor's largest finite magnitude. */
enum { BV_LARGEST_GRADIENT, BV_LARGEST_MASK, BV_LARGEST_WEIGHT, BV_LARGEST_FACTORS };

#endif

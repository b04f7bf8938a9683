/* For kernels: the three matrix products of a convolution; PRODUCT says which. Samples are blended
 * on their way into local memory, and exist nowhere else.
 *
 *     PRODUCT               x        y         sum over    first    second
 *     BV_CONV_OUTPUT        rows     columns   depth       image    weights
 *     BV_SAMPLE_GRADIENT    rows     depth     columns     G        weights
 *     BV_WEIGHT_GRADIENT    depth    columns   rows        image    G */
#ifndef BEVEL_DEFORM_GPU_PRODUCTS_H
#define BEVEL_DEFORM_GPU_PRODUCTS_H

#include "deform/gpu/samples.h"

/* Whether an operand's lines lie along the sum. */
#define X_TURNED (PRODUCT != BV_WEIGHT_GRADIENT)
#define Y_TURNED (PRODUCT == BV_CONV_OUTPUT)

/* One group's part of a table, in quads. It is zero past its lines and quads. */
typedef struct operand {
    int64_t first;
    int line_step, lines, quads;
} operand;

typedef struct cell {
    int line, quad;
} cell;

BV_INLINE operand weights_of(bv_deform_product p, int group) {
    const operand o = {(int64_t)group * p.columns * p.depth_quads, p.depth_quads, p.columns,
                       p.depth_quads};
    return o;
}

BV_INLINE operand gradient_of(bv_deform_product p, int group) {
    const operand o = {(int64_t)group * p.column_quads, p.groups * p.column_quads, p.rows,
                       p.column_quads};
    return o;
}

BV_INLINE bool has_cell(operand o, cell c) { return c.line < o.lines && c.quad < o.quads; }
BV_INLINE int64_t quad_at(operand o, cell c) {
    return o.first + (int64_t)c.line * o.line_step + c.quad;
}

BV_INLINE uint4 sample_for(GLOBAL const uint4 *samples, bv_sample_layout s, bv_deform_product p,
                           int group, cell c, int *image_quad) {
    const int tap = (int)quotient_of((uint32_t)c.quad, p.by_input_quads);
    *image_quad = (group - tap) * p.input_quads + c.quad;
    const int slot = (int)quotient_of((uint32_t)*image_quad, p.by_group_quads) * s.taps + tap;
    uint4 packed = make_uint4(0, 0, 0, 0);
    if (c.line < p.rows && c.quad < p.depth_quads)
        packed = samples[sample_index(s, c.line, slot)];
    return packed;
}

BV_INLINE int x_size_of(bv_deform_product p) { return X_TURNED ? p.rows : 4 * p.depth_quads; }
BV_INLINE int y_size_of(bv_deform_product p) {
    return PRODUCT == BV_SAMPLE_GRADIENT ? 4 * p.depth_quads : p.columns;
}

typedef struct product_tile {
    int split, group, x, y;
    int begin, end; /* of the sum */
} product_tile;

/* Neighbours share their part of x, whose loads then hit L2. */
BV_INLINE product_tile tile_at(bv_deform_product p, int x_tile, int y_tile, int64_t index) {
    const int length = Y_TURNED ? 4 * p.depth_quads : X_TURNED ? p.columns : p.rows;
    const int x_tiles = (x_size_of(p) + x_tile - 1) / x_tile,
              y_tiles = (y_size_of(p) + y_tile - 1) / y_tile;
    const int64_t down = index / (p.groups * y_tiles);
    const int across = (int)(index - down * (p.groups * y_tiles)), split = (int)(down / x_tiles);
    const int begin = split * p.split_length;
    const product_tile t = {split,
                            across / y_tiles,
                            (int)(down - (int64_t)split * x_tiles) * x_tile,
                            across % y_tiles * y_tile,
                            begin,
                            (int)bv_min(begin + p.split_length, length)};
    return t;
}

#endif

/* 3x3 convolution by Winograd's minimal filtering, in exact integers.
 *
 * A tile of m x m outputs reads (m + 2) x (m + 2) pixels. With both pixels and weights transformed
 * to that many points, it takes one product for each point, where the plain way takes 9 for each
 * output. The points of pixels and weights fit int16. The transform of weights has fractions, so
 * it is scaled to whole numbers: by 4 for m = 2, and by 576 = 9 * 64 for m = 4. Sums wrap modulo
 * 2^32, in which 9 has an inverse, so dividing again loses only the top 2 or 6 bits. */
#ifndef BEVEL_QUANTIZED_KERNELS_WINOGRAD_H
#define BEVEL_QUANTIZED_KERNELS_WINOGRAD_H

#include "gemm/microkernel.h"

enum { BV_MOST_POINTS = 36, BV_FEWEST_WINOGRAD_CHANNELS = 32 };

/* To the driver, a tile is a row of A, as [points][channels], and of C, as [points][tile_columns].
 * A strip of B is [points][parts][channels / 2][part_columns][2]. */
typedef struct bv_winograd_form {
    bv_microkernel kernel;
    /* `pixels` are the tile's, row by row. Points are `stride` apart. */
    void (*transform_input)(const uint8_t *const *pixels, int64_t channels, uint8_t flip,
                            int16_t *points, int64_t stride);
    /* For tiles side by side. Writes m lines, `stride` apart, of [tiles * m][tile_columns]. */
    void (*transform_output)(const uint32_t *points, int64_t tiles, uint32_t *sums, int64_t stride);
} bv_winograd_form;

typedef struct bv_winograd_kernels {
    bv_winograd_form forms[2]; /* m = 2 and m = 4 */
    int part_columns;
    /* In percent of a product of the tier's int8 kernel: a product here, transforming one point of
     * one channel in or out, and fetching a byte of weights from beyond L2. */
    int product_cost, transform_cost, byte_cost;
} bv_winograd_kernels;

#endif

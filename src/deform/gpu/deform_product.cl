/* The three matrix products of a convolution; PRODUCT says which. Samples are blended on their way
 * into local memory, and exist nowhere else.
 *
 *     PRODUCT               x        y         sum over    first    second
 *     BV_CONV_OUTPUT             rows     columns   depth       image    weights
 *     BV_SAMPLE_GRADIENT    rows     depth     columns     G        weights
 *     BV_WEIGHT_GRADIENT    depth    columns   rows        image    G
 *
 * A thread sums two quads of x by SPANS quads of y, in order, whatever the size of the tile. */
#include "deform/gpu/samples.h"

#define STEP BV_PRODUCT_STEP
#define Y_THREADS (BV_PRODUCT_SPAN / 4)
#define X_THREADS (THREADS / Y_THREADS)
#define X_TILE (8 * X_THREADS)
#define Y_TILE (SPANS * BV_PRODUCT_SPAN)
#define X_LOADS (X_TILE * STEP / 4 / THREADS)
#define Y_LOADS (Y_TILE * STEP / 4 / THREADS)
/* Whether an operand's quads lie along the sum, so that they are transposed into the tile. */
#define X_TURNED (PRODUCT != BV_WEIGHT_GRADIENT)
#define Y_TURNED (PRODUCT == BV_CONV_OUTPUT)

/* One group's part of a table. It is zero past its lines and quads. */
typedef struct operand {
    GLOBAL const float4 *data;
    int line_step, lines, quads;
} operand;

typedef struct cell {
    int line, quad;
} cell;

/* What this thread loads, of a tile that starts at `start`, for the step that starts at `k`. */
BV_INLINE cell cell_of(int load, bool turned, int tile, int start, int k) {
    const uint32_t quads = (turned ? STEP : tile) / 4, t = thread_in_group();
    cell c;
    c.line = (turned ? start : k) + (int)(t / quads + load * (THREADS / quads));
    c.quad = (int)((uint32_t)(turned ? k : start) / 4 + t % quads);
    return c;
}

BV_INLINE float4 dense_quad(operand o, cell c) {
    float4 quad = splat(0);
    if (c.line < o.lines && c.quad < o.quads)
        quad = o.data[(int64_t)c.line * o.line_step + c.quad];
    return quad;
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

/* `to` is [STEP][tile + BV_TILE_PADDING]. */
BV_INLINE void keep_quad(LOCAL float4 *to, int load, bool turned, int tile, float4 quad) {
    const cell c = cell_of(load, turned, tile, 0, 0);
    const int pitch = tile + BV_TILE_PADDING;
    if (!turned) {
        to[c.line * (pitch / 4) + c.quad] = quad;
        return;
    }
    LOCAL float *column = (LOCAL float *)to + 4 * c.quad * pitch + c.line;
    column[0] = quad.x, column[pitch] = quad.y;
    column[2 * pitch] = quad.z, column[3 * pitch] = quad.w;
}

BV_INLINE float part_of(float4 quad, int i) {
    return i == 0 ? quad.x : i == 1 ? quad.y : i == 2 ? quad.z : quad.w;
}

/* sums[i][j] has four lines of the result for quad i of x and quad j of y. They lie along y, except
 * in the gradient of the weights. */
BV_INLINE void multiply_tiles(LOCAL const float4 *xs, LOCAL const float4 *ys,
                              float4 sums[2][SPANS][4]) {
    BV_UNROLL_BY(4)
    for (int k = 0; k < STEP; k++) {
        BV_UNROLL
        for (int j = 0; j < SPANS; j++) {
            const float4 y = ys[k * ((Y_TILE + BV_TILE_PADDING) / 4) + j * Y_THREADS];
            BV_UNROLL
            for (int i = 0; i < 2; i++) {
                const float4 x = xs[k * ((X_TILE + BV_TILE_PADDING) / 4) + i * X_THREADS];
                BV_UNROLL
                for (int line = 0; line < 4; line++)
                    sums[i][j][line] = multiply_add(splat(part_of(X_TURNED ? x : y, line)),
                                                    X_TURNED ? y : x, sums[i][j][line]);
            }
        }
    }
}

/* The results are [splits][rows][groups][columns], [rows][taps][the image's channels] and
 * [splits][groups][columns][depth]. */
BV_INLINE void store_block(GLOBAL float4 *result, bv_sample_layout s, bv_deform_product p,
                           int split, int group, int x_quad, int y_quad, const float4 block[4]) {
    const int line = 4 * (X_TURNED ? x_quad : y_quad), quad = X_TURNED ? y_quad : x_quad;
    const int lines = X_TURNED ? p.rows : p.columns;
    if (quad >= (PRODUCT == BV_CONV_OUTPUT ? p.column_quads : p.depth_quads))
        return;
    int64_t step, first;
    if (PRODUCT == BV_CONV_OUTPUT) {
        step = p.groups * p.column_quads;
        first = (int64_t)split * p.rows * step + group * p.column_quads + quad;
    } else if (PRODUCT == BV_SAMPLE_GRADIENT) {
        step = (int64_t)s.taps * s.pixel_quads;
        const int tap = (int)quotient_of((uint32_t)quad, p.by_input_quads);
        first = (int64_t)tap * s.pixel_quads + (group - tap) * p.input_quads + quad;
    } else {
        step = p.depth_quads;
        first = ((int64_t)split * p.groups + group) * p.columns * step + quad;
    }
    BV_UNROLL
    for (int i = 0; i < 4; i++)
        if (line + i < lines)
            result[first + (line + i) * step] = block[i];
}

BV_INLINE operand weights_of(GLOBAL const float4 *table, bv_deform_product p, int group) {
    const operand o = {table + (int64_t)group * p.columns * p.depth_quads, p.depth_quads, p.columns,
                       p.depth_quads};
    return o;
}

BV_INLINE operand gradient_of(GLOBAL const float4 *table, bv_deform_product p, int group) {
    const operand o = {table + group * p.column_quads, p.groups * p.column_quads, p.rows,
                       p.column_quads};
    return o;
}

BV_INLINE void deform_product(GLOBAL const float4 *RESTRICT first,
                              GLOBAL const float4 *RESTRICT second,
                              GLOBAL const uint4 *RESTRICT samples, bv_sample_layout s,
                              bv_deform_product p, GLOBAL float4 *RESTRICT result,
                              LOCAL float4 *xs) {
    LOCAL float4 *ys = xs + STEP * (X_TILE + BV_TILE_PADDING) / 4;
    const int depth = 4 * p.depth_quads, x_size = X_TURNED ? p.rows : depth;
    const int y_size = PRODUCT == BV_SAMPLE_GRADIENT ? depth : p.columns;
    const int length = PRODUCT == BV_CONV_OUTPUT ? depth : X_TURNED ? p.columns : p.rows;
    const int x_tiles = (x_size + X_TILE - 1) / X_TILE, y_tiles = (y_size + Y_TILE - 1) / Y_TILE;
    const int64_t tiles = (int64_t)p.splits * x_tiles * p.groups * y_tiles;
    const int x_thread = thread_in_group() % X_THREADS, y_thread = thread_in_group() / X_THREADS;

    for (int64_t index = group_index(); index < tiles; index += group_count()) {
        const int across = (int)(index % (p.groups * y_tiles));
        const int64_t down = index / (p.groups * y_tiles);
        const int group = across / y_tiles, y = across % y_tiles * Y_TILE;
        const int split = (int)(down / x_tiles), x = (int)(down % x_tiles) * X_TILE;
        const int begin = split * p.split_length, end = (int)bv_min(begin + p.split_length, length);
        const operand y_operand =
            X_TURNED ? weights_of(second, p, group) : gradient_of(second, p, group);
        float4 sums[2][SPANS][4];
        BV_UNROLL
        for (int i = 0; i < 8 * SPANS; i++)
            sums[i / 4 / SPANS][i / 4 % SPANS][i % 4] = splat(0);

        int k = begin;
        do {
            uint4 located[X_LOADS];
            int image_quad = 0;
            float4 x_quads[X_LOADS], y_quads[Y_LOADS];
            BV_UNROLL
            for (int i = 0; i < X_LOADS; i++)
                if (PRODUCT != BV_SAMPLE_GRADIENT)
                    located[i] = sample_for(samples, s, p, group,
                                            cell_of(i, X_TURNED, X_TILE, x, k), &image_quad);
            BV_UNROLL
            for (int i = 0; i < Y_LOADS; i++)
                y_quads[i] = dense_quad(y_operand, cell_of(i, Y_TURNED, Y_TILE, y, k));
            BV_UNROLL
            for (int i = 0; i < X_LOADS; i++)
                x_quads[i] =
                    PRODUCT == BV_SAMPLE_GRADIENT
                        ? dense_quad(gradient_of(first, p, group),
                                     cell_of(i, X_TURNED, X_TILE, x, k))
                        : blend(first + image_quad, s.pixel_quads, p.image_width, located[i]);
            sync_group();
            BV_UNROLL
            for (int i = 0; i < X_LOADS; i++)
                keep_quad(xs, i, X_TURNED, X_TILE, x_quads[i]);
            BV_UNROLL
            for (int i = 0; i < Y_LOADS; i++)
                keep_quad(ys, i, Y_TURNED, Y_TILE, y_quads[i]);
            sync_group();
            if (x + 4 * x_thread < x_size && y + 4 * y_thread < y_size) /* narrow groups gain */
                multiply_tiles(xs + x_thread, ys + y_thread, sums);
        } while ((k += STEP) < end);

        BV_UNROLL
        for (int i = 0; i < 2 * SPANS; i++)
            store_block(result, s, p, split, group, x / 4 + i / SPANS * X_THREADS + x_thread,
                        y / 4 + i % SPANS * Y_THREADS + y_thread, sums[i / SPANS][i % SPANS]);
    }
}

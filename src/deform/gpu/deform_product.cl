/* A convolution's products in float32, on any device. A thread sums two quads of x by SPANS quads
 * of y, in order, whatever the size of the tile. Turned operands are transposed into the tile. */
#include "deform/gpu/products.h"

#define STEP BV_PRODUCT_STEP
#define Y_THREADS (BV_PRODUCT_SPAN / 4)
#define X_THREADS (THREADS / Y_THREADS)
#define X_TILE (8 * X_THREADS)
#define Y_TILE (SPANS * BV_PRODUCT_SPAN)
#define X_LOADS (X_TILE * STEP / 4 / THREADS)
#define Y_LOADS (Y_TILE * STEP / 4 / THREADS)

/* What this thread loads, of a tile that starts at `start`, for the step that starts at `k`. */
BV_INLINE cell cell_of(int load, bool turned, int tile, int start, int k) {
    const uint32_t quads = (turned ? STEP : tile) / 4, t = thread_in_group();
    cell c;
    c.line = (turned ? start : k) + (int)(t / quads + load * (THREADS / quads));
    c.quad = (int)((uint32_t)(turned ? k : start) / 4 + t % quads);
    return c;
}

BV_INLINE float4 dense_quad(GLOBAL const float4 *table, operand o, cell c) {
    float4 quad = splat(0);
    if (has_cell(o, c))
        quad = table[quad_at(o, c)];
    return quad;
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

/* The host does not know the size of a group, and so that of a tile. */
BV_INLINE int64_t count_tiles(bv_deform_product p) {
    return (int64_t)p.splits * ((x_size_of(p) + X_TILE - 1) / X_TILE) * p.groups *
           ((y_size_of(p) + Y_TILE - 1) / Y_TILE);
}

BV_INLINE void deform_product(GLOBAL const float4 *RESTRICT first,
                              GLOBAL const float4 *RESTRICT second,
                              GLOBAL const uint4 *RESTRICT samples, bv_sample_layout s,
                              bv_deform_product p, GLOBAL float4 *RESTRICT result,
                              LOCAL float4 *xs) {
    LOCAL float4 *ys = xs + STEP * (X_TILE + BV_TILE_PADDING) / 4;
    const int x_thread = thread_in_group() % X_THREADS, y_thread = thread_in_group() / X_THREADS;

    for (int64_t index = group_index(); index < count_tiles(p); index += group_count()) {
        const product_tile t = tile_at(p, X_TILE, Y_TILE, index);
        const int group = t.group, x = t.x, y = t.y;
        const operand y_operand = X_TURNED ? weights_of(p, group) : gradient_of(p, group);
        float4 sums[2][SPANS][4];
        BV_UNROLL
        for (int i = 0; i < 8 * SPANS; i++)
            sums[i / 4 / SPANS][i / 4 % SPANS][i % 4] = splat(0);

        int k = t.begin;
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
                y_quads[i] = dense_quad(second, y_operand, cell_of(i, Y_TURNED, Y_TILE, y, k));
            BV_UNROLL
            for (int i = 0; i < X_LOADS; i++)
                x_quads[i] =
                    PRODUCT == BV_SAMPLE_GRADIENT
                        ? dense_quad(first, gradient_of(p, group),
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
            if (x + 4 * x_thread < x_size_of(p) && y + 4 * y_thread < y_size_of(p))
                multiply_tiles(xs + x_thread, ys + y_thread, sums);
        } while ((k += STEP) < t.end);

        BV_UNROLL
        for (int i = 0; i < 2 * SPANS; i++)
            store_block(result, s, p, t.split, group, x / 4 + i / SPANS * X_THREADS + x_thread,
                        y / 4 + i % SPANS * Y_THREADS + y_thread, sums[i / SPANS][i % SPANS]);
    }
}

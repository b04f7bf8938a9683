/* A convolution's products on tensor cores. Eight waves each have 2 x 2 fragments of a tile.
 *
 * Local memory has two stages. While one is multiplied, dense operands are copied into the other,
 * and the corners of its samples are on their way to registers. The samples that locate those are
 * loaded a step earlier still. So a step waits for no load that it issued, and has one barrier. */
#include "gpu/dialect/fragments.h"

#include "deform/gpu/products.h"

enum {
    X_TILE = BV_TENSOR_X_TILE,
    Y_TILE = BV_TENSOR_Y_TILE,
    /* A chunk is 16 bytes of a line. */
    CHUNK = 16 / FACTOR_BYTES,
    CHUNK_QUADS = CHUNK / 4,
    STEP = BV_TENSOR_STEP_BYTES / FACTOR_BYTES,
    X_LOADS = X_TILE * STEP / CHUNK / THREADS,
    Y_WAVES = Y_TILE / FRAGMENT_SIDE / 2,
};

/* ---- A stage ---- */

BV_INLINE int chunks_in_line(bool turned, int tile) { return (turned ? STEP : tile) / CHUNK; }

/* In chunks. The padding puts what a fragment's load reads at once on different banks. */
BV_INLINE int pitch_of(bool turned, int tile) {
    return chunks_in_line(turned, tile) + (TF32 && !turned ? 2 : 1);
}

/* What this thread loads, of a tile that starts at `start`, for the step that starts at `k`. */
BV_INLINE cell cell_of(int load, bool turned, int tile, int start, int k) {
    const uint32_t chunks = chunks_in_line(turned, tile),
                   t = afresh(thread_in_group()) & (THREADS - 1);
    cell c;
    c.line = (turned ? start : k) + (int)(t / chunks + load * (THREADS / chunks));
    c.quad = (int)((uint32_t)(turned ? k : start) / 4 + t % chunks * CHUNK_QUADS);
    return c;
}

BV_INLINE int chunk_in_stage(int load, bool turned, int tile) {
    const cell c = cell_of(load, turned, tile, 0, 0);
    return c.line * pitch_of(turned, tile) + c.quad / CHUNK_QUADS;
}

BV_INLINE void copy_operand(GLOBAL const uint4 *table, operand o, bool turned, int tile, int start,
                            int k, LOCAL uint4 *to) {
    const int lines = THREADS / chunks_in_line(turned, tile); /* between a thread's chunks */
    const int64_t step = (int64_t)o.line_step * (lines / CHUNK_QUADS);
    cell c = cell_of(0, turned, tile, start, k);
    GLOBAL const uint4 *from = table + (uint64_t)quad_at(o, c) / CHUNK_QUADS;
    to += chunk_in_stage(0, turned, tile);
    BV_UNROLL
    for (int i = 0; i < tile * STEP / CHUNK / THREADS; i++, c.line += lines, from += step)
        start_copy(to + i * lines * pitch_of(turned, tile), from, has_cell(o, c));
}

/* ---- Samples ---- */

typedef struct located {
    uint4 samples[X_LOADS];
    int image_quad;
} located;

typedef struct gathered {
    uint4 corners[X_LOADS][4];
    float weights[X_LOADS][4];
} gathered;

BV_INLINE void locate(GLOBAL const uint4 *samples, bv_sample_layout s, bv_deform_product p,
                      product_tile t, int k, located *to) {
    BV_UNROLL
    for (int i = 0; i < X_LOADS; i++)
        to->samples[i] = sample_for(samples, s, p, t.group, cell_of(i, X_TURNED, X_TILE, t.x, k),
                                    &to->image_quad);
}

/* Eight neighbouring threads read 128 bytes of a pixel. */
BV_INLINE void gather(GLOBAL const uint4 *image, bv_sample_layout layout, int width,
                      const located *at, gathered *to) {
    const int pixel_chunks = (int)((uint32_t)layout.pixel_quads / CHUNK_QUADS);
    image += (uint32_t)at->image_quad / CHUNK_QUADS;
    BV_UNROLL
    for (int i = 0; i < X_LOADS; i++) {
        const sample s = unpack_sample(at->samples[i]);
        BV_UNROLL
        for (int corner = 0; corner < 4; corner++) {
            to->weights[i][corner] = corner_weight(s, corner);
            to->corners[i][corner] = make_uint4(0, 0, 0, 0);
            if (has_corner(s, corner))
                to->corners[i][corner] =
                    image[(int64_t)corner_pixel(s, corner, width) * pixel_chunks];
        }
    }
}

/* In float32, with one rounding at the end. */
BV_INLINE uint32_t blend_word(const float *weights, uint32_t a, uint32_t b, uint32_t c,
                              uint32_t d) {
    const uint32_t words[] = {a, b, c, d};
    float low = 0, high = 0;
    BV_UNROLL
    for (int i = 0; i < 4; i++) {
        low = fmaf(weights[i], TF32 ? bv_bits_float(words[i]) : from_half(FACTOR_TYPE, words[i]),
                   low);
        high = fmaf(weights[i], from_upper_half(FACTOR_TYPE, words[i]), high);
    }
    return TF32 ? bv_float_bits(low) : to_halves(FACTOR_TYPE, low, high);
}

BV_INLINE void blend_samples(const gathered *g, LOCAL uint4 *to) {
    BV_UNROLL
    for (int i = 0; i < X_LOADS; i++) {
        const float *weights = g->weights[i];
        const uint4 *c = g->corners[i];
        to[chunk_in_stage(i, X_TURNED, X_TILE)] =
            make_uint4(blend_word(weights, c[0].x, c[1].x, c[2].x, c[3].x),
                       blend_word(weights, c[0].y, c[1].y, c[2].y, c[3].y),
                       blend_word(weights, c[0].z, c[1].z, c[2].z, c[3].z),
                       blend_word(weights, c[0].w, c[1].w, c[2].w, c[3].w));
    }
}

/* ---- Products ---- */

/* Where a wave's fragments start in the tile. Those of y are half a tile apart, so that all waves
 * have work in a layer with half as many outputs. */
BV_INLINE int x_of_fragment(int i) {
    return (thread_in_group() / FRAGMENT_THREADS / Y_WAVES * 2 + i) * FRAGMENT_SIDE;
}
BV_INLINE int y_of_fragment(int j) {
    return (thread_in_group() / FRAGMENT_THREADS % Y_WAVES + j * Y_WAVES) * FRAGMENT_SIDE;
}

BV_INLINE LOCAL const uint4 *fragment_at(LOCAL const uint4 *lines, bool turned, int tile, int place,
                                         int k) {
    return lines + (turned ? place : k) * pitch_of(turned, tile) + (turned ? k : place) / CHUNK;
}

/* `y_fragments` is a constant. */
BV_INLINE void multiply_stage(int y_fragments, LOCAL const uint4 *xs, LOCAL const uint4 *ys,
                              sum_fragment sums[2][2]) {
    BV_UNROLL_BY(2)
    for (int k = 0; k < STEP; k += FRAGMENT_DEPTH) {
        factor_fragment a[2];
        BV_UNROLL
        for (int i = 0; i < 2; i++)
            a[i] = load_a(fragment_at(xs, X_TURNED, X_TILE, x_of_fragment(i), k),
                          pitch_of(X_TURNED, X_TILE) * CHUNK);
        BV_UNROLL
        for (int j = 0; j < y_fragments; j++) {
            const factor_fragment b = load_b(fragment_at(ys, Y_TURNED, Y_TILE, y_of_fragment(j), k),
                                             pitch_of(Y_TURNED, Y_TILE) * CHUNK);
            multiply_fragments(a[0], b, &sums[0][j]);
            multiply_fragments(a[1], b, &sums[1][j]);
        }
    }
}

typedef struct factors {
    GLOBAL const uint4 *first, *second, *samples;
} factors;

/* Starts all the loads for the step at `k`. */
BV_INLINE void start_step(factors in, bv_sample_layout s, bv_deform_product p, product_tile t,
                          int k, located *next, gathered *corners, LOCAL uint4 *stage) {
    if (PRODUCT == BV_SAMPLE_GRADIENT) {
        copy_operand(in.first, gradient_of(p, t.group), X_TURNED, X_TILE, t.x, k, stage);
    } else {
        gather(in.first, s, p.image_width, next, corners);
        locate(in.samples, s, p, t, k + STEP, next);
    }
    copy_operand(in.second, X_TURNED ? weights_of(p, t.group) : gradient_of(p, t.group), Y_TURNED,
                 Y_TILE, t.y, k, stage + BV_TENSOR_X_CHUNKS);
}

BV_INLINE void sum_tile(factors in, bv_sample_layout s, bv_deform_product p, product_tile t,
                        LOCAL uint4 *stages, sum_fragment sums[2][2]) {
    const int x_left = x_size_of(p) - t.x, y_left = y_size_of(p) - t.y;
    const int y_fragments =
        x_of_fragment(0) < x_left ? (y_of_fragment(0) < y_left) + (y_of_fragment(1) < y_left) : 0;
    located next;
    gathered corners;
    if (PRODUCT != BV_SAMPLE_GRADIENT)
        locate(in.samples, s, p, t, t.begin, &next);
    start_step(in, s, p, t, t.begin, &next, &corners, stages);
    int k = t.begin, stage = 0;
    do {
        LOCAL uint4 *xs = stages + stage;
        if (PRODUCT != BV_SAMPLE_GRADIENT)
            blend_samples(&corners, xs);
        finish_copies();
        sync_group();
        stage = BV_TENSOR_STAGE_CHUNKS - stage;
        if ((k += STEP) < t.end)
            start_step(in, s, p, t, k, &next, &corners, stages + stage);
        if (y_fragments == 2)
            multiply_stage(2, xs, xs + BV_TENSOR_X_CHUNKS, sums);
        else if (y_fragments == 1)
            multiply_stage(1, xs, xs + BV_TENSOR_X_CHUNKS, sums);
    } while (k < t.end);
}

/* ---- The epilogue, which goes through local memory so as to write in the result's order ---- */

typedef struct finished_tile {
    float sums[Y_TILE * (X_TILE + BV_TILE_PADDING)];
    int64_t x_places[X_TILE], y_places[Y_TILE];
    float biases[Y_TILE];
} finished_tile;

BV_INLINE void find_places(bv_sample_layout s, bv_deform_product p, product_tile t,
                           bv_product_result to, GLOBAL const float *bias,
                           LOCAL finished_tile *tile) {
    const int thread = afresh(thread_in_group()), y = t.y + thread;
    if (thread >= THREADS - X_TILE)
        tile->x_places[THREADS - 1 - thread] =
            t.split * to.split_step + place_of(to.at, t.x + THREADS - 1 - thread, t.group, 0);
    if (thread >= Y_TILE)
        return;
    /* The gradient of a tap's samples has the channels of all groups. */
    const int64_t tap = PRODUCT == BV_SAMPLE_GRADIENT ? quotient_of(y / 4, p.by_input_quads) : 0;
    tile->y_places[thread] = (y + 4 * tap * (s.pixel_quads - p.input_quads)) * to.at.channel;
    tile->biases[thread] = bias && y < p.columns ? bias[t.group * p.columns + y] : 0;
}

/* `type` and `along_x` are constants. */
BV_INLINE void write_tile(int type, bool along_x, int x_left, int y_left,
                          LOCAL const finished_tile *tile, GLOBAL void *result) {
    const int thread = afresh(thread_in_group());
    const int length = along_x ? X_TILE : Y_TILE, within = thread & (length - 1);
    const int lines = within >= (along_x ? x_left : y_left)
                          ? 0
                          : (int)(along_x ? bv_min(y_left, Y_TILE) : bv_min(x_left, X_TILE));
    BV_UNROLL_BY(4)
    for (int line = thread / length; line < lines; line += THREADS / length) {
        const int x = along_x ? within : line, y = along_x ? line : within;
        store_float(result, type, tile->x_places[x] + tile->y_places[y],
                    tile->sums[line * (length + BV_TILE_PADDING) + within] + tile->biases[y]);
    }
}

/* `bias` may be NULL. The result is float32 or has the factors' type. */
BV_INLINE void deform_tensor_product(GLOBAL const uint4 *RESTRICT first,
                                     GLOBAL const uint4 *RESTRICT second,
                                     GLOBAL const uint4 *RESTRICT samples, bv_sample_layout s,
                                     bv_deform_product p, GLOBAL const float *RESTRICT bias,
                                     GLOBAL void *RESTRICT result, bv_product_result to,
                                     int64_t tiles, LOCAL uint4 *stages) {
    const factors in = {first, second, samples};
    const bool along_x = Y_TURNED ? to.along_x : !X_TURNED;
    const bool narrows = Y_TURNED && to.at.type != BV_F32;
    LOCAL finished_tile *tile = (LOCAL finished_tile *)stages;
    for (int64_t index = group_index(); index < tiles; index += group_count()) {
        const product_tile t = tile_at(p, X_TILE, Y_TILE, index);
        sum_fragment sums[2][2] = {{{{0}}}};
        sum_tile(in, s, p, t, stages, sums);
        sync_group();
        BV_UNROLL
        for (int i = 0; i < 4; i++) {
            const int x = x_of_fragment(i / 2), y = y_of_fragment(i % 2);
            const int pitch = (along_x ? X_TILE : Y_TILE) + BV_TILE_PADDING;
            store_sums(tile->sums + (along_x ? y * pitch + x : x * pitch + y), pitch, !along_x,
                       sums[i / 2][i % 2]);
        }
        find_places(s, p, t, to, bias, tile);
        sync_group();
        const int x_left = x_size_of(p) - t.x, y_left = y_size_of(p) - t.y;
        if (narrows && along_x)
            write_tile(FACTOR_TYPE, true, x_left, y_left, tile, result);
        else if (narrows)
            write_tile(FACTOR_TYPE, false, x_left, y_left, tile, result);
        else if (along_x)
            write_tile(BV_F32, true, x_left, y_left, tile, result);
        else
            write_tile(BV_F32, false, x_left, y_left, tile, result);
        sync_group();
    }
}

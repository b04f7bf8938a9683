/* A register tile is 6 rows by 16 columns, or by 64 on AVX-512. A part of B stays in cache while
 * the tiles of all rows pass over it, and they prefetch the next part. */
#include "dense/kernels/matmul.h"

#include "dense/kernels/activate.h"

enum {
    TILE_ROWS = BV_MATMUL_TILE_ROWS,
    MOST_VECTORS = 4,
    TILE_VECTORS = V_REGISTERS / 8,
    TILE_COLUMNS = TILE_VECTORS * V_LANES,
    TILE_SUMS = TILE_ROWS * TILE_VECTORS,
    PANEL_VECTORS = BV_PANEL / V_LANES,
    PART_DEPTH = 384,
    SHALLOW_DEPTH = 96,
};

/* A tile's width of B, over a range of k. */
typedef struct part {
    const bv_matmul_block *block;
    int64_t column, columns, depth;
    int64_t run, run_depth, offset; /* where it starts in A's runs */
    const float *b;
    const float *start; /* the sums so far, or the bias for every row */
    int64_t start_stride;
    bool is_last;
    bool ends_in_registers; /* its vectors are whole, and at most a clamp follows the residual */
    uintptr_t next_b;       /* only prefetched, so it may pass the end */
    int64_t pace;           /* in bytes for each k of each tile */
} part;

/* ---- Epilogues ---- */

static bool is_clamp(bv_activation activation) {
    return activation.kind == BV_ACTIVATION_NONE || activation.kind == BV_ACTIVATION_CLAMP;
}

/* For all that the registers cannot do: it would be too much code to repeat in each tile. */
static __attribute__((noinline)) void finish_tile(const part *p, int64_t row, int rows, int vectors,
                                                  vf32 *tile) {
    const bv_matmul_block *block = p->block;
    for (int i = 0; i < rows * vectors && block->blank; i++)
        tile[i] += 0;
    activate_vectors(block->activation, tile, (int64_t)rows * vectors);
    for (int r = 0; r < rows && block->residual; r++) {
        const float *residual = block->residual + (row + r) * block->residual_stride + p->column;
        for (int64_t v = 0; v < vectors; v++)
            tile[r * vectors + v] +=
                vf32_load_part(residual + v * V_LANES, p->columns - v * V_LANES);
    }
    activate_vectors(block->after, tile, (int64_t)rows * vectors);
    for (int r = 0; r < rows; r++) {
        float *c = block->c + (row + r) * block->c_stride + p->column;
        for (int64_t v = 0; v < vectors; v++)
            vf32_store_part(c + v * V_LANES, tile[r * vectors + v], p->columns - v * V_LANES);
    }
}

BV_INLINE void activate_tile(bv_activation_kind kind, const bv_activation *activation, int rows,
                             int vectors, vf32 sums[][MOST_VECTORS]) {
    if (activation->kind != kind)
        return;
    BV_UNROLL
    for (int r = 0; r < rows; r++) {
        BV_UNROLL
        for (int v = 0; v < vectors; v++)
            sums[r][v] = vf32_activate(kind, activation->alpha, activation->beta, sums[r][v]);
    }
}

BV_INLINE void store_tile(float *to, int64_t stride, int rows, int vectors,
                          vf32 sums[][MOST_VECTORS]) {
    BV_UNROLL
    for (int r = 0; r < rows; r++, to += stride) {
        BV_UNROLL
        for (int64_t v = 0; v < vectors; v++)
            vf32_store(to + v * V_LANES, sums[r][v]);
    }
}

BV_INLINE void end_tile(const part *p, int64_t row, int rows, int vectors,
                        vf32 sums[][MOST_VECTORS]) {
    const bv_matmul_block *block = p->block;
    if (!p->is_last) {
        store_tile(block->sums + row * TILE_COLUMNS, TILE_COLUMNS, rows, vectors, sums);
        return;
    }
    vf32 tile[TILE_ROWS * MOST_VECTORS];
    if (!p->ends_in_registers) {
        store_tile((float *)tile, (int64_t)vectors * V_LANES, rows, vectors, sums);
        finish_tile(p, row, rows, vectors, tile);
        return;
    }
    /* Hard swish follows shallow products, which would feel a trip through L1. */
    const bool is_whole = rows * vectors == TILE_SUMS;
    if (is_clamp(block->activation)) {
        activate_tile(BV_ACTIVATION_CLAMP, &block->activation, rows, vectors, sums);
    } else if (is_whole && block->activation.kind == BV_ACTIVATION_HARD_SWISH) {
        activate_tile(BV_ACTIVATION_HARD_SWISH, &block->activation, rows, vectors, sums);
    } else {
        store_tile((float *)tile, (int64_t)vectors * V_LANES, rows, vectors, sums);
        activate_vectors(block->activation, tile, (int64_t)rows * vectors);
        BV_UNROLL
        for (int i = 0; i < rows * vectors; i++)
            sums[i / vectors][i % vectors] = tile[i];
    }
    if (block->residual) {
        const float *residual = block->residual + row * block->residual_stride + p->column;
        BV_UNROLL
        for (int r = 0; r < rows; r++, residual += block->residual_stride) {
            BV_UNROLL
            for (int64_t v = 0; v < vectors; v++)
                sums[r][v] += vf32_load(residual + v * V_LANES);
        }
    }
    activate_tile(BV_ACTIVATION_CLAMP, &block->after, rows, vectors, sums);
    store_tile(block->c + row * block->c_stride + p->column, block->c_stride, rows, vectors, sums);
}

/* ---- Tiles ---- */

BV_INLINE void prefetch_tile(const float *tile, int64_t stride, int rows, int vectors) {
    BV_UNROLL
    for (int r = 0; r < rows; r++, tile += stride) {
        BV_UNROLL
        for (int64_t v = 0; v < vectors; v += PANEL_VECTORS)
            __builtin_prefetch(tile + v * V_LANES);
    }
}

BV_INLINE bool are_blank(const float *const *runs, int rows, const float *blank) {
    bool all = true;
    BV_UNROLL
    for (int r = 0; r < rows; r++)
        all = all && runs[r] == blank;
    return all;
}

BV_INLINE void multiply_tile(const part *p, int64_t row, int rows, int vectors, uintptr_t ahead) {
    const bv_matmul_block *block = p->block;
    vf32 sums[TILE_ROWS][MOST_VECTORS];
    BV_UNROLL
    for (int r = 0; r < rows; r++) {
        BV_UNROLL
        for (int64_t v = 0; v < vectors; v++)
            sums[r][v] = vf32_load(p->start + (row + r) * p->start_stride + v * V_LANES);
    }
    if (p->is_last) {
        prefetch_tile(block->c + row * block->c_stride + p->column, block->c_stride, rows, vectors);
        if (block->residual)
            prefetch_tile(block->residual + row * block->residual_stride + p->column,
                          block->residual_stride, rows, vectors);
    }
    const float *b = p->b;
    const int64_t panel_stride = block->panel_stride, pace = p->pace;
    for (int64_t run = p->run, offset = p->offset, left = p->depth; left > 0; run++, offset = 0) {
        const int64_t count = bv_min(left, p->run_depth - offset);
        left -= count;
        const float *a[TILE_ROWS];
        BV_UNROLL
        for (int r = 0; r < rows; r++)
            a[r] = block->a_runs ? block->a_runs[(row + r) * block->runs + run]
                                 : block->a + (row + r) * block->a_stride;
        if (block->a_runs && are_blank(a, rows, block->blank)) {
            b += count * BV_PANEL;
            continue;
        }
#pragma GCC unroll 2 /* more would spill; less would outrun a front end that is 4 wide */
        for (int64_t k = offset; k < offset + count; k++, b += BV_PANEL, ahead += pace) {
            /* A wide tile of few rows waits on memory already, and more requests only slow it. */
            if (vectors <= TILE_VECTORS)
                __builtin_prefetch((const void *)ahead, 0, 2); // NOLINT(performance-no-int-to-ptr)
            vf32 weights[MOST_VECTORS];
            BV_UNROLL
            for (int64_t v = 0; v < vectors; v++)
                weights[v] =
                    vf32_load(b + v / PANEL_VECTORS * panel_stride + v % PANEL_VECTORS * V_LANES);
            BV_UNROLL
            for (int r = 0; r < rows; r++) {
                const vf32 x = vf32_splat(a[r][k]);
                BV_UNROLL
                for (int v = 0; v < vectors; v++)
                    sums[r][v] = vf32_fma(x, weights[v], sums[r][v]);
            }
        }
    }
    end_tile(p, row, rows, vectors, sums);
}

/* Tiles take turns at the next part's panels. */
BV_INLINE uintptr_t share_of_next_b(const part *p, int64_t tile, int vectors) {
    const int64_t panels = bv_ceil_div(vectors, PANEL_VECTORS);
    return p->next_b + tile % panels * p->block->panel_stride * sizeof(float) +
           tile / panels * p->depth * p->pace;
}

/* Edge tiles get code of their own, so that they cost no more than their size. */
BV_INLINE void multiply_rows(const part *p, int64_t first, int vectors) {
    const int64_t rows = p->block->rows;
    const int most = vectors <= TILE_VECTORS  ? TILE_ROWS
                     : vectors < MOST_VECTORS ? TILE_SUMS / vectors
                                              : BV_MATMUL_FEW_ROWS;
    for (int64_t row = first, tile = first / TILE_ROWS, count; row < rows; row += count, tile++) {
        /* A tile under 4 rows waits on its own latency, so the last two share what is left. */
        const int64_t left = rows - row;
        count = left <= most ? left : left < bv_min(most + 4, most + most) ? (left + 1) / 2 : most;
        const uintptr_t ahead = share_of_next_b(p, tile, vectors);
        if (count == 6 && most >= 6)
            multiply_tile(p, row, 6, vectors, ahead);
        else if (count == 5 && most >= 5)
            multiply_tile(p, row, 5, vectors, ahead);
        else if (count == 4 && most >= 4)
            multiply_tile(p, row, 4, vectors, ahead);
        else if (count == 3 && most >= 3)
            multiply_tile(p, row, 3, vectors, ahead);
        else if (count == 2)
            multiply_tile(p, row, 2, vectors, ahead);
        else
            multiply_tile(p, row, 1, vectors, ahead);
    }
}

/* A shallow tile lasts a hundred cycles or so, and would spend thirty more on finding its operands.
 * With copies of the usual case, the compiler drops the others and steps pointers. Returns how many
 * rows it took. */
static __attribute__((noinline)) int64_t multiply_shallow(const part *given) {
    bv_matmul_block block = *given->block;
    block.a_runs = NULL;
    const part p = {.block = &block,
                    .column = given->column,
                    .depth = given->depth,
                    .run_depth = given->depth,
                    .b = given->b,
                    .start = given->start,
                    .is_last = true,
                    .ends_in_registers = true,
                    .next_b = given->next_b,
                    .pace = given->pace};
    const int64_t tiles = (block.rows - (block.rows % TILE_ROWS ? 4 : 0)) / TILE_ROWS;
    for (int64_t tile = 0; tile < tiles; tile++)
        multiply_tile(&p, tile * TILE_ROWS, TILE_ROWS, TILE_VECTORS,
                      share_of_next_b(&p, tile, TILE_VECTORS));
    return tiles * TILE_ROWS;
}

static __attribute__((noinline)) void multiply_part(const part *p) {
    const bool is_usual =
        p->columns == TILE_COLUMNS && p->ends_in_registers && !p->block->a_runs && !p->block->start;
    const int64_t first =
        is_usual && p->block->depth <= SHALLOW_DEPTH && p->block->rows >= 4 * TILE_ROWS
            ? multiply_shallow(p)
            : 0;
    const int64_t vectors = bv_ceil_div(p->columns, V_LANES);
    if (vectors == 1)
        multiply_rows(p, first, 1);
    else if (vectors == 2)
        multiply_rows(p, first, 2);
    else if (vectors == 3)
        multiply_rows(p, first, 3);
    else
        multiply_rows(p, first, 4);
}

static void multiply_columns(const bv_matmul_block *block, int64_t column, int64_t columns) {
    vf32 bias[MOST_VECTORS] = {0};
    for (int64_t n = 0; n < columns && block->bias; n += V_LANES)
        bias[n / V_LANES] = vf32_load_part(block->bias + column + n, columns - n);
    const int64_t panels = bv_ceil_div(columns, BV_PANEL);
    const int64_t tiles = bv_ceil_div(block->rows, TILE_ROWS);
    const float *b = block->b + column / BV_PANEL * block->panel_stride;
    part p = {.block = block,
              .column = column,
              .columns = columns,
              .run_depth = block->a_runs ? block->depth / block->runs : block->depth,
              .start = block->start ? block->start + column : (const float *)bias,
              .start_stride = block->start ? block->start_stride : 0,
              .ends_in_registers =
                  columns % V_LANES == 0 && is_clamp(block->after) && !block->blank,
              .pace = bv_ceil_div(BV_CACHE_LINE, bv_max(tiles / panels, 1))};
    /* A single tile reads each weight once, so keeping B in cache gains nothing. */
    const bool is_cut = block->sums && tiles > 1 && block->depth > PART_DEPTH;
    const int64_t depth = is_cut ? bv_even_block(block->depth, PART_DEPTH, 16) : block->depth;
    for (int64_t k = 0;; k += depth) {
        p.depth = bv_min(depth, block->depth - k);
        p.is_last = k + depth >= block->depth;
        p.b = b + k * BV_PANEL;
        p.next_b = p.is_last ? (uintptr_t)b + panels * block->panel_stride * sizeof(float)
                             : (uintptr_t)(p.b + depth * BV_PANEL);
        if (p.is_last && block->next_b && column + columns == block->columns)
            p.next_b = (uintptr_t)block->next_b;
        multiply_part(&p);
        if (p.is_last)
            return;
        p.run = (k + depth) / p.run_depth;
        p.offset = (k + depth) % p.run_depth;
        p.start = block->sums;
        p.start_stride = TILE_COLUMNS;
    }
}

static void multiply(const bv_matmul_block *block) {
    const int64_t width = block->rows <= BV_MATMUL_FEW_ROWS ? MOST_VECTORS * V_LANES : TILE_COLUMNS;
    /* A last vector would wait on its own latency, so where tiles have two it joins them. */
    const int64_t widest =
        width + (width == (int64_t)2 * V_LANES && block->depth <= PART_DEPTH) * V_LANES;
    for (int64_t column = 0, count; column < block->columns; column += count) {
        count = block->columns - column <= widest ? block->columns - column : width;
        multiply_columns(block, column, count);
    }
}

const bv_matmul_kernel BV_TIERED(bv_matmul_kernel) = {multiply, TILE_ROWS, TILE_COLUMNS};

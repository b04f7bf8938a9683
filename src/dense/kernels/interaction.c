/* The interactions on the vector layer. Each sum runs along one lane, so all tiers agree. */
#include "dense/kernels/interaction.h"

#include "simd/simd.h"

enum { TILE_ROWS = 8 }; /* enough accumulators to hide FMA latency */

_Static_assert((int)V_LANES <= (int)BV_DOT_PANEL, "a panel has a vector for each column of x");

/* Packs rows of x transposed, one to a lane. */
static void fill_panel(const float *x, int64_t rows, int64_t dim, float *panel) {
    for (int64_t k = 0; k < dim; k += V_LANES) {
        vf32 block[V_LANES];
        BV_UNROLL
        for (int r = 0; r < V_LANES; r++)
            block[r] = vf32_load_part(x + bv_min(r, rows - 1) * dim + k, dim - k);
        vf32_transpose(block);
        for (int i = 0; i < V_LANES && k + i < dim; i++)
            vf32_store(panel + (k + i) * V_LANES, block[i]);
    }
}

static void multiply_tile(const float *const rows[TILE_ROWS], int64_t dim, const float *panel,
                          float products[TILE_ROWS][V_LANES]) {
    vf32 sums[TILE_ROWS] = {0};
    for (int64_t k = 0; k < dim; k++) {
        const vf32 column = vf32_load(panel + k * V_LANES);
        BV_UNROLL
        for (int r = 0; r < TILE_ROWS; r++)
            sums[r] = vf32_fma(vf32_splat(rows[r][k]), column, sums[r]);
    }
    BV_UNROLL
    for (int r = 0; r < TILE_ROWS; r++)
        vf32_store(products[r], sums[r]);
}

static void dot_pairs(const float *first_row, const float *others, int64_t count, int64_t dim,
                      float *panel, float *out) {
    BV_ASSERT(count >= 2 && dim >= 1);
    for (int64_t first = 1; first < count; first += V_LANES) {
        const int64_t end = bv_min(first + V_LANES, count);
        fill_panel(others + (first - 1) * dim, end - first, dim, panel);
        for (int64_t tile = 0; tile < end - 1; tile += TILE_ROWS) {
            const int64_t rows = bv_min(TILE_ROWS, end - 1 - tile);
            float products[TILE_ROWS][V_LANES];
            const float *left[TILE_ROWS]; /* where there are too few, the last is repeated */
            for (int r = 0; r < TILE_ROWS; r++) {
                const int64_t i = tile + bv_min(r, rows - 1);
                left[r] = i == 0 ? first_row : others + (i - 1) * dim;
            }
            multiply_tile(left, dim, panel, products);
            for (int64_t i = tile; i < tile + rows; i++) {
                const int64_t j = bv_max(first, i + 1);
                float *to = out + bv_pairs_before(count, i) + j - (i + 1);
                if (end - j == V_LANES)
                    vf32_store(to, vf32_load(products[i - tile]));
                else
                    memcpy(to, &products[i - tile][j - first], (end - j) * sizeof(float));
            }
        }
    }
}

static void cross(const float *x, const float *gate, const float *y, int64_t count, float *out) {
    for (int64_t i = 0; i < count; i += V_LANES) {
        const int64_t left = count - i;
        const vf32 result = vf32_fma(vf32_load_part(x + i, left), vf32_load_part(gate + i, left),
                                     vf32_load_part(y + i, left));
        vf32_store_part(out + i, result, left);
    }
}

const bv_interaction_kernels BV_TIERED(bv_interaction_kernels) = {dot_pairs, cross};

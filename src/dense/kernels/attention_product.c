/* Built for f32, and as i32 for words of int16. */
#include "dense/kernels/attention_product.h"

#include "core/element.h"
#include "simd/words.h"

BV_INLINE void multiply_tile(const bv_tile_product *p, bool is_transposed, int64_t row, int rows,
                             int vectors) {
    const int64_t depth = p->depth, panel_stride = p->panel_stride, c_stride = p->c_stride;
    const int64_t row_step = is_transposed ? 1 : depth, step = is_transposed ? TILE_WIDTH : 1;
    const float *a = p->a + row * row_step, *b = p->b;
    float *c = p->c + row * c_stride;
    vf32 sums[TILE_ROWS][TILE_VECTORS];
    V_EACH(r, rows) {
        V_EACH(v, vectors)
        sums[r][v] =
            is_transposed && p->accumulates ? vf32_load(c + r * c_stride + v * V_LANES) : (vf32){0};
    }
    for (int64_t k = 0; k < depth; k++, a += step, b += BV_PANEL) {
        vf32 columns[TILE_VECTORS];
        V_EACH(v, vectors) columns[v] = load_across_panels(b, panel_stride, v);
        V_EACH(r, rows) {
            const vf32 x = (vf32)vi32_broadcast(a + r * row_step);
            V_EACH(v, vectors)
            sums[r][v] = BV_ELEMENT_IS_FLOAT ? vf32_fma(x, columns[v], sums[r][v])
                                             : vf32_add_pair_products(sums[r][v], x, columns[v]);
        }
    }
    V_EACH(r, rows) { V_EACH(v, vectors) vf32_store(c + r * c_stride + v * V_LANES, sums[r][v]); }
}

BV_INLINE void multiply_rows(const bv_tile_product *p, bool is_transposed, int vectors) {
    int64_t row = 0;
    for (; row + TILE_ROWS <= p->rows; row += TILE_ROWS)
        multiply_tile(p, is_transposed, row, TILE_ROWS, vectors);
    if (row + 4 <= p->rows) {
        multiply_tile(p, is_transposed, row, 4, vectors);
        row += 4;
    }
    if (p->rows - row == 3)
        multiply_tile(p, is_transposed, row, 3, vectors);
    else if (p->rows - row == 2)
        multiply_tile(p, is_transposed, row, 2, vectors);
    else if (p->rows - row == 1)
        multiply_tile(p, is_transposed, row, 1, vectors);
}

static void multiply(const bv_tile_product *given) {
    BV_ASSERT(given->is_transposed || !given->accumulates);
    const bv_tile_product p = *given; /* which no store to C can change */
    const bool is_whole = p.columns > TILE_WIDTH / 2;
    if (p.is_transposed && is_whole)
        multiply_rows(&p, true, TILE_VECTORS);
    else if (p.is_transposed)
        multiply_rows(&p, true, TILE_VECTORS / 2);
    else if (is_whole)
        multiply_rows(&p, false, TILE_VECTORS);
    else
        multiply_rows(&p, false, TILE_VECTORS / 2);
}

const bv_attention_product BV_TIERED(BV_TYPED(bv_attention_product)) = {multiply};

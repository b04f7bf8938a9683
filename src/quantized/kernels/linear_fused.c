/* The VNNI tile with the epilogue of rotated rows at its end, so that the output's and the
 * residual's trips to memory overlap the products. */
#include "quantized/kernels/linear_epilogue.h"
#include "simd/math.h"

#define FUSED_EPILOGUE
#include "gemm/kernels/int8_vnni.h"

struct tile_epilogue {
    bv_qlinear_epilogue e; /* whose `out` and `residual` are the strip's own */
    const bv_rotated_row *rows;
    const float *scales, *bias;
    vu32 starts[TILE_VECTORS]; /* which cancel the rows' zero point */
};

BV_INLINE vu32 first_sums(const bv_gemm_strip *strip, const tile_epilogue *fused, int64_t row,
                          int v) {
    const bv_qlinear_epilogue *e = &fused->e;
    if (v * V_BYTES % BV_CACHE_LINE == 0) {
        __builtin_prefetch(e->out + row * e->out_stride + v * V_LANES, 1);
        if (e->residual)
            __builtin_prefetch(e->residual + row * e->residual_stride + v * V_LANES);
    }
    const char *earlier = (const char *)strip->c + row * strip->c_stride + v * V_BYTES;
    return strip->accumulate ? fused->starts[v] + vu32_load(earlier) : fused->starts[v];
}

BV_INLINE void store_row(const bv_qlinear_epilogue *e, int64_t row, vf32 y[TILE_VECTORS]) {
    if (e->residual) {
        V_EACH(v, TILE_VECTORS)
        y[v] += vf32_load(e->residual + row * e->residual_stride + v * V_LANES);
    }
    V_EACH(v, TILE_VECTORS) vf32_store(e->out + row * e->out_stride + v * V_LANES, y[v]);
}

BV_INLINE void scale_row(const tile_epilogue *fused, int64_t row, const vu32 *sums, vf32 *y) {
    const bv_rotated_row terms = fused->rows[row];
    V_EACH(v, TILE_VECTORS)
    y[v] = vf32_fma(vf32_from_i32((vi32)sums[v]) * vf32_load(fused->scales + v * V_LANES),
                    vf32_splat(terms.scale), vf32_load(fused->bias + v * V_LANES) + terms.offset);
}

BV_INLINE void end_tile(const bv_gemm_strip *strip, const tile_epilogue *fused, int64_t row,
                        int rows, int vectors, vu32 sums[][TILE_VECTORS]) {
    const bool activates = fused->e.activation.kind != BV_ACTIVATION_NONE;
    if (!activates && rows == TILE_ROWS) {
        V_EACH(r, rows) {
            vf32 y[TILE_VECTORS];
            scale_row(fused, row + r, sums[r], y);
            store_row(&fused->e, row + r, y);
        }
        return;
    }
    vf32 tile[TILE_ROWS][TILE_VECTORS];
    V_EACH(r, rows) scale_row(fused, row + r, sums[r], tile[r]);
    if (activates)
        fused->e.activate(fused->e.activation, tile, tile, (int64_t)rows * TILE_VECTORS);
#pragma GCC unroll 1
    for (int r = 0; r < rows; r++)
        store_row(&fused->e, row + r, tile[r]);
}

static void multiply_rotated(const bv_gemm_strip *strip, const bv_qlinear_epilogue *epilogue,
                             int64_t row, int64_t column, const bv_rotated_row *rows) {
    BV_ASSERT(strip->columns == TILE_COLUMNS);
    const bv_column_terms *columns = epilogue->columns;
    tile_epilogue fused = {*epilogue, rows, columns->scales + column, columns->bias + column};
    fused.e.out += row * epilogue->out_stride + column;
    if (epilogue->residual)
        fused.e.residual += row * epilogue->residual_stride + column;
    V_EACH(v, TILE_VECTORS)
    fused.starts[v] = -128 * vu32_load(columns->sums + column + v * V_LANES);
    outer_product_rows(strip, &fused, TILE_VECTORS);
}

const bv_qlinear_fused_kernel BV_TIERED(bv_qlinear_fused_kernel) = {multiply_rotated};

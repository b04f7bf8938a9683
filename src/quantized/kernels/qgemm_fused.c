/* The VNNI tile with the epilogue at its end. Sums stay in registers, and the output's and the
 * residual's trips to memory overlap the next tile's products. On AVX-512 the tile streams up to
 * 2,048 of the depth from L2, which beats keeping a shallow strip in L1; only deeper layers store
 * sums. */
#include "quantized/kernels/qgemm_epilogue.h"

#define FUSED_EPILOGUE
#include "gemm/kernels/int8_vnni.h"

struct tile_epilogue {
    const strip_terms *terms;
    const bv_qgemm_epilogue *epilogue;
    const uint32_t *zero_points; /* of the strip's columns, or NULL */
    const bv_row_terms *row_terms;
    int64_t at; /* the strip's first output */
};

BV_INLINE vu32 first_sums(const bv_gemm_strip *strip, const tile_epilogue *fused, int64_t row,
                          int v) {
    return fused->terms->starts[v];
}

BV_INLINE void end_tile(const bv_gemm_strip *strip, const tile_epilogue *fused, int64_t row,
                        int rows, int vectors, vu32 sums[][TILE_VECTORS]) {
    const bv_qgemm_epilogue *epilogue = fused->epilogue;
    int64_t at = fused->at + row * epilogue->out_stride;
    add_earlier_sums(strip, row, rows, vectors, sums);
    if (fused->zero_points) {
        BV_UNROLL
        for (int i = 0; i < rows * vectors; i++)
            sums[i / vectors][i % vectors] -=
                vu32_load(fused->zero_points + i % vectors * V_LANES) *
                fused->row_terms[row + i / vectors].sum;
    }
    BV_UNROLL
    for (int r = 0; r < rows; r++) {
        if (r % 2)
            continue;
        /* Or GCC keeps each row's addresses on the stack, which takes longer than a short tile. */
        __asm__("" : "+r"(at));
        const int some = (int)bv_min(2, rows - r), count = some * vectors;
        vu32 raw[MOST_VECTORS];
        vf32 y[MOST_VECTORS];
        BV_UNROLL
        for (int i = 0; i < count; i++)
            raw[i] = sums[r + i / vectors][i % vectors];
        to_values(fused->terms, raw, count, vectors, y);
        BV_UNROLL
        for (int i = 0; i < some; i++)
            if (epilogue->residual.codes)
                add_residual(epilogue, fused->terms, at + i * epilogue->out_stride, strip->columns,
                             vectors, y + i * vectors);
        to_steps(epilogue, fused->terms, count, y);
        store_codes(epilogue, y, some, vectors, at, strip->columns);
        at += 2 * epilogue->out_stride;
    }
}

/* The epilogue comes by value, so that stores to the output cannot be thought to change it. */
BV_INLINE void multiply_vectors(const bv_gemm_strip *strip, bv_qgemm_epilogue epilogue,
                                const bv_raw_sums *place, int vectors) {
    strip_terms terms;
    set_bounds(&epilogue, BV_U8, &terms);
    set_residual_scales(&epilogue.residual, place->column, vectors, &terms);
    scale_terms(&epilogue.columns, place->row_terms, place->column, vectors, &terms);
    prefetch_next_terms(&epilogue, place->column);
    const uint32_t *zero_points = epilogue.columns.zero_points;
    const tile_epilogue fused = {&terms, &epilogue,
                                 zero_points ? zero_points + place->column : NULL, place->row_terms,
                                 place->row * epilogue.out_stride + place->column};
    outer_product_rows(strip, &fused, vectors);
}

static void multiply_and_finish(const bv_gemm_strip *strip, const bv_qgemm_epilogue *epilogue,
                                const bv_raw_sums *place) {
    BV_ASSERT(epilogue->extras || epilogue->type & BV_BYTES);
    const int64_t vectors = bv_ceil_div(strip->columns, V_LANES);
    if (epilogue->extras)
        BV_TIERED(bv_multiply_with_extras)(strip, epilogue, place);
    else if (vectors == 1)
        multiply_vectors(strip, *epilogue, place, 1);
    else if (vectors == 2 && TILE_VECTORS > 2)
        multiply_vectors(strip, *epilogue, place, 2);
    else if (vectors == 3 && TILE_VECTORS > 3)
        multiply_vectors(strip, *epilogue, place, 3);
    else
        multiply_vectors(strip, *epilogue, place, TILE_VECTORS);
}

const bv_qgemm_fused_kernel BV_TIERED(bv_qgemm_fused_kernel) = {multiply_and_finish};

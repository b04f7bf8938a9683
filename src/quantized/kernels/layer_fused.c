/* The VNNI tile with the output stage at its end. Sums stay in registers, and the output's and the
 * residual's trips to memory overlap the next tile's products. */
#include "quantized/kernels/epilogue_tile.h"

#define ENDS_TILES
#include "gemm/kernels/int8_vnni.h"

struct tile_ending {
    const strip_terms *terms;
    const bv_output_stage *stage;
    const uint32_t *zero_points; /* of the strip's columns, or NULL */
    const bv_row_terms *row_terms;
    int64_t at; /* the strip's first output */
};

BV_INLINE vu32 first_sums(const bv_gemm_strip *strip, const tile_ending *ending, int64_t row,
                          int v) {
    return ending->terms->starts[v];
}

BV_INLINE void end_tile(const bv_gemm_strip *strip, const tile_ending *ending, int64_t row,
                        int rows, int vectors, vu32 sums[][TILE_VECTORS]) {
    const bv_output_stage *stage = ending->stage;
    int64_t at = ending->at + row * stage->out_stride;
    if (ending->zero_points) {
        BV_UNROLL
        for (int i = 0; i < rows * vectors; i++)
            sums[i / vectors][i % vectors] -=
                vu32_load(ending->zero_points + i % vectors * V_LANES) *
                ending->row_terms[row + i / vectors].sum;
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
        to_values(ending->terms, raw, count, vectors, y);
        BV_UNROLL
        for (int i = 0; i < some; i++)
            if (stage->residual.codes)
                add_residual(stage, at + i * stage->out_stride, strip->columns, vectors,
                             y + i * vectors);
        to_steps(stage, ending->terms, count, y);
        store_codes(stage, y, some, vectors, at, strip->columns);
        at += 2 * stage->out_stride;
    }
}

/* The stage comes by value, so that stores to the output cannot be thought to change it. */
BV_INLINE void multiply_vectors(const bv_gemm_strip *strip, bv_output_stage stage,
                                const bv_raw_sums *place, int vectors) {
    strip_terms terms;
    set_bounds(&stage, BV_U8, &terms);
    scale_terms(&stage.columns, place->row_terms, place->column, vectors, &terms);
    const uint32_t *zero_points = stage.columns.zero_points;
    const tile_ending ending = {&terms, &stage, zero_points ? zero_points + place->column : NULL,
                                place->row_terms, place->row * stage.out_stride + place->column};
    outer_product_rows(strip, &ending, vectors);
}

static void multiply_to_codes(const bv_gemm_strip *strip, const bv_output_stage *stage,
                              const bv_raw_sums *place) {
    const int64_t vectors = bv_ceil_div(strip->columns, V_LANES);
    if (vectors == 1)
        multiply_vectors(strip, *stage, place, 1);
    else if (vectors == 2 && TILE_VECTORS > 2)
        multiply_vectors(strip, *stage, place, 2);
    else if (vectors == 3 && TILE_VECTORS > 3)
        multiply_vectors(strip, *stage, place, 3);
    else
        multiply_vectors(strip, *stage, place, TILE_VECTORS);
}

const bv_fused_kernel BV_TIERED(bv_fused_kernel) = {multiply_to_codes};

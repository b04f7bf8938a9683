/* qgemm_fused.c for the epilogues that bv_extras_can_fuse allows. */
#include "dense/kernels/activate.h"
#include "quantized/kernels/qgemm_epilogue.h"

#define FUSED_EPILOGUE
#include "gemm/kernels/int8_vnni.h"

/* The tile has the registers, so the columns' terms are read from here. */
typedef struct strip_state {
    strip_terms terms;
    vu32 column_sums[TILE_VECTORS];
    vf32 residual_zeros[TILE_VECTORS], inverse_scales[TILE_VECTORS];
    vi32 zero_points[TILE_VECTORS];
    bv_qgemm_epilogue epilogue;
    bv_activation activation;
    const bv_row_terms *row_terms;
    int64_t row, at; /* of the strip's first output */
} strip_state;

/* A shallow tile lasts a hundred cycles or so, and would spend as many on finding out what its
 * epilogue is. So the usual one of such layers, which only gives floats, has code of its own. */
struct tile_epilogue {
    const strip_state *state;
    bool is_plain;
    bool by_row, has_hard_swish; /* constants, if it is */
};

/* Or GCC would load its terms once, and spill the sums to make room. */
BV_INLINE const strip_state *state_of(const tile_epilogue *tile) {
    const strip_state *state = tile->state;
    __asm__ volatile("" : "+r"(state));
    return state;
}

BV_INLINE vu32 first_sums(const bv_gemm_strip *strip, const tile_epilogue *fused, int64_t row,
                          int v) {
    return state_of(fused)->terms.starts[v];
}

BV_INLINE void scale_row(const strip_state *fused, bool by_row, int64_t row, const vu32 *sums,
                         int vectors, vf32 *y) {
    const strip_terms *terms = &fused->terms;
    if (!by_row) {
        V_EACH(v, vectors)
        y[v] = vf32_fma(vf32_from_i32((vi32)sums[v]), terms->scales[v], terms->bias[v]);
        return;
    }
    const bv_row_terms own = fused->row_terms[row];
    V_EACH(v, vectors)
    y[v] = vf32_fma(vf32_from_i32((vi32)(sums[v] - own.zero_point * fused->column_sums[v])),
                    own.scale * terms->scales[v], terms->bias[v]);
}

BV_INLINE void add_floats(const strip_state *fused, int64_t row, int64_t at, int64_t last,
                          int vectors, vf32 *y) {
    const bv_qgemm_epilogue *e = &fused->epilogue;
    vf32 addends[TILE_VECTORS], nothing = {0}; /* or NaN */
    V_EACH(v, vectors) {
        addends[v] =
            vf32_load_part(e->residual.floats + at + v * V_LANES, v + 1 < vectors ? V_LANES : last);
        y[v] += addends[v];
    }
    if (e->type == BV_F32)
        return;
    V_EACH(v, vectors) nothing = vf32_fma(addends[v], (vf32){0}, nothing);
    if (__builtin_expect(vu8_signs((vu8)vf32_is_nan(nothing)) != 0, 0))
        bv_mark_row(e->marks, fused->row + row);
}

BV_INLINE void add_codes(const strip_state *fused, int64_t at, int64_t last, int vectors, vf32 *y) {
    const bv_qresidual *residual = &fused->epilogue.residual;
    const int32_t bits = (int32_t)bv_float_bits(0x1p23F) | residual->flip; /* as in add_residual */
    V_EACH(v, vectors) {
        const uint8_t *codes = residual->codes + at + v * V_LANES;
        const vi32 lanes = v + 1 < vectors ? vi32_load_u8(codes) : vi32_load_u8_part(codes, last);
        y[v] = vf32_fma((vf32)(lanes ^ bits) - fused->residual_zeros[v],
                        fused->terms.residual_scales[v], y[v]);
    }
}

BV_INLINE void store_row(const strip_state *fused, int64_t at, int64_t columns, int vectors,
                         const vf32 *y) {
    const bv_qgemm_epilogue *e = &fused->epilogue;
    if (e->type == BV_F32) {
        V_EACH(v, vectors)
        vf32_store_part((float *)e->out + at + v * V_LANES, y[v],
                        v + 1 < vectors ? V_LANES : columns - v * V_LANES);
        return;
    }
    vi32 codes[4] = {0};
    V_EACH(v, vectors)
    codes[v] = vf32_round_any(y[v] * fused->inverse_scales[v]) + fused->zero_points[v];
    vu8_store_some(e->out + at, vu8_pack(codes) ^ bv_flip_of(e->type), columns);
}

/* A strip has a few lines of each row, which no processor sees coming. */
BV_INLINE void prefetch_next_tile(const bv_qgemm_epilogue *e, int64_t at, int vectors) {
    const int64_t next = at + TILE_ROWS * e->out_stride;
    V_EACH(line, bv_ceil_div(vectors * V_BYTES, BV_CACHE_LINE)) {
        if (e->residual.floats)
            prefetch_line(e->residual.floats, 4 * next + line * BV_CACHE_LINE);
        else if (e->type == BV_F32)
            prefetch_line(e->out, 4 * next + line * BV_CACHE_LINE);
    }
    if (e->residual.codes)
        prefetch_line(e->residual.codes, next);
}

BV_INLINE void end_plain_tile(const tile_epilogue *tile, int64_t row, vu32 sums[][TILE_VECTORS]) {
    const strip_state *restrict fused = state_of(tile);
    const bv_activation a = fused->activation;
    const int64_t stride = fused->epilogue.out_stride;
    float *restrict out = (float *)fused->epilogue.out + fused->at + row * stride;
    V_EACH(r, TILE_ROWS) {
        vf32 y[TILE_VECTORS];
        scale_row(fused, tile->by_row, row + r, sums[r], TILE_VECTORS, y);
        if (tile->has_hard_swish)
            vf32_group_activate(BV_ACTIVATION_HARD_SWISH, a.alpha, a.beta, y, TILE_VECTORS);
        else
            clamp_values(&fused->terms, TILE_VECTORS, y);
        V_EACH(v, TILE_VECTORS) vf32_store(out + r * stride + v * V_LANES, y[v]);
    }
}

BV_INLINE void end_tile(const bv_gemm_strip *strip, const tile_epilogue *tile, int64_t row,
                        int rows, int vectors, vu32 sums[][TILE_VECTORS]) {
    if (tile->is_plain) {
        end_plain_tile(tile, row, sums);
        return;
    }
    const strip_state *restrict fused = state_of(tile);
    const bv_qgemm_epilogue *e = &fused->epilogue;
    const bv_activation a = fused->activation;
    const int64_t last = strip->columns - (vectors - 1) * V_LANES;
    int64_t at = fused->at + row * e->out_stride;
    add_earlier_sums(strip, row, rows, vectors, sums);
    V_EACH(r, rows) {
        __asm__("" : "+r"(at)); /* or GCC keeps each row's addresses on the stack */
        vf32 y[TILE_VECTORS];
        prefetch_next_tile(e, at, vectors);
        scale_row(fused, tile->by_row, row + r, sums[r], vectors, y);
        if (tile->has_hard_swish)
            vf32_group_activate(BV_ACTIVATION_HARD_SWISH, a.alpha, a.beta, y, vectors);
        if (e->residual.floats)
            add_floats(fused, row + r, at, last, vectors, y);
        else if (e->residual.codes)
            add_codes(fused, at, last, vectors, y);
        if (!e->clamp_is_idle)
            clamp_values(&fused->terms, vectors, y);
        store_row(fused, at, strip->columns, vectors, y);
        at += e->out_stride;
    }
}

BV_INLINE void multiply_tiles(bv_gemm_strip strip, tile_epilogue tile, int vectors) {
    bv_prefetcher ahead =
        bv_prefetcher_for(&strip, TILE_ROWS, TILE_VECTORS * B_VECTOR_BYTES / PREFETCHES);
    for (int64_t row = 0; row < strip.rows; row += TILE_ROWS)
        outer_product_tile(&strip, &tile, row, TILE_ROWS, vectors, &ahead);
}

static __attribute__((noinline)) void multiply_plainly(const bv_gemm_strip *strip,
                                                       tile_epilogue t) {
    if (t.by_row && t.has_hard_swish)
        multiply_tiles(*strip, (tile_epilogue){t.state, true, true, true}, TILE_VECTORS);
    else if (t.by_row)
        multiply_tiles(*strip, (tile_epilogue){t.state, true, true, false}, TILE_VECTORS);
    else if (t.has_hard_swish)
        multiply_tiles(*strip, (tile_epilogue){t.state, true, false, true}, TILE_VECTORS);
    else
        multiply_tiles(*strip, (tile_epilogue){t.state, true, false, false}, TILE_VECTORS);
}

static void set_state(const bv_qgemm_epilogue *e, const bv_raw_sums *place, strip_state *state) {
    const bv_qgemm_extras *extras = e->extras;
    state->epilogue = *e;
    state->activation = extras->activation;
    state->row_terms = place->row_terms;
    state->row = place->row;
    state->at = place->row * e->out_stride + place->column;
    set_bounds(e, BV_F32, &state->terms);
    set_residual_scales(&e->residual, place->column, TILE_VECTORS, &state->terms);
    scale_terms(&e->columns, place->uniform ? place->row_terms : &(bv_row_terms){1}, place->column,
                TILE_VECTORS, &state->terms);
    prefetch_next_terms(e, place->column);
    V_EACH(v, TILE_VECTORS) {
        const int64_t n = place->column + v * V_LANES;
        state->column_sums[v] = vu32_load(e->columns.sums + n);
        if (e->residual.codes)
            state->residual_zeros[v] =
                0x1p23F + vf32_from_i32(vi32_load(extras->residual_zero_points + n));
        if (e->type != BV_F32) {
            state->inverse_scales[v] = vf32_load(extras->inverse_scales + n);
            state->zero_points[v] = vi32_load(extras->zero_points + n);
        }
    }
}

void BV_TIERED(bv_multiply_with_extras)(const bv_gemm_strip *strip, const bv_qgemm_epilogue *e,
                                        const bv_raw_sums *place) {
    BV_ASSERT(bv_extras_can_fuse(e) && strip->rows % TILE_ROWS == 0);
    strip_state state;
    set_state(e, place, &state);
    const tile_epilogue tile = {&state, false, !place->uniform,
                                state.activation.kind == BV_ACTIVATION_HARD_SWISH};
    const int64_t vectors = bv_ceil_div(strip->columns, V_LANES);
    if (e->type == BV_F32 && !e->residual.codes && !e->residual.floats &&
        (e->clamp_is_idle || !tile.has_hard_swish) && strip->columns == TILE_COLUMNS &&
        !strip->accumulate)
        multiply_plainly(strip, tile);
    else if (vectors == 1)
        multiply_tiles(*strip, tile, 1);
    else if (vectors == 2 && TILE_VECTORS > 2)
        multiply_tiles(*strip, tile, 2);
    else if (vectors == 3 && TILE_VECTORS > 3)
        multiply_tiles(*strip, tile, 3);
    else
        multiply_tiles(*strip, tile, TILE_VECTORS);
}

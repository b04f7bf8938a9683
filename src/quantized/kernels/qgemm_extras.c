/* The epilogue with what networks add to it: any activation, a residual of floats, and qparams for
 * each column. In one piece it would be a longer chain than a processor can overlap, so a chunk of
 * rows goes through it in stages, in L1. */
#include "dense/kernels/activate.h"
#include "quantized/kernels/qgemm_epilogue.h"

enum { CHUNK_ROWS = 32 };

/* Rows of a strip, as floats. */
typedef struct float_rows {
    float *values;
    int64_t stride;
} float_rows;

/* Rows of the output. */
typedef struct chunk {
    int64_t row, rows, column, columns, stride;
} chunk;

BV_INLINE void load_row(float_rows from, int64_t r, int64_t columns, int vectors, vf32 *y) {
    const float *row = from.values + r * from.stride;
    V_EACH(v, vectors - 1) y[v] = vf32_load(row + v * V_LANES);
    y[vectors - 1] =
        vf32_load_part(row + (vectors - 1) * V_LANES, columns - (vectors - 1) * V_LANES);
}

BV_INLINE void store_row(float_rows to, int64_t r, int64_t columns, int vectors, const vf32 *y) {
    float *row = to.values + r * to.stride;
    V_EACH(v, vectors - 1) vf32_store(row + v * V_LANES, y[v]);
    vf32_store_part(row + (vectors - 1) * V_LANES, y[vectors - 1],
                    columns - (vectors - 1) * V_LANES);
}

/* A strip has a line or two of each row, which no processor sees coming. So it prefetches those of
 * the next strip, into L2. */
BV_INLINE void prefetch_beside(float_rows rows, int64_t r) {
    const uintptr_t next = (uintptr_t)(rows.values + r * rows.stride) + (uintptr_t)4 * V_BYTES;
    bv_prefetcher ahead = {next, BV_CACHE_LINE};
    V_EACH(line, 4 * V_BYTES / BV_CACHE_LINE) bv_prefetch_step(&ahead);
}

static bool is_light(bv_activation_kind kind) {
    return kind == BV_ACTIVATION_NONE || kind == BV_ACTIVATION_CLAMP ||
           kind == BV_ACTIVATION_HARD_SWISH;
}

BV_INLINE void scale_row(const strip_terms *terms, const vu32 *sums, int vectors, vf32 *y) {
    V_EACH(v, vectors)
    y[v] = vf32_fma(vf32_from_i32((vi32)(sums[v] + terms->starts[v])), terms->scales[v],
                    terms->bias[v]);
}

/* With `a` if that is light. `to` has `columns` in each row. */
BV_INLINE void scale_sums(bv_column_terms terms, bv_raw_sums raw, bv_activation a, float_rows to,
                          int64_t columns, int vectors) {
    strip_terms own;
    scale_terms(&terms, raw.row_terms, raw.column, vectors, &own);
    for (int64_t r = 0; r < raw.rows; r++) {
        vu32 sums[4];
        vf32 y[4];
        V_EACH(v, vectors) sums[v] = vu32_load(raw.sums + r * raw.stride + v * V_LANES);
        if (__builtin_expect(terms.zero_points != NULL, 0)) {
            V_EACH(v, vectors)
            sums[v] -=
                vu32_load(terms.zero_points + raw.column + v * V_LANES) * raw.row_terms[r].sum;
        }
        if (raw.uniform) {
            scale_row(&own, sums, vectors, y);
        } else {
            strip_terms row;
            scale_terms(&terms, &raw.row_terms[r], raw.column, vectors, &row);
            scale_row(&row, sums, vectors, y);
        }
        if (a.kind == BV_ACTIVATION_HARD_SWISH)
            vf32_group_activate(BV_ACTIVATION_HARD_SWISH, a.alpha, a.beta, y, vectors);
        else if (a.kind == BV_ACTIVATION_CLAMP)
            vf32_group_activate(BV_ACTIVATION_CLAMP, a.alpha, a.beta, y, vectors);
        if (to.stride > 4 * V_LANES)
            prefetch_beside(to, r);
        store_row(to, r, columns, vectors, y);
    }
}

/* Then it clamps, if that is not idle. */
BV_INLINE void add_floats(float_rows from, float_rows residual, bv_activation clamp, chunk c,
                          float_rows to, int64_t columns, int vectors) {
    for (int64_t r = 0; r < c.rows; r++) {
        vf32 y[4], addend[4];
        load_row(from, r, vectors * V_LANES, vectors, y);
        load_row(residual, r, c.columns, vectors, addend);
        prefetch_beside(residual, r);
        V_EACH(v, vectors) y[v] += addend[v];
        if (clamp.kind)
            vf32_group_activate(BV_ACTIVATION_CLAMP, clamp.alpha, clamp.beta, y, vectors);
        store_row(to, r, columns, vectors, y);
    }
}

BV_INLINE void mark_rows(float_rows residual, bv_marks marks, chunk c, int vectors) {
    for (int64_t r = 0; r < c.rows; r++) {
        vf32 values[4], nothing = {0}; /* or NaN */
        load_row(residual, r, c.columns, vectors, values);
        V_EACH(v, vectors) nothing = vf32_fma(values[v], (vf32){0}, nothing);
        if (vu8_signs((vu8)vf32_is_nan(nothing)))
            bv_mark_row(marks, c.row + r);
    }
}

BV_INLINE void add_codes(bv_qresidual residual, const int32_t *zero_points, chunk c, vf32 *y,
                         int vectors) {
    const int32_t bits = (int32_t)bv_float_bits(0x1p23F) | residual.flip; /* as in add_residual */
    vf32 zeros[4], scales[4];
    V_EACH(v, vectors) {
        zeros[v] = 0x1p23F + vf32_from_i32(vi32_load(zero_points + c.column + v * V_LANES));
        scales[v] = vf32_load(residual.scales + c.column + v * V_LANES);
    }
    for (int64_t r = c.row; r < c.row + c.rows; r++, y += vectors) {
        const uint8_t *codes = residual.codes + r * c.stride + c.column;
        V_EACH(v, vectors) {
            const vi32 lanes =
                v + 1 < vectors ? vi32_load_u8(codes + v * V_LANES)
                                : vi32_load_u8_part(codes + v * V_LANES, c.columns - v * V_LANES);
            y[v] = vf32_fma((vf32)(lanes ^ bits) - zeros[v], scales[v], y[v]);
        }
    }
}

BV_INLINE void round_values(const vf32 *y, const bv_qgemm_epilogue *epilogue, chunk c,
                            int vectors) {
    const uint8_t flip = bv_flip_of(epilogue->type);
    char *out = epilogue->out + c.row * c.stride + c.column;
    vf32 inverse_scales[4];
    vi32 zero_points[4];
    V_EACH(v, vectors) {
        inverse_scales[v] = vf32_load(epilogue->extras->inverse_scales + c.column + v * V_LANES);
        zero_points[v] = vi32_load(epilogue->extras->zero_points + c.column + v * V_LANES);
    }
    for (int64_t r = 0; r < c.rows; r++, y += vectors, out += c.stride) {
        vi32 codes[4] = {0};
        V_EACH(v, vectors) codes[v] = vf32_round_any(y[v] * inverse_scales[v]) + zero_points[v];
        vu8_store_some(out, vu8_pack(codes) ^ flip, c.columns);
    }
}

/* The last stage that gives floats stores them in the output. */
BV_INLINE void finish_chunk(const bv_qgemm_epilogue *e, const bv_raw_sums *raw, int vectors) {
    vf32 buffer[CHUNK_ROWS * 4];
    const chunk c = {raw->row, raw->rows, raw->column, raw->columns, e->out_stride};
    const int64_t at = c.row * c.stride + c.column, width = vectors * V_LANES;
    const bool gives_floats = e->type == BV_F32;
    const float_rows kept = {(float *)buffer, width};
    const float_rows out = gives_floats ? (float_rows){(float *)e->out + at, c.stride} : kept;
    bv_activation first = e->extras->activation, after = e->extras->after;
    bv_activation clamp = {e->clamp_is_idle ? BV_ACTIVATION_NONE : BV_ACTIVATION_CLAMP, e->low,
                           e->high};
    const bool is_plain = !e->residual.codes && !e->residual.floats && !after.kind;
    if (is_plain && !first.kind) {
        first = clamp;
        clamp.kind = BV_ACTIVATION_NONE;
    }

    const bool is_last = gives_floats && is_plain && is_light(first.kind) && !clamp.kind;
    scale_sums(e->columns, *raw, first, is_last ? out : kept, is_last ? c.columns : width, vectors);
    if (is_last)
        return;
    if (!is_light(first.kind))
        activate_vectors(first, buffer, c.rows * vectors);
    if (e->residual.floats) {
        const float_rows residual = {(float *)e->residual.floats + at, c.stride};
        const bool ends = gives_floats && !after.kind;
        if (!gives_floats)
            mark_rows(residual, e->marks, c, vectors);
        add_floats(kept, residual, ends ? clamp : (bv_activation){0}, c, ends ? out : kept,
                   ends ? c.columns : width, vectors);
        if (ends)
            return;
    } else if (e->residual.codes) {
        add_codes(e->residual, e->extras->residual_zero_points, c, buffer, vectors);
    }
    activate_vectors(after, buffer, c.rows * vectors);
    activate_vectors(clamp, buffer, c.rows * vectors);
    if (!gives_floats)
        round_values(buffer, e, c, vectors);
    for (int64_t r = 0; r < c.rows && gives_floats; r++) {
        prefetch_beside(out, r);
        store_row(out, r, c.columns, vectors, buffer + r * vectors);
    }
}

void BV_TIERED(bv_finish_with_extras)(const bv_qgemm_epilogue *epilogue, const bv_raw_sums *raw) {
    BV_ASSERT(epilogue->type != BV_I32);
    const bool has_row_terms = !raw->uniform || epilogue->columns.zero_points;
    for (int64_t first = 0; first < raw->rows; first += CHUNK_ROWS) {
        bv_raw_sums some = *raw;
        some.sums += first * raw->stride;
        some.row += first;
        some.rows = bv_min(CHUNK_ROWS, raw->rows - first);
        some.row_terms += has_row_terms ? first : 0;
        if (raw->columns > 3 * V_LANES)
            finish_chunk(epilogue, &some, 4);
        else if (raw->columns > 2 * V_LANES)
            finish_chunk(epilogue, &some, 3);
        else if (raw->columns > V_LANES)
            finish_chunk(epilogue, &some, 2);
        else
            finish_chunk(epilogue, &some, 1);
    }
}

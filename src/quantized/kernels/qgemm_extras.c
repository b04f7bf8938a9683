/* The epilogue with what networks add to it: any activation, a residual of floats, and qparams for
 * each column. A row's tests of which of those it has are cheap beside its four vectors. */
#include "dense/kernels/activate.h"
#include "quantized/kernels/qgemm_epilogue.h"

enum { CHUNK_ROWS = 16 }; /* an exponential is quicker on many vectors at a time */

typedef struct extra_terms {
    vf32 residual_zeros[4], inverse_scales[4];
    vi32 zero_points[4];
} extra_terms;

BV_INLINE bool is_light(bv_activation_kind kind) {
    return kind == BV_ACTIVATION_NONE || kind == BV_ACTIVATION_CLAMP ||
           kind == BV_ACTIVATION_HARD_SWISH;
}

BV_INLINE void load_values(const bv_column_terms *columns, const bv_raw_sums *raw, int64_t row,
                           bool uniform, int vectors, strip_terms *terms, vf32 *y) {
    if (!uniform)
        scale_terms(columns, &raw->row_terms[row], raw->column, vectors, terms);
    vu32 sums[4];
    V_EACH(v, vectors)
    sums[v] = vu32_load(raw->sums + row * raw->stride + v * V_LANES) + terms->starts[v];
    if (__builtin_expect(columns->zero_points != NULL, 0)) {
        V_EACH(v, vectors)
        sums[v] -=
            vu32_load(columns->zero_points + raw->column + v * V_LANES) * raw->row_terms[row].sum;
    }
    to_values(terms, sums, vectors, vectors, y);
}

BV_INLINE void add_floats(const bv_qgemm_epilogue *epilogue, int64_t row, int64_t at,
                          int64_t columns, int vectors, vf32 *y) {
    const float *floats = epilogue->residual.floats + at;
    vf32 residual[4], nothing = {0};
    V_EACH(v, vectors) {
        residual[v] = v + 1 < vectors ? vf32_load(floats + v * V_LANES)
                                      : vf32_load_part(floats + v * V_LANES, columns - v * V_LANES);
        y[v] += residual[v];
    }
    if (epilogue->type == BV_F32)
        return;
    V_EACH(v, vectors) nothing = vf32_fma(residual[v], (vf32){0}, nothing);
    if (vu8_signs((vu8)vf32_is_nan(nothing)))
        bv_mark_row(epilogue->marks, row);
}

BV_INLINE void add_codes(const bv_qresidual *residual, const strip_terms *terms,
                         const extra_terms *extra, int64_t at, int64_t columns, int vectors,
                         vf32 *y) {
    const uint8_t *codes = residual->codes + at;
    const int32_t bits = (int32_t)bv_float_bits(0x1p23F) | residual->flip; /* as in add_residual */
    V_EACH(v, vectors) {
        const vi32 lanes = v + 1 < vectors
                               ? vi32_load_u8(codes + v * V_LANES)
                               : vi32_load_u8_part(codes + v * V_LANES, columns - v * V_LANES);
        y[v] += ((vf32)(lanes ^ bits) - extra->residual_zeros[v]) * terms->residual_scales[v];
    }
}

BV_INLINE void store_row(const bv_qgemm_epilogue *epilogue, const extra_terms *extra, int64_t at,
                         int64_t columns, int vectors, const vf32 *y) {
    if (epilogue->type == BV_F32) {
        float *out = (float *)epilogue->out + at;
        V_EACH(v, vectors - 1) vf32_store(out + v * V_LANES, y[v]);
        vf32_store_part(out + (vectors - 1) * V_LANES, y[vectors - 1],
                        columns - (vectors - 1) * V_LANES);
        return;
    }
    vi32 codes[4] = {0};
    V_EACH(v, vectors)
    codes[v] = vf32_round_any(y[v] * extra->inverse_scales[v]) + extra->zero_points[v];
    vu8_store_some(epilogue->out + at, vu8_pack(codes) ^ bv_flip_of(epilogue->type), columns);
}

BV_INLINE void end_row(const bv_qgemm_epilogue *epilogue, const bv_qgemm_extras *extras,
                       const strip_terms *terms, const extra_terms *extra, const bv_raw_sums *raw,
                       int64_t r, int vectors, vf32 *y) {
    const int64_t at = (raw->row + r) * epilogue->out_stride + raw->column;
    if (epilogue->residual.floats)
        add_floats(epilogue, raw->row + r, at, raw->columns, vectors, y);
    else if (epilogue->residual.codes)
        add_codes(&epilogue->residual, terms, extra, at, raw->columns, vectors, y);
    if (__builtin_expect(extras->after.kind != BV_ACTIVATION_NONE, 0)) {
        vf32 spilled[4];
        V_EACH(v, vectors) spilled[v] = y[v];
        activate_vectors(extras->after, spilled, vectors);
        V_EACH(v, vectors) y[v] = spilled[v];
    }
    if (!epilogue->clamp_is_idle)
        clamp_values(terms, vectors, y);
    store_row(epilogue, extra, at, raw->columns, vectors, y);
}

BV_INLINE void set_extra_terms(const bv_qgemm_epilogue *epilogue, int64_t column, int vectors,
                               extra_terms *extra) {
    const bv_qgemm_extras *extras = epilogue->extras;
    V_EACH(v, vectors) {
        const int64_t n = column + v * V_LANES;
        if (epilogue->residual.codes)
            extra->residual_zeros[v] =
                0x1p23F + vf32_from_i32(vi32_load(extras->residual_zero_points + n));
        if (epilogue->type != BV_F32) {
            extra->inverse_scales[v] = vf32_load(extras->inverse_scales + n);
            extra->zero_points[v] = vi32_load(extras->zero_points + n);
        }
    }
}

/* The structs come by value, so that stores to the output cannot be thought to change them. */
BV_INLINE void finish_rows(bv_qgemm_epilogue epilogue, bv_raw_sums raw, bool uniform, int vectors) {
    const bv_qgemm_extras extras = *epilogue.extras;
    const bv_activation a = extras.activation;
    strip_terms terms;
    extra_terms extra = {0};
    set_bounds(&epilogue, BV_F32, &terms);
    set_residual_scales(&epilogue.residual, raw.column, vectors, &terms);
    scale_terms(&epilogue.columns, raw.row_terms, raw.column, vectors, &terms);
    set_extra_terms(&epilogue, raw.column, vectors, &extra);
    for (int64_t r = 0; r < raw.rows && is_light(a.kind); r++) {
        vf32 y[4];
        load_values(&epilogue.columns, &raw, r, uniform, vectors, &terms, y);
        if (a.kind == BV_ACTIVATION_HARD_SWISH)
            vf32_group_activate(BV_ACTIVATION_HARD_SWISH, a.alpha, a.beta, y, vectors);
        else if (a.kind == BV_ACTIVATION_CLAMP)
            vf32_group_activate(BV_ACTIVATION_CLAMP, a.alpha, a.beta, y, vectors);
        end_row(&epilogue, &extras, &terms, &extra, &raw, r, vectors, y);
    }
    for (int64_t first = 0; first < raw.rows && !is_light(a.kind); first += CHUNK_ROWS) {
        const int64_t rows = bv_min(CHUNK_ROWS, raw.rows - first);
        vf32 chunk[CHUNK_ROWS * 4], y[4];
        for (int64_t r = 0; r < rows; r++) {
            load_values(&epilogue.columns, &raw, first + r, uniform, vectors, &terms, y);
            V_EACH(v, vectors) chunk[r * vectors + v] = y[v];
        }
        activate_vectors(a, chunk, rows * vectors);
        for (int64_t r = 0; r < rows; r++) {
            V_EACH(v, vectors) y[v] = chunk[r * vectors + v];
            end_row(&epilogue, &extras, &terms, &extra, &raw, first + r, vectors, y);
        }
    }
}

void BV_TIERED(bv_finish_with_extras)(const bv_qgemm_epilogue *epilogue, const bv_raw_sums *raw) {
    BV_ASSERT(epilogue->type != BV_I32);
    if (raw->columns > 3 * V_LANES && raw->uniform)
        finish_rows(*epilogue, *raw, true, 4);
    else if (raw->columns > 3 * V_LANES)
        finish_rows(*epilogue, *raw, false, 4);
    else if (raw->columns > 2 * V_LANES)
        finish_rows(*epilogue, *raw, raw->uniform, 3);
    else if (raw->columns > V_LANES)
        finish_rows(*epilogue, *raw, raw->uniform, 2);
    else
        finish_rows(*epilogue, *raw, raw->uniform, 1);
}

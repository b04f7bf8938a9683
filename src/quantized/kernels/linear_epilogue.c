/* The scalar tier compiles this with one lane. */
#include "quantized/kernels/linear_epilogue.h"

#include "dense/kernels/activate.h"

enum { MOST_VECTORS = V_LANES > 1 ? 4 : 64 }; /* of a strip */

/* A local copy, so that stores to the output cannot be thought to change it. */
typedef struct strip {
    bv_qlinear_epilogue e; /* whose `out` and `residual` are the strip's own */
    bv_raw_sums raw;
    const bv_rotated_row *rotated;
    const uint32_t *zero_points;
    vu32 sums[MOST_VECTORS]; /* times the rows' zero point, if they are rotated */
    vf32 scales[MOST_VECTORS], bias[MOST_VECTORS];
} strip;

BV_INLINE vu32 load_sums(const uint32_t *from) { return (vu32)vf32_load(from); }

BV_INLINE vf32 values_of(const strip *s, bool is_rotated, int64_t r, int64_t v) {
    vu32 sums = load_sums(s->raw.sums + r * s->raw.stride + v * V_LANES);
    if (is_rotated)
        return vf32_fma(vf32_from_i32((vi32)(sums - s->sums[v])) * s->scales[v],
                        vf32_splat(s->rotated[r].scale), s->bias[v] + s->rotated[r].offset);
    const bv_row_terms *row = &s->raw.row_terms[s->raw.uniform ? 0 : r];
    sums -= row->zero_point * s->sums[v];
    if (s->zero_points)
        sums -= row->sum * load_sums(s->zero_points + v * V_LANES);
    return vf32_from_i32((vi32)sums) * (row->scale * s->scales[v]) + s->bias[v];
}

/* A strip has a few lines of each row, and no processor sees the next strip's coming. */
BV_INLINE void prefetch_next(const float *row, int64_t columns) {
    bv_prefetcher ahead = {(uintptr_t)(row + columns), BV_CACHE_LINE};
    for (int64_t i = 0; i < columns * 4 / BV_CACHE_LINE; i++)
        bv_prefetch_step(&ahead);
}

BV_INLINE void store_row(const strip *s, int64_t r, int64_t columns, vf32 *y) {
    const int64_t vectors = bv_ceil_div(columns, V_LANES);
    float *out = s->e.out + r * s->e.out_stride;
    if (s->e.residual) {
        const float *residual = s->e.residual + r * s->e.residual_stride;
        prefetch_next(residual, columns);
        for (int64_t v = 0; v < vectors; v++)
            y[v] += vf32_load_part(residual + v * V_LANES, columns - v * V_LANES);
    }
    prefetch_next(out, columns);
    for (int64_t v = 0; v < vectors; v++)
        vf32_store_part(out + v * V_LANES, y[v], columns - v * V_LANES);
}

BV_INLINE void finish_rows(const bv_qlinear_epilogue *e, const bv_raw_sums *raw, bool is_rotated,
                           const bv_rotated_row *rotated, int64_t columns) {
    const int64_t vectors = bv_ceil_div(columns, V_LANES), first = raw->column;
    const bv_column_terms *terms = e->columns;
    strip s;
    s.e = *e;
    s.raw = *raw;
    s.rotated = rotated;
    s.zero_points = terms->zero_points ? terms->zero_points + first : NULL;
    s.e.out += raw->row * e->out_stride + first;
    s.e.residual = e->residual ? e->residual + raw->row * e->residual_stride + first : NULL;
    for (int64_t v = 0; v < vectors; v++) {
        s.sums[v] = load_sums(terms->sums + first + v * V_LANES) *
                    (is_rotated ? raw->row_terms->zero_point : 1);
        s.scales[v] = vf32_load(terms->scales + first + v * V_LANES);
        s.bias[v] = vf32_load(terms->bias + first + v * V_LANES);
    }
    const bv_activation a = s.e.activation;
    const bool activates = a.kind > BV_ACTIVATION_CLAMP; /* in a pass of its own */
    float *values = (float *)raw->sums; /* dense, and so never ahead of the sums they replace */
    vf32 y[MOST_VECTORS];
    for (int64_t r = 0; r < s.raw.rows; r++) {
        for (int64_t v = 0; v < vectors; v++)
            y[v] = values_of(&s, is_rotated, r, v);
        for (int64_t v = 0; v < vectors && a.kind == BV_ACTIVATION_CLAMP; v++)
            y[v] = vf32_clamp(y[v], a.alpha, a.beta);
        for (int64_t v = 0; v < vectors && activates; v++)
            vf32_store(values + (r * vectors + v) * V_LANES, y[v]);
        if (!activates)
            store_row(&s, r, columns, y);
    }
    if (!activates)
        return;
    BV_TIERED(bv_activate_vectors)(a, values, values, s.raw.rows * vectors);
    for (int64_t r = 0; r < s.raw.rows; r++) {
        for (int64_t v = 0; v < vectors; v++)
            y[v] = vf32_load(values + (r * vectors + v) * V_LANES);
        store_row(&s, r, columns, y);
    }
}

BV_INLINE void finish_strip(const bv_qlinear_epilogue *e, const bv_raw_sums *raw, bool is_rotated,
                            const bv_rotated_row *rotated) {
    BV_ASSERT(raw->columns > 0 && raw->columns <= MOST_VECTORS * V_LANES);
    BV_ASSERT(raw->stride % V_LANES == 0);
    if (V_LANES > 1 && raw->columns == 4 * V_LANES)
        finish_rows(e, raw, is_rotated, rotated, 4 * V_LANES);
    else if (V_LANES == 8 && raw->columns == 2 * V_LANES)
        finish_rows(e, raw, is_rotated, rotated, 2 * V_LANES);
    else
        finish_rows(e, raw, is_rotated, rotated, raw->columns);
}

static void finish(const bv_qlinear_epilogue *e, const bv_raw_sums *raw) {
    finish_strip(e, raw, false, NULL);
}

static void finish_rotated(const bv_qlinear_epilogue *e, const bv_raw_sums *raw,
                           const bv_rotated_row *rows) {
    finish_strip(e, raw, true, rows);
}

const bv_qlinear_epilogue_kernel BV_TIERED(bv_qlinear_epilogue_kernel) = {
    finish, finish_rotated, BV_TIERED(bv_activate_vectors)};

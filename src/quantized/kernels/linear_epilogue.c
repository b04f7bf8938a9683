/* The scalar tier compiles this with one lane. */
#include "quantized/kernels/linear_epilogue.h"

#include "dense/kernels/activate.h"

BV_INLINE vu32 load_sums(const uint32_t *from) { return (vu32)vf32_load(from); }

/* Those of vector `v` of a row. */
BV_INLINE vf32 values_of(const bv_column_terms *columns, const bv_raw_sums *raw, int64_t r,
                         bv_row_terms row, int64_t v) {
    const int64_t n = raw->column + v * V_LANES;
    vu32 sums = load_sums(raw->sums + r * raw->stride + v * V_LANES) -
                row.zero_point * load_sums(columns->sums + n);
    if (columns->zero_points)
        sums -= row.sum * load_sums(columns->zero_points + n);
    return vf32_from_i32((vi32)sums) * (row.scale * vf32_load(columns->scales + n)) +
           vf32_load(columns->bias + n);
}

BV_INLINE void store(const bv_qlinear_epilogue *e, const bv_raw_sums *raw, int64_t r, int64_t v,
                     vf32 y) {
    const int64_t n = raw->column + v * V_LANES, left = raw->columns - v * V_LANES;
    if (e->residual)
        y += vf32_load_part(e->residual + (raw->row + r) * e->residual_stride + n, left);
    vf32_store_part(e->out + (raw->row + r) * e->out_stride + n, y, left);
}

/* The structs come by value, so that stores to the output cannot be thought to change them. */
BV_INLINE void finish_rows(bv_qlinear_epilogue e, bv_column_terms columns, bv_raw_sums raw,
                           int64_t width) {
    const int64_t vectors = bv_ceil_div(raw.columns = width, V_LANES);
    const bool activates = e.activation.kind != BV_ACTIVATION_NONE;
    float *values = (float *)raw.sums; /* dense, and so never ahead of the sums that they replace */
    for (int64_t r = 0; r < raw.rows; r++) {
        const bv_row_terms row = raw.row_terms[raw.uniform ? 0 : r];
        for (int64_t v = 0; v < vectors; v++)
            if (activates)
                vf32_store(values + (r * vectors + v) * V_LANES,
                           values_of(&columns, &raw, r, row, v));
            else
                store(&e, &raw, r, v, values_of(&columns, &raw, r, row, v));
    }
    if (!activates)
        return;
    BV_TIERED(bv_activate_vectors)(e.activation, values, values, raw.rows * vectors);
    for (int64_t r = 0; r < raw.rows; r++)
        for (int64_t v = 0; v < vectors; v++)
            store(&e, &raw, r, v, vf32_load(values + (r * vectors + v) * V_LANES));
}

static void finish(const bv_qlinear_epilogue *e, const bv_raw_sums *raw) {
    BV_ASSERT(raw->columns > 0 && raw->stride % V_LANES == 0);
    if (V_LANES > 1 && raw->columns == 4 * V_LANES)
        finish_rows(*e, *e->columns, *raw, 4 * V_LANES);
    else if (V_LANES > 1 && raw->columns == 2 * V_LANES)
        finish_rows(*e, *e->columns, *raw, 2 * V_LANES);
    else
        finish_rows(*e, *e->columns, *raw, raw->columns);
}

const bv_qlinear_epilogue_kernel BV_TIERED(bv_qlinear_epilogue_kernel) = {finish};

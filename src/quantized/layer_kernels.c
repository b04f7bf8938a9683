/* layer_reference.c on the vector layer. */
#include "quantized/layer_kernels.h"

#include "simd/codes.h"
#include "simd/words.h"

/* What a strip's rows have in common, worked out once. */
typedef struct strip_terms {
    vu32 offsets[4];
    vf32 scales[4], bias[4];
    vf32 low, high; /* in steps for an 8-bit output */
    bool clamps_low;
} strip_terms;

BV_INLINE void scale_terms(const bv_column_terms *columns, const bv_row_terms *row, int64_t column,
                           int vectors, strip_terms *terms) {
    BV_UNROLL
    for (int v = 0; v < vectors; v++) {
        const int64_t n = column + v * V_LANES;
        terms->offsets[v] = row->zero_point * vu32_load(columns->sums + n);
        if (columns->zero_points)
            terms->offsets[v] += vu32_load(columns->zero_points + n) * row->sum;
        terms->scales[v] = row->scale * vf32_load(columns->scales + n);
        terms->bias[v] = vf32_load(columns->bias + n);
    }
}

/* Rounding keeps the order of values, so clamping may wait until they are steps. Then one minimum
 * serves both the clamp and the range of the codes. */
BV_INLINE void set_bounds(const bv_output_stage *stage, bv_type type, strip_terms *terms) {
    float low = stage->low, high = stage->high;
    if (type == BV_U8) {
        const float most = (float)(255 - stage->zero_point);
        low *= stage->inverse_scale;
        high = high * stage->inverse_scale < most ? high * stage->inverse_scale : most;
    }
    terms->low = vf32_splat(low);
    terms->high = vf32_splat(high);
    terms->clamps_low = type != BV_U8 || low > (float)-stage->zero_point;
}

BV_INLINE void add_residual(const bv_residual *residual, int64_t at, int64_t columns, int vectors,
                            vf32 y[4]) {
    uint8_t copy[V_BYTES];
    const uint8_t *codes = residual->codes + at;
    if (columns != vectors * V_LANES) {
        vu8_store(copy, vu8_load_part(codes, columns));
        codes = copy;
    }
    BV_UNROLL
    for (int v = 0; v < vectors; v++) {
        const vi32 steps =
            (vi32_load_u8(codes + v * V_LANES) ^ residual->flip) - residual->zero_point;
        y[v] += vf32_from_i32(steps) * residual->scale;
    }
}

/* A row's values, or for BV_I32 the bits of its sums, go through a long chain of steps. Taking each
 * step for a few rows before the next keeps the processor from waiting for one. */
enum { MOST_ROWS = 4 };
#define FOR_EACH_VECTOR(rows, vectors)                                                             \
    BV_UNROLL                                                                                      \
    for (int i = 0, r = 0, v = 0; i < (rows) * (vectors); i++, r = i / (vectors), v = i % (vectors))

BV_INLINE void store_codes(const bv_output_stage *stage, vf32 y[][4], int rows, int64_t at,
                           int64_t columns) {
    const bool halves = rows > 1 && columns == 2 * V_LANES; /* then two rows share a vector */
    BV_UNROLL
    for (int r = 0; r < rows; r += 1 + halves) {
        const vf32 steps[4] = {y[r][0], y[r][1], halves ? y[r + 1][0] : y[r][2],
                               halves ? y[r + 1][1] : y[r][3]};
        const vu8 codes =
            vu8_round_pack(steps, (int16_t)stage->zero_point) ^ bv_flip_of(stage->type);
        char *out = stage->out + at + r * stage->out_stride;
        if (halves)
            vu8_store_halves(out, out + stage->out_stride, codes);
        else
            vu8_store_part(out, codes, columns);
    }
}

BV_INLINE void finish_tile(const bv_output_stage *stage, bv_type type, const strip_terms *terms,
                           const bv_raw_sums *raw, int64_t row, int rows, int vectors) {
    const int64_t at = (raw->row + row) * stage->out_stride + raw->column;
    vf32 y[MOST_ROWS][4] = {0};
    FOR_EACH_VECTOR(rows, vectors) {
        const vi32 sums = (vi32)(vu32_load(raw->sums + (row + r) * raw->stride + v * V_LANES) -
                                 terms->offsets[v]);
        if (type == BV_I32)
            y[r][v] = (vf32)(stage->low == 0 ? vi32_max(sums, (vi32){0}) : sums);
        else
            y[r][v] = vf32_now(vf32_from_i32(sums));
    }
    if (type != BV_I32) {
        FOR_EACH_VECTOR(rows, vectors) y[r][v] = vf32_now(y[r][v] * terms->scales[v]);
        FOR_EACH_VECTOR(rows, vectors) y[r][v] = vf32_now(y[r][v] + terms->bias[v]);
        BV_UNROLL
        for (int r = 0; r < rows; r++)
            if (stage->residual.codes)
                add_residual(&stage->residual, at + r * stage->out_stride, raw->columns, vectors,
                             y[r]);
        if (type == BV_U8)
            FOR_EACH_VECTOR(rows, vectors) y[r][v] = vf32_now(y[r][v] * stage->inverse_scale);
        if (terms->clamps_low)
            FOR_EACH_VECTOR(rows, vectors) y[r][v] = vf32_max(terms->low, y[r][v]);
        FOR_EACH_VECTOR(rows, vectors) y[r][v] = vf32_now(vf32_min(terms->high, y[r][v]));
    }
    if (type == BV_U8)
        store_codes(stage, y, rows, at, raw->columns);
    else
        FOR_EACH_VECTOR(rows, vectors) {
            if (v * V_LANES < raw->columns)
                vf32_store_part(stage->out + 4 * (at + r * stage->out_stride) + v * V_BYTES,
                                y[r][v], raw->columns - v * V_LANES);
        }
}

/* The structs come by value, so that stores to the output cannot be thought to change them. */
BV_INLINE void finish_rows(bv_output_stage stage, bv_type type, bv_raw_sums raw, bool tiled,
                           int64_t columns, int vectors) {
    const int rows = !tiled ? 1 : vectors > 2 ? 2 : MOST_ROWS;
    raw.columns = columns;
    strip_terms terms;
    set_bounds(&stage, type, &terms);
    scale_terms(&stage.columns, raw.row_terms, raw.column, vectors, &terms);
    for (int64_t r = 0; r < raw.rows; r += rows) {
        if (!tiled && !raw.uniform)
            scale_terms(&stage.columns, &raw.row_terms[r], raw.column, vectors, &terms);
        /* The last tile may overlap the one before. */
        finish_tile(&stage, type, &terms, &raw, bv_min(r, raw.rows - rows), rows, vectors);
    }
}

BV_INLINE void finish_strip(const bv_output_stage *stage, bv_type type, const bv_raw_sums *raw,
                            bool tiled) {
    if (raw->columns == 4 * V_LANES)
        finish_rows(*stage, type, *raw, tiled, 4 * V_LANES, 4);
    else if (raw->columns == 2 * V_LANES)
        finish_rows(*stage, type, *raw, tiled, 2 * V_LANES, 2);
    else if (raw->columns > 3 * V_LANES)
        finish_rows(*stage, type, *raw, tiled, raw->columns, 4);
    else if (raw->columns > 2 * V_LANES)
        finish_rows(*stage, type, *raw, tiled, raw->columns, 3);
    else if (raw->columns > V_LANES)
        finish_rows(*stage, type, *raw, tiled, raw->columns, 2);
    else
        finish_rows(*stage, type, *raw, tiled, raw->columns, 1);
}

static void finish(const bv_output_stage *stage, const bv_raw_sums *raw) {
    if (stage->type == BV_F32)
        finish_strip(stage, BV_F32, raw, false);
    else if (stage->type == BV_I32)
        finish_strip(stage, BV_I32, raw, false);
    else if (raw->uniform && raw->rows >= MOST_ROWS)
        finish_strip(stage, BV_U8, raw, true);
    else
        finish_strip(stage, BV_U8, raw, false);
}

/* `bytes` may be fewer than a step's only at the end of the tensor. */
BV_INLINE void gather_step(const uint8_t *from, int64_t bytes, uint8_t flip, bool widen, char *to) {
    vu8_store(to, widen ? (vu8)(vi16_load_u8_part(from, bytes) ^ flip)
                        : vu8_load_part(from, bytes) ^ flip);
}

/* Short runs, such as a stem's rows of 3 channels, are one load and one store each. */
BV_INLINE void gather_rows(bv_runs runs, bool widen) {
    const int64_t step = widen ? V_BYTES / 2 : V_BYTES, size = widen ? 2 : 1;
    const int64_t reach = (runs.rows - 1) * runs.from_stride + bv_round_up(runs.bytes, step);
    const bool room = reach <= runs.end - runs.from;
    for (int64_t r = 0; r < runs.rows; r++) {
        const uint8_t *from = runs.from + r * runs.from_stride;
        char *to = runs.to + r * runs.to_stride;
        if (room && runs.bytes <= step)
            gather_step(from, step, runs.flip, widen, to);
        else if (room)
            for (int64_t i = 0; i < runs.bytes; i += step)
                gather_step(from + i, step, runs.flip, widen, to + i * size);
        else
            for (int64_t i = 0; i < runs.bytes; i += step)
                gather_step(from + i, runs.end - from - i, runs.flip, widen, to + i * size);
    }
}

static void gather(const bv_runs *runs) {
    if (runs->widen)
        gather_rows(*runs, true);
    else
        gather_rows(*runs, false);
}

const bv_layer_kernels BV_TIERED(bv_layer_kernels) = {finish, gather};

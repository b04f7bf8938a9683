/* qgemm_reference.c on the vector layer. */
#include "quantized/kernels/qgemm.h"

#include "quantized/kernels/qgemm_epilogue.h"
#include "simd/parts.h"

enum { MOST_ROWS = 4 }; /* of a tile */

/* Only 8-bit outputs take more than one row at a time. */
BV_INLINE void finish_tile(const bv_qgemm_epilogue *epilogue, bv_type type,
                           const strip_terms *terms, const bv_raw_sums *raw, int64_t row, int rows,
                           int vectors) {
    const int64_t at = (raw->row + row) * epilogue->out_stride + raw->column;
    const int count = rows * vectors;
    vu32 sums[MOST_VECTORS];
    vf32 y[MOST_VECTORS];
    BV_UNROLL
    for (int i = 0; i < count; i++) {
        sums[i] = vu32_load(raw->sums + (row + i / vectors) * raw->stride + i % vectors * V_LANES) +
                  terms->starts[i % vectors];
    }
    if (epilogue->columns.zero_points) {
        BV_UNROLL
        for (int i = 0; i < count; i++)
            sums[i] -=
                vu32_load(epilogue->columns.zero_points + raw->column + i % vectors * V_LANES) *
                raw->row_terms[row + i / vectors].sum;
    }
    BV_UNROLL
    for (int i = 0; i < count; i++)
        if (type == BV_I32)
            y[i] = (vf32)vi32_max((vi32)sums[i], vi32_splat(epilogue->low == 0 ? 0 : INT32_MIN));
    if (type != BV_I32)
        to_values(terms, sums, count, vectors, y);
    if (type != BV_I32 && epilogue->residual.codes) {
        BV_UNROLL
        for (int r = 0; r < rows; r++)
            add_residual(epilogue, terms, at + r * epilogue->out_stride, raw->columns, vectors,
                         y + r * vectors);
    }
    if (type == BV_U8) {
        to_steps(epilogue, terms, count, y);
        store_codes(epilogue, y, rows, vectors, at, raw->columns);
        return;
    }
    if (type == BV_F32 && !epilogue->clamp_is_idle)
        clamp_values(terms, count, y);
    BV_UNROLL
    for (int v = 0; v < vectors; v++)
        vf32_store_part(epilogue->out + 4 * at + v * V_BYTES, y[v], raw->columns - v * V_LANES);
}

/* The structs come by value, so that stores to the output cannot be thought to change them. */
BV_INLINE void finish_rows(bv_qgemm_epilogue epilogue, bv_type type, bv_raw_sums raw, bool tiled,
                           int64_t columns, int vectors) {
    const int rows = !tiled ? 1 : vectors > 2 ? 2 : MOST_ROWS;
    raw.columns = columns;
    strip_terms terms;
    set_bounds(&epilogue, type, &terms);
    set_residual_scales(&epilogue.residual, raw.column, vectors, &terms);
    if (tiled)
        scale_terms(&epilogue.columns, raw.row_terms, raw.column, vectors, &terms);
    for (int64_t r = 0; r < raw.rows; r += rows) {
        if (!tiled)
            scale_terms(&epilogue.columns, &raw.row_terms[raw.uniform ? 0 : r], raw.column, vectors,
                        &terms);
        finish_tile(&epilogue, type, &terms, &raw, r, rows, vectors);
    }
}

/* Row by row, tests for what is seldom there would cost as much as a few vectors. */
BV_INLINE void finish_whole(bv_qgemm_epilogue epilogue, bv_type type, const bv_raw_sums *raw,
                            bool tiled, int vectors) {
    if (!tiled) {
        epilogue.columns.zero_points = NULL;
        epilogue.residual.codes = NULL;
    }
    finish_rows(epilogue, type, *raw, tiled, vectors * V_LANES, vectors);
}

BV_INLINE void finish_strip(const bv_qgemm_epilogue *epilogue, bv_type type, const bv_raw_sums *raw,
                            bool tiled) {
    const bool usual = tiled || (!epilogue->columns.zero_points && !epilogue->residual.codes);
    if (usual && raw->columns == 4 * V_LANES)
        finish_whole(*epilogue, type, raw, tiled, 4);
    else if (usual && raw->columns == 2 * V_LANES)
        finish_whole(*epilogue, type, raw, tiled, 2);
    else if (raw->columns > 3 * V_LANES)
        finish_rows(*epilogue, type, *raw, tiled, raw->columns, 4);
    else if (raw->columns > 2 * V_LANES)
        finish_rows(*epilogue, type, *raw, tiled, raw->columns, 3);
    else if (raw->columns > V_LANES)
        finish_rows(*epilogue, type, *raw, tiled, raw->columns, 2);
    else
        finish_rows(*epilogue, type, *raw, tiled, raw->columns, 1);
}

/* Each output is visited once, since it may take the place of the residual. */
static void finish_codes(const bv_qgemm_epilogue *epilogue, const bv_raw_sums *raw) {
    bv_raw_sums tiles = *raw, rest = *raw;
    tiles.rows = raw->uniform ? raw->rows - raw->rows % MOST_ROWS : 0;
    rest.rows -= tiles.rows;
    rest.row += tiles.rows;
    rest.sums += tiles.rows * raw->stride;
    rest.row_terms += epilogue->columns.zero_points ? tiles.rows : 0;
    if (tiles.rows > 0)
        finish_strip(epilogue, BV_U8, &tiles, true);
    if (rest.rows > 0)
        finish_strip(epilogue, BV_U8, &rest, false);
}

static void finish(const bv_qgemm_epilogue *epilogue, const bv_raw_sums *raw) {
    BV_ASSERT(raw->columns > 0 && raw->columns <= 4 * V_LANES && raw->stride % V_LANES == 0);
    if (epilogue->extras)
        BV_TIERED(bv_finish_with_extras)(epilogue, raw);
    else if (epilogue->type == BV_F32)
        finish_strip(epilogue, BV_F32, raw, false);
    else if (epilogue->type == BV_I32)
        finish_strip(epilogue, BV_I32, raw, false);
    else
        finish_codes(epilogue, raw);
}

/* `bytes` may be fewer than a step's only at the end of the tensor. */
BV_INLINE void gather_step(const uint8_t *from, int64_t bytes, uint8_t flip, bool widen, char *to) {
    vu8_store(to, widen ? (vu8)(vi16_load_u8_part(from, bytes) ^ flip)
                        : vu8_load_part(from, bytes) ^ flip);
}

/* Moves of a whole vector would nearly all straddle two cache lines. */
BV_INLINE void gather_short(bv_gather_runs runs, int bytes) {
#pragma GCC unroll 4
    for (int64_t r = 0; r < runs.rows; r++)
        for (int i = 0; i < bytes; i += QUAD_BYTES)
            quad_store(runs.to + r * runs.to_stride + i,
                       quad_load(runs.from + r * runs.from_stride + i) ^ runs.flip);
}

/* Short runs, such as a stem's rows of 3 channels, are one load and one store each. */
BV_INLINE void gather_rows(bv_gather_runs runs, bool widen) {
    const int64_t step = widen ? V_BYTES / 2 : V_BYTES, size = widen ? 2 : 1;
    const int64_t reach = (runs.rows - 1) * runs.from_stride + bv_round_up(runs.bytes, step);
    const bool room = reach <= runs.end - runs.from;
    const uint8_t *from = runs.from;
    char *to = runs.to;
    if (room && !widen && runs.bytes <= 16) {
        gather_short(runs, 16);
    } else if (room && !widen && V_BYTES > 32 && runs.bytes <= 32) {
        gather_short(runs, 32);
    } else if (room && runs.bytes <= step) {
#pragma GCC unroll 4
        for (int64_t r = 0; r < runs.rows; r++)
            gather_step(from + r * runs.from_stride, step, runs.flip, widen,
                        to + r * runs.to_stride);
    } else if (room) {
        for (int64_t r = 0; r < runs.rows; r++)
            for (int64_t i = 0; i < runs.bytes; i += step)
                gather_step(from + r * runs.from_stride + i, step, runs.flip, widen,
                            to + r * runs.to_stride + i * size);
    } else {
        for (int64_t r = 0; r < runs.rows; r++)
            for (int64_t i = 0, at = r * runs.from_stride; i < runs.bytes; i += step)
                gather_step(from + at + i, runs.end - from - at - i, runs.flip, widen,
                            to + r * runs.to_stride + i * size);
    }
}

static void gather(const bv_gather_runs *given) {
    bv_gather_runs runs = *given;
    for (int64_t i = 0; i <= runs.more && runs.bytes > 0; i++) {
        runs.from = given->from + i * runs.more_stride;
        runs.to = given->to + i * runs.bytes * (runs.widen ? 2 : 1);
        if (runs.widen)
            gather_rows(runs, true);
        else
            gather_rows(runs, false);
    }
}

const bv_qgemm_kernels BV_TIERED(bv_qgemm_kernels) = {finish, gather};

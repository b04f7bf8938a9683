#include "quantized/kernels/moments.h"

#include "quantized/kernels/codes_simd.h"

BV_INLINE void sum_each_row(bv_code_rows rows, bool with_squares, bv_moments of_rows) {
    const int64_t whole = (rows.columns - 1) / V_BYTES * V_BYTES;
    const vu8 wanted = vu8_first(rows.columns - whole);
    for (int64_t r = 0; r < rows.count; r++) {
        const uint8_t *row = rows.codes + r * rows.stride;
        const vu8 last = (vu8_load_part(row + whole, rows.end - row - whole) ^ rows.flip) & wanted;
        vu32 sums = vu8_partial_sums(last), squares = vu8_partial_squares(last);
        for (int64_t c = 0; c < whole; c += V_BYTES) {
            const vu8 codes = vu8_load(row + c) ^ rows.flip;
            sums += vu8_partial_sums(codes);
            squares += vu8_partial_squares(codes);
        }
        of_rows.sums[r] = vu32_total(sums);
        if (with_squares)
            of_rows.squares[r] = vu32_total(squares);
    }
}

static void sum_rows(const bv_code_rows *rows, bv_moments of_rows) {
    BV_ASSERT(rows->columns > 0 && rows->columns <= BV_MOST_SUMMED_COLUMNS);
    if (of_rows.squares)
        sum_each_row(*rows, true, of_rows);
    else
        sum_each_row(*rows, false, of_rows);
}

/* Adds lanes that were widened from unspread bytes to the totals of those bytes. */
BV_INLINE void add_lanes(const vi32 lanes[4], int64_t count, int64_t *restrict totals) {
    uint32_t in_order[V_BYTES];
    BV_UNROLL
    for (int i = 0; i < 4 * V_QUADS; i++)
        quad_store(in_order + 4 * i, vu8_quad((vu8)lanes[i % 4], i / 4));
    if (count >= V_BYTES)
        for (int c = 0; c < V_BYTES; c++)
            totals[c] += in_order[c];
    else
        for (int c = 0; c < count; c++)
            totals[c] += in_order[c];
}

BV_INLINE void sum_each_column(bv_code_rows rows, bool with_squares, bv_moments of_columns) {
    for (int64_t c = 0; c < rows.columns; c += V_BYTES) {
        vu16 sums[2] = {0}, words[2];
        vi32 squares[4] = {0}, wide[4];
        for (int64_t r = 0; r < rows.count; r++) {
            const uint8_t *at = rows.codes + r * rows.stride + c;
            vu8_widen(vu8_load_part(at, rows.end - at) ^ rows.flip, words);
            BV_UNROLL
            for (int half = 0; half < 2; half++) {
                sums[half] += words[half];
                vu16_interleave(words[half] * words[half], (vu16){0}, wide);
                squares[2 * half] += wide[0];
                squares[2 * half + 1] += wide[1];
            }
        }
        vu16_interleave(sums[0], (vu16){0}, wide);
        vu16_interleave(sums[1], (vu16){0}, wide + 2);
        add_lanes(wide, rows.columns - c, of_columns.sums + c);
        if (with_squares)
            add_lanes(squares, rows.columns - c, of_columns.squares + c);
    }
}

static void sum_columns(const bv_code_rows *rows, bv_moments of_columns) {
    BV_ASSERT(rows->count <= BV_MOST_SUMMED_ROWS);
    if (of_columns.squares)
        sum_each_column(*rows, true, of_columns);
    else
        sum_each_column(*rows, false, of_columns);
}

const bv_moments_kernels BV_TIERED(bv_moments_kernels) = {sum_rows, sum_columns};

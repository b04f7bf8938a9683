/* Sums, softmax and selection on the vector layer. */
#include "quantized/operators/codes.h"

/* Flipped codes from `at`, and zeros after the first `count`. */
BV_INLINE vu8 load_codes(const bv_rows *rows, const uint8_t *at, int64_t count) {
    if (count >= V_BYTES)
        return vu8_load(at) ^ rows->flip;
    return (vu8_load_part(at, rows->end - at) ^ rows->flip) & vu8_first(count);
}

BV_INLINE void sum_each_row(bv_rows rows, bool with_squares, bv_moments of_rows) {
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

static void sum_rows(const bv_rows *rows, bv_moments of_rows) {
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

BV_INLINE void sum_each_column(bv_rows rows, bool with_squares, bv_moments of_columns) {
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

static void sum_columns(const bv_rows *rows, bv_moments of_columns) {
    if (of_columns.squares)
        sum_each_column(*rows, true, of_columns);
    else
        sum_each_column(*rows, false, of_columns);
}

BV_INLINE uint8_t highest_of(const bv_rows *rows, const uint8_t *row) {
    vu8 highest = {0};
    for (int64_t c = 0; c < rows->columns; c += V_BYTES)
        highest = vu8_max(highest, load_codes(rows, row + c, rows->columns - c));
    return vu8_highest(highest);
}

BV_INLINE vf32 softmax_terms(vf32 steps, float rate) {
    /* Adding this rounds to a whole number, and leaves the exponent to add in the low bits. */
    const float shifter = 0x1.8p23F + BV_SOFTMAX_POINT;
    const vf32 t = vf32_max(steps * rate, vf32_splat(BV_SOFTMAX_FLOOR)), shifted = t + shifter;
    const vf32 fraction = t - (shifted - shifter);
    vf32 power = vf32_splat(bv_exp2_series[0]);
    BV_UNROLL
    for (int n = 1; n < BV_COUNT(bv_exp2_series); n++)
        power = vf32_fma(power, fraction, vf32_splat(bv_exp2_series[n]));
    return (vf32)((vu32)power + ((vu32)shifted << 23));
}

/* Of up to BV_MOST_SUMMED_COLUMNS codes. The halves of the integers are summed apart. */
BV_INLINE int64_t sum_terms(const bv_rows *rows, const uint8_t *codes, int64_t count,
                            uint8_t highest, float rate, float *terms) {
    vu32 lows = {0}, highs = {0};
    for (int64_t c = 0; c < count; c += V_BYTES) {
        vf32 steps[4];
        const vu8 bytes = vu8_load_part(codes + c, rows->end - codes - c) ^ rows->flip;
        to_steps(vu8_spread_32(vu8_min(bytes, vu8_splat(highest))), biased(highest), steps);
        BV_UNROLL
        for (int v = 0; v < 4; v++) {
            const int64_t at = c + v * V_LANES;
            if (at >= count)
                break;
            const vf32 some = softmax_terms(steps[v], rate);
            vu32 whole = (vu32)vf32_round(some);
            if (count - at < V_LANES)
                whole &= (vu32)vu8_first(4 * (count - at));
            lows += whole & 0xffff;
            highs += whole >> 16;
            vf32_store(terms + at, some);
        }
    }
    return vu32_total(lows) + ((int64_t)vu32_total(highs) << 16);
}

static void softmax_rows(const bv_rows *given, const bv_softmax *parameters, uint8_t *out) {
    const bv_rows rows = *given;
    const bv_softmax s = *parameters;
    for (int64_t at = 0, end = rows.count * rows.columns; at < end; at += rows.columns) {
        const uint8_t highest = highest_of(&rows, rows.codes + at);
        int64_t sum = 0;
        for (int64_t c = 0; c < rows.columns; c += BV_MOST_SUMMED_COLUMNS)
            sum += sum_terms(&rows, rows.codes + at + c,
                             bv_min(rows.columns - c, BV_MOST_SUMMED_COLUMNS), highest, s.rate,
                             s.buffer + c);
        const float factor = s.inverse_scale / (float)sum;
        for (int64_t c = 0; c < rows.columns; c += V_BYTES) {
            vf32 steps[4];
            BV_UNROLL
            for (int v = 0; v < 4; v++)
                steps[v] = vf32_load(s.buffer + c + v * V_LANES) * factor;
            const vu8 codes = vu8_unspread_32(to_codes(steps, false, s.out.zero_point));
            vu8_store_part(out + at + c, codes ^ s.out.flip, end - at - c);
        }
    }
}

/* A vector of columns at a time, each in a lane of its own. */
static void softmax_columns(const bv_rows *given, const bv_softmax *parameters, uint8_t *out) {
    const bv_rows rows = *given;
    const bv_softmax s = *parameters;
    for (int64_t next = 0; next < rows.columns; next += V_BYTES) {
        const int64_t c = vector_start(next, rows.columns), end = c + rows.count * rows.stride;
        vu8 highest = {0};
        for (int64_t at = c; at < end; at += rows.stride)
            highest = vu8_max(highest, load_codes(&rows, rows.codes + at, rows.columns));
        vu32 lows[4] = {0}, highs[4] = {0};
        vf32 steps[4], factors[4];
        float *terms = s.buffer;
        for (int64_t at = c; at < end; at += rows.stride, terms += V_BYTES) {
            to_steps(load_codes(&rows, rows.codes + at, rows.columns) + ~highest, biased(255),
                     steps);
            BV_UNROLL
            for (int v = 0; v < 4; v++) {
                const vf32 some = softmax_terms(steps[v], s.rate);
                lows[v] += (vu32)vf32_round(some) & 0xffff;
                highs[v] += (vu32)vf32_round(some) >> 16;
                vf32_store(terms + v * V_LANES, some);
            }
        }
        BV_UNROLL
        for (int v = 0; v < 4; v++) /* both halves are exact as floats, so their sum rounds once */
            factors[v] =
                s.inverse_scale / (vf32_from_i32((vi32)(highs[v] + (lows[v] >> 16))) * 0x1p16F +
                                   vf32_from_i32((vi32)(lows[v] & 0xffff)));
        terms = s.buffer;
        for (int64_t at = c; at < end; at += rows.stride, terms += V_BYTES) {
            BV_UNROLL
            for (int v = 0; v < 4; v++)
                steps[v] = vf32_load(terms + v * V_LANES) * factors[v];
            vu8_store_part(out + at, to_codes(steps, false, s.out.zero_point) ^ s.out.flip,
                           rows.columns);
        }
    }
}

BV_INLINE int64_t count_above(const bv_rows *row, uint8_t bound) {
    enum { MOST_COUNTED = 255 * V_BYTES };
    int64_t total = 0;
    for (int64_t first = 0; first < row->columns; first += MOST_COUNTED) {
        const int64_t end = bv_min(first + MOST_COUNTED, row->columns);
        vu8 counts = {0};
        for (int64_t c = first; c < end; c += V_BYTES)
            counts -= (vu8)(load_codes(row, row->codes + c, end - c) > bound);
        total += vu32_total(vu8_partial_sums(counts));
    }
    return total;
}

/* Finds the least code to take by bisection, which beats a histogram by far. */
static void select_highest(const bv_rows *given, int64_t k, int64_t *places) {
    const bv_rows row = *given;
    int least = highest_of(&row, row.codes);
    int64_t above = 0;
    for (int low = 0; low < least && k > 1;) {
        const int middle = (low + least) / 2;
        const int64_t count = count_above(&row, (uint8_t)middle);
        if (count >= k)
            low = middle + 1;
        else
            least = middle, above = count;
    }
    int64_t ties = k - above;
    for (int64_t c = 0; k > 0; c += V_BYTES) {
        const vu8 codes = load_codes(&row, row.codes + c, row.columns - c);
        const vu8 wanted =
            (vu8)(codes >= (uint8_t)(least + (ties == 0))) & vu8_first(row.columns - c);
        for (uint64_t found = vu8_signs(wanted); found; found &= found - 1) {
            const int64_t place = c + __builtin_ctzll(found);
            const bool is_tie = (row.codes[place] ^ row.flip) == least;
            if (is_tie && ties == 0)
                continue;
            ties -= is_tie;
            k--;
            *places++ = place;
        }
    }
}

const bv_reduce_kernels BV_TIERED(bv_reduce_kernels) = {sum_rows, sum_columns, softmax_rows,
                                                        softmax_columns, select_highest};

/* Windows that hardly overlap, and have a vector of channels, are read one by one. Others are
 * pooled separably: a vertical pass reduces the input rows to one, whatever the number of channels,
 * and a horizontal pass reduces each pixel's taps of that. A pixel's last vector may then run into
 * the next pixel, which is written after it. */
#include "quantized/kernels/pooling.h"

#include "quantized/kernels/codes_simd.h"

BV_INLINE vu8 scaled_codes(vf32 steps[4], float factor, bool small, int32_t zero_point) {
    BV_UNROLL
    for (int v = 0; v < 4; v++)
        steps[v] *= factor;
    return to_codes(steps, small, zero_point);
}

BV_INLINE bool is_alike(const bv_qpool_row *row, int64_t pixel, bv_pool_span span) {
    return pixel < row->out_width && row->spans[pixel].count == span.count &&
           row->spans[pixel].share == span.share;
}

/* The pixels from `pixel` on whose windows are like its own. Returns the next. */
BV_INLINE int64_t pool_directly(const bv_qpool_row *row, bool averages, uint8_t flip, int64_t pixel,
                                int64_t row_count, int64_t taps, uint8_t *restrict out) {
    BV_ASSERT(row->channels >= V_BYTES && row_count * taps <= BV_MOST_TAPS_IN_16_BITS);
    const bv_pool_span span = row->spans[pixel];
    const int64_t channels = row->channels, step = row->dilation * channels;
    const vf32 centre = biased((int32_t)(row_count * taps * row->qparams.zero_point));
    const float factor = averages ? bv_pool_factor(row, span) : 0;
    do {
        const int64_t first = row->spans[pixel].first * channels;
        for (int64_t next = 0; next < channels; next += V_BYTES) {
            const int64_t c = bv_min(next, channels - V_BYTES);
            vu8 codes = {0};
            vu16 sums[2] = {0}, words[2];
            for (int64_t r = 0; r < row_count; r++)
                for (int64_t tap = 0; tap < taps; tap++) {
                    const vu8 some = vu8_load(row->rows[r] + first + tap * step + c) ^ flip;
                    codes = vu8_max(codes, some);
                    vu8_widen(some, words);
                    sums[0] += words[0];
                    sums[1] += words[1];
                }
            if (averages) {
                vf32 steps[4];
                words_to_steps(sums[0], centre, steps);
                words_to_steps(sums[1], centre, steps + 2);
                codes = scaled_codes(steps, factor, true, row->qparams.zero_point);
            }
            vu8_store(out + pixel * channels + c, codes ^ flip);
        }
    } while (is_alike(row, ++pixel, span));
    return pixel;
}

BV_INLINE void pool_each_window(const bv_qpool_row *row, bool averages, uint8_t flip,
                                uint8_t *out) {
    for (int64_t pixel = 0; pixel < row->out_width;) {
        const int64_t taps = row->spans[pixel].count;
        if (row->row_count == 2 && taps == 2)
            pixel = pool_directly(row, averages, flip, pixel, 2, 2, out);
        else if (row->row_count == 3 && taps == 3)
            pixel = pool_directly(row, averages, flip, pixel, 3, 3, out);
        else if (row->row_count == 1 && taps == 1)
            pixel = pool_directly(row, averages, flip, pixel, 1, 1, out);
        else if (taps == 2)
            pixel = pool_directly(row, averages, flip, pixel, row->row_count, 2, out);
        else
            pixel = pool_directly(row, averages, flip, pixel, row->row_count, taps, out);
    }
}

BV_INLINE bool try_directly(const bv_qpool_row *row, bool averages, uint8_t *out) {
    if (!row->direct || row->channels < V_BYTES)
        return false;
    if (row->qparams.flip)
        pool_each_window(row, averages, 0x80, out);
    else
        pool_each_window(row, averages, 0, out);
    return true;
}

BV_INLINE void maximum_down(const bv_qpool_row *row, int64_t row_count, uint8_t *restrict highest) {
    const int64_t count = row->width * row->channels;
    const uint8_t flip = row->qparams.flip;
    for (int64_t next = 0; next < count; next += V_BYTES) {
        const int64_t at = vector_start(next, count);
        vu8 codes = {0};
        for (int64_t r = 0; r < row_count; r++)
            codes = vu8_max(codes, vu8_load_part(row->rows[r] + at, count) ^ flip);
        vu8_store(highest + at, codes);
    }
}

BV_INLINE void maximum_across(const bv_qpool_row *row, const uint8_t *first, int64_t taps,
                              uint8_t *out, int64_t room) {
    for (int64_t c = 0; c < row->channels; c += V_BYTES) {
        vu8 codes = {0};
        for (int64_t tap = 0; tap < taps; tap++)
            codes = vu8_max(codes, vu8_load(first + tap * row->dilation * row->channels + c));
        vu8_store_part(out + c, codes ^ row->qparams.flip, room - c);
    }
}

static void maximum(const bv_qpool_row *given, uint8_t *out) {
    const bv_qpool_row row = *given;
    if (try_directly(&row, false, out))
        return;
    if (row.row_count == 2)
        maximum_down(&row, 2, row.buffer);
    else if (row.row_count == 3)
        maximum_down(&row, 3, row.buffer);
    else
        maximum_down(&row, row.row_count, row.buffer);
    int64_t room = row.out_width * row.channels;
    for (const bv_pool_span *span = row.spans; room > 0; span++) {
        const uint8_t *first = (uint8_t *)row.buffer + span->first * row.channels;
        if (span->count == 2)
            maximum_across(&row, first, 2, out, room);
        else if (span->count == 3)
            maximum_across(&row, first, 3, out, room);
        else
            maximum_across(&row, first, span->count, out, room);
        out += row.channels;
        room -= row.channels;
    }
}

BV_INLINE void sum_down(const bv_qpool_row *row, int64_t row_count, uint16_t *restrict sums) {
    BV_ASSERT(row_count <= BV_MOST_TAPS_IN_16_BITS);
    const int64_t count = row->width * row->channels;
    const uint8_t flip = row->qparams.flip;
    for (int64_t next = 0; next < count; next += V_BYTES) {
        const int64_t at = vector_start(next, count);
        vu16 low = {0}, high = {0}, words[2];
        for (int64_t r = 0; r < row_count; r++) {
            vu8_widen(vu8_spread_16(vu8_load_part(row->rows[r] + at, count) ^ flip), words);
            low += words[0];
            high += words[1];
        }
        vu8_store(sums + at, (vu8)low);
        vu8_store(sums + at + V_BYTES / 2, (vu8)high);
    }
}

/* Half a vector of channels: their sums, less `centre`. */
BV_INLINE void sum_across(const uint16_t *first, int64_t taps, int64_t step, bool fits_16_bits,
                          int32_t centre, vf32 steps[2]) {
    if (fits_16_bits) {
        vu16 sums = {0};
        for (int64_t tap = 0; tap < taps; tap++)
            sums += (vu16)vu8_load(first + tap * step);
        words_to_steps(sums, biased(centre), steps);
        return;
    }
    vi32 low = vi32_splat(-centre), high = low, halves[2];
    for (int64_t tap = 0; tap < taps; tap++) {
        vu16_interleave((vu16)vu8_load(first + tap * step), (vu16){0}, halves);
        low += halves[0];
        high += halves[1];
    }
    steps[0] = vf32_from_i32(low);
    steps[1] = vf32_from_i32(high);
}

/* As pool_directly, from the sums of the vertical pass. */
BV_INLINE int64_t average_across(const bv_qpool_row *row, int64_t pixel, int64_t taps,
                                 bool fits_16_bits, uint8_t *out) {
    const bv_pool_span span = row->spans[pixel];
    const int64_t channels = row->channels, step = row->dilation * channels;
    const int32_t centre = (int32_t)(row->row_count * taps * row->qparams.zero_point);
    const float factor = bv_pool_factor(row, span);
    do {
        const uint16_t *first = (uint16_t *)row->buffer + row->spans[pixel].first * channels;
        for (int64_t c = 0, at = pixel * channels; c < channels; c += V_BYTES, at += V_BYTES) {
            vf32 steps[4];
            sum_across(first + c, taps, step, fits_16_bits, centre, steps);
            sum_across(first + c + V_BYTES / 2, taps, step, fits_16_bits, centre, steps + 2);
            const vu8 codes = scaled_codes(steps, factor, fits_16_bits, row->qparams.zero_point);
            vu8_store_part(out + at, vu8_unspread_16(codes) ^ row->qparams.flip,
                           row->out_width * channels - at);
        }
    } while (is_alike(row, ++pixel, span));
    return pixel;
}

/* For windows that would overflow those sums. They are so tall that only the vertical pass matters.
 */
static void average_huge(bv_qpool_row row, uint8_t *out) {
    const int64_t count = row.width * row.channels;
    int64_t *restrict totals = row.totals;
    memset(totals, 0, count * sizeof *totals);
    for (int64_t left = row.row_count; left > 0; left -= BV_MOST_TAPS_IN_16_BITS) {
        sum_down(&row, bv_min(left, BV_MOST_TAPS_IN_16_BITS), row.buffer);
        row.rows += bv_min(left, BV_MOST_TAPS_IN_16_BITS);
        for (int64_t i = 0; i < count; i++)
            totals[i] += ((uint16_t *)row.buffer)[i];
    }
    for (const bv_pool_span *span = row.spans; span < row.spans + row.out_width; span++)
        for (int64_t c = 0; c < row.channels; c++) {
            int64_t sum = -row.row_count * span->count * row.qparams.zero_point;
            for (int64_t tap = 0; tap < span->count; tap++)
                sum += totals[(span->first + tap * row.dilation) * row.channels + c];
            vf32 steps[4] = {vf32_splat((float)sum)};
            *out++ =
                scaled_codes(steps, bv_pool_factor(&row, *span), false, row.qparams.zero_point)[0] ^
                row.qparams.flip;
        }
}

static void average(const bv_qpool_row *given, uint8_t *out) {
    const bv_qpool_row row = *given;
    const int64_t most_taps = row.row_count * row.most_taps;
    if (row.row_count > BV_MOST_TAPS_IN_16_BITS || most_taps > BV_MOST_TAPS_IN_32_BITS) {
        average_huge(row, out);
        return;
    }
    if (try_directly(&row, true, out))
        return;
    if (row.row_count == 2)
        sum_down(&row, 2, row.buffer);
    else if (row.row_count == 3)
        sum_down(&row, 3, row.buffer);
    else
        sum_down(&row, row.row_count, row.buffer);
    for (int64_t pixel = 0; pixel < row.out_width;) {
        const int64_t taps = row.spans[pixel].count;
        if (taps * row.row_count > BV_MOST_TAPS_IN_16_BITS)
            pixel = average_across(&row, pixel, taps, false, out);
        else if (taps == 2)
            pixel = average_across(&row, pixel, 2, true, out);
        else if (taps == 3)
            pixel = average_across(&row, pixel, 3, true, out);
        else
            pixel = average_across(&row, pixel, taps, true, out);
    }
}

const bv_pooling_kernels BV_TIERED(bv_pooling_kernels) = {maximum, average};

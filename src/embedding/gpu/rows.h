/* A thread's columns of some rows of a table, on a GPU. KIND is a bv_row_kind. */
#ifndef BEVEL_EMBEDDING_GPU_ROWS_H
#define BEVEL_EMBEDDING_GPU_ROWS_H

#include "gpu/dialect/elements.h"

#include "embedding/gpu/lookup_params.h"

/* So many rows are in flight, each in four registers. */
enum { COLUMNS = BV_LANE_COLUMNS(KIND), ROWS = KIND == BV_OTHER_ROWS ? 4 : BV_SMALLEST_TEAM };

/* An id that has been resolved, as a uint4: the two words of its row's offset, its weight, and a
 * tally, which has these bits. */
enum { IS_COUNTED = 1, HAS_ROW = 1 << 16 };

BV_INLINE bool has_row(uint4 id) { return id.w >= HAS_ROW; }

BV_INLINE GLOBAL const char *row_at(GLOBAL const char *first, uint4 id) {
    return first + (int64_t)((uint64_t)id.y << 32 | id.x);
}

/* Each loader issues all its loads before any is used. No byte past the thread's `columns` is read,
 * nor anything for an id without a row. */
BV_INLINE void load_vectors(GLOBAL const char *first, LOCAL const uint4 *ids, uint4 *to) {
    BV_UNROLL
    for (int r = 0; r < ROWS; r++) {
        to[r] = make_uint4(0, 0, 0, 0);
        if (has_row(ids[r]))
            to[r] = *(GLOBAL const uint4 *)row_at(first, ids[r]);
    }
}

/* `size` is a constant. */
BV_INLINE void load_elements(int size, GLOBAL const char *first, int64_t step, int columns,
                             LOCAL const uint4 *ids, uint4 *to) {
    BV_UNROLL
    for (int r = 0; r < ROWS; r++) {
        uint32_t bits[4] = {0, 0, 0, 0};
        BV_UNROLL
        for (int c = 0; c < 4; c++)
            if (has_row(ids[r]) && c < columns)
                bits[c] = (uint32_t)load_bits(row_at(first, ids[r]) + c * step, size, 0);
        to[r] = make_uint4(bits[0], bits[1], bits[2], bits[3]);
    }
}

/* For each row, the first `count` of the 8 bytes at `first`. Codes that have a kind of their own
 * come as whole words. Bytes come one of each row at a time, since each holds a register. */
BV_INLINE void load_bytes(GLOBAL const char *first, int count, LOCAL const uint4 *ids,
                          uint64_t *to) {
    const bool by_words = KIND == BV_CODE_ROWS;
    BV_UNROLL
    for (int r = 0; r < ROWS; r++) {
        GLOBAL const uint32_t *words = (GLOBAL const uint32_t *)row_at(first, ids[r]);
        const uint32_t low = by_words && has_row(ids[r]) ? words[0] : 0,
                       high = by_words && has_row(ids[r]) && count > 4 ? words[1] : 0;
        to[r] = (uint64_t)high << 32 | low;
    }
    BV_ROLLED
    for (int i = by_words ? 0 : count; i-- > 0;) {
        BV_UNROLL
        for (int r = 0; r < ROWS; r++)
            to[r] = to[r] << 8 | (has_row(ids[r]) ? (uint8_t)row_at(first, ids[r])[i] : 0);
    }
}

/* As float32. Columns move up to make room, since registers cannot be indexed. */
BV_INLINE void load_floats_by_bytes(feature_pointer f, GLOBAL const char *first, int columns,
                                    LOCAL const uint4 *ids, uint4 *to) {
    BV_UNROLL
    for (int r = 0; r < ROWS; r++)
        to[r] = make_uint4(0, 0, 0, 0);
    BV_ROLLED
    for (int c = columns; c-- > 0;) {
        uint64_t bits[ROWS];
        load_bytes(first + c * f->column_stride, (int)bv_type_size((bv_type)f->type), ids, bits);
        BV_UNROLL
        for (int r = 0; r < ROWS; r++)
            to[r] = make_uint4(bv_float_bits(float_of_bits(f->type, bits[r])), to[r].x, to[r].y,
                               to[r].z);
    }
}

/* Two lanes share a word of 2-bit codes. */
BV_INLINE int bits_skipped(feature_pointer f, int column) {
    return KIND == BV_CODE_ROWS ? column * f->bits % 32 : 0;
}

/* The codes, and then the scale and the bias. */
BV_INLINE void load_codes(feature_pointer f, GLOBAL const char *table, int column, int columns,
                          LOCAL const uint4 *ids, uint4 *to) {
    uint64_t codes[ROWS], scales[ROWS];
    load_bytes(table + f->codes_at + (column * f->bits - bits_skipped(f, column)) / 8,
               (columns * f->bits + 7) / 8, ids, codes);
    load_bytes(table + f->scale_at, f->half_scale ? 4 : 8, ids, scales);
    BV_UNROLL
    for (int r = 0; r < ROWS; r++)
        to[r] = make_uint4((uint32_t)codes[r], (uint32_t)(codes[r] >> 32), (uint32_t)scales[r],
                           (uint32_t)(scales[r] >> 32));
}

/* The type of what load_rows gives. */
BV_INLINE int loaded_type(feature_pointer f) {
    if (KIND != BV_OTHER_ROWS)
        return KIND == BV_CODE_ROWS ? BV_U8 : KIND == BV_FLOAT32_ROWS ? BV_F32 : f->type;
    return f->type == BV_U8 || (f->type & BV_HALVES && f->access != BV_BY_BYTES) ? f->type : BV_F32;
}

BV_INLINE void load_rows(feature_pointer f, GLOBAL const char *table, int column, int columns,
                         LOCAL const uint4 *ids, uint4 *to) {
    GLOBAL const char *first = table + column * f->column_stride;
    if (KIND < BV_CODE_ROWS)
        load_vectors(first, ids, to);
    else if (KIND == BV_CODE_ROWS || f->type == BV_U8)
        load_codes(f, table, column, columns, ids, to);
    else if (f->type == BV_F64 || f->access == BV_BY_BYTES)
        load_floats_by_bytes(f, first, columns, ids, to);
    else if (f->type == BV_F32)
        load_elements(4, first, f->column_stride, columns, ids, to);
    else
        load_elements(2, first, f->column_stride, columns, ids, to);
}

/* Column c of a row that was loaded, or its code. */
BV_INLINE float column_of(feature_pointer f, int type, uint4 row, int column, int c) {
    const uint32_t words[] = {row.x, row.y, row.z, row.w};
    if (KIND == BV_HALF_ROWS)
        return from_half(type, words[c / 2] >> c % 2 * 16);
    if (type != BV_U8)
        return float_of_bits(type == BV_F32 ? BV_F32 : type & BV_HALVES, words[c % 4]);
    const int bits = f->bits;
    const uint32_t low = row.x >> bits_skipped(f, column);
    const uint32_t high = bits == 8 ? row.y : low >> (4 * bits & 31);
    const uint32_t code = (c < 4 ? low : high) >> c % 4 * bits & ((1U << bits) - 1);
    return bv_bits_float(0x4b000000 | code) - 0x1p23F; /* converting is slower */
}

/* The formulas of bv_row_kernels. Adding -0 changes nothing, so those for codes serve floats. */
BV_INLINE void add_rows(feature_pointer f, int type, bool takes_max, const uint4 *rows, int column,
                        LOCAL const uint4 *ids, float *sums) {
    BV_UNROLL
    for (int r = 0; r < ROWS; r++) {
        if (!has_row(ids[r]))
            continue;
        const float weight = bv_bits_float(ids[r].z);
        const float2 map = scale_and_bias(f, rows[r].z, rows[r].w);
        const float factor = type == BV_U8 ? weight * map.x : weight;
        const float shift = type == BV_U8 ? weight * map.y : -0.0F;
        BV_UNROLL
        for (int c = 0; c < COLUMNS; c++) {
            const float x = fmaf(factor, column_of(f, type, rows[r], column, c),
                                 (takes_max ? 0.0F : sums[c]) + shift);
            sums[c] = !takes_max || x > sums[c] || x != x ? x : sums[c];
        }
    }
}

BV_INLINE void pool_rows(feature_pointer f, GLOBAL const char *table, int column, int columns,
                         LOCAL const uint4 *ids, float *sums) {
    uint4 rows[ROWS];
    load_rows(f, table, column, columns, ids, rows);
    const int type = loaded_type(f);
    if (KIND == BV_OTHER_ROWS || f->takes_max)
        add_rows(f, type, f->takes_max, rows, column, ids, sums);
    else if (KIND == BV_HALF_ROWS && type == BV_F16)
        add_rows(f, BV_F16, false, rows, column, ids, sums);
    else
        add_rows(f, KIND == BV_HALF_ROWS ? BV_BF16 : type, false, rows, column, ids, sums);
}

#endif

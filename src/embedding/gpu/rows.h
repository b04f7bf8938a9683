/* A thread's columns of some rows of a table, and of a result, on a GPU. */
#ifndef BEVEL_EMBEDDING_GPU_ROWS_H
#define BEVEL_EMBEDDING_GPU_ROWS_H

#include "gpu/dialect/elements.h"

#include "embedding/gpu/lookup_params.h"

enum { COLUMNS = BV_LANE_COLUMNS, ROWS = 4 };

/* Each loader issues all its loads before it uses any. A negative row is not read, and no
 * byte past the thread's `columns` is. A column stands for scale * value + bias. */
typedef struct fetched {
    float values[ROWS][COLUMNS];
    float scales[ROWS], biases[ROWS]; /* only for codes */
} fetched;

BV_INLINE float from_half(int type, uint32_t bits) {
    return type == BV_F16 ? from_f16((uint16_t)bits) : bv_from_bf16((uint16_t)bits);
}

BV_INLINE void load_float32_vectors(const bv_gpu_feature *f, GLOBAL const char *first, int columns,
                                    const int64_t *rows, fetched *got) {
    BV_UNROLL
    for (int r = 0; r < ROWS; r++) {
        BV_UNROLL
        for (int c = 0; c < COLUMNS; c += 4) {
            float4 x = make_float4(0, 0, 0, 0);
            if (rows[r] >= 0 && c < columns)
                x = ((GLOBAL const float4 *)(first + rows[r] * f->row_stride))[c / 4];
            got->values[r][c] = x.x;
            got->values[r][c + 1] = x.y;
            got->values[r][c + 2] = x.z;
            got->values[r][c + 3] = x.w;
        }
    }
}

BV_INLINE void load_half_vectors(const bv_gpu_feature *f, GLOBAL const char *first,
                                 const int64_t *rows, fetched *got) {
    uint4 x[ROWS];
    BV_UNROLL
    for (int r = 0; r < ROWS; r++) {
        x[r] = make_uint4(0, 0, 0, 0);
        if (rows[r] >= 0)
            x[r] = *(GLOBAL const uint4 *)(first + rows[r] * f->row_stride);
    }
    BV_UNROLL
    for (int r = 0; r < ROWS; r++) {
        const uint32_t pairs[] = {x[r].x, x[r].y, x[r].z, x[r].w};
        BV_UNROLL
        for (int c = 0; c < COLUMNS; c++)
            got->values[r][c] = from_half(f->type, pairs[c / 2] >> c % 2 * 16);
    }
}

/* `size` is a constant. */
BV_INLINE void load_elements(int size, const bv_gpu_feature *f, GLOBAL const char *first,
                             int columns, const int64_t *rows, fetched *got) {
    uint32_t bits[ROWS][COLUMNS];
    BV_UNROLL
    for (int r = 0; r < ROWS; r++) {
        GLOBAL const char *at = first + rows[r] * f->row_stride;
        BV_UNROLL
        for (int c = 0; c < COLUMNS; c++) {
            bits[r][c] = 0;
            if (rows[r] >= 0 && c < columns)
                bits[r][c] = (uint32_t)load_bits(at, size, c);
        }
    }
    BV_UNROLL
    for (int r = 0; r < ROWS; r++) {
        BV_UNROLL
        for (int c = 0; c < COLUMNS; c++)
            got->values[r][c] =
                size == 2 ? from_half(f->type, bits[r][c]) : bv_bits_float(bits[r][c]);
    }
}

BV_INLINE float load_any_float(int type, GLOBAL const char *at) {
    const int size = (int)bv_type_size((bv_type)type);
    uint64_t bits = 0;
    if (size == 8 && (uint64_t)at % 8 == 0)
        bits = load_bits(at, 8, 0);
    else
        BV_ROLLED
    for (int i = size - 1; i >= 0; i--)
        bits = bits << 8 | (uint8_t)at[i];
#ifdef HAS_FLOAT64
    if (size == 8)
        return (float)from_bits64(bits);
#endif
    return size == 4 ? bv_bits_float((uint32_t)bits) : from_half(type, (uint32_t)bits);
}

/* Slow, but little code. Columns move up to make room, since registers cannot be indexed. */
BV_INLINE void load_other_floats(const bv_gpu_feature *f, GLOBAL const char *first, int columns,
                                 const int64_t *rows, fetched *got) {
    BV_UNROLL
    for (int r = 0; r < ROWS; r++) {
        float *values = got->values[r];
        BV_UNROLL
        for (int c = 0; c < COLUMNS; c++)
            values[c] = 0;
        BV_ROLLED
        for (int c = rows[r] < 0 ? 0 : columns; c-- > 0;) {
            BV_UNROLL
            for (int to = COLUMNS - 1; to > 0; to--)
                values[to] = values[to - 1];
            values[0] =
                load_any_float(f->type, first + rows[r] * f->row_stride + c * f->column_stride);
        }
    }
}

/* For each row, the first `count` of the 8 bytes at `first`. With `by_words`, whole words are read.
 * Bytes come one of each row at a time, since each load in flight holds a register. */
BV_INLINE void load_bytes(bool by_words, const bv_gpu_feature *f, GLOBAL const char *first,
                          int count, const int64_t *rows, uint64_t *to) {
    BV_UNROLL
    for (int r = 0; r < ROWS; r++) {
        GLOBAL const uint32_t *words = (GLOBAL const uint32_t *)(first + rows[r] * f->row_stride);
        const uint32_t low = by_words && rows[r] >= 0 ? words[0] : 0,
                       high = by_words && rows[r] >= 0 && count > 4 ? words[1] : 0;
        to[r] = (uint64_t)high << 32 | low;
    }
    BV_ROLLED
    for (int i = by_words ? 0 : count; i-- > 0;) {
        BV_UNROLL
        for (int r = 0; r < ROWS; r++)
            to[r] = to[r] << 8 | (rows[r] >= 0 ? (uint8_t)first[rows[r] * f->row_stride + i] : 0);
    }
}

BV_INLINE void load_codes(const bv_gpu_feature *f, GLOBAL const char *table, int lane, int columns,
                          const int64_t *rows, fetched *got) {
    const bool by_words = f->loads == BV_CODE_WORDS;
    const int bits = f->bits, skipped = by_words ? lane * bits % 4 : 0; /* two lanes share a word */
    const int codes_at = f->codes_at + lane * bits - skipped, bytes = (columns * bits + 7) / 8;
    uint64_t codes[ROWS], scales[ROWS];
    load_bytes(by_words, f, table + codes_at, bytes, rows, codes);
    load_bytes(by_words, f, table + f->scale_at, f->half_scale ? 4 : 8, rows, scales);
    BV_UNROLL
    for (int r = 0; r < ROWS; r++) {
        const uint32_t low = (uint32_t)codes[r] >> 8 * skipped;
        const uint32_t high = bits == 8 ? (uint32_t)(codes[r] >> 32) : low >> (4 * bits & 31);
        BV_UNROLL
        for (int c = 0; c < COLUMNS; c++) { /* as the low bits of 2^23: converting is slower */
            const uint32_t code = (c < 4 ? low : high) >> c % 4 * bits & ((1U << bits) - 1);
            got->values[r][c] = bv_bits_float(0x4b000000 | code) - 0x1p23F;
        }
        got->scales[r] = f->half_scale ? from_half(BV_F16, (uint32_t)scales[r])
                                       : bv_bits_float((uint32_t)scales[r]);
        got->biases[r] = f->half_scale ? from_half(BV_F16, (uint32_t)scales[r] >> 16)
                                       : bv_bits_float((uint32_t)(scales[r] >> 32));
    }
}

BV_INLINE void load_rows(const bv_gpu_feature *f, GLOBAL const char *table, int lane, int columns,
                         const int64_t *rows, fetched *got) {
    GLOBAL const char *first = table + lane * COLUMNS * f->column_stride;
    BV_UNROLL
    for (int r = 0; r < ROWS; r++)
        got->scales[r] = got->biases[r] = 1;
    if (f->loads == BV_FLOAT32_VECTORS)
        load_float32_vectors(f, first, columns, rows, got);
    else if (f->loads == BV_HALF_VECTORS)
        load_half_vectors(f, first, rows, got);
    else if (f->type == BV_U8)
        load_codes(f, table, lane, columns, rows, got);
    else if (f->loads == BV_FLOAT32_ELEMENTS)
        load_elements(4, f, first, columns, rows, got);
    else if (f->loads == BV_HALF_ELEMENTS)
        load_elements(2, f, first, columns, rows, got);
    else
        load_other_floats(f, first, columns, rows, got);
}

/* FBGEMM rounds ties away from zero. */
BV_INLINE uint32_t to_half(int type, bool as_fbgemm, float x) {
    const uint32_t bits = bv_float_bits(x);
    return type == BV_F16
               ? to_f16(x)
               : bv_to_bf16(bv_bits_float(bits | (as_fbgemm && (bits & 0xffff) == 0x8000)));
}

BV_INLINE void store_column(GLOBAL void *out, int type, bool as_fbgemm, int64_t at, float x) {
    if (type & BV_HALVES)
        ((GLOBAL uint16_t *)out)[at] = (uint16_t)to_half(type, as_fbgemm, x);
    else
        store_float(out, type == BV_F32 ? BV_F32 : BV_F64, at, x);
}

BV_INLINE void store_columns(GLOBAL void *out, int type, bool as_fbgemm, bool as_vectors,
                             int64_t at, int columns, const float *x) {
    if (as_vectors && type == BV_F32) {
        GLOBAL float4 *to = (GLOBAL float4 *)((GLOBAL float *)out + at);
        to[0] = make_float4(x[0], x[1], x[2], x[3]);
        if (columns > 4)
            to[1] = make_float4(x[4], x[5], x[6], x[7]);
    } else if (as_vectors) {
        uint32_t pairs[COLUMNS / 2];
        BV_UNROLL
        for (int c = 0; c < COLUMNS; c += 2)
            pairs[c / 2] = to_half(type, as_fbgemm, x[c]) | to_half(type, as_fbgemm, x[c + 1])
                                                                << 16;
        *(GLOBAL uint4 *)((GLOBAL uint16_t *)out + at) =
            make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
    } else {
        BV_UNROLL
        for (int c = 0; c < COLUMNS; c++)
            if (c < columns)
                store_column(out, type, as_fbgemm, at + c, x[c]);
    }
}

#endif

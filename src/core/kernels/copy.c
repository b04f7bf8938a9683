#include <stdlib.h>

#include "core/copy.h"
#include "simd/simd.h"

BV_INLINE void widen_vector(bv_type half, const char *from, int64_t count, char *to) {
    const vu16_half bits = vu16_half_load(from, count);
    vf32_store_part(to, half == BV_F16 ? vf32_from_f16(bits) : vf32_from_bf16(bits), count);
}

static void widen(bv_type half, const void *from, int64_t count, void *to) {
    for (int64_t i = 0; i < count; i += V_LANES)
        widen_vector(half, (const char *)from + 2 * i, count - i, (char *)to + 4 * i);
}

BV_INLINE void narrow_vector(bv_type half, const char *from, int64_t count, char *to) {
    const vf32 x = vf32_load_part(from, count);
    vu16_half_store(to, half == BV_F16 ? vf32_to_f16(x) : vf32_to_bf16(x), count);
}

static void narrow(bv_type half, const void *from, int64_t count, void *to) {
    for (int64_t i = 0; i < count; i += V_LANES)
        narrow_vector(half, (const char *)from + 4 * i, count - i, (char *)to + 2 * i);
}

/* For short rows, where a call to memcpy would cost more than the copy. */
static void copy_rows(const void *from, int64_t from_stride, int64_t rows, int64_t bytes, void *to,
                      int64_t to_stride) {
    for (int64_t r = 0; r < rows; r++) {
        const char *source = (const char *)from + r * from_stride;
        char *target = (char *)to + r * to_stride;
        if (bytes < V_BYTES) {
            vu8_store_short(target, vu8_load_short(source, bytes), bytes);
            continue;
        }
        for (int64_t at = 0; at < bytes; at += V_BYTES) {
            const int64_t within = bv_min(at, bytes - V_BYTES); /* the last vector overlaps */
            vu8_store(target + within, vu8_load(source + within));
        }
    }
}

BV_INLINE void transpose_square(const char *from, int64_t from_stride, int64_t rows,
                                int64_t columns, char *to, int64_t to_stride) {
    vf32 square[V_LANES];
    BV_UNROLL
    for (int r = 0; r < V_LANES; r++)
        square[r] = r < rows ? vf32_load_part(from + r * from_stride, columns) : vf32_splat(0);
    vf32_transpose(square);
    BV_UNROLL
    for (int c = 0; c < V_LANES; c++)
        if (c < columns)
            vf32_store_part(to + c * to_stride, square[c], rows);
}

/* How many elements before a run of `count` its squares should start, to be aligned. That costs one
 * more of them. */
static int64_t skew_of(const void *run, int64_t stride, int64_t count) {
    return stride % V_BYTES == 0 && count >= 3 * V_LANES ? (uintptr_t)run % V_BYTES / 4 : 0;
}

static void transpose(const void *from, int64_t from_stride, int64_t rows, int64_t columns,
                      void *to, int64_t to_stride) {
    /* The inner loop follows the lines of the side with the longer stride, since those are the ones
     * that evict each other. A last square overlaps its neighbour if it can. */
    const bool along_source = llabs(from_stride) > llabs(to_stride);
    const int64_t skew =
        along_source ? skew_of(from, from_stride, columns) : skew_of(to, to_stride, rows);
    for (int64_t outer = 0; outer < (along_source ? rows : columns); outer += V_LANES)
        for (int64_t inner = -skew; inner < (along_source ? columns : rows); inner += V_LANES) {
            const int64_t r = bv_max(0, bv_min(along_source ? outer : inner, rows - V_LANES));
            const int64_t c = bv_max(0, bv_min(along_source ? inner : outer, columns - V_LANES));
            const char *source = (const char *)from + r * from_stride + 4 * c;
            char *target = (char *)to + c * to_stride + 4 * r;
            if (rows >= V_LANES && columns >= V_LANES)
                transpose_square(source, from_stride, V_LANES, V_LANES, target, to_stride);
            else
                transpose_square(source, from_stride, rows, columns, target, to_stride);
        }
}

const bv_copy_kernels BV_TIERED(bv_copy_kernels) = {widen, narrow, copy_rows, transpose};

/* The epilogue on a few vectors of sums, for the kernels that end with it. */
#ifndef BEVEL_QUANTIZED_KERNELS_QGEMM_EPILOGUE_H
#define BEVEL_QUANTIZED_KERNELS_QGEMM_EPILOGUE_H

#include "quantized/kernels/qgemm.h"

#include "simd/codes.h"
#include "simd/parts.h"

/* `x`, worked out here: the compiler may not put that off until its first use. */
BV_INLINE vf32 vf32_now(vf32 x) {
#if defined(__aarch64__)
    __asm__ volatile("" : "+w"(x));
#else
    __asm__ volatile("" : "+v"(x));
#endif
    return x;
}

/* `finish` for an epilogue that has extras. */
void BV_TIERED(bv_finish_with_extras)(const bv_qgemm_epilogue *epilogue, const bv_raw_sums *raw);
/* Likewise `multiply_and_finish`. */
void BV_TIERED(bv_multiply_with_extras)(const bv_gemm_strip *strip,
                                        const bv_qgemm_epilogue *epilogue,
                                        const bv_raw_sums *place);

/* The line may lie past the end. */
BV_INLINE void prefetch_line(const void *base, int64_t offset) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    __builtin_prefetch((const void *)((uintptr_t)base + offset));
}

/* Other layers have pushed them out of cache, and a strip cannot start without them. */
BV_INLINE void prefetch_next_terms(const bv_qgemm_epilogue *e, int64_t column) {
    const int64_t strip_bytes = V_REGISTERS / 8 * (int64_t)V_BYTES;
    for (int64_t at = 4 * column + strip_bytes; at < 4 * column + 2 * strip_bytes;
         at += BV_CACHE_LINE) {
        prefetch_line(e->columns.sums, at);
        prefetch_line(e->columns.scales, at);
        prefetch_line(e->columns.bias, at);
        if (e->residual.scales)
            prefetch_line(e->residual.scales, at);
    }
}

/* For a fused tile at the last part of a deep strip. */
BV_INLINE void add_earlier_sums(const bv_gemm_strip *strip, int64_t row, int rows, int vectors,
                                vu32 sums[][V_REGISTERS / 8]) {
    if (!strip->accumulate)
        return;
    BV_UNROLL
    for (int i = 0; i < rows * vectors; i++)
        sums[i / vectors][i % vectors] += vu32_load(
            (char *)strip->c + (row + i / vectors) * strip->c_stride + i % vectors * V_BYTES);
}

enum { MOST_VECTORS = 8 /* of a tile */, RESIDUAL_ROWS_AHEAD = 12 };

/* What a strip's rows have in common, worked out once. The columns' zero points are left out. */
typedef struct strip_terms {
    vu32 starts[4]; /* what a raw sum needs added */
    vf32 scales[4], bias[4], residual_scales[4];
    vf32 low, high; /* in steps for an 8-bit output */
} strip_terms;

BV_INLINE void scale_terms(const bv_column_terms *columns, const bv_row_terms *row, int64_t column,
                           int vectors, strip_terms *terms) {
    BV_UNROLL
    for (int v = 0; v < vectors; v++) {
        const int64_t n = column + v * V_LANES;
        terms->starts[v] = -row->zero_point * vu32_load(columns->sums + n);
        terms->scales[v] = row->scale * vf32_load(columns->scales + n);
        terms->bias[v] = vf32_load(columns->bias + n);
    }
}

BV_INLINE void set_residual_scales(const bv_qresidual *residual, int64_t column, int vectors,
                                   strip_terms *terms) {
    BV_UNROLL
    for (int v = 0; v < vectors; v++)
        terms->residual_scales[v] = residual->scales
                                        ? vf32_load(residual->scales + column + v * V_LANES)
                                        : vf32_splat(residual->scale);
}

/* Scaling keeps the order of values, so clamping may wait until they are steps. Then it also keeps
 * them within what rounding can take. */
BV_INLINE void set_bounds(const bv_qgemm_epilogue *epilogue, bv_type type, strip_terms *terms) {
    float low = epilogue->low, high = epilogue->high;
    if (type == BV_U8) {
        low *= epilogue->inverse_scale;
        high = high * epilogue->inverse_scale < 256 ? high * epilogue->inverse_scale : 256;
    }
    terms->low = vf32_splat(low);
    terms->high = vf32_splat(high);
}

/* Each value goes through a long chain of steps. Taking a step for all the vectors before the next
 * keeps the processor from waiting for any one. Vector i is of row i / vectors. */
BV_INLINE void to_values(const strip_terms *terms, const vu32 *sums, int count, int vectors,
                         vf32 *y) {
    BV_UNROLL
    for (int i = 0; i < count; i++)
        y[i] = vf32_now(vf32_from_i32((vi32)sums[i]));
    BV_UNROLL
    for (int i = 0; i < count; i++)
        y[i] = vf32_now(y[i] * terms->scales[i % vectors]);
    BV_UNROLL
    for (int i = 0; i < count; i++)
        y[i] = vf32_now(y[i] + terms->bias[i % vectors]);
}

BV_INLINE void clamp_values(const strip_terms *terms, int count, vf32 *y) {
    BV_UNROLL
    for (int i = 0; i < count; i++)
        y[i] = vf32_min(terms->high, vf32_max(terms->low, y[i]));
}

BV_INLINE void to_steps(const bv_qgemm_epilogue *epilogue, const strip_terms *terms, int count,
                        vf32 *y) {
    BV_UNROLL
    for (int i = 0; i < count; i++)
        y[i] = vf32_now(y[i] * epilogue->inverse_scale);
    if (!epilogue->clamp_is_idle)
        clamp_values(terms, count, y);
}

BV_INLINE void add_residual(const bv_qgemm_epilogue *epilogue, const strip_terms *terms, int64_t at,
                            int64_t columns, int vectors, vf32 *y) {
    const bv_qresidual *residual = &epilogue->residual;
    const uint8_t *codes = residual->codes + at;
    /* A strip has a line of each row, which no processor sees coming. */
    bv_prefetch_step(
        &(bv_prefetcher){(uintptr_t)codes + RESIDUAL_ROWS_AHEAD * epilogue->out_stride, 0});
    /* Under this exponent a code is the float 2^23 + code, which saves converting it. */
    const int32_t bits = (int32_t)bv_float_bits(0x1p23F) | residual->flip;
    const float zero = 0x1p23F + (float)residual->zero_point;
    BV_UNROLL
    for (int v = 0; v < vectors; v++) {
        const vi32 lanes = v + 1 < vectors
                               ? vi32_load_u8(codes + v * V_LANES)
                               : vi32_load_u8_part(codes + v * V_LANES, columns - v * V_LANES);
        y[v] += ((vf32)(lanes ^ bits) - zero) * terms->residual_scales[v];
    }
}

BV_INLINE void store_codes(const bv_qgemm_epilogue *epilogue, const vf32 *y, int rows, int vectors,
                           int64_t at, int64_t columns) {
    /* Two rows share a vector, where that does not make storing them slow. */
    const bool shared = vectors <= 2 && (V_MASKS_BYTES || columns == 2 * V_LANES);
    BV_UNROLL
    for (int r = 0; r < rows; r++) {
        if (shared && r % 2)
            continue;
        const bool halves = shared && r + 1 < rows;
        vf32 steps[4] = {0};
        BV_UNROLL
        for (int v = 0; v < 4; v++)
            if (halves ? v % 2 < vectors : v < vectors)
                steps[v] = y[r * vectors + (halves ? v / 2 * vectors + v % 2 : v)];
        const vu8 codes = vu8_unspread_32(vu8_round_pack(steps, (int16_t)epilogue->zero_point)) ^
                          bv_flip_of(epilogue->type);
        char *out = epilogue->out + at + r * epilogue->out_stride;
        if (halves)
            vu8_store_halves(out, out + epilogue->out_stride, codes, columns);
        else
            vu8_store_some(out, codes, columns);
    }
}

#endif

/* The output stage on a few vectors of sums, for the kernels that end with it. */
#ifndef BEVEL_QUANTIZED_OUTPUT_TILE_H
#define BEVEL_QUANTIZED_OUTPUT_TILE_H

#include "quantized/layer_kernels.h"
#include "simd/many_variants.h"

#include "simd/codes.h"

/* What a strip's rows have in common, worked out once. The columns' zero points are left out. */
typedef struct strip_terms {
    vu32 offsets[4];
    vf32 scales[4], bias[4];
    vf32 low, high; /* in steps for an 8-bit output */
} strip_terms;

BV_INLINE void scale_terms(const bv_column_terms *columns, const bv_row_terms *row, int64_t column,
                           int vectors, strip_terms *terms) {
    BV_UNROLL
    for (int v = 0; v < vectors; v++) {
        const int64_t n = column + v * V_LANES;
        terms->offsets[v] = row->zero_point * vu32_load(columns->sums + n);
        terms->scales[v] = row->scale * vf32_load(columns->scales + n);
        terms->bias[v] = vf32_load(columns->bias + n);
    }
}

/* Scaling keeps the order of values, so clamping may wait until they are steps. Then it also keeps
 * them within what rounding can take. */
BV_INLINE void set_bounds(const bv_output_stage *stage, bv_type type, strip_terms *terms) {
    float low = stage->low, high = stage->high;
    if (type == BV_U8) {
        low *= stage->inverse_scale;
        high = high * stage->inverse_scale < 256 ? high * stage->inverse_scale : 256;
    }
    terms->low = vf32_splat(low);
    terms->high = vf32_splat(high);
}

/* Each value goes through a long chain of steps. Taking a step for all the vectors before the next
 * keeps the processor from waiting for any one. Vector i is of row i / vectors. */
BV_INLINE void to_values(const strip_terms *terms, const vu32 *raw, int count, int vectors,
                         vf32 *y) {
    BV_UNROLL
    for (int i = 0; i < count; i++)
        y[i] = vf32_now(vf32_from_i32((vi32)(raw[i] - terms->offsets[i % vectors])));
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

BV_INLINE void to_steps(const bv_output_stage *stage, const strip_terms *terms, int count,
                        vf32 *y) {
    BV_UNROLL
    for (int i = 0; i < count; i++)
        y[i] = vf32_now(y[i] * stage->inverse_scale);
    if (!stage->clamp_is_idle)
        clamp_values(terms, count, y);
}

#endif

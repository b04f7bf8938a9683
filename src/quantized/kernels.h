/* The kernels of the quantized family.
 *
 * They think in uint8. An int8 code is its uint8 twin with the top bit flipped and a zero point 128
 * lower, so kernels take zero points in [0, 255] and a `flip` that is XORed into stored codes. */
#ifndef BEVEL_QUANTIZED_KERNELS_H
#define BEVEL_QUANTIZED_KERNELS_H

#include "core/types.h"

static inline uint8_t bv_flip_of(bv_type codes) { return codes == BV_I8 ? 0x80 : 0; }

/* The parameters of a run of elements. */
typedef struct bv_affine {
    const float *scales;
    const int32_t *zero_points;
    bool per_element; /* otherwise the first of each serves the whole run */
    bool divide;      /* ONNX's rounding */
    uint8_t flip;
} bv_affine;

/* Always includes 0. The bounds mean nothing unless `finite`. */
typedef struct bv_range {
    float low, high;
    bool finite;
} bv_range;

/* What turns the raw sums of a matrix kernel into those of a layer:
 *     sum = raw - row.zero_point * column_sum - column_zero_point * row.centred_sum
 * with zero points as the kernel sees them, modulo 2^32. */
typedef struct bv_row_terms {
    float scale;
    uint32_t zero_point;
    uint32_t centred_sum; /* of code - zero point over the row */
} bv_row_terms;

/* Each array is padded to whole strips. */
typedef struct bv_column_terms {
    const uint32_t *sums;
    const uint32_t *zero_points; /* NULL if all are 0 */
    const float *scales, *bias;
} bv_column_terms;

typedef struct bv_output_stage {
    bv_column_terms columns;
    bv_type type; /* BV_I32, BV_F32, BV_U8 or BV_I8 */
    bool relu;
    float inverse_scale; /* these two for 8-bit outputs */
    int32_t zero_point;
    char *out;
    int64_t out_stride; /* in elements */
} bv_output_stage;

/* Raw sums, and where in the output they belong. */
typedef struct bv_raw_sums {
    const uint32_t *sums;
    int64_t stride; /* a multiple of the vector width, like `column` */
    int64_t row, rows, column, columns;
    const bv_row_terms *row_terms;
} bv_raw_sums;

typedef struct bv_quantized_kernels {
    void (*quantize)(const float *x, int64_t count, const bv_affine *affine, uint8_t *codes);
    void (*dequantize)(const uint8_t *codes, int64_t count, const bv_affine *affine, float *x);
    bv_range (*range)(const float *x, int64_t count);
    /* Widens lows[i] and highs[i] to cover x[i]. Returns whether x is all finite. */
    bool (*cover)(const float *x, int64_t count, float *lows, float *highs);
    /* to = from ^ flip, which may be in place. */
    void (*flip_codes)(const uint8_t *from, int64_t count, uint8_t flip, uint8_t *to);
    /* The sum of codes ^ flip, modulo 2^32. */
    uint32_t (*sum_codes)(const uint8_t *codes, int64_t count, uint8_t flip);
    void (*finish)(const bv_output_stage *stage, const bv_raw_sums *raw);
} bv_quantized_kernels;

#endif

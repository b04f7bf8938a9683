/* The kernels on either side of the microkernel: im2col into A, and the epilogue that turns raw
 * sums into a layer's output. They work on uint8, and flip the top bit of int8. */
#ifndef BEVEL_QUANTIZED_KERNELS_QGEMM_H
#define BEVEL_QUANTIZED_KERNELS_QGEMM_H

#include <stdatomic.h>

#include "dense/activation.h"
#include "gemm/microkernel.h"
#include "quantized/kernels/quantize.h"

/* What turns the raw sums of a microkernel into those of a layer:
 *     sum = raw - row.zero_point * column_sum - column_zero_point * row.sum
 * with codes and zero points as the kernel sees them, modulo 2^32. */
typedef struct bv_row_terms {
    float scale;
    uint32_t zero_point;
    uint32_t sum; /* of the row's codes */
} bv_row_terms;

/* Each array has bv_padded_columns entries. */
typedef struct bv_column_terms {
    const uint32_t *sums;        /* of code - zero point over the column */
    const uint32_t *zero_points; /* NULL if all are 0 */
    const float *scales, *bias;
    float largest_scale, largest_bias; /* in magnitude; the latter is infinite for a NaN */
} bv_column_terms;

/* Room for a whole strip from any column. */
static inline int64_t bv_padded_columns(int64_t columns) { return bv_round_up(columns, 16) + 64; }

/* In the layout of the output, to which its values are added. */
typedef struct bv_qresidual {
    const uint8_t *codes; /* or NULL */
    const float *floats;  /* or NULL. They may be the output itself */
    float scale;
    const float *scales; /* for each column, instead; or NULL */
    int32_t zero_point;
    uint8_t flip;
} bv_qresidual;

/* What networks add to the epilogue, which then is
 *     clamp(after(activation(value) + residual))
 * with fused multiply-adds for the bias and for a residual of codes.
 * The arrays have bv_padded_columns entries, and take the place of single qparams. */
typedef struct bv_qgemm_extras {
    bv_activation activation, after;
    const int32_t *residual_zero_points; /* for codes, which must have `scales` too */
    const float *inverse_scales;         /* these two for 8-bit outputs */
    const int32_t *zero_points;
} bv_qgemm_extras;

/* Codes cannot hold NaN or infinity, so an image whose values had one gets a mark instead. */
typedef struct bv_marks {
    atomic_bool *images;
    int64_t image_rows;
} bv_marks;

static inline void bv_mark_row(bv_marks marks, int64_t row) {
    atomic_store_explicit(&marks.images[row / marks.image_rows], true, memory_order_relaxed);
}

typedef struct bv_qgemm_epilogue {
    bv_column_terms columns;
    bv_qresidual residual;
    bv_type type;        /* BV_I32, BV_F32, BV_U8 or BV_I8 */
    float low, high;     /* the clamp; sums take only a `low` of 0 */
    float inverse_scale; /* these two for 8-bit outputs */
    int32_t zero_point;
    bool clamp_is_idle; /* it spans all that the output can hold, and no code has 2^31 steps */
    const bv_qgemm_extras *extras; /* or NULL. Floats in the residual need them */
    bv_marks marks;                /* where those floats end in codes */
    char *out;
    int64_t out_stride; /* in elements */
} bv_qgemm_epilogue;

/* Raw sums of a strip, and where in the output they belong. */
typedef struct bv_raw_sums {
    const uint32_t *sums;
    int64_t stride;
    int64_t row, rows, column, columns;
    const bv_row_terms *row_terms;
    bool uniform; /* they differ only in their sums; if nothing needs those, one is enough */
} bv_raw_sums;

/* Runs of bytes on their way to the rows of A. */
typedef struct bv_gather_runs {
    const uint8_t *from, *end; /* anything from `from` up to `end` may be read */
    int64_t from_stride, rows, bytes;
    int64_t more, more_stride; /* further runs for each row, which follow each other in A */
    uint8_t flip;
    bool widen; /* to int16 */
    char *to;
    int64_t to_stride;
} bv_gather_runs;

typedef struct bv_qgemm_kernels {
    void (*finish)(const bv_qgemm_epilogue *epilogue, const bv_raw_sums *raw);
    /* Copies from ^ flip, and may spill a cache line past the end of each run. */
    void (*gather)(const bv_gather_runs *runs);
} bv_qgemm_kernels;

static inline bool bv_extras_can_fuse(const bv_qgemm_epilogue *e) {
    const bv_activation_kind first = e->extras->activation.kind;
    return (first == BV_ACTIVATION_NONE || first == BV_ACTIVATION_HARD_SWISH) &&
           e->extras->after.kind == BV_ACTIVATION_NONE && !e->columns.zero_points;
}

/* The microkernel and `finish` at once: for whole tiles with the extras above, or without any for
 * static codes in and out. Of `place` it reads all but the sums. */
typedef struct bv_qgemm_fused_kernel {
    void (*multiply_and_finish)(const bv_gemm_strip *strip, const bv_qgemm_epilogue *epilogue,
                                const bv_raw_sums *place);
} bv_qgemm_fused_kernel;

#endif

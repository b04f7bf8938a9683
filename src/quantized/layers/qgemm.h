/* The quantized product that linear layers, convolutions and matmul share: 8-bit rows times packed
 * int8 weights on the matrix driver, with zero points, bias, residual, clamp and requantizing in
 * its epilogue. */
#ifndef BEVEL_QUANTIZED_LAYERS_QGEMM_H
#define BEVEL_QUANTIZED_LAYERS_QGEMM_H

#include "bevel/quantized.h"
#include "core/cpu.h"
#include "gemm/gemm.h"
#include "gemm/int8_weights.h"
#include "quantized/choose.h"
#include "quantized/kernels/qgemm.h"
#include "quantized/kernels/rounding.h"

/* An operand's type, and its scale and zero point if that is 8-bit. */
typedef struct bv_qgemm_operand {
    bv_type type;
    bv_qparams qparams;
} bv_qgemm_operand;

typedef struct bv_qgemm_options {
    bv_qgemm_operand x;        /* BV_F32 is quantized dynamically, a row or an image at a time */
    bv_qgemm_operand residual; /* of type 0 for none */
    bv_qgemm_operand out;      /* 8-bit, BV_F32, or BV_I32 for the sums */
    float low, high;           /* the clamp */
    bool has_small_codes;      /* floats that are rounded over their own range get 7 bits */
    /* Both may be NULL, and must last as long as the plan. */
    const float *residual_scales; /* for each of bv_padded_columns */
    const bv_qgemm_extras *extras;
} bv_qgemm_options;

typedef struct bv_qgemm_plan {
    const bv_quantize_kernels *codes;
    const bv_qgemm_kernels *kernels;
    const bv_qgemm_fused_kernel *fused;        /* or NULL */
    const bv_small_codes_kernels *small_codes; /* or NULL */
    const bv_microkernel *microkernel;
    uint8_t x_flip, a_flip; /* 0x80 where x is int8, and where the microkernel takes A as int8 */
    bool dynamic, has_float_residual;
    bv_qparams x_qparams;       /* unless it is dynamic */
    int top_code;               /* of floats that are rounded over their own range */
    bv_qgemm_epilogue epilogue; /* without its operands */
    bv_gemm_plan gemm;
} bv_qgemm_plan;

/* The first member of a layer's job, which the driver hands to the source and the epilogue. */
typedef struct bv_qgemm_job {
    const bv_qgemm_plan *plan;
    const uint8_t *x, *x_end;
    bv_qgemm_epilogue epilogue;
} bv_qgemm_job;

/* ---- Checks ---- */

/* The types that a static layer's output may have. */
static inline unsigned bv_static_outputs(const bevel_quantization *out_quantization) {
    return out_quantization ? BV_BYTES : BV_BYTES | BV_I32 | BV_FLOATS;
}

/* Every float is BV_F32 to a layer. `name` is that of `quantization`, which codes need. */
bevel_status bv_read_qgemm_operand(bevel_context *context, const bv_view *view,
                                   const bevel_quantization *quantization, const char *name,
                                   bv_qgemm_operand *operand);

/* Fills in all but the residual. */
bevel_status bv_read_qgemm_options(bevel_context *context, const bv_view *x,
                                   const bevel_quantization *x_quantization, const char *x_name,
                                   bool relu, const bv_view *out,
                                   const bevel_quantization *out_quantization,
                                   bv_qgemm_options *options);

/* ---- Plans ---- */

/* All but plan->gemm. An output's row has the columns of all groups. */
void bv_plan_qgemm(bv_tier_set tiers, const bv_int8_layout *weights, bv_column_terms columns,
                   const bv_qgemm_options *options, bv_qgemm_plan *plan);

/* The driver's job for x as a dense [rows][depth], which is multiplied in place if the microkernel
 * can take it so. A layer whose A is something else sets its own source. */
bv_gemm bv_qgemm_as_gemm(const bv_qgemm_plan *plan, const bv_int8_layout *weights, int64_t rows);

/* ---- Runs ---- */

static inline bv_qgemm_job bv_qgemm_job_of(const bv_qgemm_plan *plan, const void *x, int64_t count,
                                           const void *residual, void *out) {
    bv_qgemm_job job = {plan, x, count ? (const uint8_t *)x + count : x, plan->epilogue};
    if (plan->has_float_residual)
        job.epilogue.residual.floats = residual;
    else
        job.epilogue.residual.codes = residual;
    job.epilogue.out = out;
    return job;
}

/* Runs of x on their way to `rows` rows of A. The caller says where they come from. */
static inline bv_gather_runs bv_runs_to_a(const bv_qgemm_job *job, int64_t rows, char *a,
                                          int64_t a_stride) {
    return (bv_gather_runs){.end = job->x_end,
                            .rows = rows,
                            .flip = job->plan->x_flip ^ job->plan->a_flip,
                            .widen = job->plan->microkernel->a_size == 2,
                            .to = a,
                            .to_stride = a_stride};
}

/* Without the row's sum, which only weights with zero points need. */
static inline bv_row_terms bv_row_terms_of(bv_qparams qparams, uint8_t a_flip) {
    return (bv_row_terms){qparams.scale, (uint32_t)(qparams.zero_point - a_flip), 0};
}

/* Whether rows differ in their terms, which the source must then set. */
static inline bool bv_has_row_terms(const bv_qgemm_plan *plan) {
    return plan->dynamic || plan->epilogue.columns.zero_points;
}

/* For row `r` of a block, which is at `a` by now. */
void bv_set_row_terms(const bv_qgemm_plan *plan, const bv_gemm_block *block, int64_t r,
                      bv_qparams qparams, const char *a);

/* A source's work, for a matrix whose rows follow each other from `first`. */
void bv_qgemm_load_rows(const bv_qgemm_job *job, const bv_gemm_block *block, const uint8_t *first,
                        char *a, int64_t a_stride);

/* A source's work, for up to BV_MOST_RANGED_ROWS of floats that belong at row `r` of the block. A
 * dynamic plan gives each its own qparams. `workspace` has a byte for each float, and a cache line
 * more. Returns whether they are all finite. */
bool bv_round_into_a(const bv_qgemm_plan *plan, const bv_rounding_kernels *kernels,
                     const bv_gemm_block *block, int64_t r, bv_float_rows rows, void *workspace,
                     char *a, int64_t a_stride);

/* An epilogue's work, for a strip that belongs at `row` and `column` of the output. */
void bv_qgemm_finish(const bv_qgemm_plan *plan, const bv_qgemm_epilogue *epilogue,
                     const bv_gemm_block *block, int64_t row, int64_t column,
                     const bv_gemm_strip *strip);

#endif

/* The product of two quantized tensors. Each run packs `b`, in the layout that suits any codes. */
#ifndef BEVEL_QUANTIZED_LAYERS_MATMUL_H
#define BEVEL_QUANTIZED_LAYERS_MATMUL_H

#include "quantized/layers/qgemm.h"
#include "quantized/operands.h"

typedef struct bv_qmatmul_plan {
    bv_qgemm_plan qgemm;
    bv_int8_layout layout; /* of one matrix of b */
    int64_t a_count, b_matrices;
    bool b_transposed;           /* its matrices are [N][K] in memory, as attention's keys are */
    uint8_t b_flip;              /* to int8 */
    const char *ones;            /* a row of A, whose products are the sums of the columns */
    const int64_t *a_of_product; /* NULL where all the rows of a meet one b */
    bv_slot packed, column_sums, gemm_scratch;
    int64_t scratch;
} bv_qmatmul_plan;

/* With NumPy's rules for vectors and broadcasting. */
bevel_status bv_plan_qmatmul(bevel_context *context, const bv_view *a, const bv_view *b,
                             const bv_channel_qparams *b_qparams, const bv_qgemm_options *options,
                             bv_qmatmul_plan *plan);

/* The operands are dense, but for plan->b_transposed. */
void bv_run_qmatmul(bevel_context *context, const bv_qmatmul_plan *plan, const void *a,
                    const void *b, void *out, void *scratch);

#endif

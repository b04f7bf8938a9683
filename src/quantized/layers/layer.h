/* What linear layers, convolutions and matrix products share on top of the matrix driver. */
#ifndef BEVEL_QUANTIZED_LAYER_H
#define BEVEL_QUANTIZED_LAYER_H

#include "bevel/quantized.h"
#include "core/cpu.h"
#include "gemm/int8_weights.h"
#include "quantized/choose.h"
#include "quantized/kernels/layer.h"

/* A product of 8-bit rows with packed weights. */
typedef struct bv_layer_job {
    const bv_quantized_kernels *codes;
    const bv_layer_kernels *kernels;
    const bv_fused_kernel *fused; /* or NULL */
    const bv_int8_layout *weights;
    uint8_t kernel_flip; /* 0x80 where the matrix kernel takes A as int8 */

    const uint8_t *x, *x_end;
    uint8_t flip;
    bv_choice choice;
    bool dynamic; /* then rows have choices of their own */

    bv_output_stage stage;
} bv_layer_job;

bv_layer_job bv_layer_job_for(bv_tier_set tiers, const bv_int8_layout *weights,
                              bv_column_terms columns);

/* The same elements with dimension 1 moved to the end. */
bv_view bv_channels_last(const bv_view *view);

bevel_status bv_read_per_tensor(bevel_context *context, const bevel_quantization *quantization,
                                const char *name, const bv_view *codes, bv_choice *choice);

/* Sets the job's input to `x` in C order. */
bevel_status bv_layer_read(bevel_context *context, bv_layer_job *job, const bv_view *x);

/* The types that a static layer's output may have. */
static inline unsigned bv_static_outputs(const bevel_quantization *out_quantization) {
    return out_quantization ? BV_BYTES : BV_BYTES | BV_I32 | BV_FLOATS;
}

/* Sets the job's output to `out` in C order, which has the columns of all groups in each row. The
 * rest of the stage must be set by now. */
bevel_status bv_layer_write(bevel_context *context, bv_layer_job *job, const bv_view *out,
                            const bevel_quantization *out_quantization);

/* Runs of the input on their way to `rows` rows of A, but for where they come from. */
static inline bv_runs bv_layer_runs(const bv_layer_job *job, int64_t rows, char *a,
                                    int64_t a_stride) {
    return (bv_runs){.end = job->x_end,
                     .rows = rows,
                     .flip = job->flip ^ job->kernel_flip,
                     .widen = job->weights->gemm->kernel.a_size == 2,
                     .to = a,
                     .to_stride = a_stride};
}

/* The terms of a row whose sum nothing needs. */
static inline bv_row_terms bv_row_terms_of(bv_choice choice, uint8_t kernel_flip) {
    return (bv_row_terms){choice.scale, (uint32_t)(choice.zero_point - kernel_flip), 0};
}

/* Whether the sink needs a note on each row, or the job's own choice says it all. */
static inline bool bv_layer_notes_rows(const bv_layer_job *job) {
    return job->dynamic || job->stage.columns.zero_points;
}

/* Leaves the sink its note on row `r` of a block, which is in `a` by now. */
void bv_layer_note_row(const bv_layer_job *job, const bv_gemm_block *block, int64_t r,
                       bv_choice choice, const char *a);

/* A source for rows that lie one after another from `first`. */
void bv_layer_load_rows(const bv_layer_job *job, const bv_gemm_block *block, const uint8_t *first,
                        char *a, int64_t a_stride);

/* A multiplying sink, for a strip that belongs at `row` and `column` of `stage`. */
void bv_layer_finish(const bv_layer_job *job, const bv_output_stage *stage,
                     const bv_gemm_block *block, int64_t row, int64_t column,
                     const bv_gemm_strip *strip);

/* All but the source, the sink and their job. With `x_is_a`, the input is a dense [rows][depth],
 * and is multiplied where it lies if the kernel can take it so. */
bv_gemm bv_layer_gemm(const bv_layer_job *job, const void *packed, int64_t rows, bool x_is_a);

#endif

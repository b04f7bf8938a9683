#include "quantized/layers/layer.h"

#include "core/context.h"
#include "dispatch/fused_kernel.h"
#include "dispatch/layer_kernels.h"
#include "dispatch/quantized_kernels.h"
#include "quantized/parameters.h"

bv_layer_job bv_layer_job_for(bv_tier_set tiers, const bv_int8_layout *weights,
                              bv_column_terms columns) {
    return (bv_layer_job){.codes = bv_quantized_kernels_for(tiers),
                          .kernels = bv_layer_kernels_for(tiers),
                          .fused = weights->gemm->is_vnni ? bv_fused_kernel_for(tiers) : NULL,
                          .weights = weights,
                          .kernel_flip = weights->gemm->signed_a ? 0x80 : 0,
                          .stage = {.columns = columns, .low = -INFINITY, .high = INFINITY}};
}

bv_view bv_channels_last(const bv_view *view) {
    bv_view moved = *view;
    for (int d = 1; d < view->ndim; d++) {
        const int from = d + 1 < view->ndim ? d + 1 : 1;
        moved.shape[d] = view->shape[from];
        moved.strides[d] = view->strides[from];
    }
    return moved;
}

bevel_status bv_read_per_tensor(bevel_context *context, const bevel_quantization *quantization,
                                const char *name, const bv_view *codes, bv_choice *choice) {
    bv_parameters parameters;
    BV_TRY(bv_read_parameters(context, quantization, name, codes, &parameters));
    if (parameters.axis != BV_NO_AXIS)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "%s is quantized per channel, expected one scale for the tensor",
                       codes->name);
    *choice = (bv_choice){parameters.scales[0], parameters.zero_points[0]};
    return BEVEL_OK;
}

bevel_status bv_layer_read(bevel_context *context, bv_layer_job *job, const bv_view *x) {
    BV_TRY(bv_read(context, x, x->type, &job->x));
    job->x_end = job->x + x->count;
    job->flip = bv_flip_of(x->type);
    return BEVEL_OK;
}

static bool saturation_suffices(const bv_output_stage *stage, float x_scale) {
    const float largest = 0x1p31F * (x_scale * stage->columns.largest_scale) +
                          stage->columns.largest_bias + 255 * stage->residual.scale;
    const float inverse = stage->inverse_scale;
    return largest * inverse < 0x1p31F &&
           bv_to_code(stage->low * inverse, stage->zero_point, 0) == 0 &&
           bv_to_code(stage->high * inverse, stage->zero_point, 0) == 255;
}

bevel_status bv_layer_write(bevel_context *context, bv_layer_job *job, const bv_view *out,
                            const bevel_quantization *out_quantization) {
    bv_output_stage *stage = &job->stage;
    if (out->type & BV_BYTES) {
        if (!out_quantization)
            return BV_FAIL(context, BEVEL_ERROR_VALUE,
                           "an 8-bit output needs its scale and zero point");
        bv_choice choice;
        BV_TRY(bv_read_per_tensor(context, out_quantization, "out_quantization", out, &choice));
        stage->inverse_scale = 1 / choice.scale;
        stage->zero_point = choice.zero_point;
        stage->clamp_is_idle = saturation_suffices(stage, job->choice.scale);
    } else {
        stage->clamp_is_idle = stage->low == -INFINITY && stage->high == INFINITY;
    }
    stage->type = out->type & BV_FLOATS ? BV_F32 : out->type;
    stage->out_stride = job->weights->groups * job->weights->columns;
    return bv_write(context, out, stage->type, &stage->out);
}

void bv_layer_note_row(const bv_layer_job *job, const bv_gemm_block *block, int64_t r,
                       bv_choice choice, const char *a) {
    bv_row_terms terms = bv_row_terms_of(choice, job->kernel_flip);
    if (job->stage.columns.zero_points) /* widening adds only bytes of 0 */
        terms.sum = job->codes->sum_codes((const uint8_t *)a,
                                          block->depth * job->weights->gemm->kernel.a_size,
                                          job->kernel_flip) -
                    (uint32_t)block->depth * job->kernel_flip;
    ((bv_row_terms *)block->row_notes)[r] = terms;
}

void bv_layer_load_rows(const bv_layer_job *job, const bv_gemm_block *block, const uint8_t *first,
                        char *a, int64_t a_stride) {
    bv_runs runs = bv_layer_runs(job, block->rows, a, a_stride);
    runs.from = first + block->row * block->depth;
    runs.from_stride = runs.bytes = block->depth;
    job->kernels->gather(&runs);
    for (int64_t r = 0; r < block->rows && bv_layer_notes_rows(job); r++)
        bv_layer_note_row(job, block, r, job->choice, a + r * a_stride);
}

static bool fuses(const bv_layer_job *job) { return job->fused && job->stage.type & BV_BYTES; }

void bv_layer_finish(const bv_layer_job *job, const bv_output_stage *stage,
                     const bv_gemm_block *block, int64_t row, int64_t column,
                     const bv_gemm_strip *strip) {
    const bv_row_terms shared = bv_row_terms_of(job->choice, job->kernel_flip);
    const bv_raw_sums raw = {.sums = strip->c,
                             .stride = job->weights->gemm->kernel.tile_columns,
                             .row = row,
                             .rows = block->rows,
                             .column = column,
                             .columns = strip->columns,
                             .row_terms = bv_layer_notes_rows(job) ? block->row_notes : &shared,
                             .uniform = !job->dynamic};
    if (fuses(job) && !strip->accumulate) {
        job->fused->multiply_to_codes(strip, stage, &raw);
        return;
    }
    job->weights->gemm->kernel.multiply(strip);
    job->kernels->finish(stage, &raw);
}

bv_gemm bv_layer_gemm(const bv_layer_job *job, const void *packed, int64_t rows, bool x_is_a) {
    const bv_int8_layout *weights = job->weights;
    const bv_gemm_kernel *kernel = &weights->gemm->kernel;
    const int64_t depth = weights->depth, overhang = bv_round_up(depth, kernel->k_step) - depth;
    const bool ready = x_is_a && depth > 0 && kernel->a_size == 1 &&
                       job->flip == job->kernel_flip && !bv_layer_notes_rows(job);
    return (bv_gemm){.kernel = kernel,
                     .groups = weights->groups,
                     .rows = rows,
                     .columns = weights->columns,
                     .depth = depth,
                     .packed_b = packed,
                     .strip_bytes = weights->strip_bytes,
                     .cheap_source = !job->dynamic,
                     .skips_c = fuses(job),
                     .unpadded_a = true,
                     .ready_a = (const char *)job->x,
                     .ready_stride = depth,
                     .ready_rows = ready ? rows - bv_ceil_div(overhang, depth) : 0,
                     .row_note_size = sizeof(bv_row_terms)};
}

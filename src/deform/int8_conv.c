#include "deform/int8_conv.h"

#include "core/context.h"
#include "dispatch/bilinear_rows_kernel.h"
#include "dispatch/rounding_kernels.h"

enum { SAMPLED_FLOATS = 3 << 10 }; /* at a time, so that they stay in L1 until they are rounded */

typedef struct deform_job {
    bv_qgemm_job qgemm;
    const bv_int8_deform_plan *plan;
    bv_bilinear_rows rows;
    const float *factors; /* [groups][depth] */
} deform_job;

/* A group's channels may lie in several offset groups. */
static void sample_rows(const deform_job *job, int64_t group, int64_t pixel, int64_t pixels,
                        float *to) {
    const bv_float_conv *conv = &job->plan->conv;
    const int64_t channels = conv->in_channels / conv->groups, taps = bv_conv_taps(conv);
    const int64_t each = conv->in_channels / job->plan->offset_groups;
    bv_bilinear_block block = {pixel, pixels,          0,       taps, group * channels, 0,
                               to,    taps * channels, channels};
    for (const int64_t end = block.channel + channels; block.channel < end;
         block.channel += block.channels, block.to += block.channels) {
        block.channels = bv_min(end - block.channel, each - block.channel % each);
        job->plan->sampler->sample(&job->rows, &block);
    }
}

static void sample_and_round(const void *argument, const bv_gemm_block *block, char *a,
                             int64_t a_stride) {
    const deform_job *job = argument;
    const bv_int8_deform_plan *plan = job->plan;
    float *samples = block->workspace;
    bv_float_rows rows = {.x = samples,
                          .channels = block->depth,
                          .stride = block->depth,
                          .factors = job->factors + block->product * block->depth};
    for (int64_t r = 0; r < block->rows; r += rows.rows) {
        rows.rows = bv_min(plan->sampled_rows, block->rows - r);
        sample_rows(job, block->product, block->row + r, rows.rows, samples);
        if (!bv_round_into_a(&plan->qgemm, plan->rounding, block, r, rows,
                             samples + plan->sampled_rows * block->depth, a, a_stride))
            for (int64_t i = r; i < r + rows.rows; i++)
                if (isnan(((const bv_row_terms *)block->row_terms)[i].scale))
                    bv_mark_row(job->qgemm.epilogue.marks, block->row + i);
    }
}

void bv_plan_int8_deform(const bevel_context *context, const bv_float_conv *conv,
                         int64_t offset_groups, const bevel_linear *matrix,
                         const bv_qgemm_options *options, bv_int8_deform_plan *plan) {
    const int64_t depth = matrix->in_features;
    BV_ASSERT(options->x.type == BV_F32 && depth > 0);
    *plan = (bv_int8_deform_plan){.conv = *conv,
                                  .matrix = matrix,
                                  .offset_groups = offset_groups,
                                  .sampler = bv_bilinear_rows_kernel_for(matrix->tiers),
                                  .rounding = bv_rounding_kernels_for(matrix->tiers),
                                  .sampled_rows =
                                      bv_clamp(SAMPLED_FLOATS / depth, 1, BV_MOST_RANGED_ROWS)};
    bv_plan_qgemm(matrix->tiers, &matrix->weights, matrix->columns, options, &plan->qgemm);
    bv_gemm gemm = bv_qgemm_as_gemm(&plan->qgemm, &matrix->weights, bv_conv_pixels(conv));
    gemm.a.source = sample_and_round;
    gemm.workspace_bytes =
        plan->sampled_rows * depth * (int64_t)(sizeof(float) + 1) + BV_CACHE_LINE;
    bv_plan_gemm(context, &gemm, &plan->qgemm.gemm);
    plan->zeros = bv_reserve(&plan->scratch, conv->in_channels / conv->groups, sizeof(float));
    plan->factors =
        bv_reserve(&plan->scratch, conv->groups * depth + BV_ROUNDING_PADDING, sizeof(float));
    plan->product = bv_reserve(&plan->scratch, plan->qgemm.gemm.scratch, 1);
}

static void fill_factors(const bv_float_conv *conv, const float *given, float *to) {
    const int64_t channels = conv->in_channels / conv->groups;
    for (int64_t first = 0; first < conv->in_channels; first += channels)
        for (int64_t tap = 0; tap < bv_conv_taps(conv); tap++)
            for (int64_t c = first; c < first + channels; c++)
                *to++ = given ? given[c] : 1;
    memset(to, 0, BV_ROUNDING_PADDING * sizeof *to);
}

void bv_run_int8_deform(bevel_context *context, const bv_int8_deform_plan *plan,
                        const bv_int8_deform_operands *o, void *scratch) {
    const bv_float_conv *conv = &plan->conv;
    const float *zeros = memset(bv_slot_at(scratch, plan->zeros), 0, plan->zeros.bytes);
    float *factors = bv_slot_at(scratch, plan->factors);
    fill_factors(conv, o->factors, factors);
    deform_job job = {bv_qgemm_job_of(&plan->qgemm, NULL, 0, o->residual, o->out),
                      plan,
                      {conv, o->x, zeros, o->offsets, o->mask, plan->offset_groups},
                      factors};
    job.qgemm.epilogue.marks = (bv_marks){o->marks, conv->out[0] * conv->out[1]};
    bv_run_gemm(context, &plan->qgemm.gemm,
                (bv_gemm_operands){.packed_b = plan->matrix->packed, .job = &job},
                bv_slot_at(scratch, plan->product));
}

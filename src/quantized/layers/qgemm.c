#include "quantized/layers/qgemm.h"

#include "core/context.h"
#include "dispatch/qgemm_fused_kernel.h"
#include "dispatch/qgemm_kernels.h"
#include "dispatch/quantize_kernels.h"
#include "quantized/operands.h"

bevel_status bv_read_qgemm_operand(bevel_context *context, const bv_view *view,
                                   const bevel_quantization *quantization, const char *name,
                                   bv_qgemm_operand *operand) {
    *operand = (bv_qgemm_operand){.type = view->type & BV_FLOATS ? BV_F32 : view->type};
    if (!(view->type & BV_BYTES))
        return BEVEL_OK;
    bv_channel_qparams qparams;
    BV_TRY(bv_read_channel_qparams(context, quantization, name, view, &qparams));
    if (qparams.axis != BV_NO_AXIS)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "%s is quantized per channel, expected one scale for the tensor",
                       view->name);
    operand->qparams = bv_qparams_of(qparams.scales[0], qparams.zero_points[0], 0);
    return BEVEL_OK;
}

bevel_status bv_read_qgemm_options(bevel_context *context, const bv_view *x,
                                   const bevel_quantization *x_quantization, const char *x_name,
                                   bool relu, const bv_view *out,
                                   const bevel_quantization *out_quantization,
                                   bv_qgemm_options *options) {
    *options = (bv_qgemm_options){.low = relu ? 0 : -INFINITY, .high = INFINITY};
    BV_TRY(bv_read_qgemm_operand(context, x, x_quantization, x_name, &options->x));
    if (out->type & BV_BYTES && !out_quantization)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "an 8-bit output needs its scale and zero point");
    return bv_read_qgemm_operand(context, out, out_quantization, "out_quantization", &options->out);
}

/* ---- Plans ---- */

/* Whether packing to bytes does all that the clamp would, and no value can overflow on the way. */
static bool saturation_suffices(const bv_qgemm_epilogue *e, float x_scale) {
    float residual_scale = e->residual.scale;
    for (int64_t n = 0; e->residual.scales && n < e->out_stride; n++)
        residual_scale =
            e->residual.scales[n] > residual_scale ? e->residual.scales[n] : residual_scale;
    const float largest = 0x1p31F * (x_scale * e->columns.largest_scale) + e->columns.largest_bias +
                          255 * residual_scale;
    return largest * e->inverse_scale < 0x1p31F &&
           bv_to_code(e->low * e->inverse_scale, e->zero_point, 0) == 0 &&
           bv_to_code(e->high * e->inverse_scale, e->zero_point, 0) == 255;
}

static bv_qgemm_epilogue plan_epilogue(const bv_qgemm_options *options, bv_column_terms columns,
                                       int64_t out_stride) {
    const bv_qgemm_operand residual = options->residual, out = options->out;
    bv_qgemm_epilogue e = {.columns = columns,
                           .residual = {.scale = residual.qparams.scale,
                                        .scales = options->residual_scales,
                                        .zero_point = residual.qparams.zero_point,
                                        .flip = bv_flip_of(residual.type)},
                           .type = out.type,
                           .low = options->low,
                           .high = options->high,
                           .clamp_is_idle = options->low == -INFINITY && options->high == INFINITY,
                           .extras = options->extras,
                           .out_stride = out_stride};
    if (out.type & BV_BYTES && !e.extras) {
        e.inverse_scale = 1 / out.qparams.scale;
        e.zero_point = out.qparams.zero_point;
        e.clamp_is_idle =
            options->x.type != BV_F32 && saturation_suffices(&e, options->x.qparams.scale);
    }
    return e;
}

void bv_plan_qgemm(bv_tier_set tiers, const bv_int8_layout *weights, bv_column_terms columns,
                   const bv_qgemm_options *options, bv_qgemm_plan *plan) {
    plan->epilogue = plan_epilogue(options, columns, weights->groups * weights->columns);
    const bool fuses =
        weights->gemm->is_vnni &&
        (options->extras ? bv_extras_can_fuse(&plan->epilogue)
                         : options->out.type & BV_BYTES && options->x.type != BV_F32);
    plan->codes = bv_quantize_kernels_for(tiers);
    plan->kernels = bv_qgemm_kernels_for(tiers);
    plan->fused = fuses ? bv_qgemm_fused_kernel_for(tiers) : NULL;
    plan->small_codes = weights->small_codes;
    plan->top_code = options->has_small_codes ? INT8_MAX : UINT8_MAX;
    plan->microkernel = &weights->gemm->kernel;
    plan->x_flip = bv_flip_of(options->x.type);
    plan->a_flip = weights->gemm->signed_a ? 0x80 : 0;
    plan->dynamic = options->x.type == BV_F32;
    plan->has_float_residual = options->residual.type == BV_F32;
    plan->x_qparams = options->x.qparams;
}

static void load_x(const void *argument, const bv_gemm_block *block, char *a, int64_t a_stride) {
    const bv_qgemm_job *job = argument;
    bv_qgemm_load_rows(job, block, job->x, a, a_stride);
}

static void split_large_rows(const void *argument, const bv_gemm_block *block,
                             bv_gemm_strip *rows) {
    const bv_qgemm_job *job = argument;
    bv_split_large_rows(job->plan->small_codes, block, rows);
}

static void finish_group(const void *argument, const bv_gemm_block *block, int64_t column,
                         const bv_gemm_strip *strip) {
    const bv_qgemm_job *job = argument;
    bv_qgemm_finish(job->plan, &job->epilogue, block, block->row,
                    block->product * job->plan->gemm.gemm.columns + column, strip);
}

bv_gemm bv_qgemm_as_gemm(const bv_qgemm_plan *plan, const bv_int8_layout *weights, int64_t rows) {
    const bool x_is_a =
        plan->microkernel->a_size == 1 && plan->x_flip == plan->a_flip && !bv_has_row_terms(plan);
    bv_gemm gemm = {.kernel = plan->microkernel,
                    .products = weights->groups,
                    .rows = rows,
                    .columns = weights->columns,
                    .depth = weights->depth,
                    .a = {.source = x_is_a ? NULL : load_x,
                          .computes = plan->dynamic,
                          .row_term_bytes = sizeof(bv_row_terms),
                          .row_stride = weights->depth},
                    .b.strip_bytes = weights->strip_bytes,
                    .c = {.epilogue = finish_group, .in_registers = plan->fused != NULL}};
    if (plan->small_codes) {
        gemm.a.inspect = split_large_rows;
        bv_reserve_large_rows(&gemm);
    }
    return gemm;
}

/* ---- Runs ---- */

void bv_set_row_terms(const bv_qgemm_plan *plan, const bv_gemm_block *block, int64_t r,
                      bv_qparams qparams, const char *a) {
    bv_row_terms terms = bv_row_terms_of(qparams, plan->a_flip);
    if (plan->epilogue.columns.zero_points) /* widening adds only bytes of 0 */
        terms.sum = plan->codes->sum_codes((const uint8_t *)a,
                                           block->depth * plan->microkernel->a_size, plan->a_flip) -
                    (uint32_t)block->depth * plan->a_flip;
    ((bv_row_terms *)block->row_terms)[r] = terms;
}

void bv_qgemm_load_rows(const bv_qgemm_job *job, const bv_gemm_block *block, const uint8_t *first,
                        char *a, int64_t a_stride) {
    const bv_qgemm_plan *plan = job->plan;
    bv_gather_runs runs = bv_runs_to_a(job, block->rows, a, a_stride);
    runs.from = first + block->row * block->depth;
    runs.from_stride = runs.bytes = block->depth;
    plan->kernels->gather(&runs);
    for (int64_t r = 0; r < block->rows && bv_has_row_terms(plan); r++)
        bv_set_row_terms(plan, block, r, plan->x_qparams, a + r * a_stride);
}

bool bv_round_into_a(const bv_qgemm_plan *plan, const bv_rounding_kernels *kernels,
                     const bv_gemm_block *block, int64_t r, bv_float_rows rows, void *workspace,
                     char *a, int64_t a_stride) {
    const bool widens = plan->microkernel->a_size == 2;
    bv_qparams qparams[BV_MOST_RANGED_ROWS];
    bool finite = true;
    a += r * a_stride;
    rows.flip = plan->a_flip;
    rows.to = widens ? workspace : a;
    rows.to_stride = widens ? block->depth : a_stride;
    rows.to_end = rows.to + (rows.rows - 1) * rows.to_stride + block->depth + BV_CACHE_LINE;
    if (plan->dynamic)
        kernels->round_by_row(&rows, plan->top_code, qparams);
    else
        finite = kernels->round(&rows);
    if (widens)
        plan->kernels->gather(&(bv_gather_runs){rows.to, rows.to_end, block->depth, rows.rows,
                                                block->depth, .widen = true, .to = a,
                                                .to_stride = a_stride});
    for (int64_t i = 0; i < rows.rows && bv_has_row_terms(plan); i++) {
        const bv_qparams own = plan->dynamic ? qparams[i] : plan->x_qparams;
        bv_set_row_terms(plan, block, r + i, own, a + i * a_stride);
        finite &= !isnan(own.scale);
    }
    return finite;
}

void bv_qgemm_finish(const bv_qgemm_plan *plan, const bv_qgemm_epilogue *epilogue,
                     const bv_gemm_block *block, int64_t row, int64_t column,
                     const bv_gemm_strip *strip) {
    const bv_row_terms shared = bv_row_terms_of(plan->x_qparams, plan->a_flip);
    bv_raw_sums raw = {.sums = strip->c,
                       .stride = plan->microkernel->tile_columns,
                       .row = row,
                       .rows = block->rows,
                       .column = column,
                       .columns = strip->columns,
                       .row_terms = bv_has_row_terms(plan) ? block->row_terms : &shared,
                       .uniform = !plan->dynamic};
    const int64_t rows = strip->rows, tile_rows = plan->microkernel->tile_rows;
    const int64_t fused_rows = !plan->fused ? 0 : epilogue->extras ? rows - rows % tile_rows : rows;
    bv_gemm_strip rest = *strip;
    if (fused_rows > 0) {
        rest.rows = fused_rows;
        plan->fused->multiply_and_finish(&rest, epilogue, &raw);
        if (fused_rows == rows)
            return;
        rest.rows = raw.rows = rows - fused_rows;
        rest.a += fused_rows * rest.a_stride;
        rest.c = (char *)rest.c + fused_rows * rest.c_stride;
        rest.next_b = NULL;
        raw.sums = rest.c;
        raw.row += fused_rows;
        raw.row_terms += bv_has_row_terms(plan) ? fused_rows : 0;
    }
    plan->microkernel->multiply(&rest);
    if (plan->small_codes)
        bv_join_large_rows(block, strip);
    plan->kernels->finish(epilogue, &raw);
}

/* Running a bevel_linear. A dynamic layer quantizes its rows straight into the driver's A. */
#include "core/context.h"
#include "dispatch/qlinear_epilogue_kernel.h"
#include "dispatch/qlinear_fused_kernel.h"
#include "quantized/layers/linear_job.h"

/* Into row `r` of the block's A. */
static void quantize_row(const bv_qgemm_plan *plan, const bv_gemm_block *block, int64_t r,
                         const float *x, bv_qparams qparams, char *a) {
    const int64_t depth = block->depth;
    const bool widen = plan->microkernel->a_size == 2;
    const bv_qparams_run run = {
        .scales = &qparams.scale, .zero_points = &qparams.zero_point, .flip = plan->a_flip};
    uint8_t *codes = widen ? block->workspace : (uint8_t *)a;
    plan->codes->quantize(x, depth, &run, codes);
    if (widen)
        plan->kernels->gather(&(bv_gather_runs){.from = codes,
                                                .end = codes + depth + BV_CACHE_LINE,
                                                .rows = 1,
                                                .bytes = depth,
                                                .widen = true,
                                                .to = a});
    bv_set_row_terms(plan, block, r, qparams, a);
}

/* Range, qparams and rounding are one dependency chain, so short rows go several at a time. */
static void quantize_rows(const void *argument, const bv_gemm_block *block, char *a,
                          int64_t a_stride) {
    enum { MOST_ROWS = 16, MOST_FLOATS = 2 << 10 };
    const bv_qgemm_job *job = argument;
    const int64_t stride = ((const bv_qlinear_job *)argument)->plan->layer.x_stride;
    const int64_t depth = block->depth, most = bv_clamp(MOST_FLOATS / (depth + 1), 1, MOST_ROWS);
    for (int64_t first = 0; first < block->rows; first += most) {
        const int64_t rows = bv_min(most, block->rows - first);
        const float *x = (const float *)job->x + (block->row + first) * stride;
        bv_value_range ranges[MOST_ROWS];
        bv_qparams qparams[MOST_ROWS];
        for (int64_t r = 0; r < rows; r++)
            ranges[r] = job->plan->codes->range(x + r * stride, depth);
        for (int64_t r = 0; r < rows; r++)
            qparams[r] = bv_choose_dynamically(ranges[r]);
        for (int64_t r = 0; r < rows; r++)
            quantize_row(job->plan, block, first + r, x + r * stride, qparams[r],
                         a + (first + r) * a_stride);
    }
}

static void load_codes(const void *argument, const bv_gemm_block *block, char *a,
                       int64_t a_stride) {
    const bv_qlinear_job *job = argument;
    const bv_qgemm_plan *plan = job->qgemm.plan;
    bv_gather_runs runs = bv_runs_to_a(&job->qgemm, block->rows, a, a_stride);
    runs.from_stride = job->plan->layer.x_stride;
    runs.from = job->qgemm.x + block->row * runs.from_stride;
    runs.bytes = block->depth;
    plan->kernels->gather(&runs);
    for (int64_t r = 0; r < block->rows && bv_has_row_terms(plan); r++)
        bv_set_row_terms(plan, block, r, plan->x_qparams, a + r * a_stride);
}

static void finish_floats(const void *argument, const bv_gemm_block *block, int64_t column,
                          const bv_gemm_strip *strip) {
    const bv_qlinear_job *job = argument;
    const bv_qgemm_plan *plan = job->qgemm.plan;
    const bv_row_terms shared = bv_row_terms_of(plan->x_qparams, plan->a_flip);
    bv_raw_sums raw = bv_sums_of_strip(block, column, strip);
    raw.uniform = !bv_has_row_terms(plan);
    raw.row_terms = raw.uniform ? &shared : block->row_terms;
    plan->microkernel->multiply(strip);
    job->plan->epilogue->finish(&job->floats, &raw);
}

void bv_set_qlinear_qparams(bv_qlinear_plan *plan, bv_qparams x_qparams) {
    const bevel_linear *linear = plan->layer.linear;
    plan->layer.options.x.qparams = x_qparams;
    bv_plan_qgemm(linear->tiers, &linear->weights, linear->columns, &plan->layer.options,
                  &plan->qgemm);
}

void bv_plan_qlinear(const bevel_context *context, const bv_qlinear *layer, bv_qlinear_plan *plan) {
    const bevel_linear *linear = layer->linear;
    plan->layer = *layer;
    if (linear->rotate && layer->options.low == 0)
        plan->layer.activation = (bv_activation){BV_ACTIVATION_CLAMP, 0, INFINITY};
    plan->epilogue = bv_qlinear_epilogue_kernel_for(linear->tiers);
    plan->fused = linear->weights.gemm->is_vnni ? bv_qlinear_fused_kernel_for(linear->tiers) : NULL;
    bv_set_qlinear_qparams(plan, layer->options.x.qparams);
    bv_gemm gemm = bv_qgemm_as_gemm(&plan->qgemm, &linear->weights, layer->rows);
    gemm.a.row_stride = layer->x_stride;
    gemm.is_one_block = layer->is_one_block;
    if (plan->qgemm.dynamic) {
        gemm.a.source = quantize_rows;
        gemm.workspace_bytes = linear->in_features + BV_CACHE_LINE;
    } else if (gemm.a.source) {
        gemm.a.source = load_codes;
    }
    if (layer->options.out.type == BV_F32 &&
        (layer->activation.kind != BV_ACTIVATION_NONE || layer->options.low == -INFINITY))
        gemm.c.epilogue = finish_floats;
    if (linear->rotate)
        bv_rotate_gemm(linear, &gemm);
    bv_plan_gemm(context, &gemm, &plan->qgemm.gemm);
    plan->scratch = plan->qgemm.gemm.scratch;
}

void bv_run_qlinear(bevel_context *context, const bv_qlinear_plan *plan,
                    bv_qlinear_operands operands, void *scratch) {
    const bv_qlinear *layer = &plan->layer;
    const bevel_linear *linear = layer->linear;
    const int64_t x_count =
        layer->rows ? bv_max((layer->rows - 1) * layer->x_stride, 0) + linear->in_features : 0;
    const bv_qlinear_job job = {
        bv_qgemm_job_of(&plan->qgemm, operands.x, x_count, NULL, operands.out),
        plan,
        {.columns = &linear->columns,
         .activation = layer->activation,
         .activate = plan->epilogue->activate,
         .residual = operands.residual,
         .residual_stride = layer->residual_stride,
         .out = operands.out,
         .out_stride = linear->out_features}};
    bv_run_gemm(context, &plan->qgemm.gemm,
                (bv_gemm_operands){operands.x, linear->packed, .job = &job}, scratch);
}

static bevel_status view_input(bevel_context *context, const bevel_linear *linear,
                               const bevel_tensor *x, unsigned types, bv_view *view,
                               bevel_shape *out_shape) {
    BV_TRY(bv_require(context, linear, "linear"));
    BV_TRY(bv_view_of(context, x, "x", types, view));
    if (view->ndim == 0)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "x is a scalar, expected [..., in_features]");
    if (view->shape[view->ndim - 1] != linear->in_features)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "x has size %" PRId64 " in its last dimension, expected the layer's %" PRId64
                       " in_features",
                       view->shape[view->ndim - 1], linear->in_features);
    out_shape->ndim = view->ndim;
    memcpy(out_shape->sizes, view->shape, view->ndim * sizeof(int64_t));
    out_shape->sizes[view->ndim - 1] = linear->out_features;
    return BEVEL_OK;
}

static bevel_status apply(bevel_context *context, const bevel_linear *linear, const bevel_tensor *x,
                          unsigned x_types, const bevel_quantization *x_quantization,
                          const bevel_linear_options *given, const bevel_tensor *out,
                          unsigned out_types, const bevel_quantization *out_quantization) {
    bv_view x_view, out_view;
    bevel_shape shape;
    bevel_linear_options options = bevel_linear_defaults();
    bv_qgemm_options qgemm;
    BV_CALL(context);
    BV_TRY(view_input(context, linear, x, x_types, &x_view, &shape));
    if (linear->rotate && x_view.type & BV_BYTES)
        return BV_FAIL(context, BEVEL_ERROR_TYPE, "a rotated layer takes floats, and x is codes");
    BV_TRY(bv_view_of(context, out, "out", out_types, &out_view));
    BV_TRY(bv_expect_shape(context, &out_view, shape.ndim, shape.sizes, "[..., out_features]"));
    BV_TRY(bv_read_options(context, given, "options", &options));
    BV_TRY(bv_read_qgemm_options(context, &x_view, x_quantization, "x_quantization", options.relu,
                                 &out_view, out_quantization, &qgemm));

    bv_qlinear_plan plan;
    void *input, *output, *scratch;
    const int64_t rows = out_view.count / bv_max(linear->out_features, 1);
    bv_plan_qlinear(context, &(bv_qlinear){linear, rows, qgemm, .x_stride = linear->in_features},
                    &plan);
    BV_TRY(bv_read(context, &x_view, qgemm.x.type, &input));
    BV_TRY(bv_write(context, &out_view, qgemm.out.type, &output));
    BV_TRY(bv_scratch_take(context, plan.scratch, 1, &scratch));
    bv_run_qlinear(context, &plan, (bv_qlinear_operands){input, NULL, output}, scratch);
    return bv_call_end(context);
}

bevel_status bevel_linear_output_shape(bevel_context *context, const bevel_linear *linear,
                                       const bevel_tensor *x, bevel_shape *shape) {
    bv_view view;
    BV_CALL(context);
    BV_TRY(bv_require(context, shape, "shape"));
    return view_input(context, linear, x, BV_BYTES | BV_FLOATS, &view, shape);
}

bevel_status bevel_linear_static(bevel_context *context, const bevel_linear *linear,
                                 const bevel_tensor *x, const bevel_quantization *x_quantization,
                                 const bevel_linear_options *options,
                                 const bevel_quantization *out_quantization,
                                 const bevel_tensor *out) {
    return apply(context, linear, x, BV_BYTES, x_quantization, options, out,
                 bv_static_outputs(out_quantization), out_quantization);
}

bevel_status bevel_linear_dynamic(bevel_context *context, const bevel_linear *linear,
                                  const bevel_tensor *x, const bevel_linear_options *options,
                                  const bevel_tensor *out) {
    return apply(context, linear, x, BV_FLOATS, NULL, options, out, BV_FLOATS, NULL);
}

/* Running a bevel_linear: the source and the sink that it gives the matrix driver. */
#include "quantized/layers/linear.h"

#include "core/context.h"

typedef struct linear_job {
    bv_layer_job layer;
    const float *floats; /* a dynamic layer's input */
} linear_job;

/* Into row `r` of the block's A. */
static void quantize_row(const bv_layer_job *layer, const bv_gemm_block *block, int64_t r,
                         const float *x, bv_choice choice, char *a) {
    const int64_t depth = block->depth;
    const bool widen = layer->weights->gemm->kernel.a_size == 2;
    const bv_affine affine = {
        .scales = &choice.scale, .zero_points = &choice.zero_point, .flip = layer->kernel_flip};
    uint8_t *codes = widen ? block->workspace : (uint8_t *)a;
    layer->codes->quantize(x, depth, &affine, codes);
    if (widen)
        layer->kernels->gather(&(bv_runs){.from = codes,
                                          .end = codes + depth + BV_CACHE_LINE,
                                          .rows = 1,
                                          .bytes = depth,
                                          .widen = true,
                                          .to = a});
    bv_layer_note_row(layer, block, r, choice, a);
}

/* A row's steps each wait for the one before, so short rows take each step several at a time. */
static void quantize_rows(const void *argument, const bv_gemm_block *block, char *a,
                          int64_t a_stride) {
    enum { MOST_ROWS = 16, MOST_FLOATS = 2 << 10 };
    const linear_job *job = argument;
    const int64_t depth = block->depth, most = bv_clamp(MOST_FLOATS / (depth + 1), 1, MOST_ROWS);
    for (int64_t first = 0; first < block->rows; first += most) {
        const int64_t rows = bv_min(most, block->rows - first);
        const float *x = job->floats + (block->row + first) * depth;
        bv_range ranges[MOST_ROWS];
        bv_choice choices[MOST_ROWS];
        for (int64_t r = 0; r < rows; r++)
            ranges[r] = job->layer.codes->range(x + r * depth, depth);
        for (int64_t r = 0; r < rows; r++)
            choices[r] = bv_choose_dynamically(ranges[r]);
        for (int64_t r = 0; r < rows; r++)
            quantize_row(&job->layer, block, first + r, x + r * depth, choices[r],
                         a + (first + r) * a_stride);
    }
}

static void load_rows(const void *argument, const bv_gemm_block *block, char *a, int64_t a_stride) {
    const linear_job *job = argument;
    bv_layer_load_rows(&job->layer, block, job->layer.x, a, a_stride);
}

static void finish_strip(const void *argument, const bv_gemm_block *block, int64_t column,
                         const bv_gemm_strip *strip) {
    const linear_job *job = argument;
    bv_layer_finish(&job->layer, &job->layer.stage, block, block->row, column, strip);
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

static bevel_status view_operands(bevel_context *context, const bevel_linear *linear,
                                  const bevel_tensor *x, unsigned x_types, bv_view *x_view,
                                  const bevel_tensor *out, unsigned out_types, bv_view *out_view) {
    bevel_shape shape;
    BV_TRY(view_input(context, linear, x, x_types, x_view, &shape));
    BV_TRY(bv_view_of(context, out, "out", out_types, out_view));
    return bv_expect_shape(context, out_view, shape.ndim, shape.sizes, "[..., out_features]");
}

/* Completes a job whose input is set, and ends the call. */
static bevel_status run(bevel_context *context, const bevel_linear *linear, linear_job *job,
                        const bevel_linear_options *given,
                        const bevel_quantization *out_quantization, const bv_view *out) {
    bevel_linear_options options = bevel_linear_defaults();
    BV_TRY(bv_read_options(context, given, "options", &options));
    if (options.relu)
        job->layer.stage.low = 0;
    BV_TRY(bv_layer_write(context, &job->layer, out, out_quantization));

    bv_gemm gemm = bv_layer_gemm(&job->layer, linear->packed,
                                 out->count / bv_max(linear->out_features, 1), true);
    gemm.workspace_size = linear->in_features + BV_CACHE_LINE;
    gemm.source = job->layer.dynamic ? quantize_rows : load_rows;
    gemm.multiplying_sink = finish_strip;
    gemm.job = job;
    BV_TRY(bv_gemm_run(context, &gemm));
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
    bv_view x_view, out_view;
    BV_CALL(context);
    BV_TRY(view_operands(context, linear, x, BV_BYTES, &x_view, out,
                         bv_static_outputs(out_quantization), &out_view));
    linear_job job = {.layer = bv_layer_job_for(linear->tiers, &linear->weights, linear->columns)};
    BV_TRY(
        bv_read_per_tensor(context, x_quantization, "x_quantization", &x_view, &job.layer.choice));
    BV_TRY(bv_layer_read(context, &job.layer, &x_view));
    return run(context, linear, &job, options, out_quantization, &out_view);
}

bevel_status bevel_linear_dynamic(bevel_context *context, const bevel_linear *linear,
                                  const bevel_tensor *x, const bevel_linear_options *options,
                                  const bevel_tensor *out) {
    bv_view x_view, out_view;
    BV_CALL(context);
    BV_TRY(view_operands(context, linear, x, BV_FLOATS, &x_view, out, BV_FLOATS, &out_view));
    linear_job job = {.layer = bv_layer_job_for(linear->tiers, &linear->weights, linear->columns)};
    job.layer.dynamic = true;
    BV_TRY(bv_read(context, &x_view, BV_F32, &job.floats));
    return run(context, linear, &job, options, NULL, &out_view);
}

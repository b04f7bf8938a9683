/* Running a bevel_linear: the source and the sink that it gives the matrix driver. */
#include "quantized/linear.h"

#include <math.h>

#include "core/context.h"
#include "quantized/choose.h"
#include "quantized/parameters.h"

typedef struct linear_job {
    const bevel_linear *linear;
    const float *floats;  /* dynamic input, or else: */
    const uint8_t *codes; /* static input, */
    uint8_t flip;
    bv_choice choice; /* with these parameters */

    bv_output_stage stage;
} linear_job;

static bv_choice quantize_row(const bv_quantized_kernels *kernels, const float *x, int64_t depth,
                              uint8_t flip, uint8_t *codes) {
    const bv_range range = kernels->range(x, depth);
    const bv_choice choice =
        range.finite ? bv_choose_as_onnx(range.low, range.high) : (bv_choice){NAN, 0};
    const bv_affine affine = {
        .scales = &choice.scale, .zero_points = &choice.zero_point, .flip = flip};
    kernels->quantize(x, depth, &affine, codes);
    return choice;
}

static void load_rows(const void *argument, const bv_gemm_block *block, char *a, int64_t a_stride) {
    const linear_job *job = argument;
    const bevel_linear *linear = job->linear;
    const bv_quantized_kernels *kernels = linear->kernels;
    const int64_t depth = linear->in_features;
    const uint8_t kernel_flip = linear->weights.gemm->signed_a ? 0x80 : 0;
    bv_row_terms *terms = block->row_notes;

    for (int64_t r = 0; r < block->rows; r++, a += a_stride) {
        const int64_t at = (block->row + r) * depth;
        uint8_t *codes = linear->weights.gemm->widen_row ? block->workspace : (uint8_t *)a;
        bv_choice choice = job->choice;
        if (job->floats)
            choice = quantize_row(kernels, job->floats + at, depth, kernel_flip, codes);
        else
            kernels->flip_codes(job->codes + at, depth, job->flip ^ kernel_flip, codes);

        terms[r] = (bv_row_terms){.scale = choice.scale,
                                  .zero_point = (uint32_t)(choice.zero_point - kernel_flip)};
        if (linear->columns.zero_points)
            terms[r].centred_sum =
                kernels->sum_codes(codes, depth, kernel_flip) - (uint32_t)depth * choice.zero_point;
        if (linear->weights.gemm->widen_row)
            linear->weights.gemm->widen_row(codes, depth, a);
    }
}

static void finish_strip(const void *argument, const bv_gemm_block *block, int64_t column,
                         int64_t columns, void *c) {
    const linear_job *job = argument;
    const bv_raw_sums raw = {.sums = c,
                             .stride = job->linear->weights.gemm->kernel.tile_columns,
                             .row = block->row,
                             .rows = block->rows,
                             .column = column,
                             .columns = columns,
                             .row_terms = block->row_notes};
    job->linear->kernels->finish(&job->stage, &raw);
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

static bevel_status read_per_tensor(bevel_context *context, const bevel_quantization *quantization,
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

/* Completes a job whose input is set, and ends the call. */
static bevel_status run(bevel_context *context, linear_job *job, const bevel_linear_options *given,
                        const bv_view *out) {
    const bevel_linear *linear = job->linear;
    bevel_linear_options options = bevel_linear_defaults();
    BV_TRY(bv_read_options(context, given, "options", &options));
    job->stage.columns = linear->columns;
    job->stage.type = out->type & BV_FLOATS ? BV_F32 : out->type;
    job->stage.relu = options.relu;
    job->stage.out_stride = linear->out_features;
    BV_TRY(bv_write(context, out, job->stage.type, &job->stage.out));

    const bv_gemm gemm = {.kernel = &linear->weights.gemm->kernel,
                          .groups = 1,
                          .rows = out->count / bv_max(linear->out_features, 1),
                          .columns = linear->out_features,
                          .depth = linear->in_features,
                          .packed_b = linear->packed,
                          .strip_bytes = linear->weights.strip_bytes,
                          .row_note_size = sizeof(bv_row_terms),
                          .workspace_size = linear->in_features,
                          .source = load_rows,

                          .sink = finish_strip,
                          .job = job};

    BV_TRY(bv_gemm_run(context, &gemm));
    return bv_call_end(context);
}

bevel_status bevel_linear_output_shape(bevel_context *context, const bevel_linear *linear,
                                       const bevel_tensor *x, bevel_shape *shape) {
    bv_view view;
    BV_TRY(bv_call_begin(context));
    BV_TRY(bv_require(context, shape, "shape"));
    return view_input(context, linear, x, BV_BYTES | BV_FLOATS, &view, shape);
}

bevel_status bevel_linear_static(bevel_context *context, const bevel_linear *linear,
                                 const bevel_tensor *x, const bevel_quantization *x_quantization,
                                 const bevel_linear_options *options,
                                 const bevel_quantization *out_quantization,
                                 const bevel_tensor *out) {
    bv_view x_view, out_view;
    BV_TRY(bv_call_begin(context));
    BV_TRY(view_operands(context, linear, x, BV_BYTES, &x_view, out,
                         out_quantization ? BV_BYTES : BV_BYTES | BV_I32 | BV_FLOATS, &out_view));
    linear_job job = {.linear = linear, .flip = bv_flip_of(x_view.type)};
    BV_TRY(read_per_tensor(context, x_quantization, "x_quantization", &x_view, &job.choice));
    if (out_view.type & BV_BYTES) {
        if (!out_quantization)
            return BV_FAIL(context, BEVEL_ERROR_VALUE,
                           "an 8-bit output needs its scale and zero point");
        bv_choice choice;
        BV_TRY(read_per_tensor(context, out_quantization, "out_quantization", &out_view, &choice));
        job.stage.inverse_scale = 1 / choice.scale;
        job.stage.zero_point = choice.zero_point;
    }
    BV_TRY(bv_read(context, &x_view, x_view.type, &job.codes));
    return run(context, &job, options, &out_view);
}

bevel_status bevel_linear_dynamic(bevel_context *context, const bevel_linear *linear,
                                  const bevel_tensor *x, const bevel_linear_options *options,
                                  const bevel_tensor *out) {
    bv_view x_view, out_view;
    BV_TRY(bv_call_begin(context));
    BV_TRY(view_operands(context, linear, x, BV_FLOATS, &x_view, out, BV_FLOATS, &out_view));
    linear_job job = {.linear = linear};
    BV_TRY(bv_read(context, &x_view, BV_F32, &job.floats));
    return run(context, &job, options, &out_view);
}

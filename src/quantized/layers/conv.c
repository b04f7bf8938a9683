/* Running a bevel_conv: the choice of an algorithm, and padding. */
#include "quantized/layers/conv.h"

#include "core/context.h"
#include "image/window.h"

enum { PADDING_BYTES = 2 << 10 };

/* ---- The plan ---- */

bool bv_reads_single_pixels(const bevel_conv *conv) {
    bool is_so = conv->groups == 1 && conv->in_channels > 0;
    for (int axis = 0; axis < 2; axis++)
        is_so &= conv->kernel[axis] == 1 && conv->window.padding_before[axis] == 0 &&
                 conv->window.padding_after[axis] == 0;
    return is_so;
}

static void plan_padding(bv_qconv_plan *plan) {
    const bevel_conv *conv = plan->conv;
    bool padded = conv->winograd || conv->rounds_points; /* tiles hang over the edges */
    for (int axis = 0; axis < 2; axis++)
        padded |= conv->window.padding_before[axis] > 0 || conv->window.padding_after[axis] > 0;
    const int64_t step = bv_product(conv->window.stride[1], bv_max(conv->in_channels, 1));
    plan->padding_pixels = bv_clamp(PADDING_BYTES / step, 1, plan->out[1]);
    const int64_t row = conv->depthwise ? (plan->padding_pixels - 1) * step + conv->in_channels
                                        : conv->matrix->in_features / conv->kernel[0];
    plan->padding_bytes = padded ? bv_max(row, conv->in_channels) + BV_CACHE_LINE : 0;
    plan->padding = bv_reserve(
        &plan->scratch, plan->rounding == BV_ROUND_BY_IMAGE ? plan->batch : 1, plan->padding_bytes);
}

bevel_status bv_plan_qconv(bevel_context *context, const bevel_conv *conv, int64_t batch,
                           const int64_t image[2], bv_qconv_rounding rounding,
                           const bv_qgemm_options *options, bv_qconv_plan *plan) {
    const bevel_linear *matrix = conv->matrix;
    *plan = (bv_qconv_plan){
        .conv = conv, .batch = batch, .image = {image[0], image[1]}, .rounding = rounding};
    BV_TRY(bv_window_output(context, &conv->window, conv->kernel, image, plan->out));
    if (batch == 0 || matrix->out_features == 0 || plan->out[0] == 0 || plan->out[1] == 0)
        return BEVEL_OK;
    bv_int8_layout weights = matrix->weights;
    bv_column_terms columns = matrix->columns;
    if (conv->rounds_points) { /* its groups all give the same outputs */
        weights.groups = 1;
        columns.sums += BV_CENTRE_POINT * weights.columns;
    }
    bv_plan_qgemm(matrix->tiers, &weights, columns, options, &plan->qgemm);
    plan_padding(plan);
    if (rounding)
        bv_plan_qconv_rounding(plan);
    const int64_t bytes = conv->depthwise          ? bv_plan_depthwise(context, plan)
                          : conv->rounds_points    ? bv_plan_rounded_winograd(context, plan)
                          : bv_winograd_pays(plan) ? bv_plan_winograd(context, plan)
                                                   : bv_plan_im2col(context, plan);
    plan->algorithm_scratch = bv_reserve(&plan->scratch, bytes, 1);
    return BEVEL_OK;
}

/* ---- The run ---- */

/* The zero points of all channels, again and again. */
static void repeat_pixel(const bv_qconv_plan *plan, const int32_t *zero_points, uint8_t *padding) {
    const int64_t channels = plan->conv->in_channels;
    for (int64_t c = 0; c < bv_min(channels, plan->padding_bytes); c++)
        padding[c] = (uint8_t)zero_points[c];
    for (int64_t at = channels; at < plan->padding_bytes && channels > 0; at += channels)
        memcpy(padding + at, padding, bv_min(channels, plan->padding_bytes - at));
}

void bv_run_qconv(bevel_context *context, const bv_qconv_plan *plan, const bv_qconv_operands *o,
                  void *scratch) {
    if (!plan->algorithm) /* the output is empty */
        return;
    const int64_t count = plan->batch * plan->image[0] * plan->image[1] * plan->conv->in_channels;
    const void *codes = plan->rounding ? bv_slot_at(scratch, plan->codes) : o->x;
    uint8_t *padding = bv_slot_at(scratch, plan->padding);
    bv_qconv_job job = {
        bv_qgemm_job_of(&plan->qgemm, codes, plan->rounds_into_a ? 0 : count, o->residual, o->out),
        plan, .padding = padding, .row_means = o->row_means};
    job.qgemm.epilogue.marks = (bv_marks){o->marks, plan->out[0] * plan->out[1]};
    if (plan->rounding)
        bv_start_rounding(context, o, &job, scratch);
    if (o->zero_points)
        repeat_pixel(plan, o->zero_points, padding);
    for (int64_t image = 0; !o->zero_points && image < (job.qparams ? plan->batch : 1); image++)
        memset(padding + image * plan->padding_bytes,
               bv_qconv_qparams(&job, image).zero_point ^ plan->qgemm.x_flip, plan->padding_bytes);
    plan->algorithm(context, &job, bv_slot_at(scratch, plan->algorithm_scratch));
}

/* ---- The public calls ---- */

typedef struct operands {
    bv_view x, residual, out;
    int64_t image[2];
    bevel_shape out_shape;
    bv_qgemm_options options;
} operands;

static bevel_status view_input(bevel_context *context, const bevel_conv *conv,
                               const bevel_tensor *x, unsigned types, operands *o) {
    BV_TRY(bv_require(context, conv, "conv"));
    BV_TRY(bv_view_of(context, x, "x", types, &o->x));
    const bool flat = conv->ndim == 3;
    const int64_t *shape = o->x.shape;
    BV_TRY(bv_expect_ndim(context, &o->x, conv->ndim, flat ? "[N, C, W]" : "[N, C, H, W]"));
    if (shape[1] != conv->in_channels)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "x has %" PRId64 " channels, expected the layer's %" PRId64, shape[1],
                       conv->in_channels);
    int64_t out[2];
    o->image[0] = flat ? 1 : shape[2];
    o->image[1] = shape[conv->ndim - 1];
    BV_TRY(bv_window_output(context, &conv->window, conv->kernel, o->image, out));
    o->out_shape = (bevel_shape){
        conv->ndim, {shape[0], conv->matrix->out_features, out[flat], flat ? 0 : out[1]}};
    return BEVEL_OK;
}

static bevel_status view_like_output(bevel_context *context, const operands *o,
                                     const bevel_tensor *tensor, const char *name, unsigned types,
                                     bv_view *view) {
    BV_TRY(bv_view_of(context, tensor, name, types, view));
    return bv_expect_shape(context, view, o->out_shape.ndim, o->out_shape.sizes,
                           o->out_shape.ndim == 3 ? "[N, O, Wo]" : "[N, O, Ho, Wo]");
}

static bevel_status read_clamp_and_residual(bevel_context *context, const bevel_conv_options *given,
                                            operands *o) {
    bevel_conv_options options = bevel_conv_defaults();
    BV_TRY(bv_read_options(context, given, "options", &options));
    if (!(options.low <= options.high))
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "the clamp is from %g to %g, expected low <= high", (double)options.low,
                       (double)options.high);
    if (o->out.type == BV_I32 &&
        (options.residual || options.low > -INFINITY || options.high < INFINITY))
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "an int32 output holds the sums, and takes no residual or clamp");
    o->options.low = options.relu && options.low < 0 ? fminf(0, options.high) : options.low;
    o->options.high = options.high;
    if (!options.residual)
        return BEVEL_OK;
    BV_TRY(view_like_output(context, o, options.residual, "residual", BV_BYTES, &o->residual));
    return bv_read_qgemm_operand(context, &o->residual, options.residual_quantization,
                                 "residual_quantization", &o->options.residual);
}

static bevel_status read_pixels(bevel_context *context, const bv_view *view, bv_type type,
                                void *pointer) {
    const bv_view pixels = bv_channels_last(view);
    return bv_read(context, &pixels, type, pointer);
}

static bevel_status apply(bevel_context *context, const bevel_conv *conv, const bevel_tensor *x,
                          unsigned x_types, const bevel_quantization *x_quantization,
                          const bevel_conv_options *options, const bevel_tensor *out,
                          unsigned out_types, const bevel_quantization *out_quantization) {
    operands o;
    BV_CALL(context);
    BV_TRY(view_input(context, conv, x, x_types, &o));
    BV_TRY(view_like_output(context, &o, out, "out", out_types, &o.out));
    BV_TRY(bv_read_qgemm_options(context, &o.x, x_quantization, "x_quantization", false, &o.out,
                                 out_quantization, &o.options));
    BV_TRY(read_clamp_and_residual(context, options, &o));

    bv_qconv_plan plan;
    void *input, *residual = NULL, *output, *scratch;
    const bv_view out_pixels = bv_channels_last(&o.out);
    BV_TRY(bv_plan_qconv(context, conv, o.x.shape[0], o.image,
                         o.options.x.type == BV_F32 ? BV_ROUND_BY_IMAGE : BV_ROUND_NOTHING,
                         &o.options, &plan));
    BV_TRY(read_pixels(context, &o.x, o.options.x.type, &input));
    if (o.options.residual.type)
        BV_TRY(read_pixels(context, &o.residual, o.residual.type, &residual));
    BV_TRY(bv_write(context, &out_pixels, o.options.out.type, &output));
    BV_TRY(bv_scratch_take(context, plan.scratch, 1, &scratch));
    bv_run_qconv(context, &plan, &(bv_qconv_operands){input, residual, output}, scratch);
    return bv_call_end(context);
}

bevel_status bevel_conv_output_shape(bevel_context *context, const bevel_conv *conv,
                                     const bevel_tensor *x, bevel_shape *shape) {
    operands o;
    BV_CALL(context);
    BV_TRY(bv_require(context, shape, "shape"));
    BV_TRY(view_input(context, conv, x, BV_BYTES | BV_FLOATS, &o));
    *shape = o.out_shape;
    return BEVEL_OK;
}

bevel_status bevel_conv_static(bevel_context *context, const bevel_conv *conv,
                               const bevel_tensor *x, const bevel_quantization *x_quantization,
                               const bevel_conv_options *options,
                               const bevel_quantization *out_quantization,
                               const bevel_tensor *out) {
    return apply(context, conv, x, BV_BYTES, x_quantization, options, out,
                 bv_static_outputs(out_quantization), out_quantization);
}

bevel_status bevel_conv_dynamic(bevel_context *context, const bevel_conv *conv,
                                const bevel_tensor *x, const bevel_conv_options *options,
                                const bevel_tensor *out) {
    return apply(context, conv, x, BV_FLOATS, NULL, options, out, BV_FLOATS, NULL);
}

/* Running a bevel_conv: its operands, and the choice of a way. */
#include "quantized/layers/conv.h"

#include "core/context.h"
#include "core/window.h"

enum { FLOATS_PER_TASK = 16 << 10, PADDING_BYTES = 2 << 10 };

typedef struct operands {
    bv_view x, out;
    bevel_shape out_shape;
} operands;

static bevel_status view_input(bevel_context *context, const bevel_conv *conv,
                               const bevel_tensor *x, unsigned types, bv_conv_job *job,
                               operands *o) {
    BV_TRY(bv_require(context, conv, "conv"));
    BV_TRY(bv_view_of(context, x, "x", types, &o->x));
    const bool flat = conv->ndim == 3;
    const int64_t *shape = o->x.shape;
    BV_TRY(bv_expect_ndim(context, &o->x, conv->ndim, flat ? "[N, C, W]" : "[N, C, H, W]"));
    if (shape[1] != conv->in_channels)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "x has %" PRId64 " channels, expected the layer's %" PRId64, shape[1],
                       conv->in_channels);
    const bevel_linear *matrix = conv->matrix;
    *job =
        (bv_conv_job){.layer = bv_layer_job_for(matrix->tiers, &matrix->weights, matrix->columns),
                      .conv = conv,
                      .batch = shape[0],
                      .image = {flat ? 1 : shape[2], shape[conv->ndim - 1]}};
    BV_TRY(bv_window_output(context, &conv->window, conv->kernel, job->image, job->out));
    o->out_shape = (bevel_shape){
        conv->ndim, {shape[0], matrix->out_features, job->out[flat], flat ? 0 : job->out[1]}};
    return BEVEL_OK;
}

static bevel_status view_like_output(bevel_context *context, const operands *o,
                                     const bevel_tensor *tensor, const char *name, unsigned types,
                                     bv_view *view) {
    BV_TRY(bv_view_of(context, tensor, name, types, view));
    BV_TRY(bv_expect_shape(context, view, o->out_shape.ndim, o->out_shape.sizes,
                           o->out_shape.ndim == 3 ? "[N, O, Wo]" : "[N, O, Ho, Wo]"));
    return BEVEL_OK;
}

static bevel_status read_residual(bevel_context *context, const operands *o,
                                  const bevel_conv_options *options, bv_residual *residual) {
    bv_view view;
    bv_choice choice;
    BV_TRY(view_like_output(context, o, options->residual, "residual", BV_BYTES, &view));
    BV_TRY(bv_read_per_tensor(context, options->residual_quantization, "residual_quantization",
                              &view, &choice));
    *residual = (bv_residual){NULL, choice.scale, choice.zero_point, bv_flip_of(view.type)};
    view = bv_channels_last(&view);
    return bv_read(context, &view, view.type, &residual->codes);
}

static bevel_status read_options(bevel_context *context, const operands *o,
                                 const bevel_conv_options *given, bv_output_stage *stage) {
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
    stage->low = options.relu && options.low < 0 ? fminf(0, options.high) : options.low;
    stage->high = options.high;
    return options.residual ? read_residual(context, o, &options, &stage->residual) : BEVEL_OK;
}

static bevel_status make_padding(bevel_context *context, bv_conv_job *job) {
    const bevel_conv *conv = job->conv;
    bool padded = conv->winograd != NULL; /* tiles hang over the edges */
    for (int axis = 0; axis < 2; axis++)
        padded |= conv->window.padding_before[axis] > 0 || conv->window.padding_after[axis] > 0;
    const int64_t images = job->layer.dynamic ? job->batch : 1;
    const int64_t step = bv_product(conv->window.stride[1], bv_max(conv->in_channels, 1));
    job->padding_pixels = bv_clamp(PADDING_BYTES / step, 1, job->out[1]);
    const int64_t row = conv->depthwise ? (job->padding_pixels - 1) * step + conv->in_channels
                                        : conv->matrix->in_features / conv->kernel[0];
    job->padding_bytes = padded ? row + BV_CACHE_LINE : 0;
    uint8_t *padding;
    BV_TRY(bv_scratch_take(context, images, job->padding_bytes, &padding));
    for (int64_t image = 0; image < images; image++)
        memset(padding + image * job->padding_bytes,
               bv_conv_choice(job, image).zero_point ^ job->layer.flip, job->padding_bytes);
    job->padding = padding;
    return BEVEL_OK;
}

/* Completes a job whose input is set, and ends the call. */
static bevel_status run(bevel_context *context, bv_conv_job *job, const operands *o,
                        const bevel_conv_options *options,
                        const bevel_quantization *out_quantization) {
    BV_TRY(read_options(context, o, options, &job->layer.stage));
    const bv_view out = bv_channels_last(&o->out);
    BV_TRY(bv_layer_write(context, &job->layer, &out, out_quantization));
    if (out.count > 0) {
        BV_TRY(make_padding(context, job));
        BV_TRY(job->conv->depthwise    ? bv_conv_depthwise(context, job)
               : bv_winograd_pays(job) ? bv_conv_winograd(context, job)
                                       : bv_conv_by_matrix(context, job));
    }
    return bv_call_end(context);
}

bevel_status bevel_conv_output_shape(bevel_context *context, const bevel_conv *conv,
                                     const bevel_tensor *x, bevel_shape *shape) {
    bv_conv_job job;
    operands o;
    BV_CALL(context);
    BV_TRY(bv_require(context, shape, "shape"));
    BV_TRY(view_input(context, conv, x, BV_BYTES | BV_FLOATS, &job, &o));
    *shape = o.out_shape;
    return BEVEL_OK;
}

bevel_status bevel_conv_static(bevel_context *context, const bevel_conv *conv,
                               const bevel_tensor *x, const bevel_quantization *x_quantization,
                               const bevel_conv_options *options,
                               const bevel_quantization *out_quantization,
                               const bevel_tensor *out) {
    bv_conv_job job;
    operands o;
    BV_CALL(context);
    BV_TRY(view_input(context, conv, x, BV_BYTES, &job, &o));
    BV_TRY(view_like_output(context, &o, out, "out", bv_static_outputs(out_quantization), &o.out));
    BV_TRY(bv_read_per_tensor(context, x_quantization, "x_quantization", &o.x, &job.layer.choice));
    const bv_view pixels = bv_channels_last(&o.x);
    BV_TRY(bv_layer_read(context, &job.layer, &pixels));
    return run(context, &job, &o, options, out_quantization);
}

/* A task is one piece of one image. */
typedef struct quantize_job {
    const bv_quantized_kernels *kernels;
    const float *x;
    int64_t image_size, pieces;
    bv_range *ranges;
    bv_choice *choices; /* NULL while finding ranges */
    uint8_t *codes;
} quantize_job;

static void quantize_piece(void *argument, int64_t task, int worker) {
    const quantize_job *job = argument;
    const int64_t image = task / job->pieces, first = task % job->pieces * FLOATS_PER_TASK;
    const int64_t at = image * job->image_size + first;
    const int64_t count = bv_min(FLOATS_PER_TASK, job->image_size - first);
    if (!job->choices) {
        job->ranges[task] = job->kernels->range(job->x + at, count);
        return;
    }
    const bv_choice *choice = &job->choices[image];
    const bv_affine affine = {.scales = &choice->scale, .zero_points = &choice->zero_point};
    job->kernels->quantize(job->x + at, count, &affine, job->codes + at);
}

static bevel_status quantize_images(bevel_context *context, const bv_view *x, bv_conv_job *conv) {
    quantize_job job = {.kernels = conv->layer.codes, .image_size = bv_channels_of(x, 0).inner};
    job.pieces = bv_ceil_div(job.image_size, FLOATS_PER_TASK);
    const int64_t tasks = conv->batch * job.pieces;
    const int workers = bv_workers(context, x->count, FLOATS_PER_TASK);
    bv_choice *choices;
    BV_TRY(bv_read(context, x, BV_F32, &job.x));
    BV_TRY(bv_scratch_take(context, tasks, sizeof(bv_range), &job.ranges));
    BV_TRY(bv_scratch_take(context, conv->batch, sizeof(bv_choice), &choices));
    BV_TRY(bv_scratch_take(context, x->count, 1, &job.codes));
    bv_parallel(context, workers, tasks, quantize_piece, &job);
    for (int64_t image = 0; image < conv->batch; image++) {
        bv_range all = {0, 0, true};
        for (int64_t piece = image * job.pieces; piece < (image + 1) * job.pieces; piece++)
            all = (bv_range){fminf(all.low, job.ranges[piece].low),
                             fmaxf(all.high, job.ranges[piece].high),
                             all.finite && job.ranges[piece].finite};
        choices[image] = bv_choose_dynamically(all);
    }
    conv->choices = job.choices = choices;
    bv_parallel(context, workers, tasks, quantize_piece, &job);
    conv->layer.dynamic = true;
    conv->layer.x = job.codes;
    conv->layer.x_end = job.codes + x->count;
    return BEVEL_OK;
}

bevel_status bevel_conv_dynamic(bevel_context *context, const bevel_conv *conv,
                                const bevel_tensor *x, const bevel_conv_options *options,
                                const bevel_tensor *out) {
    bv_conv_job job;
    operands o;
    BV_CALL(context);
    BV_TRY(view_input(context, conv, x, BV_FLOATS, &job, &o));
    BV_TRY(view_like_output(context, &o, out, "out", BV_FLOATS, &o.out));
    const bv_view pixels = bv_channels_last(&o.x);
    BV_TRY(quantize_images(context, &pixels, &job));
    return run(context, &job, &o, options, NULL);
}

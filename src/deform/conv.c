#include "deform/conv.h"

#include "core/context.h"
#include "deform/gpu/conv.h"
#include "image/window.h"

enum { FAULTED_PER_TASK = 8 << 20 };

static const char input_meaning[] = "[N, C, H, W]";
static const char offset_meaning[] = "[N, 2 * offset groups * taps, Ho, Wo]";

/* ---- Plans and runs ---- */

static bevel_status find_out_shape(bevel_context *context, const bv_deform_layer *layer,
                                   const bv_view *input, bevel_shape *shape) {
    *shape = (bevel_shape){4, {input->shape[0], layer->out_channels}};
    return bv_window_output(context, &layer->window, layer->kernel, input->shape + 2,
                            shape->sizes + 2);
}

static bevel_status check_channels(bevel_context *context, const bv_deform_layer *layer,
                                   const bv_view *input) {
    BV_TRY(bv_expect_ndim(context, input, 4, input_meaning));
    if (input->shape[1] == layer->in_channels)
        return BEVEL_OK;
    return BV_FAIL(context, BEVEL_ERROR_VALUE,
                   "input has %" PRId64 " channels in dimension 1, expected the layer's %" PRId64,
                   input->shape[1], layer->in_channels);
}

static bevel_status check_shapes(bevel_context *context, const bv_deform_layer *layer,
                                 const bv_deform_views *inputs, bevel_shape *out_shape) {
    BV_TRY(check_channels(context, layer, &inputs->input));
    BV_TRY(find_out_shape(context, layer, &inputs->input, out_shape));
    const int64_t *sizes = out_shape->sizes, samples = layer->offset_groups * layer->taps;
    BV_TRY(bv_expect_shape(context, &inputs->offset, 4,
                           (int64_t[]){sizes[0], 2 * samples, sizes[2], sizes[3]}, offset_meaning));
    if (!inputs->mask.data)
        return BEVEL_OK;
    return bv_expect_shape(context, &inputs->mask, 4,
                           (int64_t[]){sizes[0], samples, sizes[2], sizes[3]},
                           "[N, offset groups * taps, Ho, Wo]");
}

static bevel_status place_taps(bevel_context *context, const bv_deform_layer *layer,
                               const bv_view *input, const int64_t *out_sizes, bv_sampler_plan *s) {
    const bevel_window *window = &layer->window;
    *s = (bv_sampler_plan){.type = layer->type,
                           .images = out_sizes[0],
                           .positions = out_sizes[2] * out_sizes[3],
                           .out_width = out_sizes[3],
                           .stride = {window->stride[0], window->stride[1]},
                           .groups = layer->offset_groups,
                           .planes_per_group =
                               layer->in_channels / layer->offset_groups / layer->plane_channels,
                           .plane_channels = layer->plane_channels,
                           .level_count = 1,
                           .tap_count = layer->taps};
    s->input_layout = s->offset_layout = s->mask_layout = BV_NCHW_FIELD;
    s->offset_layout.group_channels = 2 * layer->taps;
    s->mask_layout.group_channels = layer->taps;
    BV_TRY(bv_place_levels(context, s, input->shape + 2));
    for (int64_t t = 0; t < layer->taps; t++) {
        const int64_t y = t / layer->kernel[1] * window->dilation[0] - window->padding_before[0];
        const int64_t x = t % layer->kernel[1] * window->dilation[1] - window->padding_before[1];
        s->taps[t] = (bv_deform_tap){(double)y, (double)x, 1, 1, s->levels[0]};
    }
    return BEVEL_OK;
}

bevel_status bv_plan_deform_conv(bevel_context *context, const bevel_deform_conv *conv,
                                 const bv_deform_views *inputs, bv_deform_conv_plan *plan) {
    const bv_deform_layer *layer = &conv->layer;
    *plan = (bv_deform_conv_plan){.conv = conv};
    BV_TRY(check_shapes(context, layer, inputs, &plan->out_shape));
    if (inputs->offset.count == 0 || layer->out_channels == 0)
        return BEVEL_OK;
    BV_TRY(place_taps(context, layer, &inputs->input, plan->out_shape.sizes, &plan->sampler));
    if (inputs->input.on_gpu)
        return BEVEL_OK;
    (layer->depthwise ? bv_plan_deform_depthwise : bv_plan_deform_product)(context, plan);
    plan->workspaces = bv_reserve(&plan->scratch, plan->workers, plan->workspace_bytes);
    return BEVEL_OK;
}

static void touch_channels(int64_t begin, int64_t end, void *argument) {
    const bv_deform_field *out = argument;
    for (int64_t channel = begin; channel < end; channel++)
        *(char *)bv_matrix_from(out->matrix, 0, channel).data = 0;
}

/* Each tile writes to every channel. So in a fresh NCHW result all workers would fault on the same
 * huge pages at once, and each would clear a page of its own, of which one is kept. */
static void fault_in(bevel_context *context, const bv_deform_conv_plan *plan,
                     const bv_deform_field *out) {
    const int64_t channels = plan->conv->layer.out_channels, stride = out->matrix.column_stride;
    if (plan->workers > 1 && stride > 0)
        bv_parallel_ranges(context, channels, bv_ceil_div(FAULTED_PER_TASK, stride), touch_channels,
                           (void *)out);
}

void bv_run_deform_conv(bevel_context *context, const bv_deform_conv_plan *plan,
                        const bv_deform_fields *inputs, const bv_deform_field *out, void *scratch) {
    if (plan->tasks == 0)
        return;
    bv_deform_conv_job job = {plan, bv_open_sampler(context, &plan->sampler, inputs, scratch), out,
                              bv_slot_at(scratch, plan->workspaces)};
    for (int worker = 0; worker < plan->workers; worker++)
        memset(job.workspaces + worker * plan->workspace_bytes, 0, plan->cleared_bytes);
    fault_in(context, plan, out);
    bv_parallel(context, plan->workers, plan->tasks, plan->task, &job);
}

bevel_status bv_plan_deform_conv_backward(bevel_context *context, const bv_deform_layer *layer,
                                          const bv_deform_views *inputs, bv_wanted_gradients wanted,
                                          bv_deform_conv_backward_plan *plan) {
    *plan = (bv_deform_conv_backward_plan){.layer = *layer};
    BV_TRY(check_shapes(context, layer, inputs, &plan->out_shape));
    BV_TRY(place_taps(context, layer, &inputs->input, plan->out_shape.sizes, &plan->sampler));
    bv_plan_waves(context, &plan->sampler, wanted, false, &plan->waves, &plan->scratch);
    (layer->depthwise ? bv_plan_deform_depthwise_backward
                      : bv_plan_deform_product_backward)(context, plan);
    return BEVEL_OK;
}

void bv_run_deform_conv_backward(bevel_context *context, const bv_deform_conv_backward_plan *plan,
                                 const bv_deform_conv_backward_operands *operands, void *scratch) {
    const bv_deform_layer *layer = &plan->layer;
    const int64_t bias_bytes = layer->out_channels * plan->sampler.size;
    if (operands->grad_weights)
        bv_zero(context, operands->grad_weights, bias_bytes * layer->depth);
    if (operands->grad_bias)
        bv_zero(context, operands->grad_bias, bias_bytes);
    const bv_sampler sampler = bv_open_sampler(context, &plan->sampler, &operands->inputs, scratch);
    (layer->depthwise ? bv_run_deform_depthwise_backward
                      : bv_run_deform_product_backward)(context, plan, &sampler, operands, scratch);
}

/* ---- The public calls ---- */

/* The checked tensors of a call. An absent one has no data. */
typedef struct operands {
    bv_deform_views inputs;
    bv_view weight, bias;
} operands;

static int64_t common_divisor(int64_t a, int64_t b) {
    while (b != 0) {
        const int64_t rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}

static bevel_status view_input(bevel_context *context, const bevel_tensor *input, unsigned types,
                               operands *o) {
    BV_TRY(bv_view_of(context, input, "input", types, &o->inputs.input));
    return bv_expect_ndim(context, &o->inputs.input, 4, input_meaning);
}

/* Sets all of the layer but its groups. */
static bevel_status view_weight(bevel_context *context, const bevel_tensor *weight,
                                const bevel_tensor *bias, unsigned types,
                                const bevel_window *window, operands *o, bv_deform_layer *layer) {
    BV_TRY(bv_view_of(context, weight, "weight", types, &o->weight));
    BV_TRY(bv_expect_ndim(context, &o->weight, 4, "[O, C / groups, kh, kw]"));
    const int64_t *shape = o->weight.shape;
    if (shape[1] == 0)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "weight has no input channels in dimension 1");
    *layer = (bv_deform_layer){.kernel = {shape[2], shape[3]},
                               .taps = shape[2] * shape[3],
                               .out_channels = shape[0],
                               .depth = shape[1] * shape[2] * shape[3],
                               .type = bv_arithmetic_for(o->weight.type)};
    BV_TRY(bv_read_window(context, window, layer->kernel, &layer->window));
    o->bias.data = NULL;
    if (!bias)
        return BEVEL_OK;
    BV_TRY(bv_view_of(context, bias, "bias", bv_types_beside(layer->type), &o->bias));
    return bv_expect_shape(context, &o->bias, 1, shape, "one for each output of weight");
}

static bevel_status set_groups(bevel_context *context, bv_deform_layer *layer, int64_t groups,
                               int64_t offset_groups) {
    const int64_t group_channels = layer->depth / layer->taps;
    if (groups < 1 || layer->out_channels % groups != 0 ||
        bv_product(groups, layer->depth) > BV_MAX_BYTES / 8)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "there are %" PRId64 " groups, which do not divide the %" PRId64
                       " outputs in dimension 0 of weight",
                       groups, layer->out_channels);
    layer->in_channels = groups * group_channels;
    if (offset_groups < 1 || layer->in_channels % offset_groups != 0)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "there are %" PRId64 " offset groups, which do not divide the %" PRId64
                       " input channels",
                       offset_groups, layer->in_channels);
    layer->groups = groups;
    layer->offset_groups = offset_groups;
    layer->columns = layer->out_channels / groups;
    layer->depthwise = group_channels == 1 && groups > 1;
    const int64_t offset_channels = layer->in_channels / offset_groups;
    layer->plane_channels =
        layer->depthwise ? offset_channels : common_divisor(offset_channels, group_channels);
    return BEVEL_OK;
}

static bevel_status view_offset(bevel_context *context, const bevel_tensor *offset, operands *o) {
    BV_TRY(bv_view_of(context, offset, "offset", bv_types_beside(o->inputs.input.type),
                      &o->inputs.offset));
    return bv_expect_ndim(context, &o->inputs.offset, 4, offset_meaning);
}

/* For a call without a handle, whose groups follow from the shapes. */
static bevel_status infer_layer(bevel_context *context, const bevel_tensor *input,
                                const bevel_tensor *offset, const bevel_tensor *weight,
                                const bevel_tensor *bias, const bevel_window *window, operands *o,
                                bv_deform_layer *layer) {
    BV_TRY(bv_call_on(context, input, "input"));
    BV_TRY(view_input(context, input, BV_FLOATS, o));
    BV_TRY(view_weight(context, weight, bias, bv_types_beside(o->inputs.input.type), window, o,
                       layer));
    BV_TRY(view_offset(context, offset, o));
    const int64_t channels = o->inputs.input.shape[1], group_channels = o->weight.shape[1];
    if (channels == 0 || channels % group_channels != 0)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "input has %" PRId64
                       " channels in dimension 1, expected a multiple of the %" PRId64
                       " in dimension 1 of weight",
                       channels, group_channels);
    if (o->inputs.offset.shape[1] == 0 || o->inputs.offset.shape[1] % (2 * layer->taps) != 0)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "offset has %" PRId64
                       " channels in dimension 1, expected a multiple of 2 * kh * kw = %" PRId64,
                       o->inputs.offset.shape[1], 2 * layer->taps);
    return set_groups(context, layer, channels / group_channels,
                      o->inputs.offset.shape[1] / (2 * layer->taps));
}

static bevel_status view_mask(bevel_context *context, const bevel_tensor *mask, operands *o) {
    o->inputs.mask.data = NULL;
    return mask ? bv_view_of(context, mask, "mask", bv_types_beside(o->inputs.input.type),
                             &o->inputs.mask)
                : BEVEL_OK;
}

static bevel_status view_out(bevel_context *context, const bevel_tensor *out, const char *name,
                             const bv_deform_layer *layer, const bevel_shape *shape,
                             bv_view *view) {
    BV_TRY(bv_view_of(context, out, name, bv_types_beside(layer->type), view));
    return bv_expect_shape(context, view, 4, shape->sizes, "[N, O, Ho, Wo]");
}

static bv_deform_factors forward_factors(const bevel_context *context,
                                         const bevel_deform_conv *conv,
                                         const bv_deform_views *inputs, const bv_view *out) {
    return bv_gpu_deform_factors(context, &conv->layer,
                                 inputs->input.type | conv->weight_type | out->type);
}

/* The rest of a forward call, once its layer has weights. */
static bevel_status finish(bevel_context *context, const bv_deform_conv_plan *plan,
                           const bv_deform_views *inputs, const bv_view *out) {
    bv_deform_fields from;
    bv_deform_field to;
    void *scratch;
    if (out->count == 0)
        return bv_call_end(context);
    BV_TRY(bv_read_deform_fields(context, &plan->sampler, inputs, &from));
    BV_TRY(bv_field_to_write(context, out, BV_NCHW_FIELD, &to));
    if (bv_on_gpu(context)) {
        BV_TRY(bv_gpu_deform_conv_forward(
            context, plan, forward_factors(context, plan->conv, inputs, out), &from, &to));
        return bv_call_end(context);
    }
    BV_TRY(bv_scratch_take(context, plan->scratch, 1, &scratch));
    bv_run_deform_conv(context, plan, &from, &to, scratch);
    return bv_call_end(context);
}

bevel_status bevel_deform_conv2d_output_shape(bevel_context *context, const bevel_tensor *input,
                                              const bevel_tensor *weight,
                                              const bevel_window *window, bevel_shape *shape) {
    operands o;
    bv_deform_layer layer;
    BV_CALL(context);
    BV_TRY(bv_call_on(context, input, "input"));
    BV_TRY(bv_require(context, shape, "shape"));
    BV_TRY(view_input(context, input, BV_FLOATS, &o));
    BV_TRY(view_weight(context, weight, NULL, BV_FLOATS, window, &o, &layer));
    return find_out_shape(context, &layer, &o.inputs.input, shape);
}

bevel_status bevel_deform_conv2d(bevel_context *context, const bevel_tensor *input,
                                 const bevel_tensor *offset, const bevel_tensor *mask,
                                 const bevel_tensor *weight, const bevel_tensor *bias,
                                 const bevel_window *window, const bevel_tensor *out) {
    operands o;
    bv_view result;
    bevel_deform_conv conv = {0};
    bv_deform_conv_plan plan;
    BV_CALL(context);
    BV_TRY(infer_layer(context, input, offset, weight, bias, window, &o, &conv.layer));
    BV_TRY(view_mask(context, mask, &o));
    bv_deform_conv_choose(context, &conv,
                          o.inputs.input.type == BV_BF16 && o.weight.type == BV_BF16);
    BV_TRY(bv_plan_deform_conv(context, &conv, &o.inputs, &plan));
    BV_TRY(view_out(context, out, "out", &conv.layer, &plan.out_shape, &result));
    const bv_view *bias_view = bias ? &o.bias : NULL;
    conv.weight_type = o.weight.type;
    BV_TRY(bv_on_gpu(context)
               ? bv_gpu_deform_conv_borrow(context, &conv,
                                           forward_factors(context, &conv, &o.inputs, &result),
                                           &o.weight, bias_view)
               : bv_deform_conv_borrow(context, &conv, &o.weight, bias_view));
    return finish(context, &plan, &o.inputs, &result);
}

/* These two are summed in the layer's order, and delivered when the call ends. */
static bevel_status write_weight_gradients(bevel_context *context, const bv_deform_layer *layer,
                                           const operands *grad,
                                           bv_deform_conv_backward_operands *staged) {
    bv_view ordered;
    if (grad->weight.data) {
        ordered = bv_deform_ordered_weights(layer, &grad->weight);
        BV_TRY(bv_write_later(context, &ordered, layer->type, &staged->grad_weights));
    }
    if (!grad->bias.data)
        return BEVEL_OK;
    ordered = bv_deform_ordered_bias(layer, &grad->bias);
    return bv_write_later(context, &ordered, layer->type, &staged->grad_bias);
}

bevel_status bevel_deform_conv2d_backward(bevel_context *context, const bevel_tensor *grad_out,
                                          const bevel_tensor *input, const bevel_tensor *offset,
                                          const bevel_tensor *mask, const bevel_tensor *weight,
                                          const bevel_window *window,
                                          const bevel_deform_gradients *given) {
    operands o, grad;
    bv_view gradient;
    bevel_deform_conv conv = {0};
    const bv_deform_layer *layer = &conv.layer;
    bevel_deform_gradients asked;
    bv_deform_conv_backward_plan plan;
    BV_CALL(context);
    BV_TRY(infer_layer(context, input, offset, weight, NULL, window, &o, &conv.layer));
    BV_TRY(view_mask(context, mask, &o));
    BV_TRY(bv_view_deform_gradients(context, given, &o.inputs, &asked, &grad.inputs));
    o.bias = o.weight; /* stands for the bias, which is not needed here, in its first dimension */
    o.bias.ndim = 1;
    BV_TRY(bv_view_deform_gradient(context, asked.weight, "gradients.weight", &o.weight,
                                   &grad.weight));
    BV_TRY(bv_view_deform_gradient(context, asked.bias, "gradients.bias", &o.bias, &grad.bias));
    BV_TRY(bv_plan_deform_conv_backward(context, layer, &o.inputs, bv_wanted_of(&asked), &plan));
    BV_TRY(view_out(context, grad_out, "grad_out", layer, &plan.out_shape, &gradient));

    bv_deform_conv_backward_operands staged = {0};
    const bv_view ordered = bv_deform_ordered_weights(layer, &o.weight);
    void *scratch;
    BV_TRY(bv_read_deform_fields(context, &plan.sampler, &o.inputs, &staged.inputs));
    BV_TRY(bv_field_to_read(context, &gradient, BV_NCHW_FIELD, &staged.grad_out));
    const unsigned types = o.inputs.input.type | o.weight.type | gradient.type |
                           (grad.weight.data ? grad.weight.type : 0);
    const bv_deform_factors factors =
        bv_on_gpu(context) ? bv_gpu_deform_factors(context, layer, types) : (bv_deform_factors){0};
    BV_TRY(bv_on_gpu(context) ? bv_gpu_deform_conv_borrow(context, &conv, factors, &o.weight, NULL)
                              : bv_read(context, &ordered, layer->type, &staged.weights));
    BV_TRY(bv_write_deform_fields(context, &plan.sampler, &grad.inputs, &staged.gradients));
    if (bv_on_gpu(context)) {
        BV_TRY(bv_gpu_deform_conv_backward(context, &conv, factors, &plan.sampler, &staged,
                                           &grad.weight, &grad.bias));
        return bv_call_end(context);
    }
    BV_TRY(write_weight_gradients(context, layer, &grad, &staged));
    BV_TRY(bv_scratch_take(context, plan.scratch, 1, &scratch));
    bv_run_deform_conv_backward(context, &plan, &staged, scratch);
    return bv_call_end(context);
}

bevel_status bevel_deform_conv_create(bevel_context *context, const bevel_tensor *weight,
                                      const bevel_tensor *bias, const bevel_window *window,
                                      int64_t groups, int64_t offset_groups,
                                      bevel_deform_conv **created) {
    if (created)
        *created = NULL;
    operands o;
    bevel_deform_conv header = {0}, *conv;
    BV_CALL(context);
    BV_TRY(bv_call_on(context, weight, "weight"));
    BV_TRY(bv_require(context, created, "conv"));
    BV_TRY(view_weight(context, weight, bias, BV_FLOATS, window, &o, &header.layer));
    BV_TRY(set_groups(context, &header.layer, groups, offset_groups));
    header.allocator = context->allocator;
    header.weight_type = o.weight.type;
    header.device = bv_plain_device(weight->device);
    BV_TRY(bv_deform_conv_allocate(context, &header, bias != NULL, &conv));
    bevel_status status = BEVEL_OK;
    if (bv_on_gpu(context))
        status = bv_gpu_deform_conv_pack(context, conv, &o.weight, bias ? &o.bias : NULL);
    else
        bv_deform_conv_pack(context, conv, &o.weight, bias ? &o.bias : NULL);
    if (status != BEVEL_OK) {
        bevel_deform_conv_destroy(conv);
        return status;
    }
    *created = conv;
    return bv_call_end(context);
}

void bevel_deform_conv_destroy(bevel_deform_conv *conv) {
    if (!conv)
        return;
    bevel_buffer_destroy(conv->buffer);
    conv->allocator.release(conv->allocator.user, conv);
}

static bevel_status view_input_of(bevel_context *context, const bevel_deform_conv *conv,
                                  const bevel_tensor *input, operands *o) {
    BV_TRY(bv_call_on(context, input, "input"));
    BV_TRY(bv_require(context, conv, "conv"));
    /* Its products may be bfloat16, and whether they are must not decide what is accepted. */
    BV_TRY(view_input(context, input,
                      conv->weight_type == BV_BF16 ? BV_BF16 : bv_types_beside(conv->layer.type),
                      o));
    const bevel_device device = bv_plain_device(input->device);
    if (!bv_same_device(device, conv->device))
        return BV_FAIL(context, BEVEL_ERROR_DEVICE,
                       "input is on %s, but the layer was made from weights on %s",
                       bv_name_of(device).text, bv_name_of(conv->device).text);
    return check_channels(context, &conv->layer, &o->inputs.input);
}

bevel_status bevel_deform_conv_output_shape(bevel_context *context, const bevel_deform_conv *conv,
                                            const bevel_tensor *input, bevel_shape *shape) {
    operands o;
    BV_CALL(context);
    BV_TRY(view_input_of(context, conv, input, &o));
    BV_TRY(bv_require(context, shape, "shape"));
    return find_out_shape(context, &conv->layer, &o.inputs.input, shape);
}

bevel_status bevel_deform_conv_run(bevel_context *context, const bevel_deform_conv *conv,
                                   const bevel_tensor *input, const bevel_tensor *offset,
                                   const bevel_tensor *mask, const bevel_tensor *out) {
    operands o;
    bv_view result;
    bv_deform_conv_plan plan;
    BV_CALL(context);
    BV_TRY(view_input_of(context, conv, input, &o));
    BV_TRY(view_offset(context, offset, &o));
    BV_TRY(view_mask(context, mask, &o));
    BV_TRY(bv_plan_deform_conv(context, conv, &o.inputs, &plan));
    BV_TRY(view_out(context, out, "out", &conv->layer, &plan.out_shape, &result));
    return finish(context, &plan, &o.inputs, &result);
}

/* The entry points of deformable convolution. */
#include "deform/conv.h"

#include "core/context.h"
#include "deform/gpu/conv.h"
#include "image/window.h"

static const char offset_meaning[] = "[N, 2 * offset groups * taps, Ho, Wo]";

/* The checked tensors of a call. An absent one has no data. */
typedef struct operands {
    bv_view input, offset, mask, weight, bias, out;
    bevel_shape out_shape;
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
    BV_TRY(bv_view_of(context, input, "input", types, &o->input));
    return bv_expect_ndim(context, &o->input, 4, "[N, C, H, W]");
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

static bevel_status find_out_shape(bevel_context *context, const bv_deform_layer *layer,
                                   operands *o) {
    o->out_shape = (bevel_shape){4, {o->input.shape[0], layer->out_channels}};
    return bv_window_output(context, &layer->window, layer->kernel, o->input.shape + 2,
                            o->out_shape.sizes + 2);
}

static bevel_status view_offset(bevel_context *context, const bevel_tensor *offset, operands *o) {
    BV_TRY(bv_view_of(context, offset, "offset", bv_types_beside(o->input.type), &o->offset));
    return bv_expect_ndim(context, &o->offset, 4, offset_meaning);
}

/* For a call without a handle, whose groups follow from the shapes. */
static bevel_status infer_layer(bevel_context *context, const bevel_tensor *input,
                                const bevel_tensor *offset, const bevel_tensor *weight,
                                const bevel_tensor *bias, const bevel_window *window, operands *o,
                                bv_deform_layer *layer) {
    BV_TRY(bv_call_on(context, input, "input"));
    BV_TRY(view_input(context, input, BV_FLOATS, o));
    BV_TRY(view_weight(context, weight, bias, bv_types_beside(o->input.type), window, o, layer));
    BV_TRY(view_offset(context, offset, o));
    const int64_t channels = o->input.shape[1], group_channels = o->weight.shape[1];
    if (channels == 0 || channels % group_channels != 0)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "input has %" PRId64
                       " channels in dimension 1, expected a multiple of the %" PRId64
                       " in dimension 1 of weight",
                       channels, group_channels);
    if (o->offset.shape[1] == 0 || o->offset.shape[1] % (2 * layer->taps) != 0)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "offset has %" PRId64
                       " channels in dimension 1, expected a multiple of 2 * kh * kw = %" PRId64,
                       o->offset.shape[1], 2 * layer->taps);
    return set_groups(context, layer, channels / group_channels,
                      o->offset.shape[1] / (2 * layer->taps));
}

static bevel_status check_positions(bevel_context *context, const bv_deform_layer *layer,
                                    const bevel_tensor *mask, const bevel_tensor *out,
                                    const char *out_name, operands *o) {
    const unsigned types = bv_types_beside(layer->type);
    BV_TRY(find_out_shape(context, layer, o));
    const int64_t *sizes = o->out_shape.sizes, samples = layer->offset_groups * layer->taps;
    BV_TRY(bv_expect_shape(context, &o->offset, 4,
                           (int64_t[]){sizes[0], 2 * samples, sizes[2], sizes[3]}, offset_meaning));
    o->mask.data = NULL;
    if (mask) {
        BV_TRY(bv_view_of(context, mask, "mask", types, &o->mask));
        BV_TRY(bv_expect_shape(context, &o->mask, 4,
                               (int64_t[]){sizes[0], samples, sizes[2], sizes[3]},
                               "[N, offset groups * taps, Ho, Wo]"));
    }
    BV_TRY(bv_view_of(context, out, out_name, types, &o->out));
    return bv_expect_shape(context, &o->out, 4, sizes, "[N, O, Ho, Wo]");
}

static void group_fields(const bv_deform_layer *layer, bv_deform_field *offset,
                         bv_deform_field *mask) {
    *offset = bv_field_in_groups(*offset, 2 * layer->taps);
    *mask = bv_field_in_groups(*mask, layer->taps);
}

/* All but bv_sampler_open, which waits until the outputs are checked. */
static bevel_status set_up_sampler(bevel_context *context, const bv_deform_layer *layer,
                                   const operands *o, bv_sampler *s) {
    const bevel_window *window = &layer->window;
    const int64_t *sizes = o->out_shape.sizes;
    *s = (bv_sampler){.type = layer->type,
                      .images = sizes[0],
                      .positions = sizes[2] * sizes[3],
                      .out_width = sizes[3],
                      .stride = {window->stride[0], window->stride[1]},
                      .groups = layer->offset_groups,
                      .planes_per_group =
                          layer->in_channels / layer->offset_groups / layer->plane_channels,
                      .plane_channels = layer->plane_channels,
                      .level_count = 1,
                      .tap_count = layer->taps};
    BV_TRY(bv_place_levels(context, s, o->input.shape + 2));
    BV_TRY(bv_scratch_take(context, layer->taps, sizeof(bv_deform_tap), &s->taps));
    for (int64_t t = 0; t < layer->taps; t++) {
        const int64_t y = t / layer->kernel[1] * window->dilation[0] - window->padding_before[0];
        const int64_t x = t % layer->kernel[1] * window->dilation[1] - window->padding_before[1];
        s->taps[t] = (bv_deform_tap){(double)y, (double)x, 1, 1, s->levels[0]};
    }
    BV_TRY(bv_field_to_read(context, &o->input, BV_NCHW_FIELD, &s->input));
    BV_TRY(bv_field_to_read(context, &o->offset, BV_NCHW_FIELD, &s->offset));
    if (o->mask.data)
        BV_TRY(bv_field_to_read(context, &o->mask, BV_NCHW_FIELD, &s->mask));
    group_fields(layer, &s->offset, &s->mask);
    return BEVEL_OK;
}

/* Ends the call. */
static bevel_status run(bevel_context *context, const bevel_deform_conv *conv, const operands *o) {
    bv_sampler sampler;
    bv_deform_field out;
    if (o->out.count == 0)
        return bv_call_end(context);
    BV_TRY(set_up_sampler(context, &conv->layer, o, &sampler));
    BV_TRY(bv_field_to_write(context, &o->out, BV_NCHW_FIELD, &out));
    if (bv_on_gpu(context)) {
        BV_TRY(bv_gpu_deform_conv_forward(context, conv, &sampler, &out));
        return bv_call_end(context);
    }
    BV_TRY((conv->layer.depthwise ? bv_depthwise_forward : bv_conv_forward)(context, conv, &sampler,
                                                                            &out));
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
    BV_TRY(find_out_shape(context, &layer, &o));
    *shape = o.out_shape;
    return BEVEL_OK;
}

bevel_status bevel_deform_conv2d(bevel_context *context, const bevel_tensor *input,
                                 const bevel_tensor *offset, const bevel_tensor *mask,
                                 const bevel_tensor *weight, const bevel_tensor *bias,
                                 const bevel_window *window, const bevel_tensor *out) {
    operands o;
    bevel_deform_conv conv = {0};
    BV_CALL(context);
    BV_TRY(infer_layer(context, input, offset, weight, bias, window, &o, &conv.layer));
    BV_TRY(check_positions(context, &conv.layer, mask, out, "out", &o));
    if (bv_on_gpu(context)) {
        BV_TRY(bv_gpu_deform_conv_pack(context, &conv, &o.weight, bias ? &o.bias : NULL, false));
        return run(context, &conv, &o);
    }
    BV_TRY(bv_deform_conv_borrow(context, &conv,
                                 o.input.type == BV_BF16 && o.weight.type == BV_BF16, &o.weight,
                                 bias ? &o.bias : NULL));
    return run(context, &conv, &o);
}

/* Zeroed sums for a gradient that is delivered, in the layer's order, when the call ends. */
static bevel_status open_sums(bevel_context *context, const bv_view *ordered, bv_type type,
                              char **sums) {
    BV_TRY(bv_write_later(context, ordered, type, sums));
    bv_zero(context, *sums, ordered->count * bv_type_size(type));
    return BEVEL_OK;
}

bevel_status bevel_deform_conv2d_backward(bevel_context *context, const bevel_tensor *grad_out,
                                          const bevel_tensor *input, const bevel_tensor *offset,
                                          const bevel_tensor *mask, const bevel_tensor *weight,
                                          const bevel_window *window,
                                          const bevel_deform_gradients *given) {
    operands o, grad;
    bv_deform_layer layer;
    bevel_deform_gradients gradients = bevel_deform_no_gradients();
    BV_CALL(context);
    BV_TRY(infer_layer(context, input, offset, weight, NULL, window, &o, &layer));
    BV_TRY(check_positions(context, &layer, mask, grad_out, "grad_out", &o));
    BV_TRY(bv_require(context, given, "gradients"));
    BV_TRY(bv_read_options(context, given, "gradients", &gradients));
    o.bias = o.weight; /* stands for the bias, which is not needed here, in its first dimension */
    o.bias.ndim = 1;
    BV_TRY(bv_view_gradient(context, gradients.input, "gradients.input", &o.input, &grad.input));
    BV_TRY(
        bv_view_gradient(context, gradients.offset, "gradients.offset", &o.offset, &grad.offset));
    BV_TRY(bv_view_gradient(context, gradients.mask, "gradients.mask", &o.mask, &grad.mask));
    BV_TRY(
        bv_view_gradient(context, gradients.weight, "gradients.weight", &o.weight, &grad.weight));
    BV_TRY(bv_view_gradient(context, gradients.bias, "gradients.bias", &o.bias, &grad.bias));

    bv_sampler sampler;
    bv_conv_backward conv = {.layer = &layer};
    bv_backward backward = {0};
    const bv_view ordered = bv_deform_ordered_weights(&layer, &o.weight);
    BV_TRY(set_up_sampler(context, &layer, &o, &sampler));
    BV_TRY(bv_field_to_read(context, &o.out, BV_NCHW_FIELD, &conv.grad_out));
    bevel_deform_conv packed = {.layer = layer};
    BV_TRY(bv_on_gpu(context) ? bv_gpu_deform_conv_pack(context, &packed, &o.weight, NULL, false)
                              : bv_read(context, &ordered, layer.type, &conv.weights));
    BV_TRY(bv_gradient_field(context, &grad.input, BV_NCHW_FIELD, &backward.input));
    BV_TRY(bv_gradient_field(context, &grad.offset, BV_NCHW_FIELD, &backward.offset));
    BV_TRY(bv_gradient_field(context, &grad.mask, BV_NCHW_FIELD, &backward.mask));
    group_fields(&layer, &backward.offset, &backward.mask);
    if (bv_on_gpu(context)) {
        BV_TRY(bv_gpu_deform_conv_backward(context, &packed, &sampler, &conv.grad_out, &backward,
                                           &grad.weight, &grad.bias));
        return bv_call_end(context);
    }
    if (grad.weight.data)
        BV_TRY(open_sums(context, (bv_view[]){bv_deform_ordered_weights(&layer, &grad.weight)},
                         layer.type, &conv.grad_weights));
    if (grad.bias.data)
        BV_TRY(open_sums(context, (bv_view[]){bv_deform_ordered_bias(&layer, &grad.bias)},
                         layer.type, &conv.grad_bias));
    BV_TRY(bv_sampler_open(context, &sampler));
    BV_TRY((layer.depthwise ? bv_depthwise_backward_run : bv_conv_backward_run)(context, &sampler,
                                                                                &conv, backward));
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
        status = bv_gpu_deform_conv_pack(context, conv, &o.weight, bias ? &o.bias : NULL, true);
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
    if (o->input.shape[1] == conv->layer.in_channels)
        return BEVEL_OK;
    return BV_FAIL(context, BEVEL_ERROR_VALUE,
                   "input has %" PRId64 " channels in dimension 1, expected the layer's %" PRId64,
                   o->input.shape[1], conv->layer.in_channels);
}

bevel_status bevel_deform_conv_output_shape(bevel_context *context, const bevel_deform_conv *conv,
                                            const bevel_tensor *input, bevel_shape *shape) {
    operands o;
    BV_CALL(context);
    BV_TRY(view_input_of(context, conv, input, &o));
    BV_TRY(bv_require(context, shape, "shape"));
    BV_TRY(find_out_shape(context, &conv->layer, &o));
    *shape = o.out_shape;
    return BEVEL_OK;
}

bevel_status bevel_deform_conv_run(bevel_context *context, const bevel_deform_conv *conv,
                                   const bevel_tensor *input, const bevel_tensor *offset,
                                   const bevel_tensor *mask, const bevel_tensor *out) {
    operands o;
    BV_CALL(context);
    BV_TRY(view_input_of(context, conv, input, &o));
    BV_TRY(view_offset(context, offset, &o));
    BV_TRY(check_positions(context, &conv->layer, mask, out, "out", &o));
    return run(context, conv, &o);
}

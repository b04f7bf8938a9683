/* The bindings of bevel.deform. */
#include "extension.h"

static void destroy_conv(void *handle) { bevel_deform_conv_destroy(handle); }

static const handle_kind conv_kind = {"bevel.deform_conv", destroy_conv};

READER("Handle")
const bevel_deform_conv *call_deform_conv(call *c, PyObject *object, const char *name) {
    return call_handle(c, object, &conv_kind);
}

GROUP("DcnOptions")
bevel_dcn_options group_dcn_options(call *c, const int32_t *kernel_size, int64_t kernel_size_count,
                                    double offset_scale, bool remove_center) {
    bevel_dcn_options options = bevel_dcn_defaults();
    for (int axis = 0; axis < 2; axis++)
        options.kernel[axis] = axis < kernel_size_count ? kernel_size[axis] : 0;
    options.offset_scale = offset_scale;
    options.remove_center = remove_center;
    return options;
}

/* Makes a result for each of `inputs` that is there and that is `wanted`, and None for the rest.
 * With five, the last is a bias, which is as long as the first dimension of its entry. */
static bevel_deform_gradients make_gradients(call *c, const bool *wanted, int64_t wanted_count,
                                             const bevel_tensor *const inputs[], int count) {
    bevel_deform_gradients g = bevel_deform_no_gradients();
    const bevel_tensor **slots[] = {&g.input, &g.offset, &g.mask, &g.weight, &g.bias};
    for (int i = 0; i < count; i++) {
        const bevel_tensor *like = inputs[i];
        if (i < wanted_count && wanted[i] && like)
            *slots[i] = call_output(c, NULL, i == 4 && like->ndim > 0 ? 1 : like->ndim, like->shape,
                                    like->dtype);
        else
            call_add_value(c, "");
    }
    return g;
}

/* The thread's context keeps the setting, so each convolution on a GPU makes it. */
static void allow_tf32(call *c, const bevel_tensor *input, bool allowed) {
    if (is_on_gpu(input->device))
        CALL_QUERY(c, bevel_context_allow_tf32(c->context, input->device, allowed));
}

/* With `follow_layout`, a new result is channels-last if the input is. */
BINDING("Array")
void py_conv2d(call *c, const bevel_tensor *input, const bevel_tensor *offset,
               OPTIONAL const bevel_tensor *mask, const bevel_tensor *weight,
               OPTIONAL const bevel_tensor *bias, const bevel_window *window, bool follow_layout,
               bool tf32, OPTIONAL PyObject *out) {
    bevel_shape shape = {0};
    allow_tf32(c, input, tf32);
    CALL_QUERY(c, bevel_deform_conv2d_output_shape(c->context, input, weight, window, &shape));
    const bevel_tensor *y = follow_layout
                                ? call_output_like(c, out, 4, shape.sizes, input->dtype, input, 1)
                                : call_output(c, out, 4, shape.sizes, input->dtype);
    CALL_RUN(c, bevel_deform_conv2d(c->context, input, offset, mask, weight, bias, window, y));
}

BINDING("tuple[Array, Array, Array, Array, Array]")
void py_conv2d_backward(call *c, const bevel_tensor *grad_out, const bevel_tensor *input,
                        const bevel_tensor *offset, OPTIONAL const bevel_tensor *mask,
                        const bevel_tensor *weight, const bevel_window *window, const bool *wanted,
                        int64_t wanted_count, bool tf32) {
    allow_tf32(c, input, tf32);
    const bevel_deform_gradients g = make_gradients(
        c, wanted, wanted_count, (const bevel_tensor *[]){input, offset, mask, weight, weight}, 5);
    CALL_RUN(c, bevel_deform_conv2d_backward(c->context, grad_out, input, offset, mask, weight,
                                             window, &g));
}

BINDING("Handle")
void py_conv_create(call *c, const bevel_tensor *weight, OPTIONAL const bevel_tensor *bias,
                    int64_t groups, int64_t offset_groups, const bevel_window *window) {
    bevel_deform_conv *conv = NULL;
    CALL_RUN(c, bevel_deform_conv_create(c->context, weight, bias, window, groups, offset_groups,
                                         &conv));
    call_add_handle(c, &conv_kind, conv);
}

BINDING("Array")
void py_conv_run(call *c, const bevel_deform_conv *conv, const bevel_tensor *input,
                 const bevel_tensor *offset, OPTIONAL const bevel_tensor *mask, bool tf32,
                 OPTIONAL PyObject *out) {
    bevel_shape shape = {0};
    allow_tf32(c, input, tf32);
    CALL_QUERY(c, bevel_deform_conv_output_shape(c->context, conv, input, &shape));
    const bevel_tensor *y = call_output_like(c, out, 4, shape.sizes, input->dtype, input, 1);
    CALL_RUN(c, bevel_deform_conv_run(c->context, conv, input, offset, mask, y));
}

BINDING("Array")
void py_attention(call *c, const bevel_tensor *value, const bevel_tensor *spatial_shapes,
                  const bevel_tensor *locations, const bevel_tensor *weights,
                  OPTIONAL PyObject *out) {
    bevel_shape shape = {0};
    CALL_QUERY(c, bevel_deform_attention_output_shape(c->context, value, locations, &shape));
    const bevel_tensor *y = call_output(c, out, shape.ndim, shape.sizes, value->dtype);
    CALL_RUN(c, bevel_deform_attention(c->context, value, spatial_shapes, locations, weights, y));
}

BINDING("tuple[Array, Array, Array]")
void py_attention_backward(call *c, const bevel_tensor *grad_out, const bevel_tensor *value,
                           const bevel_tensor *spatial_shapes, const bevel_tensor *locations,
                           const bevel_tensor *weights, const bool *wanted, int64_t wanted_count) {
    const bevel_deform_gradients g = make_gradients(
        c, wanted, wanted_count, (const bevel_tensor *[]){value, locations, weights}, 3);
    CALL_RUN(c, bevel_deform_attention_backward(c->context, grad_out, value, spatial_shapes,
                                                locations, weights, &g));
}

BINDING("Array")
void py_dcn(call *c, const bevel_tensor *input, const bevel_tensor *offset,
            const bevel_tensor *mask, const bevel_window *window, const bevel_dcn_options *options,
            OPTIONAL PyObject *out) {
    bevel_shape shape = {0};
    CALL_QUERY(c, bevel_dcn_output_shape(c->context, input, window, options, &shape));
    const bevel_tensor *y = call_output(c, out, shape.ndim, shape.sizes, input->dtype);
    CALL_RUN(c, bevel_dcn(c->context, input, offset, mask, window, options, y));
}

BINDING("tuple[Array, Array, Array]")
void py_dcn_backward(call *c, const bevel_tensor *grad_out, const bevel_tensor *input,
                     const bevel_tensor *offset, const bevel_tensor *mask,
                     const bevel_window *window, const bevel_dcn_options *options,
                     const bool *wanted, int64_t wanted_count) {
    const bevel_deform_gradients g =
        make_gradients(c, wanted, wanted_count, (const bevel_tensor *[]){input, offset, mask}, 3);
    CALL_RUN(c, bevel_dcn_backward(c->context, grad_out, input, offset, mask, window, options, &g));
}

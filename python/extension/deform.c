/* The bindings of bevel.deform. _native/deform.pyi names their arguments. */
#include "extension.h"

static void destroy_conv(void *handle) { bevel_deform_conv_destroy(handle); }

static const handle_kind conv_kind = {"bevel.deform_conv", destroy_conv};

/* From the kernel size, the offset scale and whether to remove the centre. */
static bevel_dcn_options read_dcn_options(call *c, PyObject *const args[3]) {
    bevel_dcn_options options = bevel_dcn_defaults();
    for (int axis = 0; axis < 2; axis++)
        options.kernel[axis] = call_int32_at(c, args[0], axis, "kernel_size");
    options.offset_scale = call_double(c, args[1], "offset_scale");
    options.remove_center = call_bool(c, args[2]);
    return options;
}

/* Makes a result for each of `inputs` that is there and that `wanted` asks for, and None for the
 * rest. With five, the last is a bias, which is as long as the first dimension of its entry. */
static bevel_deform_gradients make_gradients(call *c, PyObject *wanted,
                                             const bevel_tensor *const inputs[], int count) {
    bevel_deform_gradients g = bevel_deform_no_gradients();
    const bevel_tensor **slots[] = {&g.input, &g.offset, &g.mask, &g.weight, &g.bias};
    for (int i = 0; i < count && !c->failed; i++) {
        PyObject *flag = PyTuple_GetItem(wanted, i);
        c->failed = !flag;
        const bevel_tensor *like = inputs[i];
        if (call_bool(c, flag) && like)
            *slots[i] = call_output(c, NULL, i == 4 && like->ndim > 0 ? 1 : like->ndim, like->shape,
                                    like->dtype);
        else
            call_add_result(c, Py_NewRef(Py_None));
    }
    return g;
}

static PyObject *conv2d(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 8))
        return NULL;
    const bevel_tensor *input = call_input(&c, args[0], "input");
    const bevel_tensor *offset = call_input(&c, args[1], "offset");
    const bevel_tensor *mask = call_optional_input(&c, args[2], "mask");
    const bevel_tensor *weight = call_input(&c, args[3], "weight");
    const bevel_tensor *bias = call_optional_input(&c, args[4], "bias");
    const bevel_window window = call_window(&c, args[5]);
    bevel_shape shape = {0};
    CALL_QUERY(&c, bevel_deform_conv2d_output_shape(c.context, input, weight, &window, &shape));
    const bevel_tensor *out =
        call_bool(&c, args[6])
            ? call_output_like(&c, args[7], 4, shape.sizes, input->dtype, input, 1)
            : call_output(&c, args[7], 4, shape.sizes, input->dtype);
    CALL_RUN(&c, bevel_deform_conv2d(c.context, input, offset, mask, weight, bias, &window, out));
    return call_finish(&c);
}

static PyObject *conv2d_backward(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 7))
        return NULL;
    const bevel_tensor *grad_out = call_input(&c, args[0], "grad_out");
    const bevel_tensor *input = call_input(&c, args[1], "input");
    const bevel_tensor *offset = call_input(&c, args[2], "offset");
    const bevel_tensor *mask = call_optional_input(&c, args[3], "mask");
    const bevel_tensor *weight = call_input(&c, args[4], "weight");
    const bevel_window window = call_window(&c, args[5]);
    const bevel_deform_gradients g = make_gradients(
        &c, args[6], (const bevel_tensor *[]){input, offset, mask, weight, weight}, 5);
    CALL_RUN(&c, bevel_deform_conv2d_backward(c.context, grad_out, input, offset, mask, weight,
                                              &window, &g));
    return call_finish(&c);
}

static PyObject *conv_create(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 5))
        return NULL;
    const bevel_tensor *weight = call_input(&c, args[0], "weight");
    const bevel_tensor *bias = call_optional_input(&c, args[1], "bias");
    const int64_t groups = call_int64(&c, args[2], "groups");
    const int64_t offset_groups = call_int64(&c, args[3], "offset_groups");
    const bevel_window window = call_window(&c, args[4]);
    bevel_deform_conv *conv = NULL;
    CALL_RUN(&c, bevel_deform_conv_create(c.context, weight, bias, &window, groups, offset_groups,
                                          &conv));
    call_add_handle(&c, &conv_kind, conv);
    return call_finish(&c);
}

static PyObject *conv_run(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 5))
        return NULL;
    const bevel_deform_conv *conv = call_handle(&c, args[0], &conv_kind);
    const bevel_tensor *input = call_input(&c, args[1], "input");
    const bevel_tensor *offset = call_input(&c, args[2], "offset");
    const bevel_tensor *mask = call_optional_input(&c, args[3], "mask");
    bevel_shape shape = {0};
    CALL_QUERY(&c, bevel_deform_conv_output_shape(c.context, conv, input, &shape));
    const bevel_tensor *out = call_output_like(&c, args[4], 4, shape.sizes, input->dtype, input, 1);
    CALL_RUN(&c, bevel_deform_conv_run(c.context, conv, input, offset, mask, out));
    return call_finish(&c);
}

static PyObject *attention(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 5))
        return NULL;
    const bevel_tensor *value = call_input(&c, args[0], "value");
    const bevel_tensor *levels = call_input(&c, args[1], "spatial_shapes");
    const bevel_tensor *locations = call_input(&c, args[2], "locations");
    const bevel_tensor *weights = call_input(&c, args[3], "weights");
    bevel_shape shape = {0};
    CALL_QUERY(&c, bevel_deform_attention_output_shape(c.context, value, locations, &shape));
    const bevel_tensor *out = call_output(&c, args[4], shape.ndim, shape.sizes, value->dtype);
    CALL_RUN(&c, bevel_deform_attention(c.context, value, levels, locations, weights, out));
    return call_finish(&c);
}

static PyObject *attention_backward(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 6))
        return NULL;
    const bevel_tensor *grad_out = call_input(&c, args[0], "grad_out");
    const bevel_tensor *value = call_input(&c, args[1], "value");
    const bevel_tensor *levels = call_input(&c, args[2], "spatial_shapes");
    const bevel_tensor *locations = call_input(&c, args[3], "locations");
    const bevel_tensor *weights = call_input(&c, args[4], "weights");
    const bevel_deform_gradients g =
        make_gradients(&c, args[5], (const bevel_tensor *[]){value, locations, weights}, 3);
    CALL_RUN(&c, bevel_deform_attention_backward(c.context, grad_out, value, levels, locations,
                                                 weights, &g));
    return call_finish(&c);
}

static PyObject *dcn(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 8))
        return NULL;
    const bevel_tensor *input = call_input(&c, args[0], "input");
    const bevel_tensor *offset = call_input(&c, args[1], "offset");
    const bevel_tensor *mask = call_input(&c, args[2], "mask");
    const bevel_window window = call_window(&c, args[3]);
    const bevel_dcn_options options = read_dcn_options(&c, args + 4);
    bevel_shape shape = {0};
    CALL_QUERY(&c, bevel_dcn_output_shape(c.context, input, &window, &options, &shape));
    const bevel_tensor *out = call_output(&c, args[7], shape.ndim, shape.sizes, input->dtype);
    CALL_RUN(&c, bevel_dcn(c.context, input, offset, mask, &window, &options, out));
    return call_finish(&c);
}

static PyObject *dcn_backward(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 9))
        return NULL;
    const bevel_tensor *grad_out = call_input(&c, args[0], "grad_out");
    const bevel_tensor *input = call_input(&c, args[1], "input");
    const bevel_tensor *offset = call_input(&c, args[2], "offset");
    const bevel_tensor *mask = call_input(&c, args[3], "mask");
    const bevel_window window = call_window(&c, args[4]);
    const bevel_dcn_options options = read_dcn_options(&c, args + 5);
    const bevel_deform_gradients g =
        make_gradients(&c, args[8], (const bevel_tensor *[]){input, offset, mask}, 3);
    CALL_RUN(&c,
             bevel_dcn_backward(c.context, grad_out, input, offset, mask, &window, &options, &g));
    return call_finish(&c);
}

PyMethodDef deform_methods[] = {
    FAST_METHOD(conv2d),   FAST_METHOD(conv2d_backward), FAST_METHOD(conv_create),
    FAST_METHOD(conv_run), FAST_METHOD(attention),       FAST_METHOD(attention_backward),
    FAST_METHOD(dcn),      FAST_METHOD(dcn_backward),    {0},
};

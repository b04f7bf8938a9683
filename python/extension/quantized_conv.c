/* The bindings of quantized convolutions and matrix products. _native/quantized_conv.pyi names
 * their arguments. */
#include "quantized.h"

static void destroy_conv(void *handle) { bevel_conv_destroy(handle); }

static const handle_kind conv_kind = {"bevel.quantized_conv", destroy_conv};

static PyObject *quantized_conv_create(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 7))
        return NULL;
    const bevel_tensor *weight = call_input(&c, args[0], "weight");
    const bevel_quantization q = read_quantization(&c, args + 1);
    const bevel_tensor *bias = call_optional_input(&c, args[4], "bias");
    const int64_t groups = call_int64(&c, args[5], "groups");
    const bevel_window window = call_window(&c, args[6]);
    bevel_conv *conv = NULL;
    CALL_RUN(&c, bevel_conv_create(c.context, weight, &q, bias, &window, groups, &conv));
    call_add_handle(&c, &conv_kind, conv);
    return call_finish(&c);
}

static PyObject *quantized_conv_unpack(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 2))
        return NULL;
    const bevel_conv *conv = call_handle(&c, args[0], &conv_kind);
    const bevel_tensor *weight = call_in_place(&c, args[1], "weight");
    const int64_t channels = weight->ndim > 0 ? weight->shape[0] : 0;
    const bevel_tensor *scales = call_output(&c, NULL, 1, &channels, BEVEL_FLOAT32);
    const bevel_tensor *zero_points = call_output(&c, NULL, 1, &channels, BEVEL_INT32);
    const bevel_tensor *bias = call_output(&c, NULL, 1, &channels, BEVEL_FLOAT32);
    CALL_RUN(&c, bevel_conv_unpack(c.context, conv, weight, scales, zero_points, bias));
    return call_finish(&c);
}

static PyObject *quantized_conv_run(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 16))
        return NULL;
    const bevel_conv *conv = call_handle(&c, args[0], &conv_kind);
    const bevel_tensor *x = call_input(&c, args[1], "x");
    const bool dynamic = args[2] == Py_None, requantize = args[9] != Py_None;
    const bevel_quantization none = bevel_per_tensor(1, 0);
    const bevel_quantization x_q = dynamic ? none : read_quantization(&c, args + 2);
    bevel_conv_options options = bevel_conv_defaults();
    options.residual = call_optional_input(&c, args[5], "residual");
    const bevel_quantization residual_q = options.residual ? read_quantization(&c, args + 6) : none;
    options.residual_quantization = &residual_q;
    const bevel_quantization out_q = requantize ? read_per_tensor(&c, args + 9) : none;
    options.relu = call_bool(&c, args[11]);
    if (args[12] != Py_None)
        options.low = (float)call_double(&c, args[12], "the low end of clamp");
    if (args[13] != Py_None)
        options.high = (float)call_double(&c, args[13], "the high end of clamp");

    bevel_shape shape = {0};
    CALL_QUERY(&c, bevel_conv_output_shape(c.context, conv, x, &shape));
    const bevel_tensor *out =
        call_ordered_output(&c, args[14], args[15], shape.ndim, shape.sizes,
                            dynamic || requantize ? x->dtype : BEVEL_FLOAT32, 1);
    CALL_RUN(&c, dynamic ? bevel_conv_dynamic(c.context, conv, x, &options, out)
                         : bevel_conv_static(c.context, conv, x, &x_q, &options,
                                             requantize ? &out_q : NULL, out));
    return call_finish(&c);
}

static PyObject *quantized_matmul(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 13))
        return NULL;
    const bevel_tensor *a = call_input(&c, args[0], "a");
    const bevel_quantization a_q = read_quantization(&c, args + 1);
    const bevel_tensor *b = call_input(&c, args[4], "b");
    const bevel_quantization b_q = read_quantization(&c, args + 5);
    const bool requantize = args[8] != Py_None;
    const bevel_quantization out_q = requantize ? read_per_tensor(&c, args + 8) : a_q;
    bevel_linear_options options = bevel_linear_defaults();
    options.relu = call_bool(&c, args[10]);
    bevel_shape shape = {0};
    CALL_QUERY(&c, bevel_matmul_output_shape(c.context, a, b, &shape));
    const bevel_tensor *out = call_typed_output(&c, args[11], args[12], shape.ndim, shape.sizes,
                                                requantize ? a->dtype : BEVEL_FLOAT32);
    CALL_RUN(&c, bevel_quantized_matmul(c.context, a, &a_q, b, &b_q, &options,
                                        requantize ? &out_q : NULL, out));
    return call_finish(&c);
}

PyMethodDef quantized_conv_methods[] = {
    FAST_METHOD(quantized_conv_create),
    FAST_METHOD(quantized_conv_unpack),
    FAST_METHOD(quantized_conv_run),
    FAST_METHOD(quantized_matmul),
    {0},
};

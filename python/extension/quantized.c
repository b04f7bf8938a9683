/* The bindings of bevel.quantized. _native/quantized.pyi names their arguments. */
#include "quantized.h"

static void destroy_linear(void *handle) { bevel_linear_destroy(handle); }

static const handle_kind linear_kind = {"bevel.linear", destroy_linear};

static int32_t read_convention(call *c, PyObject *name) {
    const bool is_text = PyUnicode_Check(name);
    if (c->failed || (is_text && PyUnicode_CompareWithASCIIString(name, "torch") == 0))
        return BEVEL_CONVENTION_TORCH;
    if (!is_text || PyUnicode_CompareWithASCIIString(name, "onnx") != 0) {
        PyErr_Format(PyExc_ValueError, "convention is %.100R, expected 'torch' or 'onnx'", name);
        c->failed = true;
    }
    return BEVEL_CONVENTION_ONNX;
}

/* Returns what it has found out, since a DLPack producer need not have a shape or a dtype. */
static PyObject *check_quantization(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 4))
        return NULL;
    const bevel_tensor *values = call_input(&c, args[0], "values");
    const bevel_quantization q = read_quantization(&c, args + 1);
    CALL_QUERY(&c, bevel_check_quantization(c.context, values, &q));
    if (!c.failed) {
        call_add_result(&c, shape_tuple(values->ndim, values->shape));
        call_add_result(&c, PyBool_FromLong(values->dtype.code == BEVEL_CODE_INT));
    }
    return call_finish(&c);
}

/* On a GPU a new result is channels-last if `x` is, which spares a copy. */
static const bevel_tensor *converted_output(call *c, PyObject *const args[2], const bevel_tensor *x,
                                            bevel_dtype usual) {
    const int fastest = is_on_gpu(c->device) ? fastest_like(x, 1, x->ndim) : x->ndim - 1;
    return call_ordered_output(c, args[0], args[1], x->ndim, x->shape, usual, fastest);
}

static PyObject *quantize(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 7))
        return NULL;
    const bevel_tensor *x = call_input(&c, args[0], "x");
    bevel_quantization q = read_quantization(&c, args + 1);
    q.convention = read_convention(&c, args[4]);
    const bevel_tensor *out = converted_output(&c, args + 5, x, BEVEL_UINT8);
    CALL_RUN(&c, bevel_quantize(c.context, x, &q, out));
    return call_finish(&c);
}

static PyObject *dequantize(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 6))
        return NULL;
    const bevel_tensor *x = call_input(&c, args[0], "values");
    const bevel_quantization q = read_quantization(&c, args + 1);
    const bevel_tensor *out = converted_output(&c, args + 4, x, BEVEL_FLOAT32);
    CALL_RUN(&c, bevel_dequantize(c.context, x, &q, out));
    return call_finish(&c);
}

static PyObject *choose_quantization(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 5))
        return NULL;
    const bevel_tensor *x = call_input(&c, args[0], "x");
    bevel_choice_options options = bevel_choice_defaults();
    options.dtype = call_dtype(&c, args[1]);
    options.per_channel = args[2] != Py_None;
    options.axis = options.per_channel ? call_int32(&c, args[2], "axis") : 0;
    options.symmetric = call_bool(&c, args[3]);
    options.convention = read_convention(&c, args[4]);
    const int64_t axis = options.axis < 0 ? options.axis + x->ndim : options.axis;
    const int64_t channels =
        options.per_channel && axis >= 0 && axis < x->ndim ? x->shape[axis] : 1;
    const bevel_tensor *scales = call_output(&c, NULL, 1, &channels, BEVEL_FLOAT32);
    const bevel_tensor *zero_points = call_output(&c, NULL, 1, &channels, BEVEL_INT32);
    CALL_RUN(&c, bevel_choose_quantization(c.context, x, &options, scales, zero_points));
    return call_finish(&c);
}

static PyObject *linear_create(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 5))
        return NULL;
    const bevel_tensor *weight = call_input(&c, args[0], "weight");
    const bevel_quantization q = read_quantization(&c, args + 1);
    const bevel_tensor *bias = call_optional_input(&c, args[4], "bias");
    bevel_linear *linear = NULL;
    CALL_RUN(&c, bevel_linear_create(c.context, weight, &q, bias, &linear));
    call_add_handle(&c, &linear_kind, linear);
    return call_finish(&c);
}

static PyObject *linear_unpack(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 4))
        return NULL;
    const bevel_linear *linear = call_handle(&c, args[0], &linear_kind);
    const int64_t shape[] = {call_int64(&c, args[1], "out_features"),
                             call_int64(&c, args[2], "in_features")};
    const bevel_tensor *weight = call_output(&c, NULL, 2, shape, call_dtype(&c, args[3]));
    const bevel_tensor *scales = call_output(&c, NULL, 1, shape, BEVEL_FLOAT32);
    const bevel_tensor *zero_points = call_output(&c, NULL, 1, shape, BEVEL_INT32);
    const bevel_tensor *bias = call_output(&c, NULL, 1, shape, BEVEL_FLOAT32);
    CALL_RUN(&c, bevel_linear_unpack(c.context, linear, weight, scales, zero_points, bias));
    return call_finish(&c);
}

static PyObject *linear_static(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 10))
        return NULL;
    const bevel_linear *linear = call_handle(&c, args[0], &linear_kind);
    const bevel_tensor *x = call_input(&c, args[1], "x");
    const bevel_quantization x_q = read_quantization(&c, args + 2);
    const bool requantize = args[5] != Py_None;
    const bevel_quantization out_q = requantize ? read_per_tensor(&c, args + 5) : x_q;
    bevel_linear_options options = bevel_linear_defaults();
    options.relu = call_bool(&c, args[7]);
    bevel_shape shape = {0};
    CALL_QUERY(&c, bevel_linear_output_shape(c.context, linear, x, &shape));
    const bevel_tensor *out = call_typed_output(&c, args[8], args[9], shape.ndim, shape.sizes,
                                                requantize ? x->dtype : BEVEL_FLOAT32);
    CALL_RUN(&c, bevel_linear_static(c.context, linear, x, &x_q, &options,
                                     requantize ? &out_q : NULL, out));
    return call_finish(&c);
}

static PyObject *linear_dynamic(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 5))
        return NULL;
    const bevel_linear *linear = call_handle(&c, args[0], &linear_kind);
    const bevel_tensor *x = call_input(&c, args[1], "x");
    bevel_linear_options options = bevel_linear_defaults();
    options.relu = call_bool(&c, args[2]);
    bevel_shape shape = {0};
    CALL_QUERY(&c, bevel_linear_output_shape(c.context, linear, x, &shape));
    const bevel_tensor *out =
        call_typed_output(&c, args[3], args[4], shape.ndim, shape.sizes, x->dtype);
    CALL_RUN(&c, bevel_linear_dynamic(c.context, linear, x, &options, out));
    return call_finish(&c);
}

PyMethodDef quantized_methods[] = {
    FAST_METHOD(check_quantization),  FAST_METHOD(quantize),       FAST_METHOD(dequantize),
    FAST_METHOD(choose_quantization), FAST_METHOD(linear_create),  FAST_METHOD(linear_unpack),
    FAST_METHOD(linear_static),       FAST_METHOD(linear_dynamic), {0},
};

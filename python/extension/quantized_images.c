/* The bindings of pooling and resizing. _native/quantized_operators.pyi names their arguments. */
#include "qtensor.h"

/* An argument that has one value for all of `dims` dimensions, or one for each, as a tuple of
 * one or of `dims`. NULL after a failure. */
static PyObject *per_dimension(call *c, PyObject *given, int dims, const char *name) {
    if (c->failed)
        return NULL;
    Py_ssize_t length = PySequence_Check(given) ? PySequence_Size(given) : -1;
    if (length < 0) /* which includes arrays without dimensions */
        PyErr_Clear();
    PyObject *tuple = NULL;
    if (length < 0 || length == 1 || length == dims)
        tuple = length < 0 ? PyTuple_Pack(1, given) : PySequence_Tuple(given);
    length = tuple ? PyTuple_Size(tuple) : length;
    if (length != 1 && length != dims && !PyErr_Occurred()) {
        PyErr_Format(PyExc_ValueError, "%s has %zd entries, expected 1 or %d", name, length, dims);
        Py_CLEAR(tuple);
    }
    c->failed = !tuple;
    return tuple;
}

static PyObject *entry(PyObject *tuple, int d) {
    return PyTuple_GetItem(tuple, PyTuple_Size(tuple) == 1 ? 0 : d);
}

/* An entry of None takes that of `usual`, if there is one. */
static void read_sizes(call *c, PyObject *given, int dims, const char *name, const int64_t *usual,
                       int64_t sizes[3]) {
    if (PyLong_CheckExact(given)) {
        sizes[0] = sizes[1] = sizes[2] = call_int64(c, given, name);
        return;
    }
    PyObject *tuple = per_dimension(c, given, dims, name);
    for (int d = 0; d < dims && tuple; d++)
        sizes[d] =
            usual && entry(tuple, d) == Py_None ? usual[d] : call_int64(c, entry(tuple, d), name);
    Py_XDECREF(tuple);
}

static int read_dims(call *c, PyObject *given) {
    const int dims = call_int32(c, given, "dims");
    if (dims < 1 || dims > 3)
        call_refuse(c, "dims is %R, expected 1, 2 or 3", given);
    return c->failed ? 1 : dims;
}

static PyObject *pool(call *c, qtensor x, const bevel_pool_windows *pooling, bool averages,
                      PyObject *given_out) {
    bevel_shape shape = {0};
    CALL_QUERY(c, bevel_pool_output_shape(c->context, x.values, pooling, &shape));
    const bevel_tensor *out =
        call_output_like(c, given_out, shape.ndim, shape.sizes, x.values->dtype, x.values,
                         shape.ndim - pooling->dims - 1);
    CALL_RUN(c, averages ? bevel_quantized_average_pool(c->context, x.values,
                                                        &x.coding.quantization, pooling, out)
                         : bevel_quantized_max_pool(c->context, x.values, pooling, out));
    return call_finish_qtensor(c, x.coding);
}

/* From dims, kernel_size, stride, padding and ceil_mode. */
static bevel_pool_windows read_windows(call *c, PyObject *const args[5]) {
    bevel_pool_windows p = bevel_pool_windows_of(read_dims(c, args[0]), 1);
    read_sizes(c, args[1], p.dims, "kernel_size", NULL, p.kernel_size);
    const bool side_by_side =
        args[2] == Py_None ||
        ((PyList_Check(args[2]) || PyTuple_Check(args[2])) && PySequence_Size(args[2]) == 0);
    read_sizes(c, args[side_by_side ? 1 : 2], p.dims, "stride", NULL, p.stride);
    read_sizes(c, args[3], p.dims, "padding", NULL, p.padding);
    p.ceil_mode = call_bool(c, args[4]);
    return p;
}

static void refuse_indices(call *c, PyObject *return_indices) {
    if (call_bool(c, return_indices))
        call_refuse(c, "return_indices is %R, but quantized pooling gives no indices",
                    return_indices);
}

static PyObject *quantized_max_pool(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 9))
        return NULL;
    const qtensor x = call_qtensor(&c, args[0], "x");
    bevel_pool_windows pooling = read_windows(&c, args + 1);
    read_sizes(&c, args[6], pooling.dims, "dilation", NULL, pooling.dilation);
    refuse_indices(&c, args[7]);
    return pool(&c, x, &pooling, false, args[8]);
}

static PyObject *quantized_avg_pool(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 9))
        return NULL;
    const qtensor x = call_qtensor(&c, args[0], "x");
    bevel_pool_windows pooling = read_windows(&c, args + 1);
    pooling.count_include_pad = call_bool(&c, args[6]);
    if (args[7] != Py_None && (pooling.divisor = call_int64(&c, args[7], "divisor_override")) == 0)
        call_refuse(&c, "divisor_override is %R, expected None or an integer other than 0",
                    args[7]);
    return pool(&c, x, &pooling, true, args[8]);
}

static PyObject *quantized_adaptive_pool(PyObject *module, PyObject *const *args,
                                         Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 6))
        return NULL;
    const qtensor x = call_qtensor(&c, args[0], "x");
    bevel_pool_windows pooling = bevel_pool_windows_of(read_dims(&c, args[1]), 1);
    pooling.adaptive = true;
    const int leading = x.values->ndim - pooling.dims;
    read_sizes(&c, args[2], pooling.dims, "output_size",
               leading > 0 ? x.values->shape + leading : pooling.kernel_size, pooling.output_size);
    refuse_indices(&c, args[4]);
    return pool(&c, x, &pooling, call_bool(&c, args[3]), args[5]);
}

static bevel_resizing read_mode(call *c, PyObject *name, int ndim) {
    static const struct {
        const char *name;
        bevel_resize_mode mode;
        int32_t fewest_dims, most_dims;
    } modes[] = {{"nearest", BEVEL_RESIZE_NEAREST, 1, 3},
                 {"bilinear", BEVEL_RESIZE_LINEAR, 2, 2},
                 {"nearest-exact", BEVEL_RESIZE_NEAREST_EXACT, 1, 3},
                 {"linear", BEVEL_RESIZE_LINEAR, 1, 1}};
    for (size_t i = 0; i < sizeof modes / sizeof modes[0] && !c->failed; i++) {
        if (!PyUnicode_Check(name) || PyUnicode_CompareWithASCIIString(name, modes[i].name) != 0)
            continue;
        if (ndim - 2 >= modes[i].fewest_dims && ndim - 2 <= modes[i].most_dims)
            return bevel_resizing_of(ndim - 2, modes[i].mode);
        PyErr_Format(PyExc_ValueError, "x has %d dimensions, but mode=%R takes %s%d", ndim, name,
                     modes[i].most_dims == 3 ? "3 to " : "", modes[i].most_dims + 2);
        c->failed = true;
    }
    call_refuse(c, "mode is %.100R, expected 'nearest', 'nearest-exact', 'linear' or 'bilinear'",
                name);
    return bevel_resizing_of(1, BEVEL_RESIZE_NEAREST);
}

static bevel_shape read_size(call *c, PyObject *size, const bevel_tensor *x, int dims) {
    int64_t sizes[3] = {0};
    read_sizes(c, size, dims, "size", NULL, sizes);
    bevel_shape shape = {.ndim = x->ndim};
    for (int d = 0; d < x->ndim && !c->failed; d++)
        if ((shape.sizes[d] = d < 2 ? x->shape[d] : sizes[d - 2]) < 1 && d >= 2)
            call_refuse(c, "size is %.100R, expected 1 or more", size);
    return shape;
}

static PyObject *quantized_interpolate(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 7))
        return NULL;
    const qtensor x = call_qtensor(&c, args[0], "x");
    bevel_resizing resizing = read_mode(&c, args[3], x.values->ndim);
    resizing.align_corners = call_bool(&c, args[4]);
    bevel_shape shape = {0};
    if ((args[1] == Py_None) == (args[2] == Py_None)) {
        call_refuse(&c, "expected either size or scale_factor, and size is %.100R", args[1]);
    } else if (args[1] != Py_None) {
        shape = read_size(&c, args[1], x.values, resizing.dims);
    } else {
        bevel_resizing scaled = resizing;
        PyObject *factors = per_dimension(&c, args[2], scaled.dims, "scale_factor");
        for (int d = 0; d < scaled.dims && factors; d++)
            scaled.scale_factor[d] = call_double(&c, entry(factors, d), "scale_factor");
        Py_XDECREF(factors);
        CALL_QUERY(&c, bevel_resize_output_shape(c.context, x.values, &scaled, &shape));
        if (!call_bool(&c, args[5]))
            resizing = scaled;
    }
    const bevel_tensor *out =
        call_output_like(&c, args[6], shape.ndim, shape.sizes, x.values->dtype, x.values, 1);
    call_expect_shape(&c, out, shape.ndim, shape.sizes);
    CALL_RUN(&c,
             bevel_quantized_resize(c.context, x.values, &x.coding.quantization, &resizing, out));
    return call_finish_qtensor(&c, x.coding);
}

PyMethodDef quantized_images_methods[] = {
    FAST_METHOD(quantized_max_pool),
    FAST_METHOD(quantized_avg_pool),
    FAST_METHOD(quantized_adaptive_pool),
    FAST_METHOD(quantized_interpolate),
    {0},
};

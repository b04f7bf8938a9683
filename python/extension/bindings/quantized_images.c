/* The bindings of pooling and resizing. */
#include "extension.h"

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

static bevel_pool_windows windows_of(call *c, int32_t dims) {
    if (dims < 1 || dims > 3)
        call_fail(c, PyExc_ValueError, "dims is %d, expected 1, 2 or 3", dims);
    return bevel_pool_windows_of(c->failed ? 1 : dims, 1);
}

GROUP("PoolWindows")
bevel_pool_windows group_windows(call *c, int32_t dims, PyObject *kernel_size,
                                 OPTIONAL PyObject *stride, PyObject *padding, bool ceil_mode) {
    bevel_pool_windows p = windows_of(c, dims);
    read_sizes(c, kernel_size, p.dims, "kernel_size", NULL, p.kernel_size);
    const bool side_by_side = !stride || ((PyList_Check(stride) || PyTuple_Check(stride)) &&
                                          PySequence_Size(stride) == 0);
    read_sizes(c, side_by_side ? kernel_size : stride, p.dims, "stride", NULL, p.stride);
    read_sizes(c, padding, p.dims, "padding", NULL, p.padding);
    p.ceil_mode = ceil_mode;
    return p;
}

static void pool(call *c, const qtensor *x, const bevel_pool_windows *windows, bool averages,
                 bool return_indices, PyObject *out) {
    if (return_indices)
        call_fail(c, PyExc_ValueError,
                  "return_indices is True, but quantized pooling gives no indices");
    bevel_shape shape = {0};
    CALL_QUERY(c, bevel_pool_output_shape(c->context, x->values, windows, &shape));
    const bevel_tensor *y = call_output_like(c, out, shape.ndim, shape.sizes, x->values->dtype,
                                             x->values, shape.ndim - windows->dims - 1);
    CALL_RUN(c, averages ? bevel_quantized_average_pool(c->context, x->values,
                                                        &x->qparams.quantization, windows, y)
                         : bevel_quantized_max_pool(c->context, x->values, windows, y));
    call_wrap_qtensor(c, &x->qparams);
}

BINDING("QTensor")
void py_quantized_max_pool(call *c, const qtensor *x, bevel_pool_windows *windows,
                           PyObject *dilation, bool return_indices, OPTIONAL PyObject *out) {
    read_sizes(c, dilation, windows->dims, "dilation", NULL, windows->dilation);
    pool(c, x, windows, false, return_indices, out);
}

BINDING("QTensor")
void py_quantized_avg_pool(call *c, const qtensor *x, bevel_pool_windows *windows,
                           bool count_include_pad, OPTIONAL const int64_t *divisor_override,
                           OPTIONAL PyObject *out) {
    windows->count_include_pad = count_include_pad;
    if (divisor_override && (windows->divisor = *divisor_override) == 0)
        call_fail(c, PyExc_ValueError,
                  "divisor_override is 0, expected None or an integer other than 0");
    pool(c, x, windows, true, false, out);
}

BINDING("QTensor")
void py_quantized_adaptive_pool(call *c, const qtensor *x, int32_t dims, PyObject *output_size,
                                bool averages, bool return_indices, OPTIONAL PyObject *out) {
    bevel_pool_windows windows = windows_of(c, dims);
    windows.adaptive = true;
    const int leading = x->values->ndim - windows.dims;
    read_sizes(c, output_size, windows.dims, "output_size",
               leading > 0 ? x->values->shape + leading : windows.kernel_size, windows.output_size);
    pool(c, x, &windows, averages, return_indices, out);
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
        call_fail(c, PyExc_ValueError, "x has %d dimensions, but mode=%R takes %s%d", ndim, name,
                  modes[i].most_dims == 3 ? "3 to " : "", modes[i].most_dims + 2);
    }
    call_fail(c, PyExc_ValueError,
              "mode is %.100R, expected 'nearest', 'nearest-exact', 'linear' or 'bilinear'", name);
    return bevel_resizing_of(1, BEVEL_RESIZE_NEAREST);
}

static bevel_shape read_size(call *c, PyObject *size, const bevel_tensor *x, int dims) {
    int64_t sizes[3] = {0};
    read_sizes(c, size, dims, "size", NULL, sizes);
    bevel_shape shape = {.ndim = x->ndim};
    for (int d = 0; d < x->ndim && !c->failed; d++)
        if ((shape.sizes[d] = d < 2 ? x->shape[d] : sizes[d - 2]) < 1 && d >= 2)
            call_fail(c, PyExc_ValueError, "size is %.100R, expected 1 or more", size);
    return shape;
}

BINDING("QTensor")
void py_quantized_interpolate(call *c, const qtensor *x, OPTIONAL PyObject *size,
                              OPTIONAL PyObject *scale_factor, PyObject *mode,
                              OPTIONAL const bool *align_corners,
                              OPTIONAL const bool *recompute_scale_factor, OPTIONAL PyObject *out) {
    const bevel_tensor *codes = x->values;
    bevel_resizing resizing = read_mode(c, mode, codes->ndim);
    resizing.align_corners = align_corners && *align_corners;
    bevel_shape shape = {0};
    if (!size == !scale_factor) {
        call_fail(c, PyExc_ValueError, "expected either size or scale_factor, and size is %.100R",
                  size ? size : Py_None);
    } else if (size) {
        shape = read_size(c, size, codes, resizing.dims);
    } else {
        bevel_resizing scaled = resizing;
        PyObject *factors = per_dimension(c, scale_factor, scaled.dims, "scale_factor");
        for (int d = 0; d < scaled.dims && factors; d++)
            scaled.scale_factor[d] = call_double(c, entry(factors, d), "scale_factor");
        Py_XDECREF(factors);
        CALL_QUERY(c, bevel_resize_output_shape(c->context, codes, &scaled, &shape));
        if (!recompute_scale_factor || !*recompute_scale_factor)
            resizing = scaled;
    }
    const bevel_tensor *y =
        call_output_like(c, out, shape.ndim, shape.sizes, codes->dtype, codes, 1);
    call_expect_shape(c, y, shape.ndim, shape.sizes);
    CALL_RUN(c, bevel_quantized_resize(c->context, codes, &x->qparams.quantization, &resizing, y));
    call_wrap_qtensor(c, &x->qparams);
}

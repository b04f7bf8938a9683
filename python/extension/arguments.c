/* Matches a call's arguments to a binding's parameters, and reads the plain ones. */
#include "extension.h"

#include <string.h>

/* The parameter of that name, or -1. A keyword in source code is interned, as ours are. */
static int find_parameter(signature *s, PyObject *keyword) {
    for (int i = 0; i < s->count; i++)
        if (s->interned[i] == keyword)
            return i;
    for (int i = 0; i < s->count; i++)
        if (PyUnicode_CompareWithASCIIString(keyword, s->names[i]) == 0) {
            if (!s->interned[i] && !(s->interned[i] = PyUnicode_InternFromString(s->names[i])))
                PyErr_Clear();
            return i;
        }
    return -1;
}

bool call_match(signature *s, PyObject *const *args, Py_ssize_t count, PyObject *keywords,
                PyObject **given) {
    if (count > s->count)
        return PyErr_Format(PyExc_TypeError, "expected %d arguments, got %zd", s->count, count);
    for (int i = 0; i < s->count; i++)
        given[i] = i < count ? args[i] : NULL;
    for (Py_ssize_t k = 0, named = keywords ? PyTuple_Size(keywords) : 0; k < named; k++) {
        PyObject *keyword = PyTuple_GetItem(keywords, k);
        const int i = find_parameter(s, keyword);
        if (i < 0 || given[i])
            return PyErr_Format(PyExc_TypeError, "the argument %R is unknown or repeated", keyword);
        given[i] = args[count + k];
    }
    for (Py_ssize_t i = count; i < s->count; i++) {
        if (!given[i] && !s->is_optional[i])
            return PyErr_Format(PyExc_TypeError, "the argument '%s' is missing", s->names[i]);
        given[i] = given[i] ? given[i] : Py_None;
    }
    return true;
}

Py_ssize_t call_count(call *c, PyObject *tuple) {
    const Py_ssize_t count = c->failed ? -1 : PyTuple_Size(tuple);
    c->failed = count < 0;
    return c->failed ? 0 : count;
}

bool call_unpack(call *c, PyObject *tuple, const char *name, int count, PyObject **items) {
    if (call_count(c, tuple) != count)
        call_fail(c, PyExc_TypeError, "%s is %.100R, expected %d items", name, tuple, count);
    for (int i = 0; i < count && !c->failed; i++)
        items[i] = PyTuple_GetItem(tuple, i);
    return !c->failed;
}

READER("Any")
PyObject *call_object(call *c, PyObject *object, const char *name) { return object; }

/* The UTF-8 lives as long as the str. */
READER("str")
const char *call_text(call *c, PyObject *object, const char *name) {
    if (!PyUnicode_Check(object))
        call_fail(c, PyExc_TypeError, "%s is %.100R, expected a str", name, object);
    Py_ssize_t length = 0;
    const char *text = c->failed ? NULL : PyUnicode_AsUTF8AndSize(object, &length);
    if (!(c->failed = !text) && strlen(text) != (size_t)length)
        call_fail(c, PyExc_ValueError, "%s is %.100R, expected text without NUL", name, object);
    return c->failed ? "" : text;
}

READER("bytes")
byte_string call_bytes(call *c, PyObject *object, const char *name) {
    char *data = NULL;
    Py_ssize_t size = 0;
    c->failed = c->failed || PyBytes_AsStringAndSize(object, &data, &size) != 0;
    return (byte_string){data, (size_t)size};
}

/* From what os.fsencode gives. */
READER("bytes")
file_path call_path(call *c, PyObject *object, const char *name) {
    char *text = NULL;
    c->failed = c->failed || PyBytes_AsStringAndSize(object, &text, NULL) != 0; /* refuses NUL */
    return text;
}

/* Python's own message would not say which argument it means. */
static void refuse_number(call *c, PyObject *object, const char *name, const char *expected) {
    if (PyErr_ExceptionMatches(PyExc_Exception)) {
        PyErr_Clear();
        call_fail(c, PyExc_TypeError, "%s is %.100R, expected %s", name, object, expected);
    }
    c->failed = true;
}

/* A masked array without dimensions converts to the number that it hides. */
static void refuse_masked(call *c, PyObject *object, const char *name) {
    if (c->failed || PyLong_CheckExact(object) || PyFloat_CheckExact(object) ||
        !PySequence_Check(object))
        return;
    PyObject *mask = PyObject_GetAttrString(object, "_mask");
    const bool is_masked = mask && PyObject_IsTrue(mask) > 0;
    Py_XDECREF(mask);
    PyErr_Clear();
    if (is_masked)
        call_fail(c, PyExc_ValueError, "%s has masked elements: fill them first", name);
}

static int64_t read_integer(call *c, PyObject *object, const char *name, int64_t most) {
    int overflow = 0;
    refuse_masked(c, object, name);
    const long long value = c->failed ? 0 : PyLong_AsLongLongAndOverflow(object, &overflow);
    if (value == -1 && PyErr_Occurred())
        refuse_number(c, object, name, "an integer");
    else if (overflow || value < -most - 1 || value > most)
        call_fail(c, PyExc_ValueError, "%s is %.100R, which is far out of range", name, object);
    return c->failed ? 0 : value;
}

READER("int")
int32_t call_int32(call *c, PyObject *object, const char *name) {
    return (int32_t)read_integer(c, object, name, INT32_MAX);
}

READER("int")
int64_t call_int64(call *c, PyObject *object, const char *name) {
    return read_integer(c, object, name, INT64_MAX);
}

READER("float")
double call_double(call *c, PyObject *object, const char *name) {
    refuse_masked(c, object, name);
    const double value = c->failed ? 0 : PyFloat_AsDouble(object);
    if (value == -1 && PyErr_Occurred())
        refuse_number(c, object, name, "a number");
    return value;
}

READER("bool")
bool call_bool(call *c, PyObject *object, const char *name) {
    const int truth = c->failed || object == Py_False ? 0 : PyObject_IsTrue(object);
    c->failed |= truth < 0;
    return truth > 0;
}

READER("int | Sequence[int]")
bevel_shape call_shape(call *c, PyObject *object, const char *name) {
    const Py_ssize_t count = !c->failed && PySequence_Check(object) ? PySequence_Size(object) : -1;
    if (count < 0) {
        if (!c->failed) /* an array without dimensions has no length */
            PyErr_Clear();
        return (bevel_shape){1, {call_int64(c, object, name)}};
    }
    if (count > BEVEL_MAX_DIMS)
        c->failed = !refuse_dimensions(name, (int)Py_MIN(count, INT_MAX));
    bevel_shape shape = {0};
    while (shape.ndim < count && !c->failed) {
        PyObject *item = PySequence_GetItem(object, shape.ndim);
        c->failed = !item;
        shape.sizes[shape.ndim++] = call_int64(c, item, name);
        Py_XDECREF(item);
    }
    return shape;
}

/* That of the result. */
READER("DType")
bevel_dtype call_dtype(call *c, PyObject *object, const char *name) {
    bevel_dtype dtype = BEVEL_FLOAT32;
    c->failed = c->failed || !parse_dtype(object, &dtype);
    call_rename(c, "out has type", "dtype is");
    return dtype;
}

READER("Device")
bevel_device call_device(call *c, PyObject *object, const char *name) {
    bevel_device device = {BEVEL_DEVICE_CPU, 0};
    c->failed = c->failed || !PyArg_ParseTuple(object, "ii", &device.type, &device.id);
    return device;
}

/* From the strides, the padding before, the padding after and the dilations. */
READER("tuple[int, ...]")
bevel_window call_window(call *c, PyObject *object, const char *name) {
    bevel_window window = bevel_window_defaults();
    PyObject *pairs[4 * 2];
    const bool is_unpacked = call_unpack(c, object, name, 4 * 2, pairs);
    for (int axis = 0; axis < 2 && is_unpacked; axis++) {
        window.stride[axis] = call_int32(c, pairs[axis], "stride");
        window.padding_before[axis] = call_int32(c, pairs[2 + axis], "padding");
        window.padding_after[axis] = call_int32(c, pairs[4 + axis], "padding");
        window.dilation[axis] = call_int32(c, pairs[6 + axis], "dilation");
    }
    return window;
}

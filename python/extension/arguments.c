/* The arguments of a binding that are not arrays. */
#include "extension.h"

#include <string.h>

Py_ssize_t call_count(call *c, PyObject *tuple) {
    const Py_ssize_t count = c->failed ? -1 : PyTuple_Size(tuple);
    c->failed = count < 0;
    return c->failed ? 0 : count;
}

const char *call_text(call *c, PyObject *object, const char *name) {
    if (c->failed)
        return "";
    Py_ssize_t length = 0;
    const char *text = PyUnicode_Check(object) ? PyUnicode_AsUTF8AndSize(object, &length) : NULL;
    if (text && strlen(text) == (size_t)length)
        return text;
    if (text)
        PyErr_Format(PyExc_ValueError, "%s is %.100R, expected text without NUL", name, object);
    else if (!PyUnicode_Check(object))
        PyErr_Format(PyExc_TypeError, "%s is %.100R, expected a str", name, object);
    c->failed = true;
    return "";
}

/* Python's own message would not say which argument it means. */
static void refuse_number(call *c, PyObject *object, const char *name, const char *expected) {
    c->failed = true;
    if (!PyErr_ExceptionMatches(PyExc_Exception))
        return;
    PyErr_Clear();
    PyErr_Format(PyExc_TypeError, "%s is %.100R, expected %s", name, object, expected);
}

static int64_t read_integer(call *c, PyObject *object, const char *name, int64_t most) {
    if (c->failed)
        return 0;
    int overflow;
    const long long value = PyLong_AsLongLongAndOverflow(object, &overflow);
    if (value == -1 && PyErr_Occurred()) {
        refuse_number(c, object, name, "an integer");
    } else if (overflow || value < -most - 1 || value > most) {
        PyErr_Format(PyExc_ValueError, "%s is %.100R, which is far out of range", name, object);
        c->failed = true;
    }
    return c->failed ? 0 : value;
}

int32_t call_int32(call *c, PyObject *object, const char *name) {
    return (int32_t)read_integer(c, object, name, INT32_MAX);
}

int64_t call_int64(call *c, PyObject *object, const char *name) {
    return read_integer(c, object, name, INT64_MAX);
}

int call_integers(call *c, PyObject *given, const char *name, int64_t values[BEVEL_MAX_DIMS]) {
    const Py_ssize_t count = !c->failed && PySequence_Check(given) ? PySequence_Size(given) : -1;
    if (count < 0) {
        if (!c->failed) /* an array without dimensions has no length */
            PyErr_Clear();
        values[0] = call_int64(c, given, name);
        return 1;
    }
    if (count > BEVEL_MAX_DIMS)
        c->failed = !refuse_dimensions(name, (int)Py_MIN(count, INT_MAX));
    for (int i = 0; i < count && !c->failed; i++) {
        PyObject *item = PySequence_GetItem(given, i);
        c->failed = !item;
        values[i] = call_int64(c, item, name);
        Py_XDECREF(item);
    }
    return c->failed ? 0 : (int)count;
}

double call_double(call *c, PyObject *object, const char *name) {
    const double value = c->failed ? 0 : PyFloat_AsDouble(object);
    if (value == -1 && PyErr_Occurred())
        refuse_number(c, object, name, "a number");
    return value;
}

bool call_bool(call *c, PyObject *object) {
    const int truth = c->failed ? 0 : PyObject_IsTrue(object);
    c->failed |= truth < 0;
    return truth > 0;
}

bevel_dtype call_dtype(call *c, PyObject *name) {
    bevel_dtype dtype = BEVEL_FLOAT32;
    c->failed = c->failed || !parse_dtype(name, &dtype);
    call_rename(c, "out has type", "dtype is");
    return dtype;
}

int32_t call_int32_at(call *c, PyObject *tuple, int index, const char *name) {
    PyObject *item = c->failed ? NULL : PyTuple_GetItem(tuple, index);
    c->failed = !item;
    return call_int32(c, item, name);
}

bevel_window call_window(call *c, PyObject *tuple) {
    bevel_window window = bevel_window_defaults();
    for (int axis = 0; axis < 2; axis++) {
        window.stride[axis] = call_int32_at(c, tuple, axis, "stride");
        window.padding_before[axis] = call_int32_at(c, tuple, 2 + axis, "padding");
        window.padding_after[axis] = call_int32_at(c, tuple, 4 + axis, "padding");
        window.dilation[axis] = call_int32_at(c, tuple, 6 + axis, "dilation");
    }
    return window;
}

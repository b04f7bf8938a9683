#include "qtensor.h"

#include <string.h>

enum { VALUES, SCALE, ZERO_POINT, AXIS, FIELD_COUNT };

static PyObject *qtensor_type, *plain_number, *names[FIELD_COUNT];

/* On first use, since the package imports this module before it defines the class. */
static bool set_up(void) {
    static const char *const texts[] = {"values", "scale", "zero_point", "axis"};
    if (qtensor_type)
        return true;
    PyObject *module = PyImport_ImportModule("bevel.quantized._tensor");
    bool found = module && (plain_number = PyObject_GetAttrString(module, "_plain_number"));
    for (int i = 0; i < FIELD_COUNT && found; i++)
        found = (names[i] = PyUnicode_InternFromString(texts[i])) != NULL;
    found = found && (qtensor_type = PyObject_GetAttrString(module, "QTensor"));
    Py_XDECREF(module);
    return found;
}

void call_refuse(call *c, const char *format, PyObject *value) {
    if (!c->failed)
        PyErr_Format(PyExc_ValueError, format, value);
    c->failed = true;
}

void call_expect_shape(call *c, const bevel_tensor *out, int ndim, const int64_t *shape) {
    if (c->failed || (out->ndim == ndim && memcmp(out->shape, shape, ndim * sizeof *shape) == 0))
        return;
    PyObject *expected = shape_tuple(ndim, shape);
    c->failed = !expected;
    call_refuse(c, "out does not have the shape of the result, %R", expected);
    Py_XDECREF(expected);
}

bool is_qtensor(PyObject *object) {
    return qtensor_type && PyObject_TypeCheck(object, (PyTypeObject *)qtensor_type);
}

static coding read_numbers(call *c, PyObject *scale, PyObject *zero_point) {
    const double given = call_double(c, scale, "scale");
    return (coding){given, bevel_per_tensor((float)given, call_int32(c, zero_point, "zero_point"))};
}

PyObject *call_qtensor_parts(call *c, PyObject *object, const char *name, coding *parts) {
    *parts = (coding){1, bevel_per_tensor(1, 0)};
    if ((c->failed = c->failed || !set_up()))
        return NULL;
    if (!is_qtensor(object)) {
        PyObject *type_name = PyType_GetName(Py_TYPE(object));
        if (type_name)
            PyErr_Format(PyExc_TypeError, "%s is a %U, expected a QTensor", name, type_name);
        Py_XDECREF(type_name);
        c->failed = true;
        return NULL;
    }
    PyObject *held[FIELD_COUNT] = {0};
    for (int i = 0; i < FIELD_COUNT && !c->failed; i++)
        c->failed = !(held[i] = PyObject_GetAttr(object, names[i]));
    if (!c->failed && held[AXIS] != Py_None) {
        PyErr_Format(PyExc_ValueError,
                     "%s is quantized along an axis, expected one scale for the whole tensor",
                     name);
        c->failed = true;
    }
    *parts = read_numbers(c, held[SCALE], held[ZERO_POINT]);
    for (int i = c->failed ? VALUES : SCALE; i < FIELD_COUNT; i++)
        Py_XDECREF(held[i]);
    return c->failed ? NULL : held[VALUES];
}

qtensor call_qtensor(call *c, PyObject *object, const char *name) {
    qtensor x;
    PyObject *values = call_qtensor_parts(c, object, name, &x.coding);
    const bool is_first = !c->first_input;
    x.values = call_input(c, values, name);
    if (!is_first || c->failed)
        Py_XDECREF(values);
    return x;
}

coding call_coding(call *c, PyObject *const args[2], const coding *usual) {
    if (usual && args[0] == Py_None && args[1] == Py_None)
        return *usual;
    if (c->failed || (PyFloat_CheckExact(args[0]) && PyLong_CheckExact(args[1])))
        return read_numbers(c, args[0], args[1]);
    PyObject *numbers[2] = {0};
    for (int i = 0; i < 2 && !c->failed; i++)
        c->failed = !set_up() || !(numbers[i] = PyObject_CallFunctionObjArgs(
                                       plain_number, args[i], names[SCALE + i], NULL));
    const coding result = read_numbers(c, numbers[0], numbers[1]);
    Py_XDECREF(numbers[0]);
    Py_XDECREF(numbers[1]);
    return result;
}

/* Steals `values`. The parts have just been accepted, so the constructor's checks are left out. */
static PyObject *new_qtensor(PyObject *values, coding parts) {
    PyObject *held[FIELD_COUNT] = {values, PyFloat_FromDouble(parts.scale),
                                   PyLong_FromLong(parts.quantization.zero_point),
                                   Py_NewRef(Py_None)};
    PyObject *result = PyType_GenericAlloc((PyTypeObject *)qtensor_type, 0);
    for (int i = 0; i < FIELD_COUNT; i++) {
        if (result && (!held[i] || PyObject_SetAttr(result, names[i], held[i]) != 0))
            Py_CLEAR(result);
        Py_XDECREF(held[i]);
    }
    return result;
}

PyObject *call_finish_qtensor(call *c, coding parts) {
    const bool several = c->result_count > 1;
    PyObject *results = call_finish(c);
    Py_XDECREF(c->first_input);
    if (!results || !several)
        return results ? new_qtensor(results, parts) : NULL;
    PyObject *first = new_qtensor(Py_NewRef(PyTuple_GetItem(results, 0)), parts);
    if (!first || PyTuple_SetItem(results, 0, first) != 0)
        Py_CLEAR(results);
    return results;
}

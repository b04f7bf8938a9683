/* QTensors, and their scales and zero points, as arguments and results. */
#include "extension.h"

enum { VALUES, SCALE, ZERO_POINT, AXIS, SLOT_COUNT };

/* The slots' descriptors are used directly, which spares a lookup in the class for each. */
static PyObject *qtensor_type, *plain_number, *slots[SLOT_COUNT];
static descrgetfunc get_slot;
static descrsetfunc set_slot;

/* On first use, since the package imports this module before it defines the class. */
static bool set_up(call *c) {
    static const char *const names[] = {"values", "scale", "zero_point", "axis"};
    if (set_slot || c->failed)
        return !c->failed;
    PyObject *module = PyImport_ImportModule("bevel.quantized._tensor");
    bool found = module && (plain_number = PyObject_GetAttrString(module, "_plain_number")) &&
                 (qtensor_type = PyObject_GetAttrString(module, "QTensor"));
    for (int i = 0; i < SLOT_COUNT && found; i++)
        found = (slots[i] = PyObject_GetAttrString(qtensor_type, names[i])) != NULL;
    Py_XDECREF(module);
    if (found) {
        get_slot = (descrgetfunc)PyType_GetSlot(&PyMemberDescr_Type, Py_tp_descr_get);
        set_slot = (descrsetfunc)PyType_GetSlot(&PyMemberDescr_Type, Py_tp_descr_set);
    }
    c->failed = !found;
    return found;
}

/* A new reference to a Python number, or NULL after a failure. */
static PyObject *number_in(call *c, PyObject *object, const char *name) {
    if (PyFloat_CheckExact(object) || PyLong_CheckExact(object))
        return Py_NewRef(object);
    PyObject *number = set_up(c) ? PyObject_CallFunction(plain_number, "Os", object, name) : NULL;
    c->failed = !number;
    return number;
}

READER("float")
real_scalar call_real_scalar(call *c, PyObject *object, const char *name) {
    PyObject *number = number_in(c, object, name);
    const double value = call_double(c, number, name);
    Py_XDECREF(number);
    return value;
}

READER("int")
integer_scalar call_integer_scalar(call *c, PyObject *object, const char *name) {
    PyObject *number = number_in(c, object, name);
    const int32_t value = call_int32(c, number, name);
    Py_XDECREF(number);
    return value;
}

GROUP("QParams")
qparams group_qparams(call *c, real_scalar scale, integer_scalar zero_point) {
    return (qparams){scale, bevel_per_tensor((float)scale, zero_point), true};
}

GROUP("OptionalQParams")
optional_qparams group_optional_qparams(call *c, OPTIONAL const real_scalar *scale,
                                        OPTIONAL const integer_scalar *zero_point) {
    if (!scale != !zero_point)
        call_fail(c, PyExc_TypeError,
                  "%s is None, but a quantized output needs both scale and zero_point",
                  scale ? "zero_point" : "scale");
    return scale && zero_point ? group_qparams(c, *scale, *zero_point) : (qparams){0};
}

GROUP("Quantization")
bevel_quantization group_quantization(call *c, PyObject *scale, PyObject *zero_point,
                                      OPTIONAL const int32_t *axis) {
    if (!axis) {
        const double number = call_double(c, scale, "scale (without an axis)");
        return bevel_per_tensor((float)number, call_int32(c, zero_point, "zero_point"));
    }
    bevel_quantization q = bevel_per_channel(call_input(c, scale, "scale"), NULL, *axis);
    if (PyLong_Check(zero_point))
        q.zero_point = call_int32(c, zero_point, "zero_point");
    else
        q.zero_points = call_input(c, zero_point, "zero_point");
    return q;
}

static bool is_qtensor(call *c, PyObject *object) {
    return set_up(c) && PyObject_TypeCheck(object, (PyTypeObject *)qtensor_type);
}

READER("QTensor")
any_qtensor call_any_qtensor(call *c, PyObject *object, const char *name) {
    if (!is_qtensor(c, object) && !c->failed) {
        PyObject *type_name = PyType_GetName(Py_TYPE(object));
        c->failed = !type_name;
        call_fail(c, PyExc_TypeError, "%s is a %U, expected a QTensor", name, type_name);
        Py_XDECREF(type_name);
    }
    PyObject *held[SLOT_COUNT] = {0};
    for (int i = 0; i < SLOT_COUNT && !c->failed; i++)
        c->failed = !(held[i] = get_slot(slots[i], object, NULL));
    qtensor x = {.values = call_input(c, held[VALUES], name)};
    if (held[AXIS] == Py_None) {
        const double scale = call_double(c, held[SCALE], "scale");
        x.qparams = group_qparams(c, scale, call_int32(c, held[ZERO_POINT], "zero_point"));
    } else if (held[AXIS]) {
        const int32_t axis = call_int32(c, held[AXIS], "axis");
        x.qparams.quantization = group_quantization(c, held[SCALE], held[ZERO_POINT], &axis);
    }
    for (int i = 0; i < SLOT_COUNT; i++)
        Py_XDECREF(held[i]);
    return x;
}

READER("QTensor")
qtensor call_qtensor(call *c, PyObject *object, const char *name) {
    const qtensor x = call_any_qtensor(c, object, name);
    if (x.qparams.quantization.scales)
        call_fail(c, PyExc_ValueError,
                  "%s is quantized along an axis, expected one scale for the whole tensor", name);
    return x;
}

READER("QTensor | float")
operand call_operand(call *c, PyObject *object, const char *name) {
    if (is_qtensor(c, object))
        return call_qtensor(c, object, name);
    return (operand){.qparams.scale = call_double(c, object, "b (if not a QTensor)")};
}

/* The parts have just been accepted, so the constructor's checks are left out. */
void call_make_qtensor(call *c, PyObject *scale, PyObject *zero_point, const int32_t *axis) {
    call_convert_results(c);
    if (!set_up(c))
        return;
    PyObject *const parts[SLOT_COUNT] = {c->results[0], scale, zero_point,
                                         axis ? PyLong_FromLong(*axis) : Py_NewRef(Py_None)};
    c->failed = !(c->results[0] = PyType_GenericAlloc((PyTypeObject *)qtensor_type, 0));
    for (int i = 0; i < SLOT_COUNT && !c->failed; i++)
        c->failed = !parts[i] || set_slot(slots[i], c->results[0], parts[i]) != 0;
    Py_XDECREF(parts[VALUES]);
    Py_XDECREF(parts[AXIS]);
}

void call_wrap_qtensor(call *c, const qparams *parts) {
    PyObject *scale = c->failed ? NULL : PyFloat_FromDouble(parts->scale);
    PyObject *zero_point = scale ? PyLong_FromLong(parts->quantization.zero_point) : NULL;
    c->failed = !zero_point;
    call_make_qtensor(c, scale, zero_point, NULL);
    Py_XDECREF(scale);
    Py_XDECREF(zero_point);
}

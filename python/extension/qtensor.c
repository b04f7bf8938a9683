#include "qtensor.h"

#include <stdlib.h>
#include <string.h>

enum { SMALL_RESULT = 1 << 20 }; /* elements: too few for call_output to ask for huge pages */
enum { VALUES, SCALE, ZERO_POINT, AXIS, FIELD_COUNT };
enum { TRANSPOSE = FIELD_COUNT, PERMUTE, NEW_EMPTY_STRIDED, DATA_PTR, NAME_COUNT };

static PyObject *qtensor_type, *plain_number, *names[NAME_COUNT];

/* On first use, since the package imports this module before it defines the class. */
static bool set_up(void) {
    static const char *const texts[] = {"values",    "scale",   "zero_point",        "axis",
                                        "transpose", "permute", "new_empty_strided", "data_ptr"};
    if (qtensor_type)
        return true;
    PyObject *module = PyImport_ImportModule("bevel.quantized._tensor");
    bool found = module && (plain_number = PyObject_GetAttrString(module, "_plain_number"));
    for (int i = 0; i < NAME_COUNT && found; i++)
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
        c->failed =
            !set_up() || !(numbers[i] = PyObject_CallFunctionObjArgs(plain_number, args[i], NULL));
    const coding result = read_numbers(c, numbers[0], numbers[1]);
    Py_XDECREF(numbers[0]);
    Py_XDECREF(numbers[1]);
    return result;
}

bool is_channels_last(const bevel_tensor *tensor, int channel_axis) {
    if (!tensor->strides || channel_axis < 0 || channel_axis >= tensor->ndim ||
        tensor->shape[channel_axis] <= 1 || tensor->strides[channel_axis] == 0)
        return false;
    for (int d = channel_axis + 1; d < tensor->ndim; d++)
        if (tensor->shape[d] > 1 &&
            llabs(tensor->strides[d]) > llabs(tensor->strides[channel_axis]))
            return true;
    return false;
}

/* Steals `array`, and returns the view of it that has its last dimension at `channel_axis`. */
static PyObject *with_channels_at(PyObject *array, array_kind kind, int ndim, int channel_axis) {
    int64_t order[BEVEL_MAX_DIMS];
    for (int d = 0; d < ndim; d++)
        order[d] = d < channel_axis ? d : d == channel_axis ? ndim - 1 : d - 1;
    PyObject *axes = shape_tuple(ndim, order),
             *method = names[kind == KIND_TORCH ? PERMUTE : TRANSPOSE];
    PyObject *view = axes ? PyObject_CallMethodObjArgs(array, method, axes, NULL) : NULL;
    Py_XDECREF(axes);
    Py_DECREF(array);
    return view;
}

/* The axis of a result that is at `place` in memory. */
static int axis_at(int place, int ndim, int channel_axis) {
    return place < channel_axis ? place : place == ndim - 1 ? channel_axis : place + 1;
}

/* Returns the number of elements, which may have wrapped. */
static uint64_t lay_out(int ndim, const int64_t *shape, int channel_axis, laid_out *room) {
    uint64_t stride = 1;
    for (int place = ndim - 1; place >= 0; place--) {
        const int axis = axis_at(place, ndim, channel_axis);
        room->shape[axis] = shape[axis];
        room->strides[axis] = (int64_t)stride;
        stride *= (uint64_t)shape[axis];
    }
    return stride;
}

static bool is_plain_tensor(PyObject *object) {
    static PyObject *tensor_type;
    if (!tensor_type) {
        PyObject *torch = PyImport_ImportModule("torch");
        tensor_type = torch ? PyObject_GetAttrString(torch, "Tensor") : NULL;
        Py_XDECREF(torch);
        PyErr_Clear();
    }
    return (PyObject *)Py_TYPE(object) == tensor_type;
}

/* Asking an input for a tensor like itself takes a third of the time of torch.empty and permute,
 * which is most of a small call. */
static const bevel_tensor *new_small_tensor(call *c, int ndim, bevel_dtype dtype, laid_out *room) {
    PyObject *shape = shape_tuple(ndim, room->shape);
    PyObject *strides = shape ? shape_tuple(ndim, room->strides) : NULL;
    PyObject *result = strides ? PyObject_CallMethodObjArgs(
                                     c->first_input, names[NEW_EMPTY_STRIDED], shape, strides, NULL)
                               : NULL;
    Py_XDECREF(shape);
    Py_XDECREF(strides);
    call_add_result(c, result);
    PyObject *address = result ? PyObject_CallMethodObjArgs(result, names[DATA_PTR], NULL) : NULL;
    room->tensor =
        bevel_dense(address ? PyLong_AsVoidPtr(address) : NULL, dtype, ndim, room->shape);
    room->tensor.strides = room->strides;
    c->failed = PyErr_Occurred() != NULL;
    Py_XDECREF(address);
    return &room->tensor;
}

const bevel_tensor *call_output_like(call *c, PyObject *out, int ndim, const int64_t *shape,
                                     bevel_dtype dtype, const bevel_tensor *like, int channel_axis,
                                     laid_out *room) {
    c->failed = c->failed || !set_up();
    if (c->failed || out != Py_None)
        return call_output(c, out, ndim, shape, dtype);
    if (like->ndim != ndim || !is_channels_last(like, channel_axis))
        channel_axis = ndim - 1;
    const bevel_dtype first = c->arrays[0].tensor.dtype;
    if (lay_out(ndim, shape, channel_axis, room) - 1 < SMALL_RESULT && c->kind == KIND_TORCH &&
        !is_on_gpu(c->device) && dtype.code == first.code && dtype.bits == first.bits &&
        is_plain_tensor(c->first_input))
        return new_small_tensor(c, ndim, dtype, room);
    if (channel_axis == ndim - 1)
        return call_output(c, out, ndim, shape, dtype);

    int64_t in_memory[BEVEL_MAX_DIMS];
    for (int place = 0; place < ndim; place++)
        in_memory[place] = shape[axis_at(place, ndim, channel_axis)];
    const bevel_tensor *memory = call_output(c, out, ndim, in_memory, dtype);
    if (c->failed)
        return memory;
    PyObject **result = &c->results[c->result_count - 1];
    c->failed = !(*result = with_channels_at(*result, c->kind, ndim, channel_axis));
    room->tensor = *memory;
    room->tensor.shape = room->shape;
    room->tensor.strides = room->strides;
    return &room->tensor;
}

const bevel_tensor *call_same_output(call *c, PyObject *out, const bevel_tensor *like,
                                     laid_out *room) {
    return call_output_like(c, out, like->ndim, like->shape, like->dtype, like, 1, room);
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

/* An operator that takes a list of tensors reaches its kernel through Python. This spares such a
 * call a second pass through torch's dispatcher, which takes longer than a small one's work. */
#include "shortcut.h"

/* After a failure too, *value is to be released. */
// NOLINTNEXTLINE(misc-no-recursion): as deep as `kind`
static bool to_slot(const char *kind, PyObject *object, slot *value) {
    *value = 0;
    if (object == Py_None)
        return *kind == '?';
    if (*kind == 'T')
        return torch_api.from_python(object, value) == 0;
    if (*kind == '?') {
        slot *inside;
        if (torch_api.new_optional(&inside))
            return false;
        *value = (uintptr_t)inside;
        return to_slot(kind + 1, object, inside);
    }
    if (*kind == '[') {
        if (!PyList_Check(object) || torch_api.new_list(PyList_Size(object), value))
            return false;
        for (Py_ssize_t i = 0; i < PyList_Size(object); i++) {
            slot item;
            if (!to_slot(kind + 1, PyList_GetItem(object, i), &item) ||
                torch_api.append(*value, item)) {
                request_release(kind + 1, item, OWNED);
                return false;
            }
        }
        return true;
    }
    if (PyFloat_Check(object)) {
        const double number = PyFloat_AsDouble(object);
        memcpy(value, &number, sizeof number);
        return true;
    }
    int overflow = !PyLong_Check(object);
    if (!overflow)
        *value = (slot)PyLong_AsLongLongAndOverflow(object, &overflow);
    return !overflow;
}

/* Results are tensors. NULL with an exception after a failure. */
static PyObject *to_object(const char *kind, slot value) { // NOLINT(misc-no-recursion): likewise
    if (*kind == '?')
        return value ? to_object(kind + 1, *slot_inside(value)) : Py_NewRef(Py_None);
    if (*kind == 'T') {
        void *tensor = NULL;
        return torch_api.to_python(value, NULL, &tensor) == 0 ? tensor : PyErr_NoMemory();
    }
    size_t size = 0;
    if (value)
        torch_api.list_size(value, &size);
    PyObject *list = PyList_New((Py_ssize_t)size);
    for (size_t i = 0; list && i < size; i++) {
        slot item = 0;
        torch_api.list_item(value, i, &item);
        PyObject *object = to_object(kind + 1, item);
        if (!object || PyList_SetItem(list, (Py_ssize_t)i, object) != 0)
            Py_CLEAR(list);
    }
    return list;
}

static PyObject *to_results(const char *kinds, const slot *values) {
    const int count = count_kinds(kinds);
    if (count <= 1)
        return count ? to_object(kinds, *values) : Py_NewRef(Py_None);
    PyObject *tuple = PyTuple_New(count);
    for (Py_ssize_t i = 0; tuple && i < count; i++, kinds = next_kind(kinds)) {
        PyObject *object = to_object(kinds, values[i]);
        if (!object || PyTuple_SetItem(tuple, i, object) != 0)
            Py_CLEAR(tuple);
    }
    return tuple;
}

/* torch leaves out the last arguments where they have their defaults. */
static bool read_arguments(const char *kinds, PyObject *given, PyObject *defaults, slot *stack) {
    for (Py_ssize_t i = 0; *kinds; i++, kinds = next_kind(kinds))
        if (!to_slot(kinds, PyTuple_GetItem(i < PyTuple_Size(given) ? given : defaults, i),
                     &stack[i]))
            return false;
    return true;
}

static PyObject *call_kernel(PyObject *closure, PyObject *arguments) {
    served_operator *op = PyCapsule_GetPointer(PyTuple_GetItem(closure, 0), NULL);
    slot stack[MOST_REQUEST_ARGUMENTS] = {0};
    bool is_served = read_arguments(op->arguments, arguments, PyTuple_GetItem(closure, 1), stack);
    if (is_served) {
        const bool counts = PyTuple_GetItem(closure, 3) == Py_True;
        PyThreadState *thread = PyEval_SaveThread();
        is_served = request_try(op, stack, counts);
        PyEval_RestoreThread(thread);
    }
    PyObject *results = is_served ? to_results(op->results, stack) : NULL;
    request_release_all(is_served ? op->results : op->arguments, stack, OWNED);
    if (is_served)
        return results;
    PyErr_Clear();
    return PyObject_Call(PyTuple_GetItem(closure, 2), arguments, NULL);
}

PyObject *shortcut_to(served_operator *op, PyObject *defaults, PyObject *dispatch, bool counts) {
    static PyMethodDef definition = {"call_kernel", call_kernel, METH_VARARGS, NULL};
    if (!torch_api.from_python || !torch_api.to_python || !PyTuple_Check(defaults) ||
        PyTuple_Size(defaults) > MOST_REQUEST_ARGUMENTS)
        return Py_NewRef(dispatch);
    PyObject *closure = Py_BuildValue("(NOOO)", PyCapsule_New(op, NULL, NULL), defaults, dispatch,
                                      counts ? Py_True : Py_False);
    PyObject *function = closure ? PyCFunction_New(&definition, closure) : NULL;
    Py_XDECREF(closure);
    return function;
}

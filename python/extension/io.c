/* The bindings of bevel.io. _native/io.pyi names their arguments. */
#include "regions.h"

#include <string.h>

static const char file_name[] = "bevel.file";

static void close_file(PyObject *capsule) {
    bevel_file_close(PyCapsule_GetPointer(capsule, file_name));
}

/* Steals both, and gives the list, or NULL on failure. */
static PyObject *append(PyObject *list, PyObject *item) {
    if (!item || PyList_Append(list, item) != 0)
        Py_CLEAR(list);
    Py_XDECREF(item);
    return list;
}

static PyObject *dtype_text(bevel_dtype dtype) {
    static const char *const kinds[] = {[BEVEL_CODE_INT] = "int",
                                        [BEVEL_CODE_UINT] = "uint",
                                        [BEVEL_CODE_FLOAT] = "float",
                                        [BEVEL_CODE_BFLOAT] = "bfloat"};
    return dtype.code == BEVEL_CODE_BOOL
               ? PyUnicode_FromString("bool")
               : PyUnicode_FromFormat("%s%d", kinds[dtype.code], dtype.bits);
}

static PyObject *list_tensors(const bevel_file *file) {
    int64_t count;
    const bevel_named_tensor *tensors = bevel_file_tensors(file, &count);
    const char *start = bevel_region_data(bevel_file_region(file));
    PyObject *list = PyList_New(0);
    for (int64_t i = 0; list && i < count; i++) {
        const bevel_tensor *tensor = &tensors[i].tensor;
        list = append(list, Py_BuildValue("(sNNL)", tensors[i].name,
                                          shape_tuple(tensor->ndim, tensor->shape),
                                          dtype_text(tensor->dtype),
                                          (long long)((char *)tensor->data - start)));
    }
    return list;
}

static PyObject *list_metadata(const bevel_file *file) {
    int64_t count;
    const bevel_metadata *metadata = bevel_file_metadata(file, &count);
    PyObject *list = PyList_New(0);
    for (int64_t i = 0; list && i < count; i++)
        list = append(list, Py_BuildValue("(ss)", metadata[i].key, metadata[i].value));
    return list;
}

static PyObject *file_open(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 3))
        return NULL;
    const char *path = call_path(&c, args[0]);
    bevel_file_options options = bevel_file_defaults();
    options.mode = call_int32(&c, args[1], "mode");
    const bevel_region_options memory = call_region_options(&c, args[2]);
    options.memory = &memory;
    bevel_file *file = NULL;
    CALL_RUN(&c, bevel_file_open(c.context, path, &options, &file));
    PyObject *capsule = file ? PyCapsule_New(file, file_name, close_file) : NULL;
    call_add_result(&c, capsule);
    if (capsule)
        call_add_region(&c, bevel_file_region(file));
    else
        bevel_file_close(file);
    if (!c.failed)
        call_add_result(&c, list_tensors(file));
    if (!c.failed)
        call_add_result(&c, list_metadata(file));
    return call_finish(&c);
}

/* The UTF-8 of an item of a tuple, which lives as long as the tuple. */
static const char *read_text(call *c, PyObject *tuple, Py_ssize_t index, const char *what) {
    PyObject *item = c->failed ? NULL : PyTuple_GetItem(tuple, index);
    Py_ssize_t length = 0;
    const char *text =
        item && PyUnicode_Check(item) ? PyUnicode_AsUTF8AndSize(item, &length) : NULL;
    if (item && !PyUnicode_Check(item))
        PyErr_Format(PyExc_TypeError, "%s is %.100R, expected a str", what, item);
    else if (text && strlen(text) != (size_t)length)
        PyErr_Format(PyExc_ValueError, "%s is %.100R, expected text without NUL", what, item);
    c->failed = !text || PyErr_Occurred();
    return c->failed ? "" : text;
}

/* Gives the number of arrays to give back. */
static Py_ssize_t borrow_named(call *c, PyObject *names, PyObject *arrays, Py_ssize_t count,
                               borrowed *held, bevel_named_tensor *tensors) {
    Py_ssize_t taken = 0;
    for (; taken < count; taken++) {
        const char *name = read_text(c, names, taken, "an array's name");
        PyObject *array = c->failed ? NULL : PyTuple_GetItem(arrays, taken);
        PyObject *label =
            array ? PyUnicode_FromFormat("array %.100R", PyTuple_GetItem(names, taken)) : NULL;
        const char *label_text = label ? PyUnicode_AsUTF8AndSize(label, NULL) : NULL;
        c->failed = !label_text || !borrow(&held[taken], array, label_text, false);
        Py_XDECREF(label);
        if (c->failed)
            return taken + (label_text != NULL);
        tensors[taken] = (bevel_named_tensor){name, held[taken].tensor};
    }
    return taken;
}

static PyObject *file_save(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 5))
        return NULL;
    const char *path = call_path(&c, args[0]);
    const Py_ssize_t tensor_count = c.failed ? -1 : PyTuple_Size(args[1]);
    const Py_ssize_t metadata_count = tensor_count < 0 ? -1 : PyTuple_Size(args[3]);
    if (metadata_count < 0)
        return NULL;
    borrowed *held = PyMem_Calloc(tensor_count, sizeof *held);
    bevel_named_tensor *tensors = PyMem_Calloc(tensor_count, sizeof *tensors);
    bevel_metadata *metadata = PyMem_Calloc(metadata_count, sizeof *metadata);
    if (held && tensors && metadata) {
        for (Py_ssize_t i = 0; i < metadata_count; i++) {
            metadata[i].key = read_text(&c, args[3], i, "a metadata key");
            metadata[i].value = read_text(&c, args[4], i, "a metadata value");
        }
        const Py_ssize_t taken = borrow_named(&c, args[1], args[2], tensor_count, held, tensors);
        CALL_RUN(&c,
                 bevel_file_save(c.context, path, tensors, tensor_count, metadata, metadata_count));
        give_all_back(held, taken);
    } else {
        call_add_result(&c, PyErr_NoMemory());
    }
    PyMem_Free(held);
    PyMem_Free(tensors);
    PyMem_Free(metadata);
    return call_finish(&c);
}

PyMethodDef io_methods[] = {FAST_METHOD(file_open), FAST_METHOD(file_save), {0}};

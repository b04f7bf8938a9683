/* The bindings of bevel.io. _native/io.pyi names their arguments. */
#include "regions.h"

static void close_file(void *handle) { bevel_file_close(handle); }

static const handle_kind file_kind = {"bevel.file", close_file};

/* Steals both, and gives the list, or NULL on failure. */
static PyObject *append(PyObject *list, PyObject *item) {
    if (!item || PyList_Append(list, item) != 0)
        Py_CLEAR(list);
    Py_XDECREF(item);
    return list;
}

static PyObject *list_tensors(const bevel_file *file) {
    int64_t count;
    const bevel_named_tensor *tensors = bevel_file_tensors(file, &count);
    const char *start = bevel_region_data(bevel_file_region(file));
    PyObject *list = PyList_New(0);
    for (int64_t i = 0; list && i < count; i++) {
        const bevel_tensor *tensor = &tensors[i].tensor;
        list = append(list, Py_BuildValue("(sNsL)", tensors[i].name,
                                          shape_tuple(tensor->ndim, tensor->shape),
                                          name_of_dtype(tensor->dtype),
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
    if (!call_begin(&c, count, 4))
        return NULL;
    const char *path = call_path(&c, args[0]);
    bevel_file_options options = bevel_file_defaults();
    options.mode = call_int32(&c, args[1], "mode");
    const bevel_region_options memory = call_region_options(&c, args[2]);
    options.memory = &memory;
    options.verify = call_int32(&c, args[3], "verify");
    bevel_file *file = NULL;
    CALL_RUN(&c, bevel_file_open(c.context, path, &options, &file));
    if (call_add_handle(&c, &file_kind, file))
        call_add_region(&c, bevel_file_region(file));
    if (!c.failed)
        call_add_result(&c, PyBool_FromLong(bevel_file_is_mapped(file)));
    if (!c.failed)
        call_add_result(&c, list_tensors(file));
    if (!c.failed)
        call_add_result(&c, list_metadata(file));
    return call_finish(&c);
}

const bevel_file *call_file(call *c, PyObject *capsule) {
    return call_handle(c, capsule, &file_kind);
}

static PyObject *file_verify(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 2))
        return NULL;
    const bevel_file *file = call_file(&c, args[0]);
    const char *name = call_text(&c, args[1], "name");
    CALL_RUN(&c, bevel_file_verify(c.context, file, name));
    return call_finish(&c);
}

/* An item of a tuple, or None after a failure. */
static PyObject *item_of(call *c, PyObject *tuple, Py_ssize_t index) {
    PyObject *item = c->failed ? NULL : PyTuple_GetItem(tuple, index);
    c->failed = !item;
    return item ? item : Py_None;
}

file_contents call_contents(call *c, PyObject *const args[4]) {
    file_contents f = {.tensor_count = call_count(c, args[0]),
                       .metadata_count = call_count(c, args[2])};
    f.tensors = call_allocate(c, f.tensor_count, sizeof *f.tensors);
    f.metadata = call_allocate(c, f.metadata_count, sizeof *f.metadata);
    for (Py_ssize_t i = 0; i < f.metadata_count && !c->failed; i++) {
        f.metadata[i].key = call_text(c, item_of(c, args[2], i), "a metadata key");
        f.metadata[i].value = call_text(c, item_of(c, args[3], i), "a metadata value");
    }
    for (Py_ssize_t i = 0; i < f.tensor_count && !c->failed; i++) {
        char label[128];
        f.tensors[i].name = call_text(c, item_of(c, args[0], i), "an array's name");
        PyOS_snprintf(label, sizeof label, "array '%.100s'", f.tensors[i].name);
        f.tensors[i].tensor = *call_input(c, item_of(c, args[1], i), label);
    }
    return f;
}

static PyObject *file_save(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 6))
        return NULL;
    const char *path = call_path(&c, args[0]);
    const file_contents f = call_contents(&c, args + 1);
    const bool replaces = call_bool(&c, args[5]);
    CALL_RUN(&c, (replaces ? bevel_file_replace : bevel_file_save)(
                     c.context, path, f.tensors, f.tensor_count, f.metadata, f.metadata_count));
    return call_finish(&c);
}

PyMethodDef io_methods[] = {
    FAST_METHOD(file_open), FAST_METHOD(file_verify), FAST_METHOD(file_save), {0}};

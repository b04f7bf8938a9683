/* The bindings of bevel.memory. _native/memory.pyi names their arguments. */
#include "regions.h"

static void destroy_region(void *handle) { bevel_region_destroy(handle); }

static const handle_kind region_kind = {"bevel.region", destroy_region};

bevel_region_options call_region_options(call *c, PyObject *given) {
    bevel_region_options options = bevel_region_defaults();
    PyObject *nodes;
    int flags[5];
    c->failed =
        c->failed || !PyArg_ParseTuple(given, "iiOppppp", &options.pages, &options.numa, &nodes,
                                       &flags[0], &flags[1], &flags[2], &flags[3], &flags[4]);
    if (c->failed)
        return options;
    options.prefault = flags[0];
    options.pin = flags[1];
    options.shared = flags[2];
    options.exclude_from_forks = flags[3];
    options.exclude_from_dumps = flags[4];
    if (nodes != Py_None) { /* packed int32 */
        c->failed = !(options.nodes = (const int32_t *)PyBytes_AsString(nodes));
        options.node_count = c->failed ? 0 : (int32_t)(PyBytes_Size(nodes) / sizeof(int32_t));
    }
    return options;
}

const char *call_path(call *c, PyObject *path) {
    char *text = NULL;
    c->failed = c->failed || PyBytes_AsStringAndSize(path, &text, NULL) != 0; /* refuses NUL */
    return text;
}

void call_add_region(call *c, const bevel_region *region) {
    if (!c->failed)
        call_add_result(c, Py_BuildValue("(NLi)", PyLong_FromVoidPtr(bevel_region_data(region)),
                                         (long long)bevel_region_bytes(region),
                                         bevel_region_descriptor(region)));
}

static PyObject *finish_with_region(call *c, bevel_region *region) {
    if (call_add_handle(c, &region_kind, region))
        call_add_region(c, region);
    return call_finish(c);
}

static PyObject *region_create(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 2))
        return NULL;
    const int64_t bytes = call_int64(&c, args[0], "bytes");
    const bevel_region_options options = call_region_options(&c, args[1]);
    bevel_region *region = NULL;
    CALL_RUN(&c, bevel_region_create(c.context, bytes, &options, &region));
    return finish_with_region(&c, region);
}

static PyObject *region_map_file(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 3))
        return NULL;
    const char *path = call_path(&c, args[0]);
    const int64_t bytes = call_int64(&c, args[1], "bytes");
    const bevel_region_options options = call_region_options(&c, args[2]);
    bevel_region *region = NULL;
    CALL_RUN(&c, bevel_region_map_file(c.context, path, bytes, &options, &region));
    return finish_with_region(&c, region);
}

static PyObject *region_attach(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 3))
        return NULL;
    const int descriptor = call_int32(&c, args[0], "descriptor");
    const int64_t bytes = call_int64(&c, args[1], "bytes");
    const bevel_region_options options = call_region_options(&c, args[2]);
    bevel_region *region = NULL;
    CALL_RUN(&c, bevel_region_attach(c.context, descriptor, bytes, &options, &region));
    return finish_with_region(&c, region);
}

static PyObject *region_flush(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 1))
        return NULL;
    const bevel_region *region = call_handle(&c, args[0], &region_kind);
    CALL_RUN(&c, bevel_region_flush(c.context, region));
    return call_finish(&c);
}

static PyObject *prefault(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 2))
        return NULL;
    const bevel_tensor *array = call_input(&c, args[0], "array");
    const bool for_writing = call_bool(&c, args[1]);
    CALL_RUN(&c, bevel_prefault(c.context, array, for_writing));
    return call_finish(&c);
}

static PyObject *residency(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 1))
        return NULL;
    const bevel_tensor *array = call_input(&c, args[0], "array");
    double share = 0;
    CALL_RUN(&c, bevel_residency(c.context, array, &share));
    if (!c.failed)
        call_add_result(&c, PyFloat_FromDouble(share));
    return call_finish(&c);
}

static PyObject *memory_report(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 1))
        return NULL;
    const bevel_tensor *array = call_input(&c, args[0], "array");
    bevel_memory_shares shares = {0};
    CALL_RUN(&c, bevel_memory_report(c.context, array, &shares));
    if (!c.failed)
        call_add_result(&c, Py_BuildValue("(ddd)", shares.resident, shares.huge, shares.pinned));
    return call_finish(&c);
}

static PyObject *memory_available(PyObject *module, PyObject *unused) {
    return PyLong_FromLongLong(bevel_memory_available());
}

PyMethodDef memory_methods[] = {
    FAST_METHOD(region_create),
    FAST_METHOD(region_map_file),
    FAST_METHOD(region_attach),
    FAST_METHOD(region_flush),
    FAST_METHOD(prefault),
    FAST_METHOD(residency),
    FAST_METHOD(memory_report),
    {"memory_available", memory_available, METH_NOARGS, NULL},
    {0},
};

/* The bindings of bevel.gpu. _native/gpu.pyi names their arguments. */
#include <stdlib.h>

#include "dlpack_abi.h"
#include "regions.h"

/* This waits for the device, whose work may be waiting for another Python thread. */
static void destroy_buffer(void *handle) {
    Py_BEGIN_ALLOW_THREADS
    bevel_buffer_destroy(handle);
    Py_END_ALLOW_THREADS
}

static const handle_kind buffer_kind = {"bevel.buffer", destroy_buffer};

bevel_device call_device(call *c, PyObject *pair) {
    bevel_device device = {BEVEL_DEVICE_CPU, 0};
    c->failed = c->failed || !PyArg_ParseTuple(pair, "ii", &device.type, &device.id);
    return device;
}

static PyObject *device_named(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 1))
        return NULL;
    const char *name = call_text(&c, args[0], "device");
    bevel_device device = {0};
    CALL_QUERY(&c, bevel_device_named(c.context, name, &device));
    if (!c.failed)
        call_add_result(&c, Py_BuildValue("(ii)", device.type, device.id));
    return call_finish(&c);
}

static PyObject *gpu_backends(PyObject *module, PyObject *unused) {
    PyObject *names = PyDict_New();
    for (int32_t i = 0, type; names && (type = bevel_gpu_backend(i)); i++) {
        PyObject *number = PyLong_FromLong(type);
        if (!number || PyDict_SetItemString(names, bevel_device_type_name(type), number) != 0)
            Py_CLEAR(names);
        Py_XDECREF(number);
    }
    return names;
}

static PyObject *gpu_count(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 1))
        return NULL;
    const int32_t type = call_int32(&c, args[0], "type");
    int32_t devices = 0;
    CALL_RUN(&c, bevel_gpu_count(c.context, type, &devices));
    if (!c.failed)
        call_add_result(&c, PyLong_FromLong(devices));
    return call_finish(&c);
}

static PyObject *gpu_describe(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 1))
        return NULL;
    const bevel_device device = call_device(&c, args[0]);
    bevel_gpu_info i = bevel_gpu_no_info();
    CALL_RUN(&c, bevel_gpu_describe(c.context, device, &i));
    if (!c.failed)
        call_add_result(
            &c, Py_BuildValue("(NLLiiiiiNNN)", PyUnicode_FromFormat("%s", i.model),
                              (long long)i.memory, (long long)i.most_groups, i.most_threads,
                              i.local_bytes, i.wave, i.multiprocessors,
                              i.threads_per_multiprocessor, PyBool_FromLong(i.has_float64),
                              PyBool_FromLong(i.has_host_mapped), PyBool_FromLong(i.has_managed)));
    return call_finish(&c);
}

static PyObject *synchronize(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 0))
        return NULL;
    CALL_RUN(&c, bevel_synchronize(c.context));
    return call_finish(&c);
}

static PyObject *buffer_create(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 4))
        return NULL;
    const bevel_device device = call_device(&c, args[0]);
    const bevel_memory_kind kind = (bevel_memory_kind)call_int32(&c, args[1], "kind");
    const int64_t bytes = call_int64(&c, args[2], "bytes");
    const bevel_region_options options =
        args[3] == Py_None ? bevel_region_defaults() : call_region_options(&c, args[3]);
    bevel_buffer *buffer = NULL;
    CALL_RUN(&c, bevel_buffer_create(c.context, device, kind, bytes, &options, &buffer));
    if (call_add_handle(&c, &buffer_kind, buffer))
        call_add_result(&c, PyLong_FromVoidPtr(bevel_buffer_data(buffer)));
    return call_finish(&c);
}

static PyObject *copy(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 2))
        return NULL;
    const bevel_tensor *from = call_input(&c, args[0], "array"),
                       *to = call_in_place(&c, args[1], "out");
    CALL_RUN(&c, bevel_copy(c.context, from, to));
    return call_finish(&c);
}

static PyObject *copy_to(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 2))
        return NULL;
    const bevel_tensor *from = call_input(&c, args[0], "array");
    const bevel_device device = call_device(&c, args[1]);
    const array_kind kind = device.type == BEVEL_DEVICE_CPU ? KIND_NUMPY : KIND_DEVICE;
    const bevel_tensor *to =
        call_new_output(&c, kind, device, from->ndim, from->shape, from->dtype);
    CALL_RUN(&c, bevel_copy(c.context, from, to));
    return call_finish(&c);
}

static PyObject *managed_advise(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 3))
        return NULL;
    const bevel_tensor *array = call_input(&c, args[0], "array");
    const bevel_advice advice = (bevel_advice)call_int32(&c, args[1], "advice");
    const bevel_device place = call_device(&c, args[2]);
    CALL_RUN(&c, bevel_managed_advise(c.context, array, advice, place));
    return call_finish(&c);
}

static PyObject *managed_prefetch(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 2))
        return NULL;
    const bevel_tensor *array = call_input(&c, args[0], "array");
    const bevel_device place = call_device(&c, args[1]);
    CALL_RUN(&c, bevel_managed_prefetch(c.context, array, place));
    return call_finish(&c);
}

/* ---- A DeviceArray as a DLPack capsule ---- */

typedef struct exported {
    dlpack_versioned managed;
    int64_t shape[BEVEL_MAX_DIMS], strides[BEVEL_MAX_DIMS];
} exported;

/* A consumer may call this on any thread. */
static void release_exported(dlpack_versioned *managed) {
    if (Py_IsInitialized()) {
        const PyGILState_STATE state = PyGILState_Ensure();
        Py_DECREF((PyObject *)managed->manager);
        PyGILState_Release(state);
    }
    free(managed);
}

/* A consumer that takes the tensor over renames the capsule. */
static void release_unconsumed(PyObject *capsule) {
    if (PyCapsule_IsValid(capsule, DLPACK_CAPSULE))
        release_exported(PyCapsule_GetPointer(capsule, DLPACK_CAPSULE));
}

static PyObject *export_tensor(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 6))
        return NULL;
    exported e = {
        .managed = {.major = DLPACK_MAJOR, .manager = args[0], .deleter = release_exported}};
    bevel_tensor *tensor = &e.managed.tensor;
    tensor->data = PyLong_AsVoidPtr(args[1]);
    c.failed = PyErr_Occurred() != NULL;
    tensor->device = call_device(&c, args[2]);
    tensor->dtype = call_dtype(&c, args[3]);
    tensor->ndim = (int32_t)call_count(&c, args[4]);
    if (tensor->ndim > BEVEL_MAX_DIMS)
        c.failed = !refuse_dimensions("array", tensor->ndim);
    for (int d = 0; d < tensor->ndim && !c.failed; d++) {
        e.shape[d] = call_int64(&c, PyTuple_GetItem(args[4], d), "shape");
        e.strides[d] = call_int64(&c, PyTuple_GetItem(args[5], d), "strides");
    }
    exported *kept = c.failed ? NULL : malloc(sizeof *kept);
    if (!kept)
        return c.failed ? NULL : PyErr_NoMemory();
    *kept = e;
    kept->managed.tensor.shape = kept->shape;
    kept->managed.tensor.strides = kept->strides;
    Py_INCREF(args[0]);
    PyObject *capsule = PyCapsule_New(kept, DLPACK_CAPSULE, release_unconsumed);
    if (!capsule)
        release_exported(&kept->managed);
    return capsule;
}

PyMethodDef gpu_methods[] = {
    FAST_METHOD(device_named),   {"gpu_backends", gpu_backends, METH_NOARGS, NULL},
    FAST_METHOD(gpu_count),      FAST_METHOD(gpu_describe),
    FAST_METHOD(synchronize),    FAST_METHOD(buffer_create),
    FAST_METHOD(copy),           FAST_METHOD(copy_to),
    FAST_METHOD(managed_advise), FAST_METHOD(managed_prefetch),
    FAST_METHOD(export_tensor),  {0},
};

/* The bindings of bevel.gpu. */
#include "extension.h"

#include <stdlib.h>

#include "dlpack_abi.h"

/* This waits for the device, whose work may be waiting for another Python thread. */
static void destroy_buffer(void *handle) {
    Py_BEGIN_ALLOW_THREADS
    bevel_buffer_destroy(handle);
    Py_END_ALLOW_THREADS
}

static const handle_kind buffer_kind = {"bevel.buffer", destroy_buffer};

BINDING("Device")
void py_device_named(call *c, NAMED("device") const char *name) {
    bevel_device device = {0};
    CALL_QUERY(c, bevel_device_named(c->context, name, &device));
    call_add_value(c, "ii", device.type, device.id);
}

/* The name and DLPack's type of each. */
BINDING("list[tuple[str, int]]")
void py_gpu_backends(call *c) {
    call_add_value(c, "[]");
    for (int32_t i = 0, type; (type = bevel_gpu_backend(i)); i++)
        call_append(c, "si", bevel_device_type_name(type), type);
}

BINDING("int")
void py_gpu_count(call *c, int32_t type) {
    int32_t devices = 0;
    CALL_RUN(c, bevel_gpu_count(c->context, type, &devices));
    call_add_value(c, "i", devices);
}

BINDING("tuple[str, int, int, int, int, int, int, int, bool, bool, bool]")
void py_gpu_describe(call *c, bevel_device device) {
    bevel_gpu_info i = bevel_gpu_no_info();
    CALL_RUN(c, bevel_gpu_describe(c->context, device, &i));
    if (!c->failed)
        call_add_value(c, "NLLiiiiiNNN", PyUnicode_FromFormat("%s", i.model), (long long)i.memory,
                       (long long)i.most_groups, i.most_threads, i.local_bytes, i.wave,
                       i.multiprocessors, i.threads_per_multiprocessor,
                       PyBool_FromLong(i.has_float64), PyBool_FromLong(i.has_host_mapped),
                       PyBool_FromLong(i.has_managed));
}

BINDING("None")
void py_synchronize(call *c) { CALL_RUN(c, bevel_synchronize(c->context)); }

/* Gives the buffer and its address. */
BINDING("tuple[Handle, int]")
void py_buffer_create(call *c, bevel_device device, int32_t kind, int64_t bytes,
                      OPTIONAL const bevel_region_options *options) {
    const bevel_region_options usual = bevel_region_defaults();
    bevel_buffer *buffer = NULL;
    CALL_RUN(c, bevel_buffer_create(c->context, device, (bevel_memory_kind)kind, bytes,
                                    options ? options : &usual, &buffer));
    if (call_add_handle(c, &buffer_kind, buffer))
        call_add_result(c, PyLong_FromVoidPtr(bevel_buffer_data(buffer)));
}

BINDING("None")
void py_copy(call *c, const bevel_tensor *array, mutable_tensor out) {
    CALL_RUN(c, bevel_copy(c->context, array, out));
}

BINDING("Array")
void py_copy_to(call *c, const bevel_tensor *array, bevel_device device) {
    const array_kind kind = device.type == BEVEL_DEVICE_CPU ? KIND_NUMPY : KIND_DEVICE;
    const bevel_tensor *copy =
        call_new_output(c, kind, device, array->ndim, array->shape, array->dtype);
    CALL_RUN(c, bevel_copy(c->context, array, copy));
}

BINDING("None")
void py_managed_advise(call *c, const bevel_tensor *array, int32_t advice, bevel_device place) {
    CALL_RUN(c, bevel_managed_advise(c->context, array, (bevel_advice)advice, place));
}

BINDING("None")
void py_managed_prefetch(call *c, const bevel_tensor *array, bevel_device place) {
    CALL_RUN(c, bevel_managed_prefetch(c->context, array, place));
}

/* ---- A DeviceArray as a DLPack capsule ---- */

typedef struct exported {
    dlpack_versioned managed;
    bevel_shape shape, strides;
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

BINDING("object")
void py_export_tensor(call *c, PyObject *owner, PyObject *address, bevel_device device,
                      bevel_dtype dtype, NAMED("array") const bevel_shape *shape,
                      const bevel_shape *strides) {
    void *data = PyLong_AsVoidPtr(address);
    exported *e = PyErr_Occurred() ? NULL : malloc(sizeof *e);
    if (!e) {
        call_add_result(c, PyErr_Occurred() ? NULL : PyErr_NoMemory());
        return;
    }
    *e = (exported){
        {.major = DLPACK_MAJOR, .manager = Py_NewRef(owner), .deleter = release_exported},
        *shape,
        *strides};
    e->managed.tensor = bevel_dense(data, dtype, shape->ndim, e->shape.sizes);
    e->managed.tensor.device = device;
    e->managed.tensor.strides = e->strides.sizes;
    call_add_result(c, PyCapsule_New(e, DLPACK_CAPSULE, release_unconsumed));
    if (c->failed)
        release_exported(&e->managed);
}

/* Python arrays to tensors, and new arrays for results. The common kinds take the fast routes here,
 * and bevel/_arrays.py reduces the others to those. */
#include "extension.h"

#include <string.h>

#include "dlpack_abi.h"
#include "torch_abi.h"

static struct known_dtype {
    const char *name;
    uint8_t code, bits;
    PyObject *python_name, *numpy_type;
} dtypes[] = {
    {.name = "float32", BEVEL_CODE_FLOAT, 32}, {.name = "uint8", BEVEL_CODE_UINT, 8},
    {.name = "int8", BEVEL_CODE_INT, 8},       {.name = "int32", BEVEL_CODE_INT, 32},
    {.name = "int64", BEVEL_CODE_INT, 64},     {.name = "float64", BEVEL_CODE_FLOAT, 64},
    {.name = "float16", BEVEL_CODE_FLOAT, 16}, {.name = "bfloat16", BEVEL_CODE_BFLOAT, 16},
    {.name = "int16", BEVEL_CODE_INT, 16},     {.name = "uint16", BEVEL_CODE_UINT, 16},
    {.name = "uint32", BEVEL_CODE_UINT, 32},   {.name = "uint64", BEVEL_CODE_UINT, 64},
    {.name = "bool", BEVEL_CODE_BOOL, 8},
};
enum { DTYPE_COUNT = sizeof dtypes / sizeof dtypes[0] };

static PyObject *ndarray_type, *numpy_empty, *dtype_name_name, *permute_name, *transpose_name;
static PyObject *type_traits; /* {type: (array_kind, exchange capsule or None)} */

bool borrow_setup(void) {
    PyObject *numpy = PyImport_ImportModule("numpy");
    bool ready = numpy && (ndarray_type = PyObject_GetAttrString(numpy, "ndarray")) &&
                 (numpy_empty = PyObject_GetAttrString(numpy, "empty")) &&
                 (dtype_name_name = PyUnicode_InternFromString("dtype_name")) &&
                 (permute_name = PyUnicode_InternFromString("permute")) &&
                 (transpose_name = PyUnicode_InternFromString("transpose")) &&
                 (type_traits = PyDict_New());
    for (int i = 0; i < DTYPE_COUNT && ready; i++)
        ready = (dtypes[i].python_name = PyUnicode_InternFromString(dtypes[i].name)) != NULL;
    Py_XDECREF(numpy);
    return ready;
}

/* Imported late, since it imports this module. */
PyObject *array_helpers(void) {
    static PyObject *module;
    return module ? module : (module = PyImport_ImportModule("bevel._arrays"));
}

bool parse_dtype(PyObject *given, bevel_dtype *dtype) {
    PyObject *name =
        PyUnicode_Check(given)
            ? Py_NewRef(given)
            : PyObject_CallMethodObjArgs(array_helpers(), dtype_name_name, given, NULL);
    const struct known_dtype *found = NULL;
    for (int i = 0; i < DTYPE_COUNT && !found && name && PyUnicode_Check(name); i++)
        if (name == dtypes[i].python_name || PyUnicode_Compare(name, dtypes[i].python_name) == 0)
            found = &dtypes[i];
    if (found)
        *dtype = bevel_dtype_of(found->code, found->bits);
    else if (name)
        PyErr_Format(PyExc_TypeError, "dtype is %R, which Bevel does not take", name);
    Py_XDECREF(name);
    return found != NULL;
}

/* For a type that no operator gives, any will do: the library is about to refuse the input. */
static struct known_dtype *find_dtype(bevel_dtype dtype) {
    for (int i = 0; i < DTYPE_COUNT; i++)
        if (dtypes[i].code == dtype.code && dtypes[i].bits == dtype.bits)
            return &dtypes[i];
    return dtypes;
}

const char *name_of_dtype(bevel_dtype dtype) { return find_dtype(dtype)->name; }

bool is_on_gpu(bevel_device device) {
    return device.type != BEVEL_DEVICE_CPU && device.type != DLPACK_CUDA_HOST &&
           device.type != DLPACK_ROCM_HOST;
}

bool refuse_dimensions(const char *name, int ndim) {
    PyErr_Format(PyExc_ValueError, "%s has %d dimensions, expected 0 to %d", name, ndim,
                 BEVEL_MAX_DIMS);
    return false;
}

static bool refuse_read_only(const char *name) {
    PyErr_Format(PyExc_ValueError, "%s is read-only", name);
    return false;
}

/* False, with no exception, for what a tensor cannot describe. */
static bool describe_buffer(borrowed *array) {
    const Py_buffer *buffer = &array->buffer;
    const char *format = buffer->format ? buffer->format : "B";
    format += *format == '@' || *format == '=' || *format == (PY_LITTLE_ENDIAN ? '<' : '>');
    if (!format[0] || format[1] || !strchr("efdbhilqBHILQ?", format[0]) ||
        buffer->ndim > BEVEL_MAX_DIMS)
        return false;
    const uint8_t code = format[0] >= 'd' && format[0] <= 'f' ? BEVEL_CODE_FLOAT
                         : format[0] == '?'                   ? BEVEL_CODE_BOOL
                         : format[0] >= 'a'                   ? BEVEL_CODE_INT
                                                              : BEVEL_CODE_UINT;
    for (int d = 0; d < buffer->ndim; d++) {
        array->shape[d] = buffer->shape[d];
        if (buffer->strides && buffer->strides[d] % buffer->itemsize != 0)
            return false;
        array->strides[d] = buffer->strides ? buffer->strides[d] / buffer->itemsize : 0;
    }
    array->tensor = bevel_dense(buffer->buf, bevel_dtype_of(code, (uint8_t)(8 * buffer->itemsize)),
                                buffer->ndim, array->shape);
    array->tensor.strides = buffer->strides ? array->strides : NULL;
    return true;
}

static bool try_buffer(borrowed *array, PyObject *object) {
    if (PyObject_GetBuffer(object, &array->buffer, PyBUF_RECORDS_RO) != 0) {
        array->buffer.obj = NULL;
        PyErr_Clear();
        return false;
    }
    if (describe_buffer(array))
        return true;
    PyBuffer_Release(&array->buffer);
    return false;
}

/* The sizes are copied, since another thread may reshape the producer's tensor during the call. */
static bool describe_dlpack(borrowed *array, const bevel_tensor *tensor, const char *name) {
    if (tensor->ndim > BEVEL_MAX_DIMS)
        return refuse_dimensions(name, tensor->ndim);
    array->tensor = *tensor;
    for (int d = 0; d < tensor->ndim; d++) {
        array->shape[d] = tensor->shape[d];
        array->strides[d] = tensor->strides ? tensor->strides[d] : 0;
    }
    array->tensor.shape = array->shape;
    array->tensor.strides = tensor->strides ? array->strides : NULL;
    return true;
}

static bool describe_versioned(borrowed *array, const dlpack_versioned *managed, const char *name,
                               bool writable) {
    if (managed->major != DLPACK_MAJOR) {
        PyErr_Format(PyExc_TypeError, "%s uses DLPack %u, expected 1", name, managed->major);
        return false;
    }
    if (writable && managed->flags & DLPACK_READ_ONLY)
        return refuse_read_only(name);
    return describe_dlpack(array, &managed->tensor, name);
}

/* The capsule is held and never consumed, so that its own destructor releases the tensor. */
static bool describe_capsule(borrowed *array, const char *name, bool writable) {
    if (PyCapsule_IsValid(array->owner, DLPACK_CAPSULE))
        return describe_versioned(array, PyCapsule_GetPointer(array->owner, DLPACK_CAPSULE), name,
                                  writable);
    const bevel_tensor *tensor = PyCapsule_GetPointer(array->owner, "dltensor");
    return tensor && describe_dlpack(array, tensor, name);
}

static bool borrow_slowly(borrowed *array, PyObject *object, const char *name, bool writable) {
    PyObject *pair =
        PyObject_CallMethod(array_helpers(), "simplify", "Osi", object, name, writable);
    if (!pair)
        return false;
    PyObject *simple = PyTuple_GetItem(pair, 0);
    bool described;
    if (PyCapsule_CheckExact(simple)) {
        array->owner = Py_NewRef(simple);
        described = describe_capsule(array, name, writable);
    } else if (!(described = try_buffer(array, simple))) {
        PyErr_Format(PyExc_TypeError, "%s cannot be read as an array", name);
    }
    if (PyTuple_GetItem(pair, 1) == Py_True)
        array->tensor.dtype = BEVEL_BFLOAT16;
    Py_DECREF(pair);
    return described;
}

/* What bevel._arrays.traits says of a type. */
typedef struct traits {
    PyObject *type;
    array_kind kind;
    const dlpack_exchange *table; /* or NULL */
} traits;

static bool find_traits(PyObject *type, traits *found) {
    static traits last; /* whose type stays alive in type_traits */
    if (type != last.type) {
        PyObject *pair = PyDict_GetItem(type_traits, type);
        if (!pair) {
            pair = PyObject_CallMethod(array_helpers(), "traits", "(O)", type);
            const bool stored = pair && PyDict_SetItem(type_traits, type, pair) == 0;
            Py_XDECREF(pair);
            if (!stored)
                return false;
        }
        const array_kind kind = (array_kind)PyLong_AsLong(PyTuple_GetItem(pair, 0));
        const dlpack_exchange *table =
            PyCapsule_IsValid(PyTuple_GetItem(pair, 1), DLPACK_EXCHANGE_CAPSULE)
                ? PyCapsule_GetPointer(PyTuple_GetItem(pair, 1), DLPACK_EXCHANGE_CAPSULE)
                : NULL;
        while (table && table->major != DLPACK_MAJOR)
            table = table->older;
        if (kind == KIND_TORCH && !tensors_setup())
            return false;
        last = (traits){type, kind, table};
    }
    *found = last;
    return true;
}

/* A producer without a table has made the default stream wait for the array. */
static bool find_stream(borrowed *array, const dlpack_exchange *table) {
    const bevel_device device = array->tensor.device;
    array->table = is_on_gpu(device) ? table : NULL;
    return !array->table || table->current_stream(device.type, device.id, &array->stream) == 0;
}

/* These two leave no exception: the slow route words the error. */
static bool try_exchange(borrowed *array, PyObject *object, const dlpack_exchange *table) {
    if (table->export_object(object, &array->exchanged) == 0)
        return true;
    array->exchanged = NULL;
    PyErr_Clear();
    return false;
}

static bool try_torch(borrowed *array, PyObject *object, const dlpack_exchange *table) {
    uint64_t handle = 0;
    bevel_tensor view;
    if (torch_api.from_python && torch_api.from_python(object, &handle) != 0)
        handle = 0;
    /* DLPack is the slower way, but also serves GPUs, rare types and torch before 2.14. */
    const bool is_viewed = handle && torch_describe(handle, &view)
                               ? describe_dlpack(array, &view, "")
                               : try_exchange(array, object, table) &&
                                     describe_versioned(array, array->exchanged, "", false) &&
                                     tensor_fits_its_storage(object, &array->tensor);
    if (handle)
        torch_api.delete_tensor(handle);
    if (is_viewed && !tensor_is_negated(object)) {
        array->owner = Py_NewRef(object);
        return true;
    }
    PyErr_Clear();
    return false;
}

static void begin_borrowing(borrowed *array, array_kind kind) {
    array->kind = kind;
    array->buffer.obj = array->owner = NULL;
    array->exchanged = array->stream = NULL;
    array->table = NULL;
}

bool borrow(borrowed *array, PyObject *object, const char *name, bool writable) {
    begin_borrowing(array, KIND_NUMPY);
    traits of = {(PyObject *)Py_TYPE(object), KIND_NUMPY, NULL};
    if (of.type != ndarray_type && !find_traits(of.type, &of))
        return false;
    array->kind = of.kind;
    if (of.table && of.kind == KIND_TORCH && try_torch(array, object, of.table))
        return find_stream(array, of.table);
    if (of.table && of.kind != KIND_TORCH && try_exchange(array, object, of.table))
        return describe_versioned(array, array->exchanged, name, writable) &&
               find_stream(array, of.table);
    if (!(of.type == ndarray_type && try_buffer(array, object)) &&
        !borrow_slowly(array, object, name, writable))
        return false;
    return writable && array->buffer.obj && array->buffer.readonly ? refuse_read_only(name)
                                                                   : find_stream(array, of.table);
}

static void give_back(borrowed *array) {
    if (array->buffer.obj)
        PyBuffer_Release(&array->buffer);
    Py_XDECREF(array->owner);
    if (array->exchanged && array->exchanged->deleter)
        array->exchanged->deleter(array->exchanged);
}

/* A producer's deleter may run Python code, which must not meet a pending exception. */
void give_all_back(borrowed *arrays, Py_ssize_t count) {
    PyObject *type = NULL, *value, *traceback;
    if (PyErr_Occurred())
        PyErr_Fetch(&type, &value, &traceback);
    for (Py_ssize_t i = 0; i < count; i++)
        give_back(&arrays[i]);
    if (type)
        PyErr_Restore(type, value, traceback);
}

PyObject *shape_tuple(int ndim, const int64_t *shape) {
    PyObject *tuple = PyTuple_New(ndim);
    for (int d = 0; d < ndim && tuple; d++) {
        PyObject *size = PyLong_FromLongLong(shape[d]);
        if (size)
            PyTuple_SetItem(tuple, d, size);
        else
            Py_CLEAR(tuple);
    }
    return tuple;
}

/* torch.empty spends most of its time on its arguments. NULL, with no exception, leaves the result
 * and any error to that. */
static PyObject *try_new_tensor(borrowed *array, int ndim, const int64_t *shape, bevel_dtype dtype,
                                int fastest) {
    const uint64_t handle = torch_api.to_python ? torch_new_tensor(ndim, shape, dtype, fastest) : 0;
    bevel_tensor view = bevel_dense(NULL, dtype, ndim, shape);
    void *tensor = NULL;
    if (handle) {
        if (torch_api.get_writable_data(handle, &view.data) != 0 ||
            torch_api.get_strides(handle, &view.strides) != 0 ||
            !describe_dlpack(array, &view, "out") ||
            torch_api.to_python(handle, NULL, &tensor) != 0)
            PyErr_Clear();
        torch_api.delete_tensor(handle);
    }
    return tensor;
}

static PyObject *new_dense(array_kind kind, bevel_device device, int ndim, const int64_t *shape,
                           bevel_dtype dtype) {
    struct known_dtype *known = find_dtype(dtype);
    if (kind == KIND_TORCH || is_on_gpu(device))
        return PyObject_CallMethod(array_helpers(), "new_array", "i(ii)Ns", kind == KIND_TORCH,
                                   device.type, device.id, shape_tuple(ndim, shape), known->name);
    if (!known->numpy_type && !(known->numpy_type = PyObject_CallMethod(
                                    array_helpers(), "numpy_dtype", "s", known->name)))
        return NULL;
    PyObject *sizes = shape_tuple(ndim, shape);
    PyObject *array =
        sizes ? PyObject_CallFunctionObjArgs(numpy_empty, sizes, known->numpy_type, NULL) : NULL;
    Py_XDECREF(sizes);
    return array;
}

static PyObject *new_ordered(array_kind kind, bevel_device device, int ndim, const int64_t *shape,
                             bevel_dtype dtype, int fastest) {
    if (fastest == ndim - 1)
        return new_dense(kind, device, ndim, shape, dtype);
    PyObject *array = NULL;
    int64_t in_memory[BEVEL_MAX_DIMS] = {0}, places[BEVEL_MAX_DIMS] = {0};
    for (int place = 0; place < ndim; place++) {
        const int axis = axis_in_memory(place, ndim, fastest);
        in_memory[place] = shape[axis];
        places[axis] = place;
    }
    PyObject *memory = new_dense(kind, device, ndim, in_memory, dtype);
    PyObject *order = memory ? shape_tuple(ndim, places) : NULL;
    if (order)
        array = PyObject_CallMethodObjArgs(
            memory, kind == KIND_TORCH ? permute_name : transpose_name, order, NULL);
    Py_XDECREF(order);
    Py_XDECREF(memory);
    return array;
}

PyObject *borrow_new(borrowed *array, array_kind kind, bevel_device device, int ndim,
                     const int64_t *shape, bevel_dtype dtype, int fastest) {
    begin_borrowing(array, kind);
    PyObject *result = kind == KIND_TORCH && !is_on_gpu(device)
                           ? try_new_tensor(array, ndim, shape, dtype, fastest)
                           : NULL;
    if (!result && (result = new_ordered(kind, device, ndim, shape, dtype, fastest)) &&
        !borrow(array, result, "out", true))
        Py_CLEAR(result);
    return result;
}

PyObject *convert_like(PyObject *result, PyObject *like) {
    return PyObject_CallMethod(array_helpers(), "convert_like", "NO", result, like);
}

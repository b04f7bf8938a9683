/* The arguments and results of one binding. */
#include "extension.h"

#include <string.h>
#include <sys/mman.h>

static const int64_t no_sizes[BEVEL_MAX_DIMS];
static const bevel_tensor no_tensor = {.shape = no_sizes};

bool call_begin(call *c, Py_ssize_t given, Py_ssize_t expected) {
    c->failed = c->must_wait = false;
    c->kind = KIND_NUMPY;
    c->device = (bevel_device){BEVEL_DEVICE_CPU, 0};
    c->first_input = c->stream = NULL;
    c->blocks = NULL;
    c->array_count = c->result_count = c->rename_count = 0;
    if (given != expected)
        PyErr_Format(PyExc_TypeError, "expected %zd arguments, got %zd", expected, given);
    return given == expected;
}

void call_rename(call *c, const char *from, const char *to) {
    if (c->rename_count < MOST_RENAMES) {
        c->renames[c->rename_count][0] = from;
        c->renames[c->rename_count++][1] = to;
    }
}

typedef struct call_block {
    struct call_block *next;
    bool is_array;
    borrowed memory[];
} call_block;

static void *add_block(call *c, size_t bytes, bool is_array) {
    call_block *block = c->failed ? NULL : PyMem_Malloc(sizeof *block + bytes);
    if (!block) {
        c->failed = c->failed || !PyErr_NoMemory();
        return NULL;
    }
    *block = (call_block){c->blocks, is_array};
    c->blocks = block;
    return block->memory;
}

void *call_allocate(call *c, Py_ssize_t count, size_t size) {
    void *memory = add_block(c, count * size, false);
    return memory ? memset(memory, 0, count * size) : NULL;
}

Py_ssize_t call_count(call *c, PyObject *tuple) {
    const Py_ssize_t count = c->failed ? -1 : PyTuple_Size(tuple);
    c->failed = count < 0;
    return c->failed ? 0 : count;
}

const char *call_text(call *c, PyObject *object, const char *name) {
    if (c->failed)
        return "";
    Py_ssize_t length = 0;
    const char *text = PyUnicode_Check(object) ? PyUnicode_AsUTF8AndSize(object, &length) : NULL;
    if (text && strlen(text) == (size_t)length)
        return text;
    if (text)
        PyErr_Format(PyExc_ValueError, "%s is %.100R, expected text without NUL", name, object);
    else if (!PyUnicode_Check(object))
        PyErr_Format(PyExc_TypeError, "%s is %.100R, expected a str", name, object);
    c->failed = true;
    return "";
}

static const borrowed *hold(call *c, PyObject *object, const char *name, bool writable) {
    if (c->failed)
        return NULL;
    borrowed *array = c->array_count < MOST_ARRAYS ? &c->arrays[c->array_count++]
                                                   : add_block(c, sizeof *array, true);
    if (!array)
        return NULL;
    if ((c->failed = !borrow(array, object, name, writable)))
        return NULL;
    if (is_on_gpu(array->tensor.device) && !is_on_gpu(c->device)) {
        c->device = array->tensor.device;
        c->kind = array->kind == KIND_TORCH ? KIND_TORCH : KIND_DEVICE;
        c->first_input = c->first_input ? c->first_input : object;
    }
    if (!c->stream && array->tensor.device.id == c->device.id)
        c->stream = array->stream;
    c->must_wait |= array->kind == KIND_OTHER && array->capsule && is_on_gpu(array->tensor.device);
    return array;
}

const bevel_tensor *call_input(call *c, PyObject *object, const char *name) {
    const borrowed *array = hold(c, object, name, false);
    if (array && !c->first_input) {
        c->first_input = object;
        c->kind = array->kind;
    }
    return array ? &array->tensor : &no_tensor;
}

const bevel_tensor *call_in_place(call *c, PyObject *object, const char *name) {
    const borrowed *array = hold(c, object, name, true);
    if (array && array->kind == KIND_TORCH) {
        c->kind = is_on_gpu(c->device) ? c->kind : KIND_TORCH;
        c->failed = !mark_written(object);
    }
    return array ? &array->tensor : &no_tensor;
}

const bevel_tensor *call_optional_input(call *c, PyObject *object, const char *name) {
    return object == Py_None ? NULL : call_input(c, object, name);
}

static void add_result(call *c, PyObject *result) {
    c->failed |= !result;
    c->results[c->result_count++] = result;
}

void call_add_result(call *c, PyObject *result) {
    c->result_is_new[c->result_count] = false;
    add_result(c, result);
}

/* NumPy does this for its large arrays and torch does not, though faulting in base pages can take
 * longer than the operator that fills them. */
void advise_huge_pages(const bevel_tensor *dense) {
#ifdef MADV_HUGEPAGE
    const size_t huge = bevel_huge_page_size();
    size_t bytes = dense->dtype.bits / 8;
    for (int d = 0; d < dense->ndim; d++)
        bytes *= (size_t)dense->shape[d];
    if (huge == 0 || bytes < 2 * huge)
        return;
    const size_t skipped = -(uintptr_t)dense->data % huge;
    madvise((char *)dense->data + skipped, (bytes - skipped) / huge * huge, MADV_HUGEPAGE);
#endif
}

/* Steals `result`. */
static const bevel_tensor *add_array_result(call *c, PyObject *result, bool is_new) {
    c->result_is_new[c->result_count] = is_new;
    add_result(c, result);
    const borrowed *array = hold(c, result, "out", true);
    if (array && is_new && array->kind == KIND_TORCH && !is_on_gpu(array->tensor.device))
        advise_huge_pages(&array->tensor);
    if (array && !is_new && array->kind == KIND_TORCH) {
        c->failed = !mark_written(result);
        c->kind = c->first_input ? c->kind : KIND_TORCH;
    }
    return array ? &array->tensor : &no_tensor;
}

const bevel_tensor *call_output(call *c, PyObject *out, int ndim, const int64_t *shape,
                                bevel_dtype dtype) {
    if (c->failed)
        return &no_tensor;
    const bool is_new = !out || out == Py_None;
    return add_array_result(
        c, is_new ? new_array(c->kind, c->device, ndim, shape, dtype) : Py_NewRef(out), is_new);
}

const bevel_tensor *call_new_output(call *c, array_kind kind, bevel_device device, int ndim,
                                    const int64_t *shape, bevel_dtype dtype) {
    if (c->failed)
        return &no_tensor;
    const bevel_tensor *tensor =
        add_array_result(c, new_array(kind, device, ndim, shape, dtype), true);
    c->result_is_new[c->result_count - 1] = false; /* so that it stays of that kind */
    return tensor;
}

const bevel_tensor *call_typed_output(call *c, PyObject *dtype_name, PyObject *out, int ndim,
                                      const int64_t *shape, bevel_dtype usual) {
    const bevel_dtype dtype = dtype_name == Py_None ? usual : call_dtype(c, dtype_name);
    const bevel_tensor *tensor = call_output(c, out, ndim, shape, dtype);
    if (!c->failed && dtype_name != Py_None &&
        (tensor->dtype.code != dtype.code || tensor->dtype.bits != dtype.bits)) {
        PyErr_Format(PyExc_TypeError,
                     "out does not have the type of dtype=%R: pass its type as dtype", dtype_name);
        c->failed = true;
    }
    return tensor;
}

const bevel_tensor *call_image_output(call *c, PyObject *out, const int64_t shape[4],
                                      const bevel_tensor *like) {
    const bool channels_last = like->ndim == 4 && like->strides && like->strides[1] == 1 &&
                               like->shape[1] > 1 && like->shape[2] * like->shape[3] > 1;
    if (c->failed || out != Py_None || !channels_last)
        return call_output(c, out, 4, shape, like->dtype);
    return add_array_result(c, new_channels_last(c->kind, c->device, shape, like->dtype), true);
}

/* Python's own message would not say which argument it means. */
static void refuse_number(call *c, PyObject *object, const char *name, const char *expected) {
    c->failed = true;
    if (!PyErr_ExceptionMatches(PyExc_Exception))
        return;
    PyErr_Clear();
    PyErr_Format(PyExc_TypeError, "%s is %.100R, expected %s", name, object, expected);
}

static int64_t read_integer(call *c, PyObject *object, const char *name, int64_t most) {
    if (c->failed)
        return 0;
    int overflow;
    const long long value = PyLong_AsLongLongAndOverflow(object, &overflow);
    if (value == -1 && PyErr_Occurred()) {
        refuse_number(c, object, name, "an integer");
    } else if (overflow || value < -most - 1 || value > most) {
        PyErr_Format(PyExc_ValueError, "%s is %.100R, which is far out of range", name, object);
        c->failed = true;
    }
    return c->failed ? 0 : value;
}

int32_t call_int32(call *c, PyObject *object, const char *name) {
    return (int32_t)read_integer(c, object, name, INT32_MAX);
}

int64_t call_int64(call *c, PyObject *object, const char *name) {
    return read_integer(c, object, name, INT64_MAX);
}

int call_integers(call *c, PyObject *given, const char *name, int64_t values[BEVEL_MAX_DIMS]) {
    const Py_ssize_t count = !c->failed && PySequence_Check(given) ? PySequence_Size(given) : -1;
    if (count < 0) {
        if (!c->failed) /* an array without dimensions has no length */
            PyErr_Clear();
        values[0] = call_int64(c, given, name);
        return 1;
    }
    if (count > BEVEL_MAX_DIMS)
        c->failed = !refuse_dimensions(name, (int)Py_MIN(count, INT_MAX));
    for (int i = 0; i < count && !c->failed; i++) {
        PyObject *item = PySequence_GetItem(given, i);
        c->failed = !item;
        values[i] = call_int64(c, item, name);
        Py_XDECREF(item);
    }
    return c->failed ? 0 : (int)count;
}

double call_double(call *c, PyObject *object, const char *name) {
    const double value = c->failed ? 0 : PyFloat_AsDouble(object);
    if (value == -1 && PyErr_Occurred())
        refuse_number(c, object, name, "a number");
    return value;
}

bool call_bool(call *c, PyObject *object) {
    const int truth = c->failed ? 0 : PyObject_IsTrue(object);
    c->failed |= truth < 0;
    return truth > 0;
}

bevel_dtype call_dtype(call *c, PyObject *name) {
    bevel_dtype dtype = BEVEL_FLOAT32;
    c->failed = c->failed || !parse_dtype(name, &dtype);
    call_rename(c, "out has type", "dtype is");
    return dtype;
}

int32_t call_int32_at(call *c, PyObject *tuple, int index, const char *name) {
    PyObject *item = c->failed ? NULL : PyTuple_GetItem(tuple, index);
    c->failed = !item;
    return call_int32(c, item, name);
}

bevel_window call_window(call *c, PyObject *tuple) {
    bevel_window window = bevel_window_defaults();
    for (int axis = 0; axis < 2; axis++) {
        window.stride[axis] = call_int32_at(c, tuple, axis, "stride");
        window.padding_before[axis] = call_int32_at(c, tuple, 2 + axis, "padding");
        window.padding_after[axis] = call_int32_at(c, tuple, 4 + axis, "padding");
        window.dilation[axis] = call_int32_at(c, tuple, 6 + axis, "dilation");
    }
    return window;
}

static void destroy_handle(PyObject *capsule) {
    const handle_kind *kind = PyCapsule_GetContext(capsule);
    kind->destroy(PyCapsule_GetPointer(capsule, kind->name));
}

bool call_add_handle(call *c, const handle_kind *kind, void *handle) {
    PyObject *capsule = handle ? PyCapsule_New(handle, kind->name, destroy_handle) : NULL;
    if (capsule)
        PyCapsule_SetContext(capsule, (void *)kind);
    else
        kind->destroy(handle);
    call_add_result(c, capsule);
    return capsule != NULL;
}

void *call_handle(call *c, PyObject *capsule, const handle_kind *kind) {
    void *handle = c->failed ? NULL : PyCapsule_GetPointer(capsule, kind->name);
    c->failed = !handle;
    return handle;
}

/* The context is fetched last: reading arguments runs Python code, which may replace it. */
bool call_ready(call *c) {
    c->failed = c->failed || !(c->context = thread_context(c->kind == KIND_TORCH));
    if (!c->failed && is_on_gpu(c->device))
        call_check(c, bevel_context_set_stream(c->context, c->device, c->stream));
    return !c->failed;
}

/* Such a producer, as JAX is, may read or reuse the memory as soon as the call returns. */
bevel_status call_settle(const call *c, bevel_status status) {
    return status == BEVEL_OK && c->must_wait ? bevel_synchronize(c->context) : status;
}

void call_check(call *c, bevel_status status) {
    c->failed = status != BEVEL_OK;
    if (!c->failed)
        return;
    const char *message = bevel_context_message(c->context);
    for (int i = 0; i < c->rename_count; i++) {
        const size_t length = strlen(c->renames[i][0]);
        if (strncmp(message, c->renames[i][0], length) == 0 && message[length] == ' ') {
            PyErr_Format(exception_for(status), "%s%s", c->renames[i][1], message + length);
            return;
        }
    }
    raise_status(status, c->context);
}

PyObject *call_finish(call *c) {
    give_all_back(c->arrays, c->array_count);
    for (call_block *block = c->blocks, *next; block; block = next) {
        next = block->next;
        give_all_back(block->memory, block->is_array);
        PyMem_Free(block);
    }
    for (int i = 0; i < c->result_count && c->kind == KIND_OTHER && !c->failed; i++)
        if (c->result_is_new[i])
            c->failed = !(c->results[i] = convert_like(c->results[i], c->first_input));
    if (!c->failed && c->result_count <= 1)
        return c->result_count == 1 ? c->results[0] : Py_NewRef(Py_None);

    PyObject *tuple = c->failed ? NULL : PyTuple_New(c->result_count);
    for (int i = 0; i < c->result_count; i++)
        if (tuple)
            PyTuple_SetItem(tuple, i, c->results[i]);
        else
            Py_XDECREF(c->results[i]);
    return tuple;
}

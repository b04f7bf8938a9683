/* One call of a binding, from its arrays to its results. */
#include "extension.h"

#include <stdlib.h>
#include <string.h>

#include "host.h"

static const int64_t no_sizes[BEVEL_MAX_DIMS];
static const bevel_tensor no_tensor = {.shape = no_sizes};

void call_begin(call *c) {
    c->failed = c->must_wait = c->met_torch = c->makes_float_tensor = false;
    c->kind = KIND_NUMPY;
    c->device = (bevel_device){BEVEL_DEVICE_CPU, 0};
    c->first_input = c->tracked = NULL;
    c->torch_table = NULL;
    c->blocks = NULL;
    c->array_count = c->result_count = c->rename_count = c->stream_count = 0;
}

void call_fail(call *c, PyObject *exception, const char *format, ...) {
    va_list values;
    va_start(values, format);
    if (!c->failed)
        PyErr_FormatV(exception, format, values);
    va_end(values);
    c->failed = true;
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

static bool is_float(bevel_dtype dtype) {
    return dtype.code == BEVEL_CODE_FLOAT || dtype.code == BEVEL_CODE_BFLOAT;
}

/* Room for one more array, which must then be borrowed. NULL after a failure. */
static borrowed *next_array(call *c) {
    return c->failed                      ? NULL
           : c->array_count < MOST_ARRAYS ? &c->arrays[c->array_count++]
                                          : add_block(c, sizeof(borrowed), true);
}

/* The first array on a GPU takes the call there. */
static void follow_device(call *c, const borrowed *array, PyObject *object) {
    if (!is_on_gpu(array->tensor.device))
        return;
    if (!is_on_gpu(c->device)) {
        c->device = array->tensor.device;
        c->kind = array->kind == KIND_TORCH ? KIND_TORCH : KIND_DEVICE;
        c->first_input = c->first_input ? c->first_input : Py_NewRef(object);
    }
    if (array->tensor.device.id == c->device.id)
        call_note_stream(c, array);
}

static const borrowed *hold(call *c, PyObject *object, const char *name, bool writable) {
    borrowed *array = next_array(c);
    if (!array || (c->failed = !borrow(array, object, name, writable)))
        return NULL;
    if (array->kind == KIND_TORCH && !c->met_torch)
        call_meet_torch(c);
    if (array->kind == KIND_TORCH && !c->failed && is_float(array->tensor.dtype))
        call_watch_derivatives(c, object, name);
    follow_device(c, array, object);
    return c->failed ? NULL : array;
}

READER("Array")
const bevel_tensor *call_input(call *c, PyObject *object, const char *name) {
    const borrowed *array = hold(c, object, name, false);
    if (array && !c->first_input) {
        c->first_input = Py_NewRef(object);
        c->kind = array->kind;
    }
    return array ? &array->tensor : &no_tensor;
}

READER("Array")
mutable_tensor call_in_place(call *c, PyObject *object, const char *name) {
    const borrowed *array = hold(c, object, name, true);
    if (array && array->kind == KIND_TORCH) {
        c->kind = is_on_gpu(c->device) ? c->kind : KIND_TORCH;
        call_mark_written(c, object, false);
    }
    return array ? &array->tensor : &no_tensor;
}

/* For lists, whose tensors the library takes side by side. */
READER("Array")
bevel_tensor call_listed_input(call *c, PyObject *object, const char *name) {
    return *call_input(c, object, name);
}

/* Refuses what an operator would, for Python code that reads an array itself or keeps it. */
BINDING("None")
void py_check_array(call *c, PyObject *array, const char *name) { call_input(c, array, name); }

void call_add_result(call *c, PyObject *result) {
    c->failed |= !result;
    c->result_is_foreign[c->result_count] = false;
    c->results[c->result_count++] = result;
}

void call_add_value(call *c, const char *format, ...) {
    va_list values;
    va_start(values, format);
    if (!c->failed)
        call_add_result(c, Py_VaBuildValue(format, values));
    va_end(values);
}

void call_append(call *c, const char *format, ...) {
    va_list values;
    va_start(values, format);
    PyObject *item = c->failed ? NULL : Py_VaBuildValue(format, values);
    va_end(values);
    c->failed = !item || PyList_Append(c->results[c->result_count - 1], item) != 0;
    Py_XDECREF(item);
}

/* NumPy does this for its large arrays and torch does not, though faulting in base pages can take
 * longer than the operator that fills them. */
void advise_huge_pages(const bevel_tensor *dense) {
    const size_t huge = bevel_huge_page_size();
    size_t bytes = dense->dtype.bits / 8;
    for (int d = 0; d < dense->ndim; d++)
        bytes *= (size_t)dense->shape[d];
    if (huge == 0 || bytes < 2 * huge)
        return;
    const size_t skipped = -(uintptr_t)dense->data % huge;
    wish_for_huge_pages((char *)dense->data + skipped, (bytes - skipped) / huge * huge);
}

static const bevel_tensor *add_new_result(call *c, array_kind kind, bevel_device device, int ndim,
                                          const int64_t *shape, bevel_dtype dtype, int fastest) {
    borrowed *array = next_array(c);
    if (!array)
        return &no_tensor;
    PyObject *result = borrow_new(array, kind, device, ndim, shape, dtype, fastest);
    call_add_result(c, result);
    if (!result)
        return &no_tensor;
    c->result_is_foreign[c->result_count - 1] = kind == KIND_OTHER;
    follow_device(c, array, result);
    c->makes_float_tensor |= kind == KIND_TORCH && is_float(dtype);
    if (kind == KIND_TORCH && !is_on_gpu(device))
        advise_huge_pages(&array->tensor);
    return &array->tensor;
}

static const bevel_tensor *add_given_result(call *c, PyObject *out) {
    call_add_result(c, Py_NewRef(out));
    const borrowed *array = hold(c, out, "out", true);
    if (array && array->kind == KIND_TORCH) {
        call_mark_written(c, out, true);
        c->kind = c->first_input ? c->kind : KIND_TORCH;
    }
    return array ? &array->tensor : &no_tensor;
}

const bevel_tensor *call_new_output(call *c, array_kind kind, bevel_device device, int ndim,
                                    const int64_t *shape, bevel_dtype dtype) {
    return add_new_result(c, kind, device, ndim, shape, dtype, ndim - 1);
}

const bevel_tensor *call_ordered_output(call *c, const bevel_dtype *dtype, PyObject *out, int ndim,
                                        const int64_t *shape, bevel_dtype usual, int fastest) {
    if (!out)
        return add_new_result(c, c->kind, c->device, ndim, shape, dtype ? *dtype : usual, fastest);
    const bevel_tensor *tensor = add_given_result(c, out);
    if (dtype && (tensor->dtype.code != dtype->code || tensor->dtype.bits != dtype->bits))
        call_fail(c, PyExc_TypeError,
                  "out does not have the type of dtype='%s': pass its type as dtype",
                  name_of_dtype(*dtype));
    return tensor;
}

const bevel_tensor *call_typed_output(call *c, const bevel_dtype *dtype, PyObject *out, int ndim,
                                      const int64_t *shape, bevel_dtype usual) {
    return call_ordered_output(c, dtype, out, ndim, shape, usual, ndim - 1);
}

const bevel_tensor *call_output(call *c, PyObject *out, int ndim, const int64_t *shape,
                                bevel_dtype dtype) {
    return call_typed_output(c, NULL, out, ndim, shape, dtype);
}

void call_expect_shape(call *c, const bevel_tensor *out, int ndim, const int64_t *shape) {
    if (c->failed || (out->ndim == ndim && memcmp(out->shape, shape, ndim * sizeof *shape) == 0))
        return;
    PyObject *expected = shape_tuple(ndim, shape);
    c->failed = !expected;
    call_fail(c, PyExc_ValueError, "out does not have the shape of the result, %R", expected);
    Py_XDECREF(expected);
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

int fastest_like(const bevel_tensor *like, int channel_axis, int ndim) {
    return like->ndim == ndim && is_channels_last(like, channel_axis) ? channel_axis : ndim - 1;
}

const bevel_tensor *call_output_like(call *c, PyObject *out, int ndim, const int64_t *shape,
                                     bevel_dtype dtype, const bevel_tensor *like,
                                     int channel_axis) {
    return call_ordered_output(c, NULL, out, ndim, shape, dtype,
                               fastest_like(like, channel_axis, ndim));
}

const bevel_tensor *call_same_output(call *c, PyObject *out, const bevel_tensor *like) {
    return call_output_like(c, out, like->ndim, like->shape, like->dtype, like, 1);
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
    if (!c->failed && is_on_gpu(c->device))
        call_check_capture(c);
    c->failed = c->failed || !(c->context = thread_context(c->kind == KIND_TORCH));
    if (!c->failed && is_on_gpu(c->device))
        call_join_streams(c);
    return !c->failed;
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

void call_convert_results(call *c) {
    for (int i = 0; i < c->result_count && !c->failed; i++)
        if (c->result_is_foreign[i]) {
            c->result_is_foreign[i] = false;
            c->failed = !(c->results[i] = convert_like(c->results[i], c->first_input));
        }
}

PyObject *call_finish(call *c) {
    if (c->tracked && c->makes_float_tensor && !c->failed)
        call_settle_gradients(c);
    Py_XDECREF(c->tracked);
    give_all_back(c->arrays, c->array_count);
    for (call_block *block = c->blocks, *next; block; block = next) {
        next = block->next;
        give_all_back(block->memory, block->is_array);
        PyMem_Free(block);
    }
    call_convert_results(c);
    Py_XDECREF(c->first_input);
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

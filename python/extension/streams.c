/* Where a call on a GPU runs, and whose memory it works in. */
#include "extension.h"

#include "dlpack_abi.h"

void call_note_stream(call *c, const borrowed *array) {
    c->must_wait |= array->kind == KIND_OTHER && array->owner;
    int index = 0;
    while (index < c->stream_count && c->streams[index] != array->stream)
        index++;
    if (index == MOST_STREAMS) {
        call_fail(c, PyExc_RuntimeError, "the arrays are on more than %d streams", MOST_STREAMS);
        return;
    }
    if (index == c->stream_count)
        c->streams[c->stream_count++] = array->stream;
    if (array->kind == KIND_TORCH && array->table) {
        c->streams[index] = c->streams[0];
        c->streams[0] = array->stream;
        c->torch_table = array->table;
    }
}

void call_check_capture(call *c) {
    if (c->device.type == BEVEL_DEVICE_OPENCL || (c->torch_table && !c->must_wait))
        return;
    PyObject *none = PyObject_CallMethod(array_helpers(), "refuse_capture", NULL);
    c->failed = !none;
    Py_XDECREF(none);
}

/* The library words the failure. */
static void ignore_error(void *user, const char *kind, const char *message) {}

/* torch allocates on its current stream, which is the call's, and from a capture's own pool. */
static void *allocate_from_torch(void *user, bevel_device device, void *stream, size_t bytes,
                                 void **owner) {
    const dlpack_exchange *table = user;
    const int64_t size = (int64_t)bytes;
    bevel_tensor like = bevel_dense_on(device, NULL, BEVEL_UINT8, 1, &size);
    dlpack_versioned *made;
    if (table->allocate(&like, &made, NULL, ignore_error) != 0)
        return NULL;
    *owner = made;
    return (char *)made->tensor.data + made->tensor.byte_offset;
}

static void release_to_torch(void *user, bevel_device device, void *stream, void *owner) {
    dlpack_versioned *made = owner;
    made->deleter(made);
}

/* A context's stream follows its earlier one, so to visit a stream is to wait for it. */
void call_join_streams(call *c) {
    c->failed = !end_context_with_thread();
    if (c->stream_count == 0)
        c->streams[c->stream_count++] = NULL;
    for (int i = c->stream_count - 1; i >= 0 && !c->failed; i--)
        call_check(c, bevel_context_set_stream(c->context, c->device, c->streams[i]));
    const bevel_device_allocator torch = {allocate_from_torch, release_to_torch,
                                          (void *)c->torch_table};
    if (!c->failed)
        call_check(c, bevel_context_set_device_allocator(c->context, c->device,
                                                         c->torch_table ? &torch : NULL));
}

/* A producer that names no stream, as JAX, may read or reuse the memory as soon as the call
 * returns.
 */
bevel_status call_settle(const call *c, bevel_status status) {
    if (c->must_wait)
        return status == BEVEL_OK ? bevel_synchronize(c->context) : status;
    for (int i = 1; i < c->stream_count && status == BEVEL_OK; i++)
        status = bevel_context_set_stream(c->context, c->device, c->streams[i]);
    return status;
}

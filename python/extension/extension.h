/* The extension's shared parts. A binding takes its arguments as parameters.h describes, makes its
 * results, and makes one library call without the GIL. After a step of a call fails, the later ones
 * do nothing, and the first error is raised. */
#ifndef BEVEL_EXTENSION_H
#define BEVEL_EXTENSION_H

#include <Python.h>

#include "parameters.h"

/* ---- borrow.c ---- */

typedef enum array_kind { KIND_NUMPY, KIND_TORCH, KIND_OTHER, KIND_DEVICE } array_kind;

/* A Python array held as a tensor. */
typedef struct borrowed {
    bevel_tensor tensor;
    array_kind kind;
    int64_t shape[BEVEL_MAX_DIMS], strides[BEVEL_MAX_DIMS];
    Py_buffer buffer; /* held if .obj is set */
    PyObject *owner;  /* a DLPack capsule, or a torch tensor */
    struct dlpack_versioned *exchanged;
    const struct dlpack_exchange *table; /* its producer's, if it is on a GPU; or NULL */
    void *stream;                        /* on which its producer works */
} borrowed;

bool borrow_setup(void);
/* bevel._arrays, borrowed. */
PyObject *array_helpers(void);
/* Whether or not it succeeds, give_all_back must follow. */
bool borrow(borrowed *array, PyObject *object, const char *name, bool writable);
void give_all_back(borrowed *arrays, Py_ssize_t count);
PyObject *shape_tuple(int ndim, const int64_t *shape);
bool refuse_dimensions(const char *name, int ndim);
bool is_on_gpu(bevel_device device);
/* Makes an array for a result, and borrows it: a torch tensor for KIND_TORCH, and otherwise NumPy's
 * or a DeviceArray. The axis `fastest` is last in memory. NULL with an exception set. */
PyObject *borrow_new(borrowed *array, array_kind kind, bevel_device device, int ndim,
                     const int64_t *shape, bevel_dtype dtype, int fastest);
/* Steals `result`, a NumPy array, and returns it as an array of the library of `like`. */
PyObject *convert_like(PyObject *result, PyObject *like);
/* From a name such as "float32", or a type of NumPy or torch. */
bool parse_dtype(PyObject *given, bevel_dtype *dtype);
const char *name_of_dtype(bevel_dtype dtype);

/* ---- contexts.c ---- */

bool contexts_setup(void);
/* The calling thread's context, on torch's threads if `on_torch`. NULL with an exception set. */
bevel_context *thread_context(bool on_torch);
/* Likewise on torch's threads, for a caller without the GIL. NULL with the error printed. */
bevel_context *torch_kernel_context(void);
/* Makes a Python thread give up its context before join() returns. False with an exception set. */
bool end_context_with_thread(void);
/* Runs Python code from within a library call, without the GIL. If that code calls Bevel, it gets
 * another context. Gives what `function` gives. */
bool call_back(bool (*function)(void *argument), void *argument);
void raise_status(bevel_status status, const bevel_context *context);
PyObject *exception_for(bevel_status status);

/* ---- call.c ---- */

enum { MOST_ARRAYS = 16, MOST_RESULTS = 8, MOST_RENAMES = 4, MOST_STREAMS = 4 };

typedef struct call {
    bool failed;
    bevel_context *context; /* valid inside CALL_RUN and CALL_QUERY */
    /* Results follow the first array on a GPU, or without one the first input. */
    array_kind kind;
    bevel_device device;
    PyObject *first_input; /* a reference */
    /* Those of the arrays on a GPU. The call runs on the first: torch's, if torch is among them. */
    void *streams[MOST_STREAMS];
    int stream_count;
    const struct dlpack_exchange *torch_table; /* if so */
    bool must_wait; /* an array's producer works on a stream that it does not name */
    bool met_torch, makes_float_tensor;
    PyObject *tracked; /* (name, tensor) for each input that requires a gradient, or NULL */
    int array_count, result_count, rename_count;
    const char *renames[MOST_RENAMES][2];
    PyObject *results[MOST_RESULTS];
    bool result_is_foreign[MOST_RESULTS]; /* NumPy's for now, in place of another library's */
    borrowed arrays[MOST_ARRAYS];
    struct call_block *blocks; /* any further arrays, and other memory */
} call;

void call_begin(call *c);
/* Returns the results: None, the one, or a tuple. */
PyObject *call_finish(call *c);

/* Raises that exception, with a message as for PyErr_Format, unless the call has failed. */
void call_fail(call *c, PyObject *exception, const char *format, ...);
/* If the library's message begins with the words `from`, it gets `to` instead: for an argument
 * that has another name in Python. */
void call_rename(call *c, const char *from, const char *to);

/* Makes a result, unless the caller gave one as `out`, which may be NULL. After a failure these
 * give an empty tensor, never NULL. */
const bevel_tensor *call_output(call *c, PyObject *out, int ndim, const int64_t *shape,
                                bevel_dtype dtype);
/* A new result of that kind and on that device, wherever the inputs are. */
const bevel_tensor *call_new_output(call *c, array_kind kind, bevel_device device, int ndim,
                                    const int64_t *shape, bevel_dtype dtype);
/* A result of the type `dtype`, which a given `out` must have too. NULL stands for the
 * type of `out`, or without one for `usual`. */
const bevel_tensor *call_typed_output(call *c, const bevel_dtype *dtype, PyObject *out, int ndim,
                                      const int64_t *shape, bevel_dtype usual);
/* Likewise. A new result has the axis `fastest` last in memory. */
const bevel_tensor *call_ordered_output(call *c, const bevel_dtype *dtype, PyObject *out, int ndim,
                                        const int64_t *shape, bevel_dtype usual, int fastest);
bool is_channels_last(const bevel_tensor *tensor, int channel_axis);
/* That axis, for a result that is channels-last if `like` is. */
int fastest_like(const bevel_tensor *like, int channel_axis, int ndim);
/* As call_output, in such an order. */
const bevel_tensor *call_output_like(call *c, PyObject *out, int ndim, const int64_t *shape,
                                     bevel_dtype dtype, const bevel_tensor *like, int channel_axis);
/* The same, for a result of the shape and type of `like`, with its channels in dimension 1. */
const bevel_tensor *call_same_output(call *c, PyObject *out, const bevel_tensor *like);
/* For an `out` whose shape the library would take for the one wanted. */
void call_expect_shape(call *c, const bevel_tensor *out, int ndim, const int64_t *shape);
/* Steals a result that is not an array. NULL fails the call. */
void call_add_result(call *c, PyObject *result);
/* Adds the result that Py_BuildValue makes: None for "". */
void call_add_value(call *c, const char *format, ...);
/* Appends such a value to the last result, which is a list. */
void call_append(call *c, const char *format, ...);
/* Gives finished results the library of the first input, if that is neither NumPy nor torch. */
void call_convert_results(call *c);
/* Zeroed memory that lasts until call_finish. NULL after a failure. */
void *call_allocate(call *c, Py_ssize_t count, size_t size);

/* A type of the library's objects, which Python holds as capsules. */
typedef struct handle_kind {
    const char *name;
    void (*destroy)(void *handle);
} handle_kind;

/* Makes a result that owns `handle`, which is NULL after a failure. Whether it still lives. */
bool call_add_handle(call *c, const handle_kind *kind, void *handle);
void *call_handle(call *c, PyObject *capsule, const handle_kind *kind);

/* For a new result in torch's memory. */
void advise_huge_pages(const bevel_tensor *dense);

bool call_ready(call *c);
void call_check(call *c, bevel_status status);

#define CALL_RUN(c, expression)                                                                    \
    do {                                                                                           \
        if (call_ready(c)) {                                                                       \
            PyThreadState *thread = PyEval_SaveThread();                                           \
            const bevel_status status = call_settle(c, expression);                                \
            PyEval_RestoreThread(thread);                                                          \
            call_check(c, status);                                                                 \
        }                                                                                          \
    } while (0)

/* For calls too short to be worth letting go of the GIL. */
#define CALL_QUERY(c, expression) (call_ready(c) ? call_check(c, (expression)) : (void)0)

/* ---- streams.c ---- */

/* For each array on the call's GPU. */
void call_note_stream(call *c, const borrowed *array);
/* Refuses a call that would run at once, on another stream, while torch is capturing. */
void call_check_capture(call *c);
/* Sets the context's stream and allocator, after all that the arrays' producers have enqueued. */
void call_join_streams(call *c);
/* Without the GIL. Gives `status`, once no producer can touch its array before the call has. */
bevel_status call_settle(const call *c, bevel_status status);

/* ---- arguments.c, for the generated glue ---- */

enum { MOST_PARAMETERS = 12 };

typedef struct signature {
    int count;
    bool is_optional[MOST_PARAMETERS];
    const char *names[MOST_PARAMETERS];
    PyObject *interned[MOST_PARAMETERS];
} signature;

/* Puts a vectorcall's arguments in the parameters' order. False with an exception set. */
bool call_match(signature *s, PyObject *const *args, Py_ssize_t count, PyObject *keywords,
                PyObject **given);
/* The length of a tuple. 0 after a failure. */
Py_ssize_t call_count(call *c, PyObject *tuple);
/* Takes apart a tuple of `count` items. */
bool call_unpack(call *c, PyObject *tuple, const char *name, int count, PyObject **items);

/* ---- tensors.c ---- */

/* Once torch is loaded, and before any of the others. */
bool tensors_setup(void);
/* These two may leave an exception. */
bool tensor_fits_its_storage(PyObject *tensor, const bevel_tensor *view);
/* torch can defer a negation, and then exports the memory without it. */
bool tensor_is_negated(PyObject *tensor);
/* At a call's first tensor: refuses a tracer, which would keep the results as constants. */
void call_meet_torch(call *c);
/* At each floating tensor: refuses a tangent, and notes that a gradient is required. */
void call_watch_derivatives(call *c, PyObject *tensor, const char *name);
/* Tells autograd that a tensor is about to change, or refuses if that would lose a gradient. */
void call_mark_written(call *c, PyObject *tensor, bool is_result);
/* Refuses the gradients that were noted, now or in the backward pass. */
void call_settle_gradients(call *c);

/* ---- What the bindings share ---- */

/* Once the first result is finished, these make it a QTensor. */
void call_make_qtensor(call *c, PyObject *scale, PyObject *zero_point, const int32_t *axis);
void call_wrap_qtensor(call *c, const qparams *parts);
/* Adds the result that bevel._regions.Region takes. */
void call_add_region(call *c, const bevel_region *region);
/* Takes over a network, which is NULL after a failure. Adds it, its inputs, outputs and nodes. */
void call_add_network(call *c, bevel_network *network);
/* Adds the scores and the rows of a search. */
void call_search_outputs(call *c, const bevel_tensor *queries, int64_t k, int64_t table_rows,
                         const bevel_tensor *outputs[2]);
bool add_generator_type(PyObject *module);

extern PyMethodDef binding_methods[];
#include "declared.h" /* generated: each BINDING, GROUP and READER */

#endif

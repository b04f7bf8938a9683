/* The bindings of bevel.jagged. _native/jagged.pyi names their arguments. */
#include "extension.h"

#include <string.h>

static int64_t rows_of(const bevel_tensor *tensor) {
    return tensor->ndim > 0 ? tensor->shape[0] : 0;
}

/* An empty or malformed list of offsets is the library's to refuse. */
static int64_t segments_of(const bevel_tensor *offsets) {
    return rows_of(offsets) > 0 ? rows_of(offsets) - 1 : 0;
}

/* A result whose first sizes are `leading`, and whose others are those of `like` from `first`. */
static const bevel_tensor *output_like(call *c, PyObject *out, const int64_t *leading, int count,
                                       const bevel_tensor *like, int first, bevel_dtype dtype) {
    int64_t shape[BEVEL_MAX_DIMS + 2];
    memcpy(shape, leading, count * sizeof *shape);
    for (int d = first; d < like->ndim; d++)
        shape[count++] = like->shape[d];
    return call_output(c, out, count, shape, dtype);
}

/* None where `like` is absent. */
static const bevel_tensor *rows_like(call *c, int64_t rows, const bevel_tensor *like) {
    if (like)
        return output_like(c, NULL, &rows, 1, like, 1, like->dtype);
    call_add_result(c, Py_NewRef(Py_None));
    return NULL;
}

static int64_t read_size(call *c, PyObject *object, const char *name, int64_t least, int64_t most) {
    const int64_t size = call_int64(c, object, name);
    if (!c->failed && (size < least || size > most)) {
        PyErr_Format(PyExc_ValueError, "%s is %lld, expected %lld to %lld", name, (long long)size,
                     (long long)least, (long long)most);
        c->failed = true;
    }
    return size;
}

static PyObject *segment_reduce(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 5))
        return NULL;
    const bevel_reduction reduction = call_int32(&c, args[0], "reduction");
    const bevel_tensor *values = call_input(&c, args[1], "values");
    const bevel_tensor *offsets = call_input(&c, args[2], "offsets");
    bevel_segment_options options = bevel_segment_defaults();
    options.batch_size = call_int64(&c, args[3], "batch_size");
    const bool to_float = reduction == BEVEL_REDUCE_MEAN && values->dtype.code == BEVEL_CODE_INT;
    const bevel_tensor *out = output_like(&c, args[4], (int64_t[]){segments_of(offsets)}, 1, values,
                                          1, to_float ? BEVEL_FLOAT64 : values->dtype);
    CALL_RUN(&c, bevel_segment_reduce(c.context, reduction, values, offsets, &options, out));
    return call_finish(&c);
}

static PyObject *segment_softmax(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 3))
        return NULL;
    const bevel_tensor *values = call_input(&c, args[0], "values");
    const bevel_tensor *offsets = call_input(&c, args[1], "offsets");
    const bevel_tensor *out = call_output(&c, args[2], values->ndim, values->shape, values->dtype);
    CALL_RUN(&c, bevel_segment_softmax(c.context, values, offsets, out));
    return call_finish(&c);
}

static PyObject *lengths_to_offsets(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 3))
        return NULL;
    const bevel_tensor *lengths = call_input(&c, args[0], "lengths");
    const bevel_tensor *out = call_typed_output(&c, args[1], args[2], 1,
                                                (int64_t[]){rows_of(lengths) + 1}, lengths->dtype);
    CALL_RUN(&c, bevel_lengths_to_offsets(c.context, lengths, out));
    return call_finish(&c);
}

static PyObject *offsets_to_lengths(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 2))
        return NULL;
    const bevel_tensor *offsets = call_input(&c, args[0], "offsets");
    const bevel_tensor *out =
        call_output(&c, args[1], 1, (int64_t[]){segments_of(offsets)}, offsets->dtype);
    CALL_RUN(&c, bevel_offsets_to_lengths(c.context, offsets, out));
    return call_finish(&c);
}

static PyObject *segment_positions(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 2))
        return NULL;
    const bevel_tensor *offsets = call_input(&c, args[0], "offsets");
    int64_t total = 0;
    CALL_QUERY(&c, bevel_offsets_total(c.context, offsets, &total));
    const bevel_tensor *out = call_output(&c, args[1], 1, &total, offsets->dtype);
    CALL_RUN(&c, bevel_segment_positions(c.context, offsets, out));
    return call_finish(&c);
}

/* KeyedJagged works with Python's lists, and NumPy would take longer to convert one than the
 * library takes to use it. */
static void read_list(call *c, PyObject *list, int64_t *values) {
    for (Py_ssize_t i = 0; i < PyList_Size(list) && !c->failed; i++)
        values[i] = call_int64(c, PyList_GetItem(list, i), "an entry of stride_per_key");
}

static PyObject *new_list(const int64_t *values, int64_t count) {
    PyObject *list = PyList_New(count);
    for (int64_t i = 0; i < count && list; i++) {
        PyObject *item = PyLong_FromLongLong(values[i]);
        if (item)
            PyList_SetItem(list, i, item);
        else
            Py_CLEAR(list);
    }
    return list;
}

static void expect_rows(call *c, const bevel_tensor *array, const char *name, int64_t total) {
    if (c->failed || !array || (array->ndim > 0 && array->shape[0] == total))
        return;
    PyObject *shape = new_list(array->shape, array->ndim);
    if (shape)
        PyErr_Format(PyExc_ValueError, "lengths add up to %lld, but %s has shape %R",
                     (long long)total, name, shape);
    Py_XDECREF(shape);
    c->failed = true;
}

/* Takes a list that nothing else holds, so that its size cannot change. */
static PyObject *length_per_key(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 5))
        return NULL;
    const bevel_tensor *lengths = call_input(&c, args[0], "lengths");
    const bevel_tensor *values = call_input(&c, args[3], "values");
    const bevel_tensor *weights = call_optional_input(&c, args[4], "weights");
    const int64_t keys = read_size(&c, args[1], "the number of keys", 0, INT32_MAX),
                  more = keys + 1;
    const int64_t given = PyList_Check(args[2]) ? PyList_Size(args[2]) : 0;
    int64_t *memory = c.failed ? NULL : PyMem_Malloc((given + keys + more) * sizeof *memory);
    if (!memory) {
        c.failed = c.failed || !PyErr_NoMemory();
        return call_finish(&c);
    }
    const bevel_tensor sums = bevel_dense(memory, BEVEL_INT64, 1, &keys);
    const bevel_tensor offsets = bevel_dense(memory + keys, BEVEL_INT64, 1, &more);
    const bevel_tensor strides = bevel_dense(memory + keys + more, BEVEL_INT64, 1, &given);
    if (given > 0)
        read_list(&c, args[2], strides.data);
    CALL_RUN(&c, bevel_length_per_key(c.context, lengths, args[2] == Py_None ? NULL : &strides,
                                      &sums, &offsets));
    if (!c.failed) {
        expect_rows(&c, values, "values", memory[2 * keys]);
        expect_rows(&c, weights, "weights", memory[2 * keys]);
        call_add_result(&c, c.failed ? NULL : new_list(sums.data, keys));
    }
    PyMem_Free(memory);
    return call_finish(&c);
}

static PyObject *to_padded_dense(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 5))
        return NULL;
    const bevel_tensor *values = call_input(&c, args[0], "values");
    const bevel_tensor *offsets = call_input(&c, args[1], "offsets");
    const int64_t leading[] = {segments_of(offsets),
                               read_size(&c, args[2], "max_length", 0, INT64_C(1) << 56)};
    const bevel_tensor *padding = call_optional_input(&c, args[3], "padding_value");
    const bevel_tensor *out = output_like(&c, args[4], leading, 2, values, 1, values->dtype);
    if (!c.failed && out->ndim > 1 && out->shape[1] != leading[1]) {
        PyErr_Format(PyExc_ValueError, "out has size %lld in dimension 1, expected max_length",
                     (long long)out->shape[1]);
        c.failed = true;
    }
    CALL_RUN(&c, bevel_to_padded_dense(c.context, values, offsets, padding, out));
    return call_finish(&c);
}

static PyObject *from_padded_dense(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 3))
        return NULL;
    const bevel_tensor *dense = call_input(&c, args[0], "dense");
    const bevel_tensor *offsets = call_input(&c, args[1], "offsets");
    int64_t total = 0;
    CALL_RUN(&c, bevel_offsets_total(c.context, offsets, &total));
    const bevel_tensor *out = output_like(&c, args[2], &total, 1, dense, 2, dense->dtype);
    CALL_RUN(&c, bevel_from_padded_dense(c.context, dense, offsets, out));
    return call_finish(&c);
}

static bevel_jagged read_jagged(call *c, PyObject *const args[3]) {
    bevel_jagged jagged;
    jagged.values = call_input(c, args[0], "values");
    jagged.lengths = call_input(c, args[1], "lengths");
    jagged.weights = call_optional_input(c, args[2], "weights");
    return jagged;
}

static PyObject *jagged_select(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 6))
        return NULL;
    const bevel_jagged input = read_jagged(&c, args);
    bevel_selection selection = bevel_selection_of(call_input(&c, args[3], "indices"));
    selection.axis = call_int32(&c, args[4], "axis");
    selection.stride_per_key = call_optional_input(&c, args[5], "stride_per_key");
    bevel_shape shape = {0};
    int64_t total = 0;
    CALL_RUN(&c, bevel_jagged_select_output_shape(c.context, &input, &selection, &shape, &total));
    bevel_jagged out;
    out.values = rows_like(&c, total, input.values);
    out.lengths = call_output(&c, NULL, shape.ndim, shape.sizes, input.lengths->dtype);
    out.weights = rows_like(&c, total, input.weights);
    CALL_RUN(&c, bevel_jagged_select(c.context, &input, &selection, &out));
    return call_finish(&c);
}

static PyObject *block_bucketize(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 8))
        return NULL;
    const bevel_jagged input = read_jagged(&c, args);
    const bevel_tensor *block_sizes = call_input(&c, args[3], "block_sizes");
    const int64_t shards = read_size(&c, args[4], "shards", 1, BEVEL_MAX_SHARDS),
                  total = rows_of(input.values);
    bevel_jagged out;
    out.values = rows_like(&c, total, input.values);
    out.lengths = output_like(&c, NULL, &shards, 1, input.lengths, 0, input.lengths->dtype);
    out.weights = rows_like(&c, total, input.weights);
    bevel_bucketize_options options = bevel_bucketize_defaults();
    options.inverse = rows_like(&c, total, call_bool(&c, args[5]) ? input.values : NULL);
    options.positions = rows_like(&c, total, call_bool(&c, args[6]) ? input.values : NULL);
    const Py_ssize_t lists = call_count(&c, args[7]); /* none, or one for each block size */
    bevel_tensor *boundaries = lists > 0 ? call_allocate(&c, lists, sizeof *boundaries) : NULL;
    for (Py_ssize_t i = 0; boundaries && i < lists; i++)
        boundaries[i] = *call_input(&c, PyTuple_GetItem(args[7], i), "boundaries");
    options.boundaries = boundaries;
    CALL_RUN(&c, bevel_block_bucketize(c.context, &input, block_sizes, &options, &out));
    return call_finish(&c);
}

static PyObject *check_bounds(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 4))
        return NULL;
    const bool repair = call_bool(&c, args[3]);
    const bevel_tensor *ids = (repair ? call_in_place : call_input)(&c, args[0], "ids");
    const bevel_tensor *offsets = (repair ? call_in_place : call_input)(&c, args[1], "offsets");
    const bevel_tensor *rows = call_input(&c, args[2], "rows");
    int64_t repairs = 0;
    CALL_RUN(&c, bevel_check_bounds(c.context, ids, offsets, rows, repair ? &repairs : NULL));
    call_add_result(&c, c.failed ? NULL : PyLong_FromLongLong(repairs));
    return call_finish(&c);
}

static PyObject *regroup(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 3))
        return NULL;
    const Py_ssize_t given = call_count(&c, args[0]);
    bevel_tensor *matrices = call_allocate(&c, given + 1, sizeof *matrices);
    if (!matrices)
        return call_finish(&c);
    for (Py_ssize_t i = 0; i < given; i++)
        matrices[i] = *call_input(&c, PyTuple_GetItem(args[0], i), "a matrix");
    const bevel_tensor *blocks = call_input(&c, args[1], "blocks");
    const int64_t shape[] = {rows_of(matrices), call_int64(&c, args[2], "width")};
    const bevel_tensor *out = call_output(&c, NULL, 2, shape, matrices->dtype);
    CALL_RUN(&c, bevel_regroup(c.context, matrices, given, blocks, out));

    return call_finish(&c);
}

PyMethodDef jagged_methods[] = {
    FAST_METHOD(segment_reduce),
    FAST_METHOD(segment_softmax),
    FAST_METHOD(lengths_to_offsets),
    FAST_METHOD(offsets_to_lengths),
    FAST_METHOD(segment_positions),
    FAST_METHOD(length_per_key),
    FAST_METHOD(to_padded_dense),
    FAST_METHOD(from_padded_dense),
    FAST_METHOD(jagged_select),
    FAST_METHOD(block_bucketize),
    FAST_METHOD(check_bounds),
    FAST_METHOD(regroup),
    {0},
};

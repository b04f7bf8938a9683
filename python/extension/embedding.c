/* The bindings of bevel.embedding. _native/embedding.pyi names their arguments. */
#include "embedding.h"
#include "regions.h"

#include <string.h>

/* The packed numbers of a table and of a feature, as bevel.embedding makes them with struct. */
typedef struct table_numbers {
    int64_t bits, layout, dim, id, first_row;
} table_numbers;

typedef struct feature_numbers {
    int64_t table, key, pooling, padding, pruned;
} feature_numbers;

bool unpack(call *c, PyObject *tuple, Py_ssize_t count, PyObject **items, void *numbers,
            size_t size) {
    char *bytes = NULL;
    Py_ssize_t length = 0;
    for (Py_ssize_t i = 0; i < count && !c->failed; i++)
        c->failed = !(items[i] = PyTuple_GetItem(tuple, i));
    c->failed = c->failed || (size && PyBytes_AsStringAndSize(items[0], &bytes, &length) != 0);
    if (!c->failed && (size_t)length != size)
        c->failed = !PyErr_Format(PyExc_TypeError, "expected %zu bytes, got %zd", size, length);
    if (!c->failed && size)
        memcpy(numbers, bytes, size);
    return !c->failed;
}

static const char *read_name(call *c, PyObject *name, const char *what) {
    return name == Py_None ? NULL : call_text(c, name, what);
}

/* From (numbers, rows, name). Floats in uint16 are bfloat16, which NumPy shares only slowly. */
static bevel_table read_table(call *c, PyObject *tuple, bool writes) {
    table_numbers n;
    PyObject *items[3];
    if (!unpack(c, tuple, 3, items, &n, sizeof n))
        return bevel_float_table((bevel_tensor){0});
    bevel_table table =
        bevel_packed_table(*(writes ? call_in_place : call_input)(c, items[1], "the table"),
                           (int32_t)n.bits, (bevel_row_layout)n.layout, n.dim);
    if (n.bits == 16) {
        table.rows.dtype = BEVEL_BFLOAT16;
        table.bits = 0;
    }
    table.id = n.id;
    table.first_row = n.first_row;
    table.name = read_name(c, items[2], "a table's name");
    return table;
}

bevel_table *read_tables(call *c, PyObject *tuple, const bool *frozen, int64_t *count) {
    *count = call_count(c, tuple);
    bevel_table *tables = call_allocate(c, *count, sizeof *tables);
    for (Py_ssize_t i = 0; i < *count && !c->failed; i++)
        tables[i] = read_table(c, PyTuple_GetItem(tuple, i), frozen && !frozen[i]);
    return tables;
}

/* From tables, features as (numbers, name, remap), and the policy. */
static bevel_collection read_collection(call *c, PyObject *const args[3], const bool *frozen) {
    bevel_collection collection = bevel_collection_of(NULL, 0, NULL, call_count(c, args[1]));
    collection.tables = read_tables(c, args[0], frozen, &collection.table_count);
    collection.on_bad_id = call_int32(c, args[2], "on_bad_id");
    bevel_feature *features = call_allocate(c, collection.feature_count, sizeof *features);
    collection.features = features;
    feature_numbers n;
    PyObject *items[3];
    for (Py_ssize_t i = 0; i < collection.feature_count && !c->failed &&
                           unpack(c, PyTuple_GetItem(args[1], i), 3, items, &n, sizeof n);
         i++) {
        features[i] = bevel_feature_of(n.table, n.key, (bevel_pooling)n.pooling);
        features[i].padding = n.padding;
        features[i].pruned = n.pruned;
        features[i].name = read_name(c, items[1], "a feature's name");
        features[i].remap = call_optional_input(c, items[2], "remap");
    }
    return collection;
}

bevel_batch read_batch(call *c, PyObject *tuple) {
    PyObject *items[8];
    bevel_batch batch = bevel_batch_of(0, NULL, NULL);
    if (!unpack(c, tuple, 8, items, NULL, 0))
        return batch;
    batch.keys = call_int64(c, items[0], "keys");
    batch.ids = call_input(c, items[1], "ids");
    batch.lengths = call_optional_input(c, items[2], "lengths");
    batch.offsets = call_optional_input(c, items[3], "offsets");
    batch.starts = call_optional_input(c, items[4], "offsets");
    batch.weights = call_optional_input(c, items[5], "weights");
    batch.stride_per_key = call_optional_input(c, items[6], "stride_per_key");
    batch.inverse_indices = call_optional_input(c, items[7], "inverse_indices");
    return batch;
}

/* Asking for the shape reads the batch once more, so a caller that knows it passes it. */
static PyObject *embedding_lookup(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 8))
        return NULL;
    call_optional_input(&c, args[4], "the table"); /* which decides the kind of the result */
    const bevel_batch batch = read_batch(&c, args[3]);
    const bevel_collection collection = read_collection(&c, args, NULL);
    bevel_shape shape = {.ndim = (int32_t)call_count(&c, args[5])};
    if (shape.ndim == 2)
        for (int d = 0; d < 2; d++)
            shape.sizes[d] = call_int64(&c, PyTuple_GetItem(args[5], d), "a size");
    else
        CALL_QUERY(&c, bevel_embedding_output_shape(c.context, &collection, &batch, &shape));
    const bevel_tensor *out =
        call_typed_output(&c, args[6], args[7], shape.ndim, shape.sizes, BEVEL_FLOAT32);
    int64_t bad_ids = 0;
    CALL_RUN(&c, bevel_embedding_lookup(c.context, &collection, &batch, out, &bad_ids));
    call_add_result(&c, c.failed ? NULL : PyLong_FromLongLong(bad_ids));
    return call_finish(&c);
}

/* Adds a result, which is None unless it is `wanted`. */
static const bevel_tensor *weights_gradient(call *c, PyObject *wanted, const bevel_batch *batch) {
    if (call_bool(c, wanted) && batch->weights)
        return call_output(c, NULL, batch->weights->ndim, batch->weights->shape,
                           batch->weights->dtype);
    call_add_result(c, Py_NewRef(Py_None));
    return NULL;
}

/* Each table's state is False if it is frozen, and otherwise an array or None. */
static bevel_optimizer read_optimizer(call *c, PyObject *settings, PyObject *states,
                                      Py_ssize_t tables) {
    bevel_optimizer o = bevel_optimizer_of(BEVEL_SGD, 0);
    bevel_tensor *tensors = call_allocate(c, tables, sizeof *tensors);
    bool *frozen = call_allocate(c, tables, sizeof *frozen);
    PyObject *items[6];
    if (!unpack(c, settings, 6, items, NULL, 0))
        return o;
    o.kind = call_int32(c, items[0], "kind");
    o.learning_rate = (float)call_double(c, items[1], "lr");
    o.epsilon = (float)call_double(c, items[2], "eps");
    o.stochastic_rounding = call_bool(c, items[3]);
    o.seed = (uint64_t)call_int64(c, items[4], "seed");
    o.step = call_int64(c, items[5], "steps");
    for (Py_ssize_t i = 0; i < tables && !c->failed; i++) {
        PyObject *state = PyTuple_GetItem(states, i);
        c->failed = !state;
        frozen[i] = state == Py_False;
        if (state && !frozen[i] && state != Py_None)
            tensors[i] = *call_in_place(c, state, "the optimizer's state");
    }
    o.states = tensors;
    o.frozen = frozen;
    return o;
}

static PyObject *embedding_step(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 8))
        return NULL;
    const bevel_tensor *grad_out = call_input(&c, args[4], "grad_out");
    const bevel_batch batch = read_batch(&c, args[3]);
    const bevel_tensor *grad_weights = weights_gradient(&c, args[5], &batch);
    const bevel_optimizer optimizer = read_optimizer(&c, args[6], args[7], call_count(&c, args[0]));
    const bevel_collection collection = read_collection(&c, args, optimizer.frozen);
    CALL_RUN(&c, bevel_embedding_step(c.context, &collection, &batch, grad_out, &optimizer,
                                      grad_weights));
    return call_finish(&c);
}

/* Fills a pair of arrays for each table that has one, and returns how much of each it used. */
static PyObject *embedding_backward(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 7))
        return NULL;
    const bevel_tensor *grad_out = call_input(&c, args[4], "grad_out");
    const bevel_batch batch = read_batch(&c, args[3]);
    const bevel_tensor *grad_weights = weights_gradient(&c, args[5], &batch);
    const bevel_collection collection = read_collection(&c, args, NULL);
    const Py_ssize_t tables = collection.table_count;
    bevel_row_gradients *gradients = call_allocate(&c, tables, sizeof *gradients);
    for (Py_ssize_t i = 0; i < tables && !c.failed; i++) {
        PyObject *pair = PyTuple_GetItem(args[6], i), *items[2];
        c.failed = !pair;
        if (pair != Py_None && unpack(&c, pair, 2, items, NULL, 0)) {
            gradients[i].rows = call_in_place(&c, items[0], "rows");
            gradients[i].values = call_in_place(&c, items[1], "values");
        }
    }
    CALL_RUN(&c, bevel_embedding_backward(c.context, &collection, &batch, grad_out, gradients,
                                          grad_weights));
    int64_t *counts = call_allocate(&c, tables, sizeof *counts);
    for (Py_ssize_t i = 0; i < tables && counts; i++)
        counts[i] = gradients[i].count;
    call_add_result(&c, counts ? shape_tuple((int)tables, counts) : NULL);
    return call_finish(&c);
}

static PyObject *row_bytes(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 3))
        return NULL;
    const int32_t bits = call_int32(&c, args[0], "bits"),
                  layout = call_int32(&c, args[1], "layout");
    const int64_t dim = call_int64(&c, args[2], "dim");
    int64_t bytes = 0;
    CALL_QUERY(&c, bevel_row_bytes(c.context, bits, (bevel_row_layout)layout, dim, &bytes));
    call_add_result(&c, c.failed ? NULL : PyLong_FromLongLong(bytes));
    return call_finish(&c);
}

static PyObject *table_write(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 3))
        return NULL;
    const bevel_tensor *values = call_input(&c, args[2], "the values");
    const bevel_tensor *ids = call_optional_input(&c, args[1], "ids");
    const bevel_table table = read_table(&c, args[0], true);
    CALL_RUN(&c, bevel_table_write(c.context, &table, ids, values));
    return call_finish(&c);
}

static PyObject *table_read(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 3))
        return NULL;
    const bevel_table table = read_table(&c, args[0], false);
    const int64_t shape[] = {table.rows.ndim ? table.rows.shape[0] : 0, table.dim};
    const bevel_tensor *out = call_typed_output(&c, args[1], args[2], 2, shape, BEVEL_FLOAT32);
    CALL_RUN(&c, bevel_table_read(c.context, &table, out));
    return call_finish(&c);
}

static PyObject *table_copy(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 2))
        return NULL;
    const bevel_table from = read_table(&c, args[0], false), to = read_table(&c, args[1], true);
    CALL_RUN(&c, bevel_table_copy(c.context, &from, &to));
    return call_finish(&c);
}

static PyObject *table_initialize(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 5))
        return NULL;
    const bevel_table table = read_table(&c, args[0], true);
    const uint64_t seed = (uint64_t)call_int64(&c, args[1], "seed");
    const bevel_initializer initializer = call_int32(&c, args[2], "initializer");
    const float first = (float)call_double(&c, args[3], "low or mean");
    const float second = (float)call_double(&c, args[4], "high or std");
    CALL_RUN(&c, bevel_table_initialize(c.context, &table, seed, initializer, first, second));
    return call_finish(&c);
}

static PyObject *tables_save(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 7))
        return NULL;
    const char *path = call_path(&c, args[0]);
    int64_t table_count;
    const bevel_table *tables = read_tables(&c, args[1], NULL, &table_count);
    const file_contents f = call_contents(&c, args + 2);
    const bool replaces = call_bool(&c, args[6]);
    CALL_RUN(&c, (replaces ? bevel_tables_replace
                           : bevel_tables_save)(c.context, path, tables, table_count, f.tensors,
                                                f.tensor_count, f.metadata, f.metadata_count));
    return call_finish(&c);
}

static PyObject *file_tables(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 1))
        return NULL;
    const bevel_file *file = call_file(&c, args[0]);
    int64_t found = 0;
    CALL_QUERY(&c, bevel_file_tables(c.context, file, NULL, 0, &found));
    bevel_table *tables = call_allocate(&c, found + 1, sizeof *tables);
    if (tables)
        tables->size = sizeof *tables;
    CALL_QUERY(&c, bevel_file_tables(c.context, file, tables, found, &found));
    PyObject *list = c.failed || !tables ? NULL : PyTuple_New(found);
    for (Py_ssize_t i = 0; list && i < found; i++) {
        const bevel_table *t = &tables[i];
        PyObject *item = Py_BuildValue("siiLLL", t->name, t->bits, t->layout, (long long)t->dim,
                                       (long long)t->id, (long long)t->first_row);
        if (!item || PyTuple_SetItem(list, i, item) != 0)
            Py_CLEAR(list);
    }
    call_add_result(&c, list);
    return call_finish(&c);
}

PyMethodDef embedding_methods[] = {
    FAST_METHOD(embedding_lookup),
    FAST_METHOD(embedding_step),
    FAST_METHOD(embedding_backward),
    FAST_METHOD(row_bytes),
    FAST_METHOD(table_write),
    FAST_METHOD(table_read),
    FAST_METHOD(table_copy),
    FAST_METHOD(table_initialize),
    FAST_METHOD(tables_save),
    FAST_METHOD(file_tables),
    {0},
};

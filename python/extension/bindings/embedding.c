/* The bindings of bevel.embedding. */
#include "extension.h"

#include <string.h>

/* A collection is read anew on each call, so bevel.embedding packs its numbers with struct. */
static void unpack_numbers(call *c, byte_string packed, void *numbers, size_t size) {
    if (packed.size == size)
        memcpy(numbers, packed.data, size);
    else
        call_fail(c, PyExc_TypeError, "expected %zu bytes, got %zu", size, packed.size);
}

/* 16 bits mean bfloat16 in uint16, since NumPy shares bfloat16 only slowly. */
GROUP("TableParts")
bevel_table group_table(call *c, byte_string numbers, NAMED("the table") const bevel_tensor *rows,
                        NAMED("a table's name") OPTIONAL const char *name) {
    struct {
        int64_t bits, layout, dim, id, first_row;
    } n = {0};
    unpack_numbers(c, numbers, &n, sizeof n);
    bevel_table table =
        bevel_packed_table(*rows, (int32_t)n.bits, (bevel_row_layout)n.layout, n.dim);
    if (n.bits == 16) {
        table.rows.dtype = BEVEL_BFLOAT16;
        table.bits = 0;
    }
    table.id = n.id;
    table.first_row = n.first_row;
    table.name = name;
    return table;
}

GROUP("MutableTableParts")
mutable_table group_mutable_table(call *c, byte_string numbers,
                                  NAMED("the table") mutable_tensor rows,
                                  OPTIONAL const char *name) {
    return group_table(c, numbers, rows, name);
}

GROUP("FeatureParts")
bevel_feature group_feature(call *c, byte_string numbers,
                            NAMED("a feature's name") OPTIONAL const char *name,
                            OPTIONAL const bevel_tensor *remap) {
    struct {
        int64_t table, key, pooling, padding, pruned;
    } n = {0};
    unpack_numbers(c, numbers, &n, sizeof n);
    bevel_feature feature = bevel_feature_of(n.table, n.key, (bevel_pooling)n.pooling);
    feature.padding = n.padding;
    feature.pruned = n.pruned;
    feature.name = name;
    feature.remap = remap;
    return feature;
}

GROUP("CollectionParts")
bevel_collection group_collection(call *c, const bevel_table *tables, int64_t tables_count,
                                  const bevel_feature *features, int64_t features_count,
                                  int32_t on_bad_id) {
    bevel_collection collection =
        bevel_collection_of(tables, tables_count, features, features_count);
    collection.on_bad_id = on_bad_id;
    return collection;
}

GROUP("BatchParts")
bevel_batch group_batch(call *c, int64_t keys, const bevel_tensor *ids,
                        OPTIONAL const bevel_tensor *lengths, OPTIONAL const bevel_tensor *offsets,
                        NAMED("offsets") OPTIONAL const bevel_tensor *starts,
                        OPTIONAL const bevel_tensor *weights,
                        OPTIONAL const bevel_tensor *stride_per_key,
                        OPTIONAL const bevel_tensor *inverse_indices) {
    bevel_batch batch = bevel_batch_of(keys, ids, lengths);
    batch.offsets = offsets;
    batch.starts = starts;
    batch.weights = weights;
    batch.stride_per_key = stride_per_key;
    batch.inverse_indices = inverse_indices;
    return batch;
}

/* `like` decides the kind of the result. Asking for the `shape` reads the batch once more, so a
 * caller that knows it passes it. Gives the rows, and the number of bad ids. */
BINDING("tuple[Array, int]")
void py_embedding_lookup(call *c, NAMED("the table") OPTIONAL const bevel_tensor *like,
                         const bevel_batch *batch, const bevel_collection *collection,
                         OPTIONAL const bevel_shape *shape, OPTIONAL const bevel_dtype *dtype,
                         OPTIONAL PyObject *out) {
    bevel_shape asked = {0};
    if (!shape) {
        CALL_QUERY(c, bevel_embedding_output_shape(c->context, collection, batch, &asked));
        shape = &asked;
    }
    const bevel_tensor *y =
        call_typed_output(c, dtype, out, shape->ndim, shape->sizes, BEVEL_FLOAT32);
    int64_t bad_ids = 0;
    CALL_RUN(c, bevel_embedding_lookup(c->context, collection, batch, y, &bad_ids));
    call_add_result(c, c->failed ? NULL : PyLong_FromLongLong(bad_ids));
}

GROUP("SearchOptions")
bevel_search_options group_search_options(call *c, int32_t metric,
                                          OPTIONAL const bevel_tensor *exclude,
                                          OPTIONAL const bevel_tensor *exclude_offsets) {
    bevel_search_options options = bevel_search_defaults();
    options.metric = metric;
    options.exclude = exclude;
    options.exclude_offsets = exclude_offsets;
    return options;
}

void call_search_outputs(call *c, const bevel_tensor *queries, int64_t k, int64_t table_rows,
                         const bevel_tensor *outputs[2]) {
    if (k < 0 || k > table_rows) /* before so many are allocated */
        call_fail(c, PyExc_ValueError, "k is %lld, but the table has %lld rows", (long long)k,
                  (long long)table_rows);
    const bool is_single = queries->ndim < 2;
    const int64_t shape[] = {is_single ? 1 : queries->shape[0], k};
    outputs[0] = call_output(c, NULL, 2 - is_single, shape + is_single, BEVEL_FLOAT32);
    outputs[1] = call_output(c, NULL, 2 - is_single, shape + is_single, BEVEL_INT64);
}

BINDING("tuple[Array, Array]")
void py_embedding_search(call *c, const bevel_tensor *queries, const bevel_table *table, int64_t k,
                         const bevel_search_options *options) {
    const bevel_tensor *out[2];
    call_search_outputs(c, queries, k, table->rows.ndim ? table->rows.shape[0] : 0, out);
    CALL_RUN(c, bevel_embedding_search(c->context, table, queries, options, out[0], out[1]));
}

/* Adds a result, which is None unless it is `wanted`. */
static const bevel_tensor *weights_gradient(call *c, bool wanted, const bevel_batch *batch) {
    if (wanted && batch->weights)
        return call_output(c, NULL, batch->weights->ndim, batch->weights->shape,
                           batch->weights->dtype);
    call_add_value(c, "");
    return NULL;
}

GROUP("OptimizerParts")
bevel_optimizer group_optimizer(call *c, int32_t kind, double lr, double eps,
                                bool stochastic_rounding, int64_t seed, int64_t steps,
                                double weight_decay, bool decoupled, double beta1, double beta2) {
    bevel_optimizer optimizer = bevel_optimizer_of(kind, (float)lr);
    optimizer.epsilon = (float)eps;
    optimizer.stochastic_rounding = stochastic_rounding;
    optimizer.seed = (uint64_t)seed;
    optimizer.step = steps;
    optimizer.weight_decay = (float)weight_decay;
    optimizer.decoupled = decoupled;
    optimizer.beta1 = beta1;
    optimizer.beta2 = beta2;
    return optimizer;
}

/* A table's parts, then False if it is frozen, and otherwise the optimizer's state for it or None.
 */
GROUP("TrainedTable")
trained_table group_trained_table(call *c, byte_string numbers, PyObject *rows,
                                  OPTIONAL const char *name, OPTIONAL PyObject *state) {
    trained_table trained = {.frozen = state == Py_False};
    trained.table = group_table(
        c, numbers, (trained.frozen ? call_input : call_in_place)(c, rows, "the table"), name);
    if (state && !trained.frozen)
        trained.state = *call_in_place(c, state, "the optimizer's state");
    return trained;
}

BINDING("Array | None")
void py_embedding_step(call *c, const bevel_tensor *grad_out, const bevel_batch *batch,
                       const trained_table *trained, int64_t trained_count,
                       const bevel_feature *features, int64_t features_count, int32_t on_bad_id,
                       bevel_optimizer optimizer, bool wants_weights) {
    bevel_table *tables = call_allocate(c, trained_count, sizeof *tables);
    bevel_tensor *states = call_allocate(c, trained_count, sizeof *states);
    bool *frozen = call_allocate(c, trained_count, sizeof *frozen);
    for (int64_t i = 0; i < trained_count && !c->failed; i++) {
        tables[i] = trained[i].table;
        states[i] = trained[i].state;
        frozen[i] = trained[i].frozen;
    }
    const bevel_collection collection =
        group_collection(c, tables, trained_count, features, features_count, on_bad_id);
    optimizer.states = states;
    optimizer.frozen = frozen;
    const bevel_tensor *grad_weights = weights_gradient(c, wants_weights, batch);
    CALL_RUN(c, bevel_embedding_step(c->context, &collection, batch, grad_out, &optimizer,
                                     grad_weights));
}

GROUP("GradientRoom")
bevel_row_gradients group_gradient_room(call *c, OPTIONAL mutable_tensor rows,
                                        OPTIONAL mutable_tensor values) {
    return (bevel_row_gradients){rows, values, 0};
}

/* Fills the room of each table that has some, and returns how much of each it used. */
BINDING("tuple[Array | None, tuple[int, ...]]")
void py_embedding_backward(call *c, const bevel_tensor *grad_out, const bevel_batch *batch,
                           const bevel_collection *collection, bool wants_weights,
                           bevel_row_gradients *room, int64_t room_count) {
    if (room_count != collection->table_count)
        call_fail(c, PyExc_ValueError, "expected room for each table");
    const bevel_tensor *grad_weights = weights_gradient(c, wants_weights, batch);
    CALL_RUN(c,
             bevel_embedding_backward(c->context, collection, batch, grad_out, room, grad_weights));
    int64_t *counts = call_allocate(c, room_count, sizeof *counts);
    for (int64_t i = 0; i < room_count && counts; i++)
        counts[i] = room[i].count;
    call_add_result(c, counts ? shape_tuple((int)room_count, counts) : NULL);
}

BINDING("int")
void py_row_bytes(call *c, int32_t bits, int32_t layout, int64_t dim) {
    int64_t bytes = 0;
    CALL_QUERY(c, bevel_row_bytes(c->context, bits, (bevel_row_layout)layout, dim, &bytes));
    call_add_value(c, "L", (long long)bytes);
}

BINDING("None")
void py_table_write(call *c, NAMED("the values") const bevel_tensor *values,
                    const mutable_table *table, const bevel_tensor *ids) {
    CALL_RUN(c, bevel_table_write(c->context, table, ids, values));
}

BINDING("None")
void py_table_fill(call *c, NAMED("the values") const bevel_tensor *values,
                   const mutable_table *table) {
    CALL_RUN(c, bevel_table_fill(c->context, table, values));
}

BINDING("Array")
void py_table_read(call *c, const bevel_table *table, OPTIONAL const bevel_dtype *dtype,
                   OPTIONAL PyObject *out) {
    const int64_t shape[] = {table->rows.ndim ? table->rows.shape[0] : 0, table->dim};
    const bevel_tensor *y = call_typed_output(c, dtype, out, 2, shape, BEVEL_FLOAT32);
    CALL_RUN(c, bevel_table_read(c->context, table, y));
}

BINDING("None")
void py_table_copy(call *c, const bevel_table *source, const mutable_table *target) {
    CALL_RUN(c, bevel_table_copy(c->context, source, target));
}

BINDING("None")
void py_table_initialize(call *c, const mutable_table *table, int64_t seed, int32_t initializer,
                         NAMED("low or mean") double first, NAMED("high or std") double second) {
    CALL_RUN(c, bevel_table_initialize(c->context, table, (uint64_t)seed, initializer, (float)first,
                                       (float)second));
}

BINDING("None")
void py_tables_save(call *c, file_path path, const bevel_table *tables, int64_t tables_count,
                    const bevel_named_tensor *arrays, int64_t arrays_count,
                    const bevel_metadata *metadata, int64_t metadata_count, bool replace) {
    CALL_RUN(c, (replace ? bevel_tables_replace
                         : bevel_tables_save)(c->context, path, tables, tables_count, arrays,
                                              arrays_count, metadata, metadata_count));
}

/* Each table's name, bits, layout, width, id and first row. */
BINDING("list[tuple[str, int, int, int, int, int]]")
void py_file_tables(call *c, const bevel_file *file) {
    int64_t found = 0;
    CALL_QUERY(c, bevel_file_tables(c->context, file, NULL, 0, &found));
    bevel_table *tables = call_allocate(c, found + 1, sizeof *tables);
    if (!tables)
        return;
    tables->size = sizeof *tables;
    CALL_QUERY(c, bevel_file_tables(c->context, file, tables, found, &found));
    call_add_value(c, "[]");
    for (const bevel_table *t = tables; t < tables + found; t++)
        call_append(c, "siiLLL", t->name, t->bits, t->layout, (long long)t->dim, (long long)t->id,
                    (long long)t->first_row);
}

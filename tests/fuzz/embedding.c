/* Trials of embedding.h. */
#include <unistd.h>

#include "trial.h"

enum { MOST_TABLES = 3 };

/* A table before anything is spoiled. */
typedef struct format {
    int64_t rows, dim, bits, layout;
    bevel_dtype type;
} format;

static format any_format(trial *t) {
    const int64_t rows = between(t, 1, one_in(t, 16) ? 3000 : 30);
    return (format){rows, between(t, 1, rows < 30 && one_in(t, 8) ? 300 : 36),
                    one_in(t, 2) ? ONE_OF(t, 8, 4, 2) : 0, between(t, 0, BEVEL_LAYOUT_SBHALF),
                    float_type(t)};
}

static bevel_table table_of(trial *t, int role, format f) {
    bevel_table table;
    if (f.bits) {
        int64_t bytes = 0;
        accepted(t, bevel_row_bytes(t->context, (int32_t)f.bits, f.layout, f.dim, &bytes));
        const contents finite = {0, 0x4f, NULL}; /* as the top byte of a scale */
        table = bevel_packed_table(
            by_value(tensor(t, role | WHOLE_ROWS, BEVEL_UINT8, SHAPE(f.rows, bytes), finite)),
            integer32(t, f.bits), integer32(t, f.layout), integer(t, f.dim));
    } else {
        table = bevel_float_table(
            by_value(tensor(t, role, f.type, SHAPE(f.rows, f.dim), (contents){-4, 4, NULL})));
    }
    if (one_in(t, 4)) {
        table.name = "items";
        table.id = integer(t, 3);
        table.first_row = integer(t, 1000);
    }
    return table;
}

/* As in a struct that was never initialised. */
static void spoil_size(trial *t, size_t *size) {
    if (one_in(t, 4) && spoils(t))
        *size = ONE_OF(t, 0, 1, 1 << 20, -1);
}

/* Unlike `sized`, it never cuts the table's tensor short, which would describe other memory. */
static const bevel_table *given(trial *t, bevel_table table) {
    spoil_size(t, &table.size);
    return pointer(t, keep(t, &table, sizeof table));
}

static void write_rows(trial *t) {
    const format f = any_format(t);
    const bevel_table table = table_of(t, CHANGED, f);
    if (one_in(t, 3)) {
        accepted(t, bevel_table_initialize(t->context, given(t, table), 5,
                                           integer32(t, between(t, 0, 1)), (float)real(t, -1),
                                           (float)real(t, 1)));
        return;
    }
    const int64_t count = one_in(t, 2) ? f.rows : between(t, 0, 2 * f.rows);
    const bevel_tensor *ids =
        count == f.rows ? NULL : input(t, index_type(t), SHAPE(count), 0, (double)f.rows - 1);
    accepted(t,
             bevel_table_write(t->context, given(t, table), ids, floats(t, SHAPE(count, f.dim))));
}

static void read_rows(trial *t) {
    format f = any_format(t);
    const bevel_table table = table_of(t, READ, f);
    if (one_in(t, 2)) {
        accepted(t, bevel_table_read(t->context, given(t, table),
                                     output(t, float_type(t), SHAPE(f.rows, f.dim))));
        return;
    }
    if (f.layout != BEVEL_LAYOUT_TORCH || spoils(t))
        f.layout = between(t, 0, BEVEL_LAYOUT_SBHALF);
    const bevel_table to = table_of(t, CHANGED, f);
    accepted(t, bevel_table_copy(t->context, given(t, table), given(t, to)));
}

static void bag(trial *t) {
    const format f = any_format(t);
    const bevel_table table = table_of(t, READ, f);
    const int64_t bags = between(t, 0, 20), *offsets = offsets_of(t, any_lengths(t, bags), bags);
    const bevel_tensor *ids = input(t, index_type(t), SHAPE(offsets[bags]), 0, (double)f.rows - 1);
    const bevel_tensor *bounds = indices(t, SHAPE(bags + 1), offsets);
    t->late = BEVEL_ERROR_INDEX;
    accepted(t, bevel_embedding_bag(t->context, given(t, table), ids, bounds,
                                    integer32(t, between(t, 0, BEVEL_POOL_MAX)),
                                    output(t, float_type(t), SHAPE(bags, f.dim))));
}

/* ---- Collections ---- */

typedef struct job {
    int64_t keys, table_count, fewest_rows;
    bool pooled, weighted, tolerant;
    format formats[MOST_TABLES];
    const bevel_collection *collection;
    const bevel_batch *batch;
    bevel_shape ids, result;
} job;

static bevel_feature any_feature(trial *t, const job *j, int64_t key) {
    const int64_t table = between(t, 0, j->table_count - 1);
    const int64_t pooling = !j->pooled    ? BEVEL_POOL_NONE
                            : j->weighted ? between(t, 0, BEVEL_POOL_MEAN)
                                          : between(t, 0, BEVEL_POOL_MAX);
    bevel_feature f = bevel_feature_of(integer(t, table), integer(t, key), integer32(t, pooling));
    f.name = one_in(t, 2) ? "clicks" : NULL;
    f.padding = one_in(t, 4) ? integer(t, 0) : -1;
    f.pruned = one_in(t, 4);
    if (one_in(t, 4))
        f.remap = input(t, index_type(t), SHAPE(j->fewest_rows), -1,
                        (double)j->formats[table].rows - !j->tolerant);
    return f;
}

static const bevel_collection *any_collection(trial *t, job *j, int role) {
    bevel_table *tables = keep(t, NULL, j->table_count * sizeof *tables);
    for (int64_t i = 0; i < j->table_count; i++) {
        j->formats[i] = any_format(t);
        j->formats[i].dim = j->formats[j->pooled ? i : 0].dim;
        j->fewest_rows = bv_min(j->fewest_rows, j->formats[i].rows);
        tables[i] = table_of(t, role, j->formats[i]);
    }
    const int64_t count = j->pooled ? between(t, 0, 4) : j->keys;
    bevel_feature *features = keep(t, NULL, count * sizeof *features);
    for (int64_t i = 0; i < count; i++)
        features[i] = any_feature(t, j, j->pooled ? between(t, 0, j->keys - 1) : count - 1 - i);
    spoil_size(t, &tables->size);
    if (count > 0)
        spoil_size(t, &features->size);
    bevel_collection c =
        bevel_collection_of(pointer(t, tables), bv_min(integer(t, j->table_count), j->table_count),
                            pointer(t, features), bv_min(integer(t, count), count));
    c.on_bad_id = integer32(t, j->tolerant ? between(t, BEVEL_BAD_ID_SKIP, BEVEL_BAD_ID_ROW_0) : 0);
    c.rounds_as_fbgemm = one_in(t, 4);
    return sized(t, &c);
}

static const bevel_batch *any_batch(trial *t, job *j) {
    bevel_batch b = bevel_batch_of(integer(t, j->keys), NULL, NULL);
    const int64_t samples = between(t, 1, one_in(t, 32) ? 1000 : 8);
    int64_t bags = j->keys * samples;
    if (one_in(t, 3)) {
        const int64_t *strides = numbers(t, j->keys, samples, samples + 3);
        bags = offsets_of(t, strides, j->keys)[j->keys];
        b.stride_per_key = indices(t, SHAPE(j->keys), strides);
    }
    if (j->pooled && one_in(t, 4))
        b.inverse_indices =
            input(t, index_type(t), SHAPE(j->keys, extent(t, 12)), 0, (double)samples - 1);
    const int64_t *lengths = any_lengths(t, bags), *offsets = offsets_of(t, lengths, bags);
    const int64_t form = between(t, 0, 3);
    b.lengths = form == 0 ? indices(t, SHAPE(bags), lengths) : NULL;
    b.offsets = form == 1 ? indices(t, SHAPE(bags + 1), offsets) : NULL;
    b.starts = form == 2 || spoils(t) ? indices(t, SHAPE(bags), offsets) : NULL;
    j->ids = form == 3 ? SHAPE(bags, extent(t, 5)) : SHAPE(offsets[bags]);
    b.ids = input(t, index_type(t), j->ids, j->tolerant ? -2 : 0,
                  (double)j->fewest_rows + (j->tolerant ? 2 : -1));
    b.weights = j->weighted ? floats(t, j->ids) : NULL;
    return sized(t, &b);
}

static job any_job(trial *t, int role) {
    job j = {.keys = between(t, 1, 3),
             .table_count = between(t, 1, MOST_TABLES),
             .fewest_rows = INT32_MAX,
             .pooled = !one_in(t, 5),
             .weighted = one_in(t, 3),
             .tolerant = one_in(t, 3)};
    j.collection = any_collection(t, &j, role);
    j.batch = any_batch(t, &j);
    accepted(
        t, bevel_embedding_output_shape(t->context, j.collection, j.batch, pointer(t, &j.result)));
    return j;
}

static void lookup(trial *t) {
    const job j = any_job(t, READ);
    int64_t bad_ids = 0;
    t->late = BEVEL_ERROR_INDEX;
    if (accepted(t, bevel_embedding_lookup(t->context, j.collection, j.batch,
                                           output(t, float_type(t), j.result),
                                           one_in(t, 2) ? NULL : &bad_ids)))
        note(t, bad_ids);
}

static const bevel_tensor *weight_gradient(trial *t, const job *j) {
    return j->weighted && one_in(t, 2) ? output(t, float_type(t), j->ids) : NULL;
}

static void step(trial *t) {
    const job j = any_job(t, CHANGED);
    const int64_t kind = between(t, 0, BEVEL_ROWWISE_ADAGRAD);
    bevel_optimizer o = bevel_optimizer_of(integer32(t, kind), (float)real(t, 0.1));
    o.epsilon = (float)real(t, o.epsilon);
    o.stochastic_rounding = one_in(t, 2);
    o.step = integer(t, 2);
    bevel_tensor *states = keep(t, NULL, j.table_count * sizeof *states);
    bool *frozen = keep(t, NULL, j.table_count);
    for (int64_t i = 0; i < j.table_count; i++) {
        const format f = j.formats[i];
        frozen[i] = f.bits || f.type.bits == 64 || one_in(t, 8);
        if (kind != BEVEL_SGD)
            states[i] =
                by_value(tensor(t, CHANGED | DENSE, BEVEL_FLOAT32,
                                kind == BEVEL_ADAGRAD ? SHAPE(f.rows, f.dim) : SHAPE(f.rows),
                                (contents){0, 2, NULL}));
    }
    o.states = pointer(t, states);
    o.frozen = pointer(t, frozen);
    const bevel_tensor *grad_out = floats(t, j.result);
    accepted(t, bevel_embedding_step(t->context, j.collection, j.batch, grad_out, sized(t, &o),
                                     weight_gradient(t, &j)));
}

static void backward(trial *t) {
    const job j = any_job(t, READ);
    bevel_row_gradients *gradients = keep(t, NULL, j.table_count * sizeof *gradients);
    for (int64_t i = 0; i < j.table_count; i++) {
        const format f = j.formats[i];
        const int64_t room = spoils(t) ? between(t, 0, f.rows) : f.rows;
        if (one_in(t, 4))
            continue;
        gradients[i].rows = tensor(t, CHANGED | DENSE, BEVEL_INT64, SHAPE(room), (contents){0});
        gradients[i].values =
            tensor(t, CHANGED | DENSE, BEVEL_FLOAT32, SHAPE(room, f.dim), (contents){0});
    }
    const bevel_tensor *grad_out = floats(t, j.result);
    if (accepted(t, bevel_embedding_backward(t->context, j.collection, j.batch, grad_out,
                                             pointer(t, gradients), weight_gradient(t, &j))))
        for (int64_t i = 0; i < j.table_count; i++)
            note(t, gradients[i].count);
}

/* ---- Files ---- */

/* Saves the file again, with a letter of its metadata changed. */
static void damage(trial *t, const char *path, const bevel_file *file) {
    int64_t tensor_count, count;
    const bevel_named_tensor *tensors = bevel_file_tensors(file, &tensor_count);
    const bevel_metadata *saved = bevel_file_metadata(file, &count);
    if (count == 0)
        return;
    bevel_metadata *metadata = keep(t, saved, count * sizeof *saved);
    bevel_metadata *entry = &metadata[between(t, 0, count - 1)];
    const char **text = one_in(t, 4) ? &entry->key : &entry->value;
    const int64_t length = (int64_t)strlen(*text);
    char *changed = keep(t, *text, length + 1);
    if (length > 0)
        changed[between(t, 0, length - 1)] = (char)ONE_OF(t, '9', '0', '-', ' ', '.', 'x', 0);
    *text = one_in(t, 4) ? "99999999999999999999" : changed;
    accepted(t, bevel_file_save(t->context, path, tensors, tensor_count, metadata, count));
}

static void table_files(trial *t) {
    char path[64];
    snprintf(path, sizeof path, "tables-%d.safetensors", (int)getpid());
    const format f = any_format(t);
    bevel_table *tables = keep(t, NULL, 2 * sizeof *tables);
    for (int i = 0; i < 2; i++) {
        tables[i] = table_of(t, READ, f);
        tables[i].name = pointer(t, i || spoils(t) ? "users" : "items");
    }
    spoil_size(t, &tables->size);
    const bevel_named_tensor other = {"dense", by_value(floats(t, SHAPE(3)))};
    const bevel_metadata remark = {spoils(t) ? "bevel.tables" : "by", "us"};
    accepted(t, bevel_tables_save(t->context, pointer(t, path), pointer(t, tables),
                                  bv_min(integer(t, 2), 2), pointer(t, &other), between(t, 0, 1),
                                  pointer(t, &remark), between(t, 0, 1)));
    bevel_file *file = NULL;
    if (accepted(t, bevel_file_open(t->context, path, NULL, &file)) &&
        (spoils(t) || t->outcome.spoiled)) {
        damage(t, path, file);
        bevel_file_close(file);
        accepted(t, bevel_file_open(t->context, path, NULL, &file));
    }
    remove(path);
    int64_t count = 0, room = between(t, 1, 2);
    bevel_table *found = keep(t, NULL, room * sizeof *found);
    *found = bevel_float_table((bevel_tensor){0});
    spoil_size(t, &found->size);
    accepted(t, bevel_file_tables(t->context, file, pointer(t, found),
                                  bv_min(integer(t, room), room), pointer(t, &count)));
    accepted(t,
             bevel_table_read(t->context, found, output(t, BEVEL_FLOAT32, SHAPE(f.rows, f.dim))));
    bevel_file_close(file);
}

const subject embedding_subjects[] = {{"write_rows", write_rows, false},
                                      {"read_rows", read_rows, false},
                                      {"bag", bag, false},
                                      {"lookup", lookup, false},
                                      {"step", step, true},
                                      {"backward", backward, true},
                                      {"table_files", table_files, false},
                                      {0}};

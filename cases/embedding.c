/* Embedding tables: lookups, search, updates and files. */
#include "embedding.h"

enum { MOST_TABLES = 3, PIECE = 1024 }; /* a bag is summed in pieces of so many ids */

table_format any_format(trial *t) {
    const bevel_dtype types[] = {BEVEL_FLOAT32, BEVEL_BFLOAT16, BEVEL_FLOAT16, BEVEL_FLOAT64};
    const int64_t kind = between(t, 0, named(t, "trainable", 0) ? 2 : 6);
    const bool many = t->recipe.purpose == FUZZING && one_in(t, 16);
    const int64_t widest = many || t->recipe.for_gpu ? 45 : ONE_OF(t, 20, 20, 20, 45, 150, 420);
    const int64_t dim = one_in(t, 3) ? 8 * between(t, 1, 4) : between(t, 1, widest);
    return (table_format){named(t, "rows", between(t, 1, many ? 3000 : 20)), named(t, "dim", dim),
                          named(t, "bits", kind < 4 ? 0 : 8 >> (kind - 4)),
                          between(t, 0, BEVEL_LAYOUT_SBHALF), types[kind % 4]};
}

/* Any codes, with a scale from 2^-6 to 1 and a bias of that size. */
static const bevel_tensor *quantized_rows(trial *t, int role, table_format f) {
    int64_t bytes = 0;
    accepted(t, bevel_row_bytes(t->context, (int32_t)f.bits, f.layout, f.dim, &bytes));
    const int64_t size = f.bits == 8 && f.layout == BEVEL_LAYOUT_TORCH ? 4 : 2;
    uint8_t *rows = random_bytes(t, f.rows * bytes);
    for (int64_t at = 0; at < f.rows * bytes; at += bytes)
        for (int64_t i = 1; i <= 2; i++) {
            uint8_t *top =
                rows + at + (f.layout == BEVEL_LAYOUT_FBGEMM ? 0 : bytes - 2 * size) + i * size - 1;
            *top = (i == 2 ? *top & 0x80 : 0) | (size == 4 ? 0x3d + *top % 3 : 0x24 + *top % 24);
        }
    return tensor(t, role | WHOLE_ROWS, BEVEL_UINT8, SHAPE(f.rows, bytes),
                  (contents){.data = rows});
}

bevel_table table_of(trial *t, int role, table_format f) {
    bevel_table table =
        f.bits ? bevel_packed_table(by_value(quantized_rows(t, role, f)), integer32(t, f.bits),
                                    integer32(t, f.layout), integer(t, f.dim))
               : bevel_float_table(
                     by_value(tensor(t, role, f.type, SHAPE(f.rows, f.dim), (contents){-3, 5})));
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
static const bevel_table *given_table(trial *t, int role, table_format f) {
    bevel_table table = table_of(t, role, f);
    spoil_size(t, &table.size);
    return pointer(t, keep(t, &table, sizeof table));
}

static void initialize(trial *t) {
    const bevel_table *table = given_table(t, CHANGED, any_format(t));
    RUN(t, bevel_table_initialize(t->context, table, 5, integer32(t, between(t, 0, 1)),
                                  (float)real(t, -1), (float)real(t, 1)));
}

static void write_rows(trial *t) {
    const table_format f = any_format(t);
    const bevel_table *table = given_table(t, CHANGED, f);
    const int64_t count = one_in(t, 2) ? f.rows : between(t, 0, 2 * f.rows);
    const bevel_tensor *ids =
        count == f.rows ? NULL : input(t, index_type(t), SHAPE(count), 0, (double)f.rows - 1);
    RUN(t, bevel_table_write(t->context, table, ids, floats(t, SHAPE(count, f.dim))));
}

static void fill_rows(trial *t) {
    const table_format f = any_format(t);
    const bevel_table *table = given_table(t, CHANGED, f);
    RUN(t, bevel_table_fill(t->context, table, floats(t, SHAPE(f.rows, f.dim))));
}

static void read_rows(trial *t) {
    const table_format f = any_format(t);
    const bevel_table *table = given_table(t, READ, f);
    RUN(t, bevel_table_read(t->context, table, output(t, float_type(t), SHAPE(f.rows, f.dim))));
}

static void copy_rows(trial *t) {
    table_format f = any_format(t);
    const bevel_table *from = given_table(t, READ, f);
    if (f.layout != BEVEL_LAYOUT_TORCH || spoils(t))
        f.layout = between(t, 0, BEVEL_LAYOUT_SBHALF);
    RUN(t, bevel_table_copy(t->context, from, given_table(t, CHANGED, f)));
}

/* ---- Lookups ---- */

/* Some batches have bags of about one or two pieces, and rarely of twenty. */
static int64_t *bag_lengths(trial *t, int64_t count, bool may_be_long) {
    const bool has_long = one_in(t, t->recipe.for_gpu ? 2 : 5) && may_be_long;
    int64_t *lengths = numbers(t, count, 0, count > 100 ? 2 : ONE_OF(t, 9, 9, 3, 1, 0, 40));
    uint64_t dice = new_dice(t);
    for (int i = 0; has_long && count > 0 && i < (t->recipe.small ? 1 : 3); i++) {
        const int64_t pieces = t->recipe.small ? 1 : roll(&dice, 0, 9) ? roll(&dice, 1, 2) : 20;
        const int64_t length = pieces * PIECE + roll(&dice, -1, 2);
        lengths[roll(&dice, 0, count - 1)] = length;
    }
    return lengths;
}

static void bag(trial *t) {
    const table_format f = any_format(t);
    const bevel_table *table = given_table(t, READ, f);
    const int64_t bags = named(t, "bags", between(t, 0, 8)), length = named(t, "length", 0);
    int64_t *lengths = bag_lengths(t, bags, f.dim < 20);
    for (int64_t i = 0; i < bags && length; i++)
        lengths[i] = length;
    const int64_t *offsets = offsets_of(t, lengths, bags), pooling = between(t, 0, BEVEL_POOL_MAX);
    const bevel_tensor *ids = input(t, index_type(t), SHAPE(offsets[bags]), 0, (double)f.rows - 1);
    const bevel_tensor *bounds = indices(t, READ, SHAPE(bags + 1), offsets);
    const bevel_tensor *out = output(t, float_type(t), SHAPE(bags, f.dim));
    t->late = BEVEL_ERROR_INDEX;
    if (t->recipe.purpose == TIMING) /* the bytes of the rows that it reads */
        t->work = (double)(offsets[bags] * table->rows.shape[1] * table->rows.dtype.bits) / 8;
    RUN(t, bevel_embedding_bag(t->context, table, ids, bounds, integer32(t, pooling), out));
}

static void search(trial *t) {
    table_format f = any_format(t);
    f.rows = named(t, "rows", between(t, 1, ONE_OF(t, 20, 120)));
    const bevel_table *table = given_table(t, READ, f);
    const int64_t count = named(t, "queries", between(t, 0, ONE_OF(t, 3, 17)));
    const int64_t k = named(t, "k", between(t, 0, smaller(f.rows, 30)));
    bevel_search_options options = bevel_search_defaults();
    options.metric = integer32(t, named(t, "cosine", between(t, 0, BEVEL_METRIC_COSINE)));
    if (one_in(t, 2)) {
        const int64_t *offsets = offsets_of(t, numbers(t, count, 0, 9), count);
        options.exclude = input(t, index_type(t), SHAPE(offsets[count]), -1, (double)f.rows - 1);
        options.exclude_offsets = one_in(t, 2) ? indices(t, READ, SHAPE(count + 1), offsets) : NULL;
    }
    const bevel_tensor *queries = tensor(t, READ, float_type(t), SHAPE(count, f.dim),
                                         (contents){-3, 5, .extremes = ONE_OF(t, 0, 0, 50)});
    const bevel_tensor *scores = output(t, BEVEL_FLOAT32, SHAPE(count, k));
    const bevel_tensor *rows = output(t, BEVEL_INT64, SHAPE(count, k));
    const bevel_search_options *given = sized(t, &options);
    t->work = 2.0 * (double)(count * f.rows * f.dim);
    RUN(t, bevel_embedding_search(t->context, table, queries, given, scores, rows));
}

typedef enum bag_form { LENGTHS, OFFSETS, STARTS, MATRIX } bag_form;

typedef struct job {
    bag_form form;
    int64_t keys, table_count;
    bool pooled, weighted, tolerant;
    int64_t fault, fewest_rows, widest;
    table_format formats[MOST_TABLES];
    const bevel_collection *collection;
    const bevel_batch *batch;
    bevel_shape ids, result;
} job;

static bevel_feature any_feature(trial *t, const job *j, int64_t key) {
    const int64_t table = between(t, 0, j->table_count - 1);
    const int64_t pooling = !j->pooled
                                ? BEVEL_POOL_NONE
                                : between(t, 0, j->weighted ? BEVEL_POOL_MEAN : BEVEL_POOL_MAX);
    bevel_feature f = bevel_feature_of(integer(t, table), integer(t, key), integer32(t, pooling));
    f.name = one_in(t, 2) ? "clicks" : NULL;
    f.padding = one_in(t, 3) ? integer(t, between(t, 0, j->fewest_rows - 1)) : -1;
    f.pruned = one_in(t, 3);
    if (one_in(t, 4))
        f.remap = input(t, index_type(t), SHAPE(j->fewest_rows), -1,
                        (double)j->formats[table].rows - !j->tolerant);
    return f;
}

static const bevel_collection *any_collection(trial *t, job *j, int role) {
    bevel_table *tables = keep(t, NULL, j->table_count * sizeof *tables);
    role |= one_in(t, 3) ? 0 : IN_COMMON_BUFFER; /* where they share a launch on every device */
    for (int64_t i = 0; i < j->table_count; i++) {
        j->formats[i] = any_format(t);
        j->formats[i].dim = j->formats[j->pooled ? i : 0].dim;
        j->fewest_rows = smaller(j->fewest_rows, j->formats[i].rows);
        j->widest = larger(j->widest, j->formats[i].dim);
        tables[i] = table_of(t, role, j->formats[i]);
    }
    const int64_t count = j->pooled ? ONE_OF(t, 4, 4, 4, 3, 2, 1, 1, j->fault > 0) : j->keys;
    bevel_feature *features = keep(t, NULL, count * sizeof *features);
    for (int64_t i = 0; i < count; i++)
        features[i] = any_feature(t, j, j->pooled ? between(t, 0, j->keys - 1) : count - 1 - i);
    spoil_size(t, &tables->size);
    if (count > 0)
        spoil_size(t, &features->size);
    bevel_collection c = bevel_collection_of(pointer(t, tables), length_of(t, j->table_count),
                                             pointer(t, features), length_of(t, count));
    c.on_bad_id = integer32(t, j->tolerant ? between(t, BEVEL_BAD_ID_SKIP, BEVEL_BAD_ID_ROW_0) : 0);
    c.rounds_as_fbgemm = one_in(t, 2);
    return sized(t, &c);
}

/* One fault, in a batch that is otherwise good. */
static void add_fault(trial *t, const job *j, int64_t *list, int64_t bags, contents *inverse,
                      contents *ids) {
    const bool too_large = j->fault == 2;
    if (inverse) {
        *inverse = (contents){9999, 9999};
        expect_refusal(t, BEVEL_ERROR_INDEX, "] is 9999");
    } else if (j->form == MATRIX) {
        *ids = (contents){7777, 7777};
        expect_refusal(t, BEVEL_ERROR_INDEX, " is 7777, ");
    } else {
        list[between(t, 0, bags - 1)] = too_large ? 1000000000 : -1;
        expect_refusal(t, BEVEL_ERROR_VALUE,
                       j->form != LENGTHS ? "offsets["
                       : too_large        ? " ids"
                                          : "lengths[");
    }
}

static const bevel_batch *any_batch(trial *t, job *j) {
    bevel_batch b = bevel_batch_of(integer(t, j->keys), NULL, NULL);
    const bool many = t->recipe.purpose == FUZZING && one_in(t, 32);
    const int64_t samples = between(t, 1, many ? 1000 : 6);
    const bool has_inverse = named(t, "inverse", one_in(t, 4) && !t->recipe.preset[0]) && j->pooled;
    int64_t bags = j->keys * samples;
    if (one_in(t, 3)) {
        const int64_t *strides =
            numbers(t, j->keys, has_inverse || j->fault ? samples : 0, samples + 3);
        bags = offsets_of(t, strides, j->keys)[j->keys];
        b.stride_per_key = indices(t, ON_EITHER, SHAPE(j->keys), strides);
    }
    const bool may_be_long = j->pooled && j->widest <= 45;
    int64_t *lengths = bag_lengths(t, bags, may_be_long), *offsets = offsets_of(t, lengths, bags);
    const bool long_rows = one_in(t, 8) && may_be_long && bags < 9 && !t->recipe.small;
    const int64_t length = named(t, "length", long_rows ? PIECE + between(t, -1, 2) : extent(t, 9));
    j->ids = j->form != MATRIX ? SHAPE(offsets[bags]) : SHAPE(bags, length);
    contents ids = {j->tolerant ? -2 : 0, (double)j->fewest_rows + (j->tolerant ? 2 : -1)};
    contents inverse = {0, (double)samples - 1};
    if (j->fault)
        add_fault(t, j, j->form == LENGTHS ? lengths : offsets, bags, has_inverse ? &inverse : NULL,
                  &ids);
    if (has_inverse)
        b.inverse_indices = tensor(t, READ, index_type(t), SHAPE(j->keys, extent(t, 8)), inverse);
    b.lengths = j->form == LENGTHS ? indices(t, READ, SHAPE(bags), lengths) : NULL;
    b.offsets = j->form == OFFSETS ? indices(t, READ, SHAPE(bags + 1), offsets) : NULL;
    b.starts = j->form == STARTS || spoils(t) ? indices(t, READ, SHAPE(bags), offsets) : NULL;
    b.ids = tensor(t, READ, index_type(t), j->ids, ids);
    b.weights = j->weighted ? input(t, float_type(t), j->ids, -2, 2) : NULL;
    return sized(t, &b);
}

static job any_job(trial *t, int role) {
    job j = {(bag_form)named(t, "form", between(t, LENGTHS, MATRIX)), between(t, 1, 3),
             between(t, 1, MOST_TABLES), .fewest_rows = INT32_MAX};
    j.pooled = named(t, "pooled", !one_in(t, 6));
    j.weighted = one_in(t, 3);
    j.fault = any_fault(t, 2);
    j.tolerant = one_in(t, 2) && !j.fault;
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
    RUN(t,
        bevel_embedding_lookup(t->context, j.collection, j.batch,
                               output(t, float_type(t), j.result), one_in(t, 4) ? NULL : &bad_ids));
    note(t, t->status == BEVEL_OK ? bad_ids : 0);
}

/* ---- Training ---- */

/* Each tier has its own order for these dot products, and cancellation leaves them no bound. */
static const bevel_tensor *weight_gradient(trial *t, const job *j) {
    return j->weighted && one_in(t, 2) ? inexact(t, output(t, float_type(t), j->ids), INFINITY)
                                       : NULL;
}

static void step(trial *t) {
    const int64_t kind = named(t, "kind", between(t, 0, BEVEL_ROWWISE_ADAM));
    const job j = any_job(t, CHANGED);
    bevel_optimizer o = bevel_optimizer_of(integer32(t, kind), (float)real(t, 0.05));
    o.epsilon = (float)real(t, o.epsilon);
    o.stochastic_rounding = !one_in(t, 3);
    o.step = integer(t, 2);
    o.beta2 = real(t, o.beta2);
    o.weight_decay = (float)real(t, one_in(t, 2) ? 0.1 : 0);
    o.decoupled = one_in(t, 2);
    bevel_tensor *states = keep(t, NULL, j.table_count * sizeof *states);
    bool *frozen = keep(t, NULL, j.table_count);
    for (int64_t i = 0; i < j.table_count; i++) {
        const table_format f = j.formats[i];
        const int64_t width = kind == BEVEL_ADAM ? 2 * f.dim : f.dim + (kind == BEVEL_ROWWISE_ADAM);
        const bevel_shape shape =
            kind == BEVEL_ROWWISE_ADAGRAD ? SHAPE(f.rows) : SHAPE(f.rows, width);
        frozen[i] = f.bits || f.type.bits == 64 || one_in(t, 8);
        if (kind != BEVEL_SGD)
            states[i] = by_value(tensor(t, CHANGED | DENSE, BEVEL_FLOAT32, shape,
                                        (contents){0, (double)between(t, 0, 2)}));
    }
    o.states = pointer(t, states);
    o.frozen = pointer(t, frozen);
    const bevel_tensor *grad_out = input(t, float_type(t), j.result, -1, 1);
    RUN(t, bevel_embedding_step(t->context, j.collection, j.batch, grad_out, sized(t, &o),
                                weight_gradient(t, &j)));
}

static void backward(trial *t) {
    const job j = any_job(t, READ);
    bevel_row_gradients *gradients = keep(t, NULL, j.table_count * sizeof *gradients);
    for (int64_t i = 0; i < j.table_count; i++) {
        const table_format f = j.formats[i];
        const int64_t room = spoils(t) ? between(t, 0, f.rows) : f.rows;
        if (one_in(t, 4))
            continue;
        gradients[i].rows = tensor(t, CHANGED | DENSE, BEVEL_INT64, SHAPE(room), (contents){0});
        gradients[i].values =
            tensor(t, CHANGED | DENSE, BEVEL_FLOAT32, SHAPE(room, f.dim), (contents){0});
    }
    const bevel_tensor *grad_out = floats(t, j.result);
    RUN(t, bevel_embedding_backward(t->context, j.collection, j.batch, grad_out,
                                    pointer(t, gradients), weight_gradient(t, &j)));
    for (int64_t i = 0; i < j.table_count && t->status == BEVEL_OK; i++)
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
    remove(path);
    accepted(t, bevel_file_save(t->context, path, tensors, tensor_count, metadata, count));
}

static void table_files(trial *t) {
    const char *path = temporary_path(t);
    const table_format f = any_format(t);
    bevel_table *tables = keep(t, NULL, 2 * sizeof *tables);
    for (int i = 0; i < 2; i++) {
        tables[i] = table_of(t, READ, f);
        tables[i].name = pointer(t, i || spoils(t) ? "users" : "items");
    }
    spoil_size(t, &tables->size);
    const bevel_named_tensor other = {"dense", by_value(floats(t, SHAPE(3)))};
    const bevel_metadata remark = {spoils(t) ? "bevel.tables" : "by", "us"};
    accepted(t, bevel_tables_save(t->context, pointer(t, path), pointer(t, tables), length_of(t, 2),
                                  pointer(t, &other), between(t, 0, 1), pointer(t, &remark),
                                  between(t, 0, 1)));
    bevel_file *file = NULL;
    if (accepted(t, bevel_file_open(t->context, path, NULL, &file)) && (spoils(t) || t->spoiled)) {
        damage(t, path, file);
        bevel_file_close(file);
        accepted(t, bevel_file_open(t->context, path, NULL, &file));
    }
    int64_t count = 0, room = between(t, 1, 2);
    bevel_table *found = keep(t, NULL, room * sizeof *found);
    *found = bevel_float_table((bevel_tensor){0});
    spoil_size(t, &found->size);
    accepted(t, bevel_file_tables(t->context, file, pointer(t, found), length_of(t, room),
                                  pointer(t, &count)));
    RUN(t, bevel_table_read(t->context, found, output(t, BEVEL_FLOAT32, SHAPE(f.rows, f.dim))));
    bevel_file_close(file);
}

/* Tables of 256 MiB: they and the rows that one call reads are well past the caches. */
static const char past_caches[] = "bits=0 rows=524288 dim=128 bags=65536 length=20;"
                                  "bits=4 rows=3947580 dim=128 bags=65536 length=20;"
                                  "bits=8 rows=1973790 dim=128 bags=65536 length=20";
static const char faults[] =
    "fault=1,2 form=0,1,2; fault=1 form=3 pooled=0,1; fault=1 inverse=1 pooled=1";

/* Rows with several pieces of contributions, rows of several blocks, and several passes of a sort.
 */
static const char hot_and_wide[] =
    "kind=1,2 rows=2 dim=8 form=3 pooled=1 length=1500;"
    "kind=2,3,4 dim=275 pooled=1; kind=0 rows=70000 dim=1 pooled=0,1";

const operator_case embedding_cases[] = {
    {"table_initialize", initialize, 7},
    {"table_write", write_rows, 42},
    {"table_fill", fill_rows, 42},
    {"table_read", read_rows, 14},
    {"table_copy", copy_rows, 7},
    {"table_files", table_files},
    {"embedding_bag", bag, 42, .large = "dim=5 bags=2 length=1100", .timed = past_caches},
    {"embedding_lookup", lookup, 36, 56, NULL, faults, "bits=0,4 dim=275,528 pooled=0,1"},
    {"embedding_search", search, 42, .edges = "bits=8,4,2 dim=64,131,300 rows=50 queries=15",
     .large = "bits=0,4 rows=9000 dim=40 queries=9 k=20; rows=60 dim=1100 queries=35 k=3",
     .timed = "bits=0,8 rows=1000000 dim=128 queries=64 k=10", .limit = FLOAT32_OPERATIONS},
    {"embedding_step", step, 18, 20, "trainable=1", faults, hot_and_wide},
    {"embedding_step_frozen", step, 4, 4},
    {"embedding_backward", backward, 8},
    {0},
};

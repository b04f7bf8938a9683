/* Lookups of mixed collections, in every form of batch, against the reference, bit for bit. */
#include <inttypes.h>
#include <string.h>

#include "check.h"

enum { ROWS = 9, TABLES = 3, KEYS = 3, FEATURES = 4, SAMPLES = 5, TABLE_ROOM = 16 << 10 };
typedef enum bag_form { LENGTHS, OFFSETS, STARTS, MATRIX, BAG_FORMS } bag_form;

typedef struct lookup {
    bevel_table tables[TABLES];
    int64_t shapes[TABLES][2], strides[TABLES][2];
    bevel_feature features[FEATURES];
    bevel_collection collection;
    bevel_batch batch;
} lookup;

/* In `memory`, or else in memory of its own that ends with the last row. */
static void draw_table(trial *t, lookup *l, int i, int64_t dim, char *memory) {
    fixture *f = &t->data;
    static const int bits_of[] = {32, 8, 16, 4, 64, 2, 16};
    const int kind = (t->index + 2 * i) % COUNT(bits_of), bits = bits_of[kind];
    const bevel_row_layout layout = (bevel_row_layout)draw(f, 0, 2);
    const bevel_dtype dtype = bits <= 8    ? BEVEL_UINT8
                              : bits == 64 ? BEVEL_FLOAT64
                              : bits == 32 ? BEVEL_FLOAT32
                              : kind == 2  ? BEVEL_FLOAT16
                                           : BEVEL_BFLOAT16;
    int64_t width = dim;
    if (bits <= 8)
        must(t->reference, bevel_row_bytes(t->reference, bits, layout, dim, &width));
    const int64_t step = bits > 8 && draw(f, 0, 5) == 0 ? 2 : 1;
    const int64_t stride = width * step + (draw(f, 0, 3) ? 0 : draw(f, 1, 8));
    memcpy(l->shapes[i], (int64_t[]){ROWS, width}, sizeof l->shapes[i]);
    memcpy(l->strides[i], (int64_t[]){stride, step}, sizeof l->strides[i]);
    if (!memory)
        memory = blank(f, dtype, SHAPE((ROWS - 1) * stride + (width - 1) * step + 1))->data;
    bevel_tensor rows = bevel_dense(memory, dtype, 2, l->shapes[i]);
    rows.strides = l->strides[i];
    l->tables[i] = bevel_packed_table(rows, bits <= 8 ? bits : 0, layout, dim);
    const bevel_tensor *values = random_floats(f, -3, 5, SHAPE(ROWS, dim));
    must(t->reference, bevel_table_write(t->reference, &l->tables[i], NULL, values));
}

static int64_t draw_dim(fixture *f) { return draw(f, 0, 2) ? 8 * draw(f, 1, 4) : draw(f, 1, 45); }

/* Tables in one buffer share a launch on every device. */
static void draw_collection(trial *t, lookup *l, bool pooled, bool weighted) {
    fixture *f = &t->data;
    char *memory = t->index % 3 ? blank(f, BEVEL_UINT8, SHAPE(TABLES * TABLE_ROOM))->data : NULL;
    const int64_t dim = draw_dim(f);
    for (int i = 0; i < TABLES; i++)
        draw_table(t, l, i, pooled ? draw_dim(f) : dim,
                   memory ? memory + (ptrdiff_t)i * TABLE_ROOM : NULL);
    const int64_t count = !pooled ? KEYS : t->index % 8 == 0 ? 1 : FEATURES;
    for (int64_t i = 0; i < count; i++) {
        const bevel_pooling pooling =
            pooled ? (bevel_pooling)draw(f, 0, weighted ? 1 : 2) : BEVEL_POOL_NONE;
        bevel_feature *feature = &l->features[i];
        *feature = bevel_feature_of(
            i % TABLES, pooled && i > 0 ? draw(f, 0, KEYS - 1) : (i + 1) % KEYS, pooling);
        feature->padding = draw(f, 0, 2) ? -1 : draw(f, 0, ROWS - 1);
        feature->pruned = draw(f, 0, 1);
        feature->remap = draw(f, 0, 3) ? NULL : blank(f, draw_index_type(f), SHAPE(ROWS));
        for (int64_t id = 0; feature->remap && id < ROWS; id++)
            set_value(feature->remap, id, (double)draw(f, -1, ROWS - 1));
    }
    l->collection = bevel_collection_of(l->tables, TABLES, l->features, count);
    l->collection.on_bad_id = (int32_t)draw(f, 0, 2);
    l->collection.rounds_as_fbgemm = draw(f, 0, 1);
}

static int64_t draw_keys(trial *t, bevel_batch *batch, bool pooled) {
    fixture *f = &t->data;
    if (t->index % 5 < 3)
        return (int64_t)KEYS * SAMPLES;
    int64_t bags = 0;
    batch->stride_per_key = blank(f, draw_index_type(f), SHAPE(KEYS));
    if (pooled && t->index % 5 == 3)
        batch->inverse_indices = blank(f, draw_index_type(f), SHAPE(KEYS, SAMPLES));
    for (int64_t key = 0; key < KEYS; key++) {
        const int64_t stride = draw(f, key == 1 || batch->inverse_indices, 4);
        set_value(batch->stride_per_key, key, (double)stride);
        for (int64_t i = 0; batch->inverse_indices && i < SAMPLES; i++)
            set_value(batch->inverse_indices, key * SAMPLES + i, (double)draw(f, 0, stride - 1));
        bags += stride;
    }
    return bags;
}

/* Bags are now and then about one or two pieces long, and rarely twenty. */
static int64_t draw_length(trial *t, bool may_be_long) {
    fixture *f = &t->data;
    if (!may_be_long || draw(f, 0, t->small ? 6 : 3) > 0)
        return draw(f, 0, 9);
    return (t->small        ? 1
            : draw(f, 0, 9) ? draw(f, 1, 2)
                            : 20) *
               1024 +
           draw(f, -1, t->small ? 9 : 2);
}

static void draw_batch(trial *t, lookup *l, bool pooled, bool weighted) {
    fixture *f = &t->data;
    bevel_batch *batch = &l->batch;
    *batch = bevel_batch_of(KEYS, NULL, NULL);
    const bag_form form = (bag_form)(t->index % BAG_FORMS);
    const int64_t bags = draw_keys(t, batch, pooled);
    const bool may_be_long = pooled && t->index % 3 != 2;
    const int64_t each = draw_length(t, may_be_long && !t->small);
    const bevel_tensor *list = blank(f, draw_index_type(f), SHAPE(bags + (form == OFFSETS)));
    int64_t total = 0;
    for (int64_t i = 0; i < element_count(list); i++) {
        const int64_t length = i == bags ? 0 : form == MATRIX ? each : draw_length(t, may_be_long);
        set_value(list, i, (double)(form == LENGTHS ? length : total));
        total += length;
    }
    batch->lengths = form == LENGTHS ? list : NULL;
    batch->offsets = form == OFFSETS ? list : NULL;
    batch->starts = form == STARTS ? list : NULL;
    batch->ids = form == MATRIX ? blank(f, draw_index_type(f), SHAPE(bags, each))
                                : blank(f, draw_index_type(f), SHAPE(total));
    const int64_t astray = l->collection.on_bad_id == BEVEL_BAD_ID_ERROR ? 0 : 2;
    for (int64_t i = 0; i < total; i++)
        set_value(batch->ids, i, (double)draw(f, -astray, ROWS - 1 + astray));
    if (weighted)
        batch->weights = random_floats(f, -2, 2, batch->ids->ndim, batch->ids->shape);
    describe(t, "trial %d: %" PRId64 " ids in %" PRId64 " bags", t->index, total, bags);
}

static bevel_status look_up(trial *t, const lookup *given, const bevel_tensor *out,
                            int64_t *bad_ids) {
    lookup l = *given;
    l.collection.tables = l.tables;
    l.collection.features = l.features;
    for (int i = 0; i < TABLES; i++)
        l.tables[i].rows = *placed(t, &given->tables[i].rows);
    for (int64_t i = 0; i < l.collection.feature_count; i++)
        l.features[i].remap = placed(t, l.features[i].remap);
    const bevel_tensor **parts[] = {&l.batch.ids,    &l.batch.lengths, &l.batch.offsets,
                                    &l.batch.starts, &l.batch.weights, &l.batch.inverse_indices};
    for (int i = 0; i < COUNT(parts); i++)
        *parts[i] = placed(t, *parts[i]);
    bevel_shape shape;
    const bevel_status status =
        bevel_embedding_output_shape(t->tier, &l.collection, &l.batch, &shape);
    if (status != BEVEL_OK)
        return status;
    t->failed |= shape.ndim != out->ndim ||
                 memcmp(shape.sizes, out->shape, shape.ndim * sizeof(int64_t)) != 0;
    return bevel_embedding_lookup(t->tier, &l.collection, &l.batch, placed(t, out), bad_ids);
}

static const bevel_tensor *draw_lookup(trial *t, lookup *l, bool pooled) {
    const bevel_dtype types[] = {BEVEL_FLOAT32, BEVEL_BFLOAT16, BEVEL_FLOAT32, BEVEL_FLOAT16,
                                 BEVEL_FLOAT64};
    const bool weighted = draw(&t->data, 0, 2) == 0;
    bevel_shape shape;
    draw_collection(t, l, pooled, weighted);
    draw_batch(t, l, pooled, weighted);
    must(t->reference,
         bevel_embedding_output_shape(t->reference, &l->collection, &l->batch, &shape));
    return blank(&t->data, types[draw(&t->data, 0, COUNT(types) - 1)], shape.ndim, shape.sizes);
}

static void check_collection(trial *t) {
    lookup l;
    const bevel_tensor *actual = draw_lookup(t, &l, t->index % 7 != 5),
                       *expected = blank_like(&t->data, actual);
    int64_t bad_ids[2] = {-1, -1};
    finish(t, look_up(t, &l, actual, &bad_ids[0]));
    must(t->reference,
         bevel_embedding_lookup(t->reference, &l.collection, &l.batch, expected, &bad_ids[1]));
    t->failed |= bad_ids[0] != bad_ids[1];
    expect_same(t, actual, expected);
}

/* One fault at a time, in a batch that is otherwise good. */
static void check_faults(trial *t) {
    fixture *f = &t->data;
    lookup l;
    const bevel_tensor *out = draw_lookup(t, &l, t->index % 3 != 2);
    const bevel_batch *batch = &l.batch;
    const bevel_tensor *offsets = batch->offsets ? batch->offsets : batch->starts;
    const struct {
        const bevel_tensor *list;
        double value;
        bevel_status status;
        const char *words;
    } faults[] = {{batch->lengths, -1, BEVEL_ERROR_VALUE, "lengths["},
                  {batch->lengths, 1e9, BEVEL_ERROR_VALUE, " ids"},
                  {offsets, -1, BEVEL_ERROR_VALUE, "offsets["},
                  {offsets, INT32_MAX, BEVEL_ERROR_VALUE, "offsets["},
                  {batch->inverse_indices, 5, BEVEL_ERROR_INDEX, "inverse_indices[1][0] is 5"}};
    for (int i = 0; i < COUNT(faults); i++) {
        const bevel_tensor *list = faults[i].list;
        if (!list)
            continue;
        const int64_t at = list->ndim == 2 ? SAMPLES : draw(f, 0, element_count(list) - 1);
        const double good = value_at(list, at);
        set_value(list, at, faults[i].value);
        expect_refusal(t, look_up(t, &l, out, NULL), faults[i].status, faults[i].words);
        set_value(list, at, good);
    }
    l.collection.on_bad_id = BEVEL_BAD_ID_ERROR;
    for (int64_t i = 0; i < element_count(batch->ids); i++)
        set_value(batch->ids, i, 77);
    if (bevel_embedding_lookup(t->reference, &l.collection, batch, out, NULL) != BEVEL_OK)
        expect_refusal(t, look_up(t, &l, out, NULL), BEVEL_ERROR_INDEX, " is 77, ");
}

const check embedding_collections_checks[] = {
    {"embedding_collections", 14, check_collection, .gpu_trials = 56},
    {"embedding_faults", 4, check_faults, .gpu_trials = 16},
    {0},
};

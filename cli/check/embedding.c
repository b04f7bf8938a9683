/* Each tier's tables, lookups and updates against the reference's, bit for bit. */
#include <inttypes.h>
#include <string.h>

#include "check.h"

enum { ROWS = 11 };

typedef struct tables {
    bevel_table actual, expected;
    const bevel_tensor *ids, *lengths, *weights;
    int64_t dim, bags;
} tables;

/* The first `types` of float32, bfloat16, int8, int4, int2 and float16. The last is only read,
 * since rounding to it has a check of its own. */
static tables draw_tables(trial *t, int types) {
    fixture *f = &t->data;
    static const int bits_of[] = {32, 16, 8, 4, 2, 16};
    const int type = t->index % types, bits = bits_of[type];
    const bevel_row_layout layout = (bevel_row_layout)draw(f, 0, 2);
    tables s = {.dim = draw(f, 0, 1) ? draw(f, 1, 20) : draw(f, 21, t->index % 5 ? 150 : 420),
                .bags = draw(f, 1, 6)};
    describe(t, "trial %d: width %" PRId64 " of %d bits", t->index, s.dim, bits);
    int64_t width = s.dim;
    if (bits <= 8)
        must(t->tier, bevel_row_bytes(t->tier, bits, layout, s.dim, &width));
    const bevel_dtype dtype = bits <= 8   ? BEVEL_UINT8
                              : type == 0 ? BEVEL_FLOAT32
                              : type == 1 ? BEVEL_BFLOAT16
                                          : BEVEL_FLOAT16;
    s.actual = s.expected = bevel_packed_table(*blank(f, dtype, SHAPE(ROWS, width)),
                                               bits <= 8 ? bits : 0, layout, s.dim);
    s.expected.rows = *blank_like(f, &s.actual.rows);
    bevel_context *writer = type == 5 ? t->reference : t->tier;
    const bevel_tensor *values = random_floats(f, -3, 5, SHAPE(ROWS, s.dim));
    must(writer, bevel_table_write(writer, &s.actual, NULL, values));
    must(t->reference, bevel_table_write(t->reference, &s.expected, NULL, values));
    expect_same(t, &s.actual.rows, &s.expected.rows);

    int64_t total = 0;
    s.lengths = blank(f, BEVEL_INT32, SHAPE(s.bags));
    for (int64_t i = 0; i < s.bags; i++) {
        const int64_t length = i == 0 && s.dim < 6 ? 1100 : draw(f, 0, 5);
        set_value(s.lengths, i, (double)length);
        total += length;
    }
    s.ids = blank(f, t->index % 2 ? BEVEL_INT32 : BEVEL_INT64, SHAPE(total));
    for (int64_t i = 0; i < total; i++)
        set_value(s.ids, i, (double)draw(f, 0, ROWS - 1));
    s.weights = draw(f, 0, 1) ? random_floats(f, -2, 2, SHAPE(total)) : NULL;
    return s;
}

static void check_lookup(trial *t) {
    const tables s = draw_tables(t, 6);
    const bevel_feature features[] = {
        bevel_feature_of(0, 0, BEVEL_POOL_MEAN),
        bevel_feature_of(0, 0, s.weights ? BEVEL_POOL_SUM : BEVEL_POOL_MAX)};
    const bevel_collection collection = bevel_collection_of(&s.actual, 1, features, 2);
    bevel_batch batch = bevel_batch_of(1, s.ids, s.lengths);
    batch.weights = s.weights;
    const bevel_tensor *actual = blank(&t->data, BEVEL_FLOAT32, SHAPE(s.bags, 2 * s.dim)),
                       *expected = blank_like(&t->data, actual);
    must(t->tier, bevel_embedding_lookup(t->tier, &collection, &batch, actual, NULL));
    must(t->reference, bevel_embedding_lookup(t->reference, &collection, &batch, expected, NULL));
    expect_same(t, actual, expected);
}

static void take_step(bevel_context *context, trial *t, const tables *s, const bevel_table *table,
                      const bevel_tensor *grad) {
    const bevel_feature feature = bevel_feature_of(0, 0, BEVEL_POOL_MEAN);
    const bevel_collection collection = bevel_collection_of(table, 1, &feature, 1);
    bevel_batch batch = bevel_batch_of(1, s->ids, s->lengths);
    batch.weights = s->weights;
    bevel_optimizer optimizer = bevel_optimizer_of((bevel_optimizer_kind)(t->index % 3), 0.1F);
    optimizer.states =
        blank(&t->data, BEVEL_FLOAT32, optimizer.kind == BEVEL_ADAGRAD ? 2 : 1, table->rows.shape);
    memset(optimizer.states->data, 0, byte_count(optimizer.states));
    must(context, bevel_embedding_step(context, &collection, &batch, grad, &optimizer, NULL));
}

static void check_step(trial *t) {
    const tables s = draw_tables(t, 2);
    const bevel_tensor *grad = random_floats(&t->data, -1, 1, SHAPE(s.bags, s.dim));
    take_step(t->tier, t, &s, &s.actual, grad);
    take_step(t->reference, t, &s, &s.expected, grad);
    expect_same(t, &s.actual.rows, &s.expected.rows);
}

const check embedding_checks[] = {
    {"embedding_lookup", 42, check_lookup}, {"embedding_step", 12, check_step}, {0}};

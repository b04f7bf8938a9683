/* bevel_delta_save: an empty delta that follows a file, filled with a caller's changes. */
#include <math.h>
#include <stdlib.h>

#include "io/file.h"
#include "recommender/delta.h"

/* ---- The empty delta ---- */

static bv_table_change no_change(bevel_table table, int64_t row_count, bool is_mapped,
                                 int64_t shape[2]) {
    static const int64_t none = 0;
    const bevel_tensor empty = bevel_dense(NULL, BEVEL_INT64, 1, &none);
    shape[0] = 0;
    shape[1] = table.rows.shape[1];
    table.rows = bevel_dense(NULL, table.rows.dtype, 2, shape);
    return (bv_table_change){table, empty, row_count, is_mapped, empty, empty};
}

static bevel_status follow_delta(bevel_context *context, const bevel_file *file, bv_delta *d) {
    int64_t *shapes;
    BV_TRY(bv_read_delta(context, file, d));
    BV_TRY(bv_scratch_take(context, d->table_count, 2 * sizeof *shapes, &shapes));
    d->before = d->after;
    for (bv_table_change *c = d->tables; c < d->tables + d->table_count; c++, shapes += 2)
        *c = no_change(c->values, c->row_count, c->is_mapped, shapes);
    return BEVEL_OK;
}

static bevel_status follow_model(bevel_context *context, const bevel_file *file, bv_delta *d) {
    bv_model_tables t;
    int64_t *shapes;
    if (bv_kind_of_file(file) != BV_FILE_OF_MODEL)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "it holds %s, but a delta follows a model or another delta",
                       bv_file_kind_words(bv_kind_of_file(file)));
    BV_TRY(bv_read_model_tables(context, file, &t));
    BV_TRY(bv_file_fingerprint(context, file, &d->before.model));
    d->before.state = d->before.model;
    d->table_count = t.count;
    BV_TRY(bv_scratch_take(context, t.count, sizeof *d->tables, &d->tables));
    BV_TRY(bv_scratch_take(context, t.count, 2 * sizeof *shapes, &shapes));
    for (int64_t i = 0; i < t.count; i++) {
        const int64_t at = t.name_index[i] - t.names;
        d->tables[i] =
            no_change(t.tables[at], t.tables[at].rows.shape[0], t.is_mapped[at], shapes + 2 * i);
    }
    return BEVEL_OK;
}

/* ---- A caller's changes ---- */

/* Quantizing refuses these too. One would spoil the score of every request that has its id. */
static bevel_status check_finite(bevel_context *context, const bv_embedding_table *values,
                                 const int64_t *rows) {
    float *decoded;
    BV_TRY(bv_scratch_take(context, values->format.dim, sizeof *decoded, &decoded));
    for (int64_t i = 0; i < values->count; i++) {
        bv_decode_row(values, i, decoded);
        for (int64_t column = 0; column < values->format.dim; column++)
            if (!isfinite(decoded[column]))
                return BV_FAIL(context, BEVEL_ERROR_VALUE, "row %" PRId64 " is not finite",
                               rows[i]);
    }
    return BEVEL_OK;
}

static bevel_status convert_values(bevel_context *context, const bv_embedding_table *given,
                                   const bevel_table *to) {
    return given->given.bits ? bevel_table_copy(context, &given->given, to)
                             : bevel_table_fill(context, to, &given->given.rows);
}

static bevel_status fill_rows(bevel_context *context, const bevel_table_delta *given,
                              bv_table_change *c) {
    bv_embedding_table values, stored;
    bv_view rows;
    bv_id_list order; /* of the rows, and where each was given */
    BV_TRY(bv_require(context, given->rows, "rows"));
    BV_TRY(bv_require(context, given->values, "values"));
    BV_TRY(bv_read_table(context, given->values, &values));
    BV_TRY(bv_read_table(context, &c->values, &stored));
    if (values.format.dim != stored.format.dim)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "the values have width %" PRId64 ", but the model's rows have %" PRId64,
                       values.format.dim, stored.format.dim);
    BV_TRY(bv_view_of(context, given->rows, "rows", BV_INTEGERS, &rows));
    BV_TRY(bv_expect_shape(context, &rows, 1, &values.count, "one for each row of the values"));
    BV_TRY(bv_sort_id_list(context, given->rows, NULL, &order));
    BV_TRY(bv_check_changed_rows(context, order.raw_ids, order.count, &c->row_count));
    c->rows = bevel_dense(order.raw_ids, BEVEL_INT64, 1, given->rows->shape);

    const int64_t bytes = stored.format.bytes;
    char *converted, *sorted;
    BV_TRY(bv_scratch_take(context, order.count, bytes, &sorted));
    BV_TRY(bv_scratch_take(context, order.count, bytes, &converted));
    *(int64_t *)c->values.rows.shape = order.count;
    bevel_table unsorted = c->values;
    unsorted.rows.data = converted;
    unsorted.name = NULL;
    BV_TRY(convert_values(context, &values, &unsorted));
    for (int64_t i = 0; i < order.count; i++)
        memcpy(sorted + i * bytes, converted + bv_int64_at(order.rows, i) * bytes, bytes);
    c->values.rows.data = sorted;
    BV_TRY(bv_read_table(context, &c->values, &stored));
    return check_finite(context, &stored, order.raw_ids);
}

static bevel_status fill_ids(bevel_context *context, const bevel_table_delta *given,
                             bv_table_change *c) {
    bv_view raw_ids, rows;
    bv_id_list list;
    if (!c->is_mapped)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "raw ids are given, but the model has no id map for it: its ids are rows");
    BV_TRY(bv_require(context, given->raw_ids, "raw_ids"));
    BV_TRY(bv_view_of(context, given->raw_ids, "raw_ids", BV_INTEGERS | BV_U64, &raw_ids));
    BV_TRY(bv_expect_ndim(context, &raw_ids, 1, "[ids]"));
    BV_TRY(bv_view_of(context, given->rows_of_ids, "rows_of_ids", BV_INTEGERS, &rows));
    BV_TRY(bv_expect_shape(context, &rows, 1, raw_ids.shape, "that of the raw ids"));
    BV_TRY(bv_sort_id_list(context, given->raw_ids, given->rows_of_ids, &list));
    c->raw_ids = bevel_dense(list.raw_ids, BEVEL_INT64, 1, given->raw_ids->shape);
    c->rows_of_ids = bevel_dense(list.rows, BEVEL_INT64, 1, given->raw_ids->shape);
    return bv_check_changed_ids(context, list, c->row_count);
}

static bevel_status fill_table(bevel_context *context, const bevel_table_delta *given,
                               bv_table_change *c) {
    if (given->rows || given->values)
        BV_TRY(fill_rows(context, given, c));
    return given->raw_ids || given->rows_of_ids ? fill_ids(context, given, c) : BEVEL_OK;
}

static int compare_with_change(const void *name, const void *change) {
    return strcmp(name, ((const bv_table_change *)change)->values.name);
}

static bevel_status fill(bevel_context *context, const bevel_table_delta *changes, int64_t count,
                         const bv_delta *d) {
    bool *is_filled;
    BV_TRY(bv_scratch_take_zeroed(context, d->table_count, sizeof *is_filled, &is_filled));
    for (int64_t i = 0; i < count; i++) {
        bevel_table_delta given = bevel_table_delta_of(NULL, NULL, NULL);
        BV_TRY(bv_read_options(context, bv_struct_at(changes, i), "a change", &given));
        BV_TRY(bv_require(context, given.table, "a change's table"));
        bv_table_change *c =
            bsearch(given.table, d->tables, d->table_count, sizeof *c, compare_with_change);
        if (!c)
            return BV_FAIL(context, BEVEL_ERROR_VALUE, "the model has no table '%.100s'",
                           given.table);
        if (is_filled[c - d->tables])
            return BV_FAIL(context, BEVEL_ERROR_VALUE, "table '%.100s' is given twice",
                           given.table);
        is_filled[c - d->tables] = true;
        BV_TRY(bv_blame(context, fill_table(context, &given, c), "table", given.table));
    }
    return BEVEL_OK;
}

static bevel_status save(bevel_context *context, const char *path, const bevel_file *after,
                         const bevel_table_delta *changes, int64_t count) {
    bv_delta delta = {0};
    const bool is_first = bv_kind_of_file(after) != BV_FILE_OF_DELTA;
    const bevel_status status = (is_first ? follow_model : follow_delta)(context, after, &delta);
    if (status != BEVEL_OK)
        return bv_blame_file(context, status, after->path);
    BV_TRY(fill(context, changes, count, &delta));
    return bv_write_delta(context, path, &delta);
}

bevel_status bevel_delta_save(bevel_context *context, const char *path, const char *after,
                              const bevel_table_delta *changes, int64_t count) {
    bevel_file *file;
    BV_CALL(context);
    BV_TRY(bv_require(context, after, "after"));
    BV_TRY(bv_check_list(context, changes, count, BEVEL_MAX_MODEL_PARTS, "changes"));
    BV_TRY(bv_file_begin(context, after, &file));
    const bevel_status status = save(context, path, file, changes, count);
    bevel_file_close(file);
    return status;
}

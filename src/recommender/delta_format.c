#include <stdlib.h>

#include "embedding/files.h"
#include "io/file.h"
#include "recommender/delta.h"

#define KEY "bevel.delta"
static const char format[] = "1";

static bv_entry_name key_of(const char *field) { return bv_make_name(KEY ".%s", field); }

static bv_entry_name table_entry(int64_t table, const char *field) {
    return bv_make_name(KEY ".%" PRId64 ".%s", table, field);
}

/* ---- Values ---- */

bevel_status bv_check_changed_rows(bevel_context *context, const int64_t *rows, int64_t count,
                                   int64_t *row_count) {
    int64_t end = *row_count;
    for (int64_t i = 0; i < count; i++) {
        if (rows[i] < 0)
            return BV_FAIL(context, BEVEL_ERROR_INDEX, "rows has %" PRId64, rows[i]);
        if (i > 0 && rows[i] <= rows[i - 1])
            return BV_FAIL(context, BEVEL_ERROR_VALUE, "rows has %" PRId64 " %s", rows[i],
                           rows[i] == rows[i - 1] ? "twice" : "out of order");
        if (rows[i] > end)
            return BV_FAIL(context, BEVEL_ERROR_INDEX,
                           "rows has %" PRId64 " but not %" PRId64 ": new rows must follow the "
                           "table's %" PRId64 " without a gap",
                           rows[i], end, *row_count);
        end += rows[i] == end;
    }
    *row_count = end;
    return BEVEL_OK;
}

bevel_status bv_check_changed_ids(bevel_context *context, bv_id_list ids, int64_t row_count) {
    return bv_check_id_list(context, ids, "raw_ids", "rows_of_ids", BEVEL_ROW_BAD, row_count);
}

/* ---- Reading ---- */

static bevel_status get_fingerprint(bevel_context *context, const bevel_file *file,
                                    const char *field, uint64_t *fingerprint) {
    int64_t number;
    BV_TRY(bv_get_number(context, file, key_of(field), INT64_MIN, INT64_MAX, &number));
    *fingerprint = (uint64_t)number;
    return BEVEL_OK;
}

static bevel_status read_lineage(bevel_context *context, const bevel_file *file, bv_delta *d) {
    BV_TRY(bv_get_number(context, file, key_of("version"), 1, INT64_MAX - 1, &d->after.version));
    BV_TRY(get_fingerprint(context, file, "model", &d->before.model));
    BV_TRY(get_fingerprint(context, file, "parent", &d->before.state));
    uint64_t terms[] = {0, d->before.state};
    BV_TRY(bv_file_fingerprint(context, file, &terms[0]));
    d->before.version = d->after.version - 1;
    d->after.model = d->before.model;
    d->after.state = bv_checksum(context, (const char *)terms, 0, sizeof terms);
    return BEVEL_OK;
}

/* `count` is NULL for any. */
static bevel_status get_list(bevel_context *context, const bevel_file *file, bv_entry_name name,
                             const int64_t *count, bevel_tensor *list) {
    const bevel_tensor *found;
    bv_view view;
    BV_TRY(bv_get_tensor(context, file, name, &found));
    BV_TRY(bv_view_of(context, found, name.text, BV_I64, &view));
    *list = *found;
    return count ? bv_expect_shape(context, &view, 1, count, "one for each")
                 : bv_expect_ndim(context, &view, 1, "[ids]");
}

static bevel_status read_change(bevel_context *context, const bevel_file *file, int64_t index,
                                bv_table_change *c) {
    BV_TRY(bv_get_number(context, file, table_entry(index, "row_count"), 0, INT64_C(1) << 48,
                         &c->row_count));
    BV_TRY(get_list(context, file, table_entry(index, "rows"), c->values.rows.shape, &c->rows));
    c->is_mapped = bevel_file_find(file, table_entry(index, "raw_ids").text) != NULL;
    if (!c->is_mapped)
        return BEVEL_OK;
    BV_TRY(get_list(context, file, table_entry(index, "raw_ids"), NULL, &c->raw_ids));
    return get_list(context, file, table_entry(index, "rows_of_ids"), c->raw_ids.shape,
                    &c->rows_of_ids);
}

static int compare_names(const void *a, const void *b) {
    return strcmp(((const bevel_table *)a)->name, ((const bevel_table *)b)->name);
}

bevel_status bv_read_delta(bevel_context *context, const bevel_file *file, bv_delta *d) {
    bevel_table *tables;
    BV_TRY(bv_check_file_kind(context, file, BV_FILE_OF_DELTA, format));
    BV_TRY(read_lineage(context, file, d));
    BV_TRY(bevel_file_tables(context, file, NULL, 0, &d->table_count));
    BV_TRY(bv_scratch_take(context, d->table_count + 1, sizeof *tables, &tables));
    BV_TRY(bv_scratch_take_zeroed(context, d->table_count, sizeof *d->tables, &d->tables));
    tables[0] = bevel_float_table((bevel_tensor){0});
    BV_TRY(bevel_file_tables(context, file, tables, d->table_count, &d->table_count));
    qsort(tables, d->table_count, sizeof *tables, compare_names);
    for (int64_t i = 0; i < d->table_count; i++) {
        d->tables[i].values = tables[i];
        BV_TRY(bv_blame(context, read_change(context, file, i, &d->tables[i]), "table",
                        tables[i].name));
    }
    return BEVEL_OK;
}

/* ---- Writing ---- */

static bool belongs_to_delta(const bevel_file *old, const char *name, bool is_tensor) {
    return bv_starts_with(name, KEY) || bv_belongs_to_tables(old, name, is_tensor);
}

bevel_status bv_write_delta(bevel_context *context, const char *path, const bv_delta *d) {
    enum { LINEAGE_ENTRIES = 4 };
    bevel_table *tables;
    bv_file_entries e;
    BV_TRY(bv_scratch_take(context, d->table_count, sizeof *tables, &tables));
    BV_TRY(bv_take_entries(context, 3 * d->table_count, LINEAGE_ENTRIES + d->table_count, &e));
    bv_put_text(&e, bv_make_name(KEY), format);
    bv_put_number(&e, key_of("version"), d->before.version + 1);
    bv_put_number(&e, key_of("model"), (int64_t)d->before.model);
    bv_put_number(&e, key_of("parent"), (int64_t)d->before.state);
    for (int64_t i = 0; i < d->table_count; i++) {
        const bv_table_change *c = &d->tables[i];
        tables[i] = c->values;
        bv_put_number(&e, table_entry(i, "row_count"), c->row_count);
        bv_put_tensor(&e, table_entry(i, "rows"), &c->rows);
        bv_put_tensor(&e, table_entry(i, "raw_ids"), c->is_mapped ? &c->raw_ids : NULL);
        bv_put_tensor(&e, table_entry(i, "rows_of_ids"), c->is_mapped ? &c->rows_of_ids : NULL);
    }
    static const bv_save_rules rules = {BV_FILE_OF_DELTA, belongs_to_delta, NULL};
    const bv_file_contents others = bv_contents_of(&e);
    return bv_save_tables(context, path, tables, d->table_count, &others, &rules);
}

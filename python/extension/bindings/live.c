/* The bindings of bevel.live, and of a model's live tables. */
#include "extension.h"

BINDING("None")
void py_model_apply(call *c, const bevel_model *model, file_path path) {
    CALL_RUN(c, bevel_model_apply(c->context, (bevel_model *)model, path));
}

BINDING("int")
void py_model_version(call *c, const bevel_model *model) {
    call_add_value(c, "L", (long long)bevel_model_version(model));
}

BINDING("tuple[Array, Array]")
void py_model_search(call *c, const bevel_tensor *queries, const bevel_model *model,
                     NAMED("a table's name") const char *table, int64_t k,
                     const bevel_search_options *options) {
    const int64_t rows = bevel_model_row_count(model, table);
    const bevel_tensor *out[2];
    call_search_outputs(c, queries, rows < 0 ? 0 : k, rows < 0 ? 0 : rows, out);
    CALL_RUN(c, bevel_model_search(c->context, model, table, queries, options, out[0], out[1]));
}

BINDING("int")
void py_raw_id(call *c, byte_string text) {
    call_add_value(c, "L", (long long)bevel_raw_id(text.data, text.size));
}

GROUP("TableDelta")
bevel_table_delta group_table_delta(call *c, NAMED("a table's name") const char *table,
                                    OPTIONAL const bevel_tensor *rows,
                                    OPTIONAL const bevel_table *values,
                                    OPTIONAL const bevel_tensor *raw_ids,
                                    OPTIONAL const bevel_tensor *rows_of_ids) {
    bevel_table *kept = values ? call_allocate(c, 1, sizeof *kept) : NULL;
    if (kept)
        *kept = *values;
    bevel_table_delta delta = bevel_table_delta_of(table, rows, kept);
    delta.raw_ids = raw_ids;
    delta.rows_of_ids = rows_of_ids;
    return delta;
}

BINDING("None")
void py_delta_save(call *c, file_path path, file_path after, const bevel_table_delta *changes,
                   int64_t changes_count) {
    CALL_RUN(c, bevel_delta_save(c->context, path, after, changes, changes_count));
}

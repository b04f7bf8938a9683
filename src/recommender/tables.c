#include "recommender/tables.h"

#include "embedding/table.h"

#define MAPS_KEY "bevel.model.maps"

static bv_entry_name map_name(int64_t map, const char *field) {
    return bv_make_name("map.%" PRId64 ".%s", map, field);
}

static bv_entry_name map_key(int64_t map, const char *field) {
    return bv_make_name(MAPS_KEY ".%" PRId64 ".%s", map, field);
}

bevel_status bv_take_model_tables(bevel_context *context, bv_model_tables *t) {
    BV_TRY(bv_scratch_take(context, t->count, sizeof *t->tables, &t->tables));
    BV_TRY(bv_scratch_take(context, t->count, sizeof *t->dims, &t->dims));
    BV_TRY(bv_scratch_take(context, t->count, sizeof *t->names, &t->names));
    BV_TRY(bv_scratch_take_zeroed(context, t->count, sizeof *t->is_mapped, &t->is_mapped));
    BV_TRY(bv_scratch_take(context, t->map_count, sizeof *t->maps, &t->maps));
    return bv_scratch_take(context, t->map_count, sizeof *t->table_of_map, &t->table_of_map);
}

/* ---- Checks ---- */

/* Sorts `count` names, `item_size` bytes apart, which must be there and differ. */
static bevel_status index_distinct_names(bevel_context *context, const void *items, int64_t count,
                                         size_t item_size, const char *what,
                                         bv_name_pointer **index) {
    for (int64_t i = 0; i < count; i++)
        BV_TRY(bv_require(context, *(bv_name_pointer)((const char *)items + i * item_size), what));
    BV_TRY(bv_scratch_take(context, count, sizeof **index, index));
    const char *twice = bv_index_names(items, count, item_size, *index);
    return twice ? BV_FAIL(context, BEVEL_ERROR_VALUE, "%s is '%.100s' twice", what, twice)
                 : BEVEL_OK;
}

bevel_status bv_find_model_table(bevel_context *context, const bv_model_tables *t, const char *name,
                                 int64_t *position) {
    BV_TRY(bv_require(context, name, "its table's name"));
    const char *const *found = bv_find_name(t->name_index, t->count, name);
    if (!found)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "there is no table '%.100s'", name);
    *position = found - t->names;
    return BEVEL_OK;
}

static int64_t rows_of_map(const bv_model_tables *t, int64_t map) {
    return t->tables[t->table_of_map[map]].rows.shape[0];
}

static bevel_status check_map_shape(bevel_context *context, const bv_model_tables *t,
                                    int64_t index) {
    const bevel_id_map *map = &t->maps[index];
    const bv_entry_name raw_name = map_name(index, "raw_ids"), rows_name = map_name(index, "rows");
    bv_view raw_ids, rows;
    BV_TRY(bv_find_model_table(context, t, map->table, &t->table_of_map[index]));
    BV_TRY(bv_view_of(context, &map->raw_ids, raw_name.text, BV_INTEGERS | BV_U64, &raw_ids));
    BV_TRY(bv_expect_ndim(context, &raw_ids, 1, "[ids]"));
    if (map->rows) {
        BV_TRY(bv_view_of(context, map->rows, rows_name.text, BV_INTEGERS, &rows));
        BV_TRY(bv_expect_shape(context, &rows, 1, raw_ids.shape, "that of the raw ids"));
    }
    if (map->unknown < BEVEL_ROW_BAD || map->unknown >= rows_of_map(t, index))
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "unknown ids get row %" PRId64 ", but there are %" PRId64 " rows",
                       map->unknown, rows_of_map(t, index));
    t->is_mapped[t->table_of_map[index]] = true;
    return BEVEL_OK;
}

bevel_status bv_check_model_tables(bevel_context *context, bv_model_tables *t) {
    bv_name_pointer *mapped;
    for (int64_t i = 0; i < t->count; i++) {
        bv_embedding_table table;
        BV_TRY(bv_read_table(context, &t->tables[i], &table));
        t->names[i] = table.given.name;
        t->dims[i] = table.format.dim;
    }
    BV_TRY(index_distinct_names(context, t->names, t->count, sizeof *t->names, "a table's name",
                                &t->name_index));
    BV_TRY(index_distinct_names(context, &t->maps->table, t->map_count, sizeof *t->maps,
                                "a map's table", &mapped));
    for (int64_t i = 0; i < t->map_count; i++)
        BV_TRY(bv_blame(context, check_map_shape(context, t, i), "the map of", t->maps[i].table));
    for (int64_t i = 0; i < t->count; i++) /* without a map, id 0 would read a shard's first row */
        if (t->tables[i].first_row != 0 && !t->is_mapped[i])
            return BV_FAIL(context, BEVEL_ERROR_VALUE,
                           "table '%.100s' is a shard that begins at row %" PRId64
                           ": a model needs the whole table, or an id map of the shard's rows",
                           t->names[i], t->tables[i].first_row);
    return BEVEL_OK;
}

bevel_status bv_check_saved_map(bevel_context *context, const bv_model_tables *t, int64_t map,
                                bv_id_list list) {
    return bv_blame(context,
                    bv_check_id_list(context, list, map_name(map, "raw_ids").text,
                                     map_name(map, "rows").text, BEVEL_ROW_PRUNED,
                                     rows_of_map(t, map)),
                    "the map of", t->maps[map].table);
}

/* ---- Reading ---- */

static bevel_status get_int64s(bevel_context *context, const bevel_file *file, bv_entry_name name,
                               const bevel_tensor **tensor) {
    bv_type type;
    BV_TRY(bv_get_tensor(context, file, name, tensor));
    return bv_type_of(context, (*tensor)->dtype, name.text, BV_I64, &type);
}

static bevel_status read_map(bevel_context *context, const bevel_file *file, int64_t index,
                             bevel_id_map *map) {
    const bevel_tensor *raw_ids;
    BV_TRY(get_int64s(context, file, map_name(index, "raw_ids"), &raw_ids));
    *map = bevel_id_map_of(NULL, *raw_ids, NULL);
    BV_TRY(get_int64s(context, file, map_name(index, "rows"), &map->rows));
    BV_TRY(bv_get_text(context, file, map_key(index, "table"), &map->table));
    return bv_get_number(context, file, map_key(index, "unknown"), BEVEL_ROW_BAD, INT64_MAX,
                         &map->unknown);
}

bevel_status bv_read_model_tables(bevel_context *context, const bevel_file *file,
                                  bv_model_tables *t) {
    BV_TRY(bv_get_number(context, file, bv_make_name(MAPS_KEY), 0, BEVEL_MAX_MODEL_PARTS,
                         &t->map_count));
    BV_TRY(bevel_file_tables(context, file, NULL, 0, &t->count));
    BV_TRY(bv_take_model_tables(context, t));
    if (t->count > 0)
        t->tables[0] = bevel_float_table((bevel_tensor){0});
    BV_TRY(bevel_file_tables(context, file, t->tables, t->count, &t->count));
    for (int64_t i = 0; i < t->map_count; i++)
        BV_TRY(read_map(context, file, i, &t->maps[i]));
    const bv_entry_name next = map_name(t->map_count, "raw_ids");
    if (bevel_file_find(file, next.text)) /* raw ids would be taken for rows */
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "it has the tensor '%s', which its metadata does not count", next.text);
    return bv_check_model_tables(context, t);
}

/* ---- Saving ---- */

bevel_status bv_sort_maps(bevel_context *context, bv_model_tables *t) {
    bevel_tensor *rows;
    BV_TRY(bv_scratch_take(context, t->map_count, sizeof *rows, &rows));
    for (int64_t i = 0; i < t->map_count; i++) {
        bevel_id_map *map = &t->maps[i];
        bv_id_list list;
        BV_TRY(bv_poll_interrupt(context));
        BV_TRY(bv_sort_id_list(context, &map->raw_ids, map->rows, &list));
        BV_TRY(bv_check_saved_map(context, t, i, list));
        map->raw_ids = bevel_dense(list.raw_ids, BEVEL_INT64, 1, map->raw_ids.shape);
        rows[i] = bevel_dense(list.rows, BEVEL_INT64, 1, map->raw_ids.shape);
        map->rows = &rows[i];
    }
    return BEVEL_OK;
}

void bv_put_maps(bv_file_entries *e, const bv_model_tables *t) {
    bv_put_number(e, bv_make_name(MAPS_KEY), t->map_count);
    for (int64_t i = 0; i < t->map_count; i++) {
        bv_put_text(e, map_key(i, "table"), t->maps[i].table);
        bv_put_number(e, map_key(i, "unknown"), t->maps[i].unknown);
        bv_put_tensor(e, map_name(i, "raw_ids"), &t->maps[i].raw_ids);
        bv_put_tensor(e, map_name(i, "rows"), t->maps[i].rows);
    }
}

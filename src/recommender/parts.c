#include "recommender/parts.h"

#include "embedding/table.h"
#include "io/format.h"
#include "recommender/kernels/interaction.h"

bevel_status bv_take_parts(bevel_context *context, bv_model_parts *p) {
    BV_TRY(bv_scratch_take(context, p->table_count, sizeof *p->tables, &p->tables));
    BV_TRY(bv_scratch_take(context, p->feature_count, sizeof *p->features, &p->features));
    BV_TRY(bv_scratch_take(context, p->feature_count, sizeof(int64_t), &p->table_of_feature));
    BV_TRY(bv_scratch_take(context, p->map_count, sizeof *p->maps, &p->maps));
    BV_TRY(bv_scratch_take(context, p->map_count, sizeof(int64_t), &p->table_of_map));
    return bv_scratch_take(context, bv_model_layer_count(&p->network), sizeof *p->layers,
                           &p->layers);
}

/* ---- Tables, features and maps ---- */

/* Sorts `count` names, `item_size` bytes apart, which must be there and differ. */
static bevel_status index_names(bevel_context *context, const void *items, int64_t count,
                                size_t item_size, const char *what, bv_name_pointer **index) {
    for (int64_t i = 0; i < count; i++)
        BV_TRY(bv_require(context, *(bv_name_pointer)((const char *)items + i * item_size), what));
    BV_TRY(bv_scratch_take(context, count, sizeof **index, index));
    const char *twice = bv_index_names(items, count, item_size, *index);
    return twice ? BV_FAIL(context, BEVEL_ERROR_VALUE, "%s is '%.100s' twice", what, twice)
                 : BEVEL_OK;
}

typedef struct table_names {
    const char **names;
    bv_name_pointer *index;
    int64_t count;
} table_names;

static bevel_status find_table(bevel_context *context, const table_names *tables, const char *name,
                               int64_t *position) {
    BV_TRY(bv_require(context, name, "its table's name"));
    const char *const *found = bv_find_name(tables->index, tables->count, name);
    if (!found)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "there is no table '%.100s'", name);
    *position = found - tables->names;
    return BEVEL_OK;
}

static bevel_status check_tables(bevel_context *context, const bv_model_parts *p,
                                 table_names *tables) {
    tables->count = p->table_count;
    BV_TRY(bv_scratch_take(context, p->table_count, sizeof *tables->names, &tables->names));
    for (int64_t i = 0; i < p->table_count; i++) {
        bv_embedding_table table;
        BV_TRY(bv_read_table(context, &p->tables[i], &table));
        BV_TRY(bv_require(context, tables->names[i] = table.given.name, "a table's name"));
        if (table.format.dim != p->network.dim)
            return BV_FAIL(
                context, BEVEL_ERROR_VALUE,
                "table '%.100s' has width %" PRId64 ", but %s has %" PRId64 " outputs",
                table.given.name, table.format.dim,
                bv_layer_name(&p->network, p->network.first_layer[BV_STAGE_CROSS] - 1, "weight")
                    .text,
                p->network.dim);
    }
    return index_names(context, tables->names, tables->count, sizeof *tables->names,
                       "a table's name", &tables->index);
}

static bevel_status check_features(bevel_context *context, const bv_model_parts *p,
                                   const table_names *tables) {
    bv_name_pointer *keys;
    BV_TRY(index_names(context, &p->features->key, p->feature_count, sizeof *p->features,
                       "a feature's key", &keys));
    for (int64_t i = 0; i < p->feature_count; i++) {
        const bevel_model_feature f = p->features[i];
        if (f.pooling != BEVEL_POOL_SUM && f.pooling != BEVEL_POOL_MEAN)
            return BV_FAIL(context, BEVEL_ERROR_VALUE,
                           "feature '%.100s': pooling is %d, expected a sum or a mean", f.key,
                           f.pooling);
        BV_TRY(bv_blame(context, find_table(context, tables, f.table, &p->table_of_feature[i]),
                        "feature", f.key));
    }
    return BEVEL_OK;
}

static int64_t rows_of_map(const bv_model_parts *p, int64_t index) {
    return p->tables[p->table_of_map[index]].rows.shape[0];
}

static bevel_status check_map_shape(bevel_context *context, const bv_model_parts *p,
                                    const table_names *tables, int64_t index) {
    const bevel_id_map *map = &p->maps[index];
    const bv_entry_name raw_name = bv_map_name(index, "raw_ids"),
                        rows_name = bv_map_name(index, "rows");
    bv_view raw_ids, rows;
    BV_TRY(find_table(context, tables, map->table, &p->table_of_map[index]));
    BV_TRY(bv_view_of(context, &map->raw_ids, raw_name.text, BV_INTEGERS, &raw_ids));
    BV_TRY(bv_expect_ndim(context, &raw_ids, 1, "[ids]"));
    if (map->rows) {
        BV_TRY(bv_view_of(context, map->rows, rows_name.text, BV_INTEGERS, &rows));
        BV_TRY(bv_expect_shape(context, &rows, 1, raw_ids.shape, "that of the raw ids"));
    }
    if (map->unknown < BEVEL_ROW_BAD || map->unknown >= rows_of_map(p, index))
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "unknown ids get row %" PRId64 ", but there are %" PRId64 " rows",
                       map->unknown, rows_of_map(p, index));
    return BEVEL_OK;
}

static bevel_status check_maps(bevel_context *context, const bv_model_parts *p,
                               const table_names *tables) {
    bv_name_pointer *mapped;
    BV_TRY(index_names(context, &p->maps->table, p->map_count, sizeof *p->maps, "a map's table",
                       &mapped));
    for (int64_t i = 0; i < p->map_count; i++)
        BV_TRY(bv_blame(context, check_map_shape(context, p, tables, i), "the map of",
                        p->maps[i].table));
    return BEVEL_OK;
}

/* Without a map, id 0 would read the shard's first row. */
static bevel_status check_whole_tables(bevel_context *context, const bv_model_parts *p) {
    bool *is_mapped;
    BV_TRY(bv_scratch_take_zeroed(context, p->table_count, sizeof *is_mapped, &is_mapped));
    for (int64_t i = 0; i < p->map_count; i++)
        is_mapped[p->table_of_map[i]] = true;
    for (int64_t i = 0; i < p->table_count; i++)
        if (p->tables[i].first_row != 0 && !is_mapped[i])
            return BV_FAIL(context, BEVEL_ERROR_VALUE,
                           "table '%.100s' is a shard that begins at row %" PRId64
                           ": a model needs the whole table, or an id map of the shard's rows",
                           p->tables[i].name, p->tables[i].first_row);
    return BEVEL_OK;
}

static bevel_status check_map_values(bevel_context *context, const bv_model_parts *p, int64_t index,
                                     const void *raw_ids, const void *mapped_rows) {
    const int64_t rows = rows_of_map(p, index);
    for (int64_t i = 0; i < p->maps[index].raw_ids.shape[0]; i++) {
        const int64_t id = bv_int64_at(raw_ids, i), row = bv_int64_at(mapped_rows, i);
        if (i > 0 && id <= bv_int64_at(raw_ids, i - 1))
            return BV_FAIL(context, BEVEL_ERROR_VALUE, "%s has %" PRId64 " %s",
                           bv_map_name(index, "raw_ids").text, id,
                           id == bv_int64_at(raw_ids, i - 1) ? "twice" : "out of order");
        if (row < BEVEL_ROW_PRUNED || row >= rows)
            return BV_FAIL(context, BEVEL_ERROR_VALUE,
                           "%s gives the id %" PRId64 " row %" PRId64 ", but there are %" PRId64
                           " rows",
                           bv_map_name(index, "rows").text, id, row, rows);
    }
    return BEVEL_OK;
}

bevel_status bv_check_map(bevel_context *context, const bv_model_parts *parts, int64_t index,
                          const void *raw_ids, const void *rows) {
    return bv_blame(context, check_map_values(context, parts, index, raw_ids, rows), "the map of",
                    parts->maps[index].table);
}

/* ---- Layers ---- */

enum { ANY_WIDTH = -1 };

static bevel_status check_terms(bevel_context *context, const bevel_tensor *tensor,
                                bv_entry_name name, int64_t outputs) {
    bv_view view;
    BV_TRY(bv_view_of(context, tensor, name.text, BV_FLOATS, &view));
    return bv_expect_shape(context, &view, 1, &outputs, "[outputs]");
}

/* `width` is what the layer is given, and becomes what it gives. */
static bevel_status check_layer(bevel_context *context, bv_model_parts *p, int64_t index,
                                int64_t outputs, int64_t *width) {
    const bevel_model_layer *layer = &p->layers[index];
    const bv_entry_name name = bv_layer_name(&p->network, index, "weight");
    bv_view weight;
    BV_TRY(
        bv_view_of(context, &layer->weight, name.text, layer->scales ? BV_I8 : BV_FLOATS, &weight));
    BV_TRY(bv_expect_ndim(context, &weight, 2, "[outputs, inputs]"));
    const int64_t widest = bv_max(weight.shape[0], weight.shape[1]);
    if (weight.count == 0 || widest > BEVEL_MAX_MODEL_WIDTH)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "%s has shape [%" PRId64 ", %" PRId64 "], expected sizes of 1 to %d",
                       name.text, weight.shape[0], weight.shape[1], BEVEL_MAX_MODEL_WIDTH);
    const int64_t shape[] = {outputs == ANY_WIDTH ? weight.shape[0] : outputs,
                             *width == ANY_WIDTH ? weight.shape[1] : *width};
    BV_TRY(bv_expect_shape(context, &weight, 2, shape, "to fit what comes before it"));
    if (layer->scales)
        BV_TRY(check_terms(context, layer->scales, bv_layer_name(&p->network, index, "scales"),
                           shape[0]));
    if (layer->bias)
        BV_TRY(
            check_terms(context, layer->bias, bv_layer_name(&p->network, index, "bias"), shape[0]));
    p->network.widest = bv_max(p->network.widest, widest);
    *width = shape[0];
    return BEVEL_OK;
}

static bevel_status check_stage(bevel_context *context, bv_model_parts *p, bv_model_stage stage,
                                int64_t *width) {
    const int64_t first = p->network.first_layer[stage], given = *width;
    for (int64_t i = first; i < p->network.first_layer[stage + 1]; i++) {
        const bool is_up = stage == BV_STAGE_CROSS && (i - first) % 2;
        BV_TRY(check_layer(context, p, i, is_up ? given : ANY_WIDTH, width));
    }
    return BEVEL_OK;
}

static bevel_status check_counts(bevel_context *context, const bv_model_parts *p) {
    const int64_t *first = p->network.first_layer,
                  cross = first[BV_STAGE_TOP] - first[BV_STAGE_CROSS];
    if (p->feature_count == 0 || first[BV_STAGE_CROSS] == 0 ||
        first[BV_STAGES] == first[BV_STAGE_TOP])
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "there is no %s",
                       p->feature_count == 0        ? "feature"
                       : first[BV_STAGE_CROSS] == 0 ? "bottom layer"
                                                    : "top layer");
    if (cross % 2)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "%s has no layer up after it",
                       bv_layer_name(&p->network, first[BV_STAGE_TOP] - 1, "weight").text);
    if (cross > 0 && p->network.interaction == BEVEL_INTERACTION_DOT)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "there are cross layers, but the interaction is by dot products");
    return BEVEL_OK;
}

bevel_status bv_check_parts(bevel_context *context, bv_model_parts *p) {
    bv_model_network *network = &p->network;
    int64_t width = ANY_WIDTH;
    BV_TRY(check_counts(context, p));
    BV_TRY(check_stage(context, p, BV_STAGE_BOTTOM, &width));
    network->dense_width = p->layers[0].weight.shape[1];
    network->dim = width;

    table_names tables;
    BV_TRY(check_tables(context, p, &tables));
    BV_TRY(check_features(context, p, &tables));
    BV_TRY(check_maps(context, p, &tables));
    BV_TRY(check_whole_tables(context, p));

    const int64_t rows = 1 + p->feature_count;
    width = rows * network->dim;
    if (width > BEVEL_MAX_MODEL_WIDTH)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "the bottom and %" PRId64 " features of width %" PRId64
                       " are wider than the limit of %d",
                       p->feature_count, network->dim, BEVEL_MAX_MODEL_WIDTH);
    network->widest = bv_max(network->widest, width);
    if (network->interaction == BEVEL_INTERACTION_DOT)
        width = network->dim + bv_pairs_before(rows, rows);
    BV_TRY(check_stage(context, p, BV_STAGE_CROSS, &width));
    BV_TRY(check_stage(context, p, BV_STAGE_TOP, &width));
    network->outputs = width;
    return BEVEL_OK;
}

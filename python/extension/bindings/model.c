/* The bindings of bevel.model. */
#include "extension.h"

static void close_model(void *handle) { bevel_model_close(handle); }

static const handle_kind model_kind = {"bevel.model", close_model};

READER("Handle")
const bevel_model *call_model(call *c, PyObject *object, const char *name) {
    return call_handle(c, object, &model_kind);
}

/* With the model come its keys, its dense features, its outputs, whether it is weighted, and the
 * name and width of each result. */
BINDING("tuple[Handle, list[str], int, int, bool | None, list[tuple[str, int]]]")
void py_model_open(call *c, file_path path, int32_t tables, int32_t on_bad_id,
                   OPTIONAL const bevel_region_options *memory) {
    bevel_model_options options = bevel_model_defaults();
    options.tables = tables;
    options.on_bad_id = on_bad_id;
    options.memory = memory;
    bevel_model *model = NULL;
    CALL_RUN(c, bevel_model_open(c->context, path, &options, &model));
    if (!call_add_handle(c, &model_kind, model))
        return;
    const bevel_model_info *info = bevel_model_describe(model);
    call_add_value(c, "[]");
    for (int64_t i = 0; i < info->key_count; i++)
        call_append(c, "s", info->keys[i]);
    call_add_value(c, "L", (long long)info->dense_width);
    call_add_value(c, "L", (long long)info->outputs);
    call_add_value(c, "O", info->weighted ? Py_True : info->ignores_weights ? Py_False : Py_None);
    call_add_value(c, "[]");
    for (const bevel_port *port = info->results; port < info->results + info->result_count;
         port++) {
        long long width = 1;
        for (int d = 1; d < port->ndim; d++)
            width *= port->shape[d];
        call_append(c, "sL", port->name, width);
    }
}

/* Gives the scores, and the number of bad ids. `samples` counts only without dense features. */
BINDING("tuple[Array, int]")
void py_model_score(call *c, const bevel_model *model, OPTIONAL const bevel_tensor *dense,
                    NAMED("a key") const char *const *keys, int64_t keys_count, bevel_batch *batch,
                    int64_t samples, OPTIONAL PyObject *out) {
    batch->keys = keys_count;
    const bevel_request request = bevel_request_of(dense, keys, batch);
    const int64_t shape[] = {!dense             ? samples
                             : dense->ndim == 2 ? dense->shape[0]
                                                : 0,
                             bevel_model_describe(model)->outputs};
    const bevel_tensor *scores = call_output(c, out, shape[1] == 1 ? 1 : 2, shape, BEVEL_FLOAT32);
    int64_t bad_ids = 0;
    CALL_RUN(c, bevel_model_score(c->context, model, &request, scores, &bad_ids));
    call_add_result(c, c->failed ? NULL : PyLong_FromLongLong(bad_ids));
}

BINDING("str")
void py_model_summary(call *c, const bevel_model *model) {
    py_network_summary(c, bevel_model_describe(model)->network);
}

BINDING("None")
void py_request_save(call *c, file_path path, OPTIONAL const bevel_tensor *dense,
                     NAMED("a key") const char *const *keys, int64_t keys_count,
                     bevel_batch *batch) {
    batch->keys = keys_count;
    const bevel_request request = bevel_request_of(dense, keys, batch);
    CALL_RUN(c, bevel_request_save(c->context, path, &request));
}

GROUP("ModelFeature")
bevel_model_feature group_model_feature(call *c, NAMED("a feature's key") const char *key,
                                        NAMED("a table's name") const char *table, int32_t mode,
                                        int64_t padding, bool ignores_weights) {
    bevel_model_feature feature = bevel_model_feature_of(key, table, mode);
    feature.padding = padding;
    feature.ignores_weights = ignores_weights;
    return feature;
}

GROUP("IdMap")
bevel_id_map group_id_map(call *c, NAMED("a table's name") const char *table,
                          const bevel_tensor *raw_ids, OPTIONAL const bevel_tensor *rows,
                          int64_t unknown) {
    bevel_id_map map = bevel_id_map_of(table, *raw_ids, rows);
    map.unknown = unknown;
    return map;
}

GROUP("Layer")
bevel_model_layer group_layer(call *c, NAMED("a layer's weight") const bevel_tensor *weight,
                              NAMED("a layer's bias") OPTIONAL const bevel_tensor *bias) {
    return bevel_model_layer_of(*weight, bias);
}

BINDING("None")
void py_model_save(call *c, file_path path, const bevel_table *tables, int64_t tables_count,
                   const bevel_model_feature *features, int64_t features_count,
                   const bevel_id_map *maps, int64_t maps_count, const bevel_model_layer *bottom,
                   int64_t bottom_count, const bevel_model_layer *cross, int64_t cross_count,
                   const bevel_model_layer *top, int64_t top_count, int32_t interaction,
                   OPTIONAL const bevel_network *network, OPTIONAL const bool *weighted) {
    bevel_model_parts parts = bevel_model_parts_of(tables, tables_count, features, features_count);
    parts.maps = maps, parts.map_count = maps_count;
    parts.bottom = bottom, parts.bottom_count = bottom_count;
    parts.cross = cross, parts.cross_count = cross_count;
    parts.top = top, parts.top_count = top_count;
    parts.interaction = interaction;
    parts.network = network;
    parts.weighted = weighted && *weighted;
    parts.ignores_weights = weighted && !*weighted;
    CALL_RUN(c, bevel_model_save(c->context, path, &parts));
}

/* The bindings of bevel.model. _native/model.pyi names their arguments. */
#include "embedding.h"
#include "regions.h"

static void close_model(void *handle) { bevel_model_close(handle); }

static const handle_kind model_kind = {"bevel.model", close_model};

static PyObject *describe(const bevel_model_info *info) {
    PyObject *keys = PyTuple_New(info->key_count);
    for (int64_t i = 0; keys && i < info->key_count; i++) {
        PyObject *key = PyUnicode_FromString(info->keys[i]);
        if (!key || PyTuple_SetItem(keys, i, key) != 0)
            Py_CLEAR(keys);
    }
    PyObject *weighted = info->weighted ? Py_True : info->ignores_weights ? Py_False : Py_None;
    return Py_BuildValue("(NLLO)", keys, (long long)info->dense_width, (long long)info->outputs,
                         weighted);
}

static PyObject *model_open(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 4))
        return NULL;
    const char *path = call_path(&c, args[0]);
    bevel_model_options options = bevel_model_defaults();
    options.tables = call_int32(&c, args[1], "tables");
    options.on_bad_id = call_int32(&c, args[2], "on_bad_id");
    bevel_region_options memory;
    if (args[3] != Py_None) {
        memory = call_region_options(&c, args[3]);
        options.memory = &memory;
    }
    bevel_model *model = NULL;
    CALL_RUN(&c, bevel_model_open(c.context, path, &options, &model));
    if (call_add_handle(&c, &model_kind, model))
        call_add_result(&c, describe(bevel_model_describe(model)));
    return call_finish(&c);
}

/* From dense, keys and the batch's parts. */
static bevel_request read_request(call *c, PyObject *const args[3], bevel_batch *batch) {
    const bevel_tensor *dense = call_input(c, args[0], "dense");
    const Py_ssize_t count = call_count(c, args[1]);
    const char **keys = call_allocate(c, count, sizeof *keys);
    for (Py_ssize_t i = 0; i < count && !c->failed; i++)
        keys[i] = call_text(c, PyTuple_GetItem(args[1], i), "a key");
    *batch = read_batch(c, args[2]);
    batch->keys = count;
    return bevel_request_of(dense, keys, batch);
}

static PyObject *model_score(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 5))
        return NULL;
    const bevel_model *model = call_handle(&c, args[0], &model_kind);
    bevel_batch batch;
    const bevel_request request = read_request(&c, args + 1, &batch);
    const int64_t shape[] = {request.dense->ndim == 2 ? request.dense->shape[0] : 0,
                             model ? bevel_model_describe(model)->outputs : 0};
    const bevel_tensor *out = call_output(&c, args[4], shape[1] == 1 ? 1 : 2, shape, BEVEL_FLOAT32);
    int64_t bad_ids = 0;
    CALL_RUN(&c, bevel_model_score(c.context, model, &request, out, &bad_ids));
    call_add_result(&c, c.failed ? NULL : PyLong_FromLongLong(bad_ids));
    return call_finish(&c);
}

static PyObject *request_save(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 4))
        return NULL;
    const char *path = call_path(&c, args[0]);
    bevel_batch batch;
    const bevel_request request = read_request(&c, args + 1, &batch);
    CALL_RUN(&c, bevel_request_save(c.context, path, &request));
    return call_finish(&c);
}

/* Each reads a tuple of tuples. */

static bevel_model_feature *read_features(call *c, PyObject *tuple, int64_t *count) {
    bevel_model_feature *features =
        call_allocate(c, *count = call_count(c, tuple), sizeof *features);
    PyObject *items[3];
    for (int64_t i = 0;
         i < *count && !c->failed && unpack(c, PyTuple_GetItem(tuple, i), 3, items, NULL, 0); i++) {
        const char *key = call_text(c, items[0], "a feature's key");
        const char *table = call_text(c, items[1], "a table's name");
        features[i] = bevel_model_feature_of(key, table, call_int32(c, items[2], "mode"));
    }
    return features;
}

static bevel_id_map *read_maps(call *c, PyObject *tuple, int64_t *count) {
    bevel_id_map *maps = call_allocate(c, *count = call_count(c, tuple), sizeof *maps);
    PyObject *items[4];
    for (int64_t i = 0;
         i < *count && !c->failed && unpack(c, PyTuple_GetItem(tuple, i), 4, items, NULL, 0); i++) {
        const char *table = call_text(c, items[0], "a table's name");
        const bevel_tensor *raw_ids = call_input(c, items[1], "raw_ids");
        maps[i] = bevel_id_map_of(table, *raw_ids, call_optional_input(c, items[2], "rows"));
        maps[i].unknown = call_int64(c, items[3], "unknown");
    }
    return maps;
}

static bevel_model_layer *read_layers(call *c, PyObject *tuple, int64_t *count) {
    bevel_model_layer *layers = call_allocate(c, *count = call_count(c, tuple), sizeof *layers);
    PyObject *items[2];
    for (int64_t i = 0;
         i < *count && !c->failed && unpack(c, PyTuple_GetItem(tuple, i), 2, items, NULL, 0); i++) {
        const bevel_tensor *weight = call_input(c, items[0], "a layer's weight");
        layers[i] =
            bevel_model_layer_of(*weight, call_optional_input(c, items[1], "a layer's bias"));
    }
    return layers;
}

static PyObject *model_save(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 9))
        return NULL;
    const char *path = call_path(&c, args[0]);
    bevel_model_parts parts = bevel_model_parts_of(NULL, 0, NULL, 0);
    parts.tables = read_tables(&c, args[1], NULL, &parts.table_count);
    parts.features = read_features(&c, args[2], &parts.feature_count);
    parts.maps = read_maps(&c, args[3], &parts.map_count);
    parts.bottom = read_layers(&c, args[4], &parts.bottom_count);
    parts.cross = read_layers(&c, args[5], &parts.cross_count);
    parts.top = read_layers(&c, args[6], &parts.top_count);
    parts.interaction = call_int32(&c, args[7], "interaction");
    parts.weighted = call_bool(&c, args[8]);
    parts.ignores_weights = !parts.weighted && args[8] != Py_None;
    CALL_RUN(&c, bevel_model_save(c.context, path, &parts));
    return call_finish(&c);
}

PyMethodDef model_methods[] = {FAST_METHOD(model_open),
                               FAST_METHOD(model_score),
                               FAST_METHOD(model_save),
                               FAST_METHOD(request_save),
                               {0}};

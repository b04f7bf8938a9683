/* Opens any bytes as a model and as a batch, and scores with whichever is accepted. */
#ifndef BEVEL_TESTS_READ_MODEL_H
#define BEVEL_TESTS_READ_MODEL_H

#include "read_file.h"

/* ---- A small model of each kind, and a batch for them all ---- */

enum { SAMPLE_DOT, SAMPLE_CROSS, SAMPLE_NETWORK, SAMPLE_BATCH, SAMPLE_FILES };

static const float sample_values[] = {0.5F, -1, 0.25F, 2, -0.75F, 1, 1.5F, -0.5F, 0, 1.25F, -2, 3};

/* It has an input of each kind, and picks a token of a sequence that it does not pad. */
static inline bevel_network *build_sample_network(bevel_context *context) {
    static const int64_t shapes[][2] = {{-1, 3}, {-1, 2}, {2, 2}}, length = 4, zero = 0, one = 1;
    static const struct {
        const char *kind, *inputs[3], *output;
        bevel_attribute attribute;
    } nodes[] = {
        {"JaggedToPadded", {"rows.1", "offsets.b", "length"}, "x"},
        {"MatMul", {"x", "w"}, "y"},
        {"Clip", {"lengths.b", "0", "0"}, "i"},
        {"Unsqueeze", {"i", "1"}, "j"},
        {"GatherND", {"y", "j"}, "z", {"batch_dims", BEVEL_ATTRIBUTE_INTS, 1, &one}},
        {"CrossInteraction", {"z", "pooled", "z"}, "c"},
        {"DotInteraction", {"c", "pooled"}, "d"},
    };
    const bevel_port ports[] = {
        {"dense", BEVEL_FLOAT32, 2, shapes[0]},    {"pooled", BEVEL_FLOAT32, 2, shapes[1]},
        {"rows.1", BEVEL_FLOAT32, 2, shapes[1]},   {"offsets.b", BEVEL_INT64, 1, shapes[0]},
        {"lengths.b", BEVEL_INT64, 1, shapes[0]},  {"ids.a", BEVEL_INT64, 1, shapes[0]},
        {"weights.a", BEVEL_FLOAT32, 1, shapes[0]}};
    const bevel_named_tensor constants[] = {
        {"w", bevel_dense(sample_values, BEVEL_FLOAT32, 2, shapes[2])},
        {"length", bevel_dense(&length, BEVEL_INT64, 0, NULL)},
        {"0", bevel_dense(&zero, BEVEL_INT64, 0, NULL)},
        {"1", bevel_dense(&one, BEVEL_INT64, 1, &one)}};
    bevel_graph *graph;
    bevel_network *network = NULL;
    PROMISE(bevel_graph_create(context, NULL, &graph) == BEVEL_OK);
    for (size_t i = 0; i < sizeof ports / sizeof *ports; i++)
        PROMISE(bevel_graph_add_input(context, graph, &ports[i]) == BEVEL_OK);
    for (size_t i = 0; i < sizeof constants / sizeof *constants; i++)
        PROMISE(bevel_graph_add_constant(context, graph, constants[i].name, &constants[i].tensor) ==
                BEVEL_OK);
    for (size_t i = 0; i < sizeof nodes / sizeof *nodes; i++) {
        bevel_node node = bevel_node_of(nodes[i].kind, nodes[i].inputs, nodes[i].inputs[2] ? 3 : 2,
                                        &nodes[i].output, 1);
        node.attributes = &nodes[i].attribute;
        node.attribute_count = nodes[i].attribute.count;
        PROMISE(bevel_graph_add_node(context, graph, &node) == BEVEL_OK);
    }
    const bevel_port result = {"d", BEVEL_FLOAT32, 2, shapes[0]};
    PROMISE(bevel_graph_add_output(context, graph, &result) == BEVEL_OK);
    PROMISE(bevel_graph_add_output(context, graph, &ports[0]) == BEVEL_OK);
    PROMISE(bevel_graph_finish(context, graph, &network) == BEVEL_OK);
    return network;
}

static inline bevel_status save_sample_model(bevel_context *context, const char *path, int kind) {
    static const uint8_t packed[2][5] = {{0x21, 0, 0x3c, 0, 0}, {0xf3, 0, 0x38, 0, 0xbc}};
    static const int64_t raw_ids[] = {1 << 30, -7, 2}, rows[] = {1, BEVEL_ROW_PRUNED, 0}, three = 3;
    static const int64_t shapes[][2] = {{3, 2}, {2, 5}, {2, 3}, {1, 6}, {6, 1}, {2, 6}, {1, 2}};
    bevel_table tables[] = {
        bevel_float_table(bevel_dense(sample_values, BEVEL_FLOAT32, 2, shapes[0])),
        bevel_packed_table(bevel_dense(packed, BEVEL_UINT8, 2, shapes[1]), 4, BEVEL_LAYOUT_TORCH,
                           2)};
    tables[0].name = "floats";
    tables[1].name = "codes";
    bevel_model_feature features[] = {bevel_model_feature_of("a", "floats", BEVEL_POOL_SUM),
                                      bevel_model_feature_of("b", "codes", BEVEL_POOL_MEAN)};
    const bevel_tensor row_list = bevel_dense(rows, BEVEL_INT64, 1, &three);
    const bevel_id_map map =
        bevel_id_map_of("codes", bevel_dense(raw_ids, BEVEL_INT64, 1, &three), &row_list);
    bevel_model_layer layers[5];
    for (int i = 0; i < 5; i++)
        layers[i] =
            bevel_model_layer_of(bevel_dense(sample_values, BEVEL_FLOAT32, 2, shapes[2 + i]), NULL);
    bevel_model_parts parts = bevel_model_parts_of(tables, 2, features, 2);
    parts.maps = &map;
    parts.map_count = 1;
    if (kind == SAMPLE_NETWORK) {
        bevel_network *network = build_sample_network(context);
        features[0].padding = 1;
        features[1].pooling = BEVEL_POOL_NONE;
        parts.network = network;
        parts.weighted = features[0].ignores_weights = true;
        const bevel_status status = bevel_model_save(context, path, &parts);
        bevel_network_close(network);
        return status;
    }
    parts.bottom_count = 1;
    parts.bottom = layers;
    parts.cross = layers + 1;
    parts.top = layers + 3;
    parts.top_count = 2;
    parts.interaction = kind == SAMPLE_CROSS ? BEVEL_INTERACTION_CROSS : BEVEL_INTERACTION_DOT;
    parts.weighted = kind == SAMPLE_CROSS;
    parts.ignores_weights = !parts.weighted;
    if (kind == SAMPLE_CROSS)
        parts.cross_count = 2;
    else
        layers[3].weight.shape = shapes[1];
    return bevel_model_save(context, path, &parts);
}

static inline bevel_status save_sample_batch(bevel_context *context, const char *path) {
    static const int32_t ids[] = {1 << 30, -7, 2, 0, 2, 1}, lengths[] = {3, 1, 0, 2},
                         strides[] = {1, 3}, inverse[] = {0, 0, 0, 2, 0, 1};
    static const int64_t sizes[] = {6, 4, 2, 3, 3};
    static const char *const keys[] = {"b", "a"};
    const bevel_tensor tensors[] = {bevel_dense(sample_values, BEVEL_FLOAT32, 2, sizes + 3),
                                    bevel_dense(ids, BEVEL_INT32, 1, sizes),
                                    bevel_dense(lengths, BEVEL_INT32, 1, sizes + 1),
                                    bevel_dense(sample_values, BEVEL_FLOAT32, 1, sizes),
                                    bevel_dense(strides, BEVEL_INT32, 1, sizes + 2),
                                    bevel_dense(inverse, BEVEL_INT32, 2, sizes + 2)};
    bevel_batch batch = bevel_batch_of(2, &tensors[1], &tensors[2]);
    batch.weights = &tensors[3];
    batch.stride_per_key = &tensors[4];
    batch.inverse_indices = &tensors[5];
    const bevel_request request = bevel_request_of(&tensors[0], keys, &batch);
    return bevel_request_save(context, path, &request);
}

typedef struct sample_set {
    bevel_context *context;
    bevel_file *files[SAMPLE_FILES];
    bevel_model *model;
    const bevel_request *request;
} sample_set;

/* The files stay in `folder`. */
static inline sample_set open_samples(bevel_context *context, const char *folder) {
    sample_set s = {.context = context};
    for (int i = 0; i < SAMPLE_FILES; i++) {
        char path[4096];
        snprintf(path, sizeof path, "%s/sample%d", folder, i);
        PROMISE((i == SAMPLE_BATCH ? save_sample_batch(context, path)
                                   : save_sample_model(context, path, i)) == BEVEL_OK);
        PROMISE(bevel_file_open(context, path, NULL, &s.files[i]) == BEVEL_OK);
        PROMISE(i != SAMPLE_CROSS || bevel_model_open(context, path, NULL, &s.model) == BEVEL_OK);
        PROMISE(i != SAMPLE_BATCH || bevel_request_open(context, path, &s.request) == BEVEL_OK);
    }
    return s;
}

static inline void close_samples(const sample_set *s) {
    for (int i = 0; i < SAMPLE_FILES; i++)
        bevel_file_close(s->files[i]);
    bevel_model_close(s->model);
    bevel_request_close(s->request);
}

/* ---- Reading ---- */

static inline bool is_refusal(const bevel_context *context, bevel_status status,
                              const char *words) {
    const char *message = bevel_context_message(context);
    return status >= BEVEL_ERROR_TYPE && status <= BEVEL_ERROR_MEMORY && *message &&
           strstr(message, words);
}

static inline bool try_scoring(bevel_context *context, const bevel_model *model,
                               const bevel_request *request) {
    enum { MOST_SCORES = 1024, MARK = 0x5a };
    const int64_t shape[] = {request->dense->shape[0], bevel_model_describe(model)->outputs};
    if (shape[0] > MOST_SCORES / shape[1])
        return false;
    uint8_t scores[MOST_SCORES * sizeof(float)];
    memset(scores, MARK, sizeof scores);
    const bevel_tensor out = bevel_dense(scores, BEVEL_FLOAT32, 2, shape);
    const bevel_status status = bevel_model_score(context, model, request, &out, NULL);
    PROMISE(status == BEVEL_OK || (is_refusal(context, status, "") && scores[0] == MARK));
    return status == BEVEL_OK;
}

/* Gives whether anything was scored. `choice` picks the options. */
static inline bool read_model(const sample_set *s, const uint8_t *bytes, size_t size,
                              size_t choice) {
    char path[PATH_OF_INPUT];
    const int descriptor = write_input(bytes, size, path);
    bevel_model_options options = bevel_model_defaults();
    options.tables = (int32_t)(choice % 3);
    options.on_bad_id = (int32_t)(choice / 3 % 3);
    bevel_model *model;
    const bevel_request *request;
    bevel_status status = bevel_model_open(s->context, path, &options, &model);
    PROMISE(status == BEVEL_OK || (!model && is_refusal(s->context, status, path)));
    status = bevel_request_open(s->context, path, &request);
    PROMISE(status == BEVEL_OK || (!request && is_refusal(s->context, status, path)));
    close(descriptor);
    const bool scored = (model || request) && try_scoring(s->context, model ? model : s->model,
                                                          request ? request : s->request);
    bevel_model_close(model);
    bevel_request_close(request);
    return scored;
}

/* ---- Edits that leave a sample a sound safetensors file, and so reach what lies behind that ----
 */

enum { MOST_ENTRIES = 32, MOST_DIMS = 3, TENSOR_ROOM = 8 * 8 * 8 * 8, TEXT_ROOM = 64 };

typedef struct draft {
    int64_t tensor_count, entry_count;
    struct draft_tensor {
        const char *name; /* NULL if it is dropped */
        bevel_dtype dtype;
        int ndim;
        int64_t shape[MOST_DIMS];
        uint8_t data[TENSOR_ROOM];
    } tensors[MOST_ENTRIES];
    const char *keys[MOST_ENTRIES];
    char texts[MOST_ENTRIES][TEXT_ROOM];
} draft;

static inline size_t draft_bytes(const struct draft_tensor *t) {
    size_t bytes = t->dtype.bits / 8;
    for (int d = 0; d < t->ndim; d++)
        bytes *= t->shape[d];
    return bytes;
}

static inline void start_draft(const bevel_file *file, draft *d) {
    memset(d, 0, sizeof *d);
    const bevel_named_tensor *tensors = bevel_file_tensors(file, &d->tensor_count);
    const bevel_metadata *metadata = bevel_file_metadata(file, &d->entry_count);
    for (int64_t i = 0; i < d->tensor_count; i++) {
        struct draft_tensor *t = &d->tensors[i];
        t->name = tensors[i].name;
        t->dtype = tensors[i].tensor.dtype;
        t->ndim = tensors[i].tensor.ndim;
        memcpy(t->shape, tensors[i].tensor.shape, t->ndim * sizeof *t->shape);
        memcpy(t->data, tensors[i].tensor.data, draft_bytes(t));
    }
    for (int64_t i = 0; i < d->entry_count; i++) {
        d->keys[i] = metadata[i].key;
        snprintf(d->texts[i], TEXT_ROOM, "%s", metadata[i].value);
    }
}

/* An edit is four bytes: its kind, what it applies to, where in that, and a value. */
static inline void apply_edit(draft *d, const uint8_t edit[4]) {
    const bevel_dtype dtypes[] = {BEVEL_UINT8,   BEVEL_INT8,    BEVEL_INT32,  BEVEL_INT64,
                                  BEVEL_FLOAT16, BEVEL_FLOAT32, BEVEL_FLOAT64};
    struct draft_tensor *t = &d->tensors[edit[1] % d->tensor_count];
    const int64_t entry = edit[1] % d->entry_count;
    char *text = d->texts[entry];
    switch (edit[0] % 8) {
    case 0:
        t->shape[edit[2] % MOST_DIMS] = edit[3] % 9;
        break;
    case 1:
        t->ndim = edit[3] % (MOST_DIMS + 1);
        break;
    case 2:
        t->dtype = dtypes[edit[3] % 7];
        break;
    case 3:
        t->data[(edit[0] / 8 * 256 + edit[2]) % (draft_bytes(t) + 1) % TENSOR_ROOM] = edit[3];
        break;
    case 4:
        *(edit[3] % 2 ? &t->name : &d->keys[entry]) = NULL;
        break;
    case 5:
        snprintf(text, TEXT_ROOM, "%d", edit[3] % 8 - 3);
        break;
    case 6:
        memmove(text, d->texts[edit[3] % d->entry_count], TEXT_ROOM);
        break;
    default:
        text[edit[2] % (strlen(text) + 1) % (TEXT_ROOM - 1)] = "-0123456789ab= "[edit[3] % 16];
    }
}

/* Gives its size. */
static inline size_t write_draft(const draft *d, uint8_t *bytes, size_t room) {
    static const char *const kinds[] = {"I", "U", "F"};
#ifdef _WIN32
    FILE *file = fopen("draft", "w+b");
#else
    FILE *file = fmemopen(bytes, room, "w");
#endif
    PROMISE(file);
    fputs("its size{\"__metadata__\":{\"\":\"\"", file);
    for (int64_t i = 0; i < d->entry_count; i++)
        if (d->keys[i])
            fprintf(file, ",\"%s\":\"%s\"", d->keys[i], d->texts[i]);
    fputs("}", file);
    const struct draft_tensor *end = d->tensors + d->tensor_count;
    size_t at = 0;
    for (const struct draft_tensor *t = d->tensors; t < end; t++) {
        if (!t->name)
            continue;
        fprintf(file, ",\"%s\":{\"dtype\":\"%s%d\",\"shape\":[", t->name, kinds[t->dtype.code],
                t->dtype.bits);
        for (int i = 0; i < t->ndim; i++)
            fprintf(file, "%s%d", i ? "," : "", (int)t->shape[i]);
        fprintf(file, "],\"data_offsets\":[%zu,%zu]}", at, at + draft_bytes(t));
        at += draft_bytes(t);
    }
    fputs("}", file);
    const uint64_t header = ftell(file) - sizeof header;
    for (const struct draft_tensor *t = d->tensors; t < end; t++)
        fwrite(t->data, 1, t->name ? draft_bytes(t) : 0, file);
#ifdef _WIN32
    rewind(file);
    PROMISE(fread(bytes, 1, room, file) == sizeof header + header + at);
#endif
    fclose(file);
    memcpy(bytes, &header, sizeof header);
    return sizeof header + header + at;
}

/* The first byte picks the sample and the options, and the rest are edits. */
static inline bool read_edited(const sample_set *s, const uint8_t *edits, size_t size) {
    static draft d;
    static uint8_t bytes[sizeof d + (16 << 10)];
    if (size == 0)
        return false;
    start_draft(s->files[edits[0] % SAMPLE_FILES], &d);
    for (size_t at = 1; at + 4 <= size; at += 4)
        apply_edit(&d, edits + at);
    return read_model(s, bytes, write_draft(&d, bytes, sizeof bytes), edits[0] / SAMPLE_FILES);
}

#endif

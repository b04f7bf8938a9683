/* A whole recommender: embedding tables, a network that reads their rows, and its files.
 *
 * A sample's scores have the same bits on every tier, with any number of threads, and whatever else
 * is in its request. */
#ifndef BEVEL_MODEL_H
#define BEVEL_MODEL_H

#include "bevel/core.h"
#include "bevel/embedding.h"
#include "bevel/memory.h"
#include "bevel/network.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Scoring ---- */

/* Immutable, so threads may share one, each with its own context. It may outlive its context. */
typedef struct bevel_model bevel_model;

/* Where the tables lie. While they are mapped, the file may be replaced but not rewritten. */
typedef enum bevel_table_placement {
    BEVEL_TABLES_COPY = 0,     /* in the process's own resident memory, on huge pages if granted */
    BEVEL_TABLES_PREFAULT = 1, /* mapped and read in now; processes share the pages */
    BEVEL_TABLES_MAP = 2,      /* mapped and read as they are used, so they may exceed RAM */
} bevel_table_placement;

typedef struct bevel_model_options {
    size_t size;
    int32_t tables;                     /* a bevel_table_placement */
    int32_t on_bad_id;                  /* a bevel_bad_id_policy */
    const bevel_region_options *memory; /* only for a copy; or NULL */
    /* Is told how many bytes are loaded, on the calling thread; or NULL. It must leave the context
     * alone. */
    void (*progress)(void *user, int64_t done, int64_t total);
    void *user;
} bevel_model_options;

static inline bevel_model_options bevel_model_defaults(void) {
    bevel_model_options options = {
        sizeof options, BEVEL_TABLES_COPY, BEVEL_BAD_ID_ERROR, NULL, NULL, NULL};
    return options;
}

/* Checks every name, type and shape, and that memory suffices, before it loads anything. What it
 * reads it holds to its checksums: all but the rows of BEVEL_TABLES_MAP. `options` may be NULL. On
 * failure *model is NULL. */
BEVEL_API bevel_status bevel_model_open(bevel_context *context, const char *path,
                                        const bevel_model_options *options, bevel_model **model);

/* Takes NULL too, and keeps errno. */
BEVEL_API void bevel_model_close(bevel_model *model);

/* The model owns it. */
typedef struct bevel_model_info {
    size_t size; /* through the last field that the loaded library has */
    int64_t dense_width, outputs;
    int64_t key_count;
    const char *const *keys; /* that a request must have */
    bool weighted;           /* a request must have weights */
    bool ignores_weights;    /* it may have them, to no effect. With neither, it must have none */
    /* The network's outputs, which lie side by side in a sample's scores. */
    int64_t result_count;
    const bevel_port *results;
    const bevel_network *network; /* for bevel_network_summary and the like */
} bevel_model_info;

/* What a request must have, and the number of scores for each sample. */
BEVEL_API const bevel_model_info *bevel_model_describe(const bevel_model *model);

typedef struct bevel_request {
    size_t size;
    const bevel_tensor *dense; /* float [samples, dense_width]; with a width of 0, also NULL */
    /* The name of each of the batch's keys. Their order is free, and others may be among them. */
    const char *const *keys;
    /* Each of the model's keys has a bag for each sample, unless there are inverse indices. */
    const bevel_batch *batch;
} bevel_request;

static inline bevel_request bevel_request_of(const bevel_tensor *dense, const char *const *keys,
                                             const bevel_batch *batch) {
    bevel_request request = {sizeof request, dense, keys, batch};
    return request;
}

/* `out` is float [samples, outputs], or with one output also [samples]. A refused call leaves it
 * alone. A NaN or an infinity harms no other sample, and in a DLRM scores NaN. `bad_ids` may be
 * NULL.
 *
 * Once a context has scored a request, it allocates nothing for another of the same sizes. */
BEVEL_API bevel_status bevel_model_score(bevel_context *context, const bevel_model *model,
                                         const bevel_request *request, const bevel_tensor *out,
                                         int64_t *bad_ids);

/* ---- Requests in files ---- */

/* As bevel_file_save. It replaces a batch, and refuses any other file. */
BEVEL_API bevel_status bevel_request_save(bevel_context *context, const char *path,
                                          const bevel_request *request);

/* Reads the file and checks it. Its batch has ids of one dimension, and lengths. On failure
 * *request is NULL. */
BEVEL_API bevel_status bevel_request_open(bevel_context *context, const char *path,
                                          const bevel_request **request);

/* Only for what bevel_request_open gave. Takes NULL too, and keeps errno. */
BEVEL_API void bevel_request_close(const bevel_request *request);

/* ---- Writing a model ---- */

#define BEVEL_MAX_MODEL_WIDTH (1 << 20) /* of an input, a DLRM's x and layers, and the scores */
#define BEVEL_MAX_MODEL_PARTS (1 << 16) /* tables, features, or layers of one list */

/* A DLRM can be given as its layers. A ReLU follows each layer of the bottom and the top but the
 * very last, so scores are logits.
 *
 *     x = [bottom(dense), a pooled row for each feature]       all of one width
 *     scores = top(interaction(x)) */
typedef enum bevel_interaction {
    /* The bottom's output, then the dot product of each two rows i < j of x, i changing slowest. */
    BEVEL_INTERACTION_DOT = 0,
    /* DCNv2 of low rank. From y = x, each cross layer makes y = x * up(down(y)) + y. */
    BEVEL_INTERACTION_CROSS = 1,
} bevel_interaction;

typedef struct bevel_model_layer {
    size_t size;
    /* [outputs, inputs]: int8, or float, which is saved as int8 with a scale for each output. The
     * first layer stays float, and so does one with a column that rounding would lose. */
    bevel_tensor weight;
    const bevel_tensor *scales; /* float [outputs] for int8, and otherwise NULL */
    const bevel_tensor *bias;   /* float [outputs], or NULL */
} bevel_model_layer;

static inline bevel_model_layer bevel_model_layer_of(bevel_tensor weight,
                                                     const bevel_tensor *bias) {
    bevel_model_layer layer = {sizeof layer, weight, NULL, bias};
    return layer;
}

typedef struct bevel_model_feature {
    size_t size;
    const char *key, *table; /* features may share either */
    int32_t pooling;         /* a bevel_pooling. A DLRM's features are pooled */
    bool ignores_weights;    /* though the model is weighted. An unpooled feature always does */
    int64_t padding;         /* a row that is left out, also from a mean's count; or negative */
} bevel_model_feature;

static inline bevel_model_feature bevel_model_feature_of(const char *key, const char *table,
                                                         bevel_pooling pooling) {
    bevel_model_feature feature = {sizeof feature, key, table, pooling, false, -1};
    return feature;
}

enum {
    BEVEL_ROW_PRUNED = -1, /* adds nothing to a bag, but a mean counts it */
    BEVEL_ROW_BAD = -2,    /* is treated as `on_bad_id` says */
};

/* Gives rows to the raw ids of all the features of one table. */
typedef struct bevel_id_map {
    size_t size;
    const char *table;
    bevel_tensor raw_ids; /* distinct integers [n], in any order */
    /* Integers [n], which may repeat or be BEVEL_ROW_PRUNED; NULL for 0 to n - 1. */
    const bevel_tensor *rows;
    int64_t unknown; /* the row of any other id, or a BEVEL_ROW_* */
} bevel_id_map;

static inline bevel_id_map bevel_id_map_of(const char *table, bevel_tensor raw_ids,
                                           const bevel_tensor *rows) {
    bevel_id_map map = {sizeof map, table, raw_ids, rows, BEVEL_ROW_BAD};
    return map;
}

typedef struct bevel_model_parts {
    size_t size;
    const bevel_table *tables; /* with names; they are saved in the type that they have */
    int64_t table_count;
    const bevel_model_feature *features; /* in the order of x, or of "pooled" */
    int64_t feature_count;
    const bevel_id_map *maps;
    int64_t map_count;
    /* Two of `cross` make a cross layer: down, and then up. */
    const bevel_model_layer *bottom, *cross, *top;
    int64_t bottom_count, cross_count, top_count;
    int32_t interaction; /* a bevel_interaction */
    /* Whether training applied a batch's weights, or ignored them, as TorchRec does by default.
     * With neither, a request that has weights is refused. */
    bool weighted, ignores_weights;
    /* In place of a DLRM's layers; or NULL. It runs on a few samples at a time, so it must treat
     * each alone. Its outputs are float32 [samples, fixed sizes...], and its inputs are any of
     * these:
     *
     *     "dense"                  float32 [samples, dense_width]
     *     "pooled"                 float32 [samples, width]: the pooled features, side by side
     *     "rows.N"                 float32 [ids, width]: feature N, which is not pooled
     *     "lengths.KEY"            int64 [samples]
     *     "offsets.KEY"            int64 [samples + 1]
     *     "ids.KEY", "weights.KEY" int64 and float32 [ids], as the request has them */
    const bevel_network *network;
} bevel_model_parts;

static inline bevel_model_parts bevel_model_parts_of(const bevel_table *tables, int64_t table_count,
                                                     const bevel_model_feature *features,
                                                     int64_t feature_count) {
    bevel_model_parts parts = {sizeof parts,
                               tables,
                               table_count,
                               features,
                               feature_count,
                               NULL,
                               0,
                               NULL,
                               NULL,
                               NULL,
                               0,
                               0,
                               0,
                               BEVEL_INTERACTION_DOT,
                               false,
                               false,
                               NULL};
    return parts;
}

/* As bevel_file_save. It replaces a model, and refuses any other file, parts that do not fit
 * together, layers that are not finite, and a shard of a table without an id map. */
BEVEL_API bevel_status bevel_model_save(bevel_context *context, const char *path,
                                        const bevel_model_parts *parts);

#ifdef __cplusplus
}
#endif

#endif

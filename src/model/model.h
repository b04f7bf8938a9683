/* An open model. */
#ifndef BEVEL_MODEL_MODEL_H
#define BEVEL_MODEL_MODEL_H

#include "bevel/quantized.h"
#include "io/format.h"
#include "model/parts.h"

typedef struct bv_id_map {
    const void *raw_ids, *rows; /* int64, with the raw ids rising; NULL where ids are rows */
    int64_t count, unknown;
} bv_id_map;

typedef struct bv_layer {
    bevel_linear *linear;
    /* A sample or two wait for the weights to arrive, not for multiplications. So where `linear`
     * has them paired up, which takes up to 40% more bytes, this has them as they are. Or NULL. */
    bevel_linear *compact;
    int64_t inputs, outputs;
} bv_layer;

/* One allocation: this header, then the arrays. */
struct bevel_model {
    bevel_allocator allocator;
    bevel_model_info info;
    bv_network network;
    int on_bad_id;
    bevel_file *file;      /* which has the names, and the tables unless they are copied */
    bevel_region *copies;  /* or NULL */
    bevel_region *weights; /* for the layers, which then share huge pages */
    int64_t weight_bytes;  /* how much of it they have */
    int64_t table_count;
    bevel_table *tables;
    bv_id_map *maps; /* for each table */
    /* The first takes the bottom's output from a table past the last, so that the lookup gives all
     * of x. Each reads the key of its own number. */
    bevel_feature *features;
    const char **keys;
    bv_name_pointer *key_index;
    bv_layer *layers;
};

#endif

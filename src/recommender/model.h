/* An open model. */
#pragma once

#include "bevel/quantized.h"
#include "io/format.h"
#include "recommender/parts.h"
#include "recommender/store.h"

typedef struct bv_packed_layer {
    bevel_linear *linear;
    /* Without VNNI `linear` may have paired weights, which take up to 40% more bytes. One or two
     * samples are bound by memory bandwidth, so for them this is packed plainly. Or NULL. */
    bevel_linear *compact;
} bv_packed_layer;

/* One allocation: this header, then the arrays. */
struct bevel_model {
    bevel_allocator allocator;
    bevel_model_info info;
    bv_model_network network;
    int on_bad_id;
    bevel_file *file; /* which has the names, and the tables unless they are copied */
    bv_table_store *store;
    bevel_region *weights; /* for the layers, which then share huge pages */
    int64_t weight_bytes;  /* how much of it they have */
    /* The first takes the bottom's output from a table past the last, so that the lookup gives all
     * of x. Each reads the key of its own number. */
    bevel_feature *features;
    const char **keys;
    bv_name_pointer *key_index;
    bv_packed_layer *layers;
};

/* A model's parts, checked alike on their way into a file and out of one. */
#pragma once

#include "bevel/model.h"
#include "core/context.h"
#include "recommender/tables.h"

typedef enum bv_model_stage {
    BV_STAGE_BOTTOM,
    BV_STAGE_CROSS,
    BV_STAGE_TOP,
    BV_STAGES
} bv_model_stage;

/* Layers are numbered through all the stages. */
typedef struct bv_model_network {
    bevel_interaction interaction;
    int64_t first_layer[BV_STAGES + 1];
    int64_t dense_width, dim, outputs;
    int64_t widest; /* of x and of all that a layer takes or gives */
} bv_model_network;

/* The arrays are in scratch memory. */
typedef struct bv_model_parts {
    bv_model_network network;
    bool weighted, ignores_weights;
    bv_model_tables tables;
    int64_t feature_count;
    bevel_model_feature *features;
    bevel_model_layer *layers;
    int64_t *table_of_feature; /* is set by bv_check_parts */
} bv_model_parts;

static inline int64_t bv_model_layer_count(const bv_model_network *network) {
    return network->first_layer[BV_STAGES];
}

/* Room for as many features and layers as the counts say. */
bevel_status bv_take_parts(bevel_context *context, bv_model_parts *parts);

/* Checks names, types and shapes, and works out the network's widths. It reads no tensor. The
 * tables have been checked. */
bevel_status bv_check_parts(bevel_context *context, bv_model_parts *parts);

/* ---- format.c ---- */

/* The tensors' names in a file, by which all messages go. */
bv_entry_name bv_layer_name(const bv_model_network *network, int64_t layer, const char *field);

/* The parts use the file's memory and its header. */
bevel_status bv_read_parts(bevel_context *context, const bevel_file *file, bv_model_parts *parts);
bevel_status bv_write_parts(bevel_context *context, const char *path, const bv_model_parts *parts);

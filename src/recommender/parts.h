/* A model's parts, checked alike on their way into a file and out of one. */
#pragma once

#include "recommender/dlrm.h"

/* The arrays are in scratch memory. */
typedef struct bv_model_parts {
    bool weighted, ignores_weights;
    bv_model_tables tables;
    int64_t feature_count;
    bevel_model_feature *features;
    int64_t *table_of_feature; /* is set by bv_check_parts */
    bool is_dlrm;              /* or else its network is a graph, and `dlrm` has no layers */
    bv_dlrm dlrm;
} bv_model_parts;

/* Room for as many features and layers as the counts say. */
bevel_status bv_take_parts(bevel_context *context, bv_model_parts *parts);

/* Checks names, types and shapes. It reads no tensor. The tables have been checked. */
bevel_status bv_check_parts(bevel_context *context, bv_model_parts *parts);

/* ---- format.c ---- */

/* The parts use the file's memory and its header. */
bevel_status bv_read_parts(bevel_context *context, const bevel_file *file, bv_model_parts *parts);
/* A DLRM has no `network`. */
bevel_status bv_write_parts(bevel_context *context, const char *path, const bv_model_parts *parts,
                            const bevel_network *network);

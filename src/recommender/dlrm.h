/* A DLRM's network, as the list of layers that callers give and files hold. */
#pragma once

#include "io/file.h"
#include "network/graph.h"
#include "recommender/tables.h"

typedef enum bv_dlrm_stage {
    BV_STAGE_BOTTOM,
    BV_STAGE_CROSS,
    BV_STAGE_TOP,
    BV_STAGES
} bv_dlrm_stage;

/* Layers are numbered through all the stages, and lie in scratch memory. One without scales is
 * float. */
typedef struct bv_dlrm {
    bevel_interaction interaction;
    int64_t first_layer[BV_STAGES + 1];
    bevel_model_layer *layers;
    int64_t pooled_width, outputs; /* are set by bv_check_dlrm */
} bv_dlrm;

extern const char *const bv_stage_names[BV_STAGES];

static inline int64_t bv_dlrm_layer_count(const bv_dlrm *dlrm) {
    return dlrm->first_layer[BV_STAGES];
}

/* The tensors' names in a file, by which all messages go. */
bv_entry_name bv_name_in_stage(int stage, int64_t index, const char *field);
bv_entry_name bv_layer_name(const bv_dlrm *dlrm, int64_t layer, const char *field);

/* Checks the layers' types and shapes, and the tables' widths. It reads no tensor. */
bevel_status bv_check_dlrm(bevel_context *context, const bv_model_tables *tables, int64_t features,
                           bv_dlrm *dlrm);

/* Gives each of a caller's layers a bias, and int8 weights unless rounding would harm it. */
bevel_status bv_round_dlrm(bevel_context *context, const bv_dlrm *dlrm);

/* ---- dlrm_graph.c ---- */

/* Fills an empty network from layers that lie in the file, and finishes it. Their weights count as
 * progress. */
bevel_status bv_build_dlrm(bevel_context *context, const bevel_file *file, const bv_dlrm *dlrm,
                           bv_read_progress *progress, bevel_network *network);

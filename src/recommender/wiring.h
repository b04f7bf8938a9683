/* What each input of a model's network takes from a request. model.h lists their names. */
#pragma once

#include "network/names.h"
#include "recommender/parts.h"

typedef enum bv_input_source {
    BV_FROM_DENSE,
    /* Lookups. */
    BV_FROM_POOLED,
    BV_FROM_ROWS,
    /* The lists of one key. */
    BV_FROM_LENGTHS,
    BV_FROM_OFFSETS,
    BV_FROM_IDS,
    BV_FROM_WEIGHTS,
    BV_INPUT_SOURCES
} bv_input_source;

typedef struct bv_key_reader {
    int64_t key; /* among the model's */
    bool is_weighted;
} bv_key_reader;

typedef struct bv_model_input {
    const char *name;
    bv_input_source source;
    int64_t width; /* of a row, or 0 for a list */
    /* The features of a lookup, each of which reads the key of its own number. A list has one
     * reader and no features. */
    int64_t reader_count;
    bv_key_reader *readers;
    bevel_feature *features;
} bv_model_input;

typedef struct bv_wiring {
    bv_model_input *inputs; /* one for each of the network's */
    int64_t input_count;
    const char **keys;
    bv_names key_index; /* whose items lie in `keys` */
    int64_t key_count, dense_width, outputs;
    int64_t *output_widths; /* one for each of the network's */
    int64_t widest;         /* of the inputs and the layers */
    int64_t weight_bytes;   /* of the layers */
} bv_wiring;

/* Checks the network's ports against checked parts. The arrays are taken from `memory`, and names
 * are borrowed. */
bevel_status bv_wire_network(bevel_context *context, const bv_model_parts *parts,
                             const bevel_network *network, bv_scratch *memory, bv_wiring *wiring);

/* A dense view without data, for so many samples, which have so many `ids` of the input's key. */
bevel_status bv_view_of_input(bevel_context *context, const bv_model_input *input, int64_t samples,
                              int64_t ids, bv_view *view);
